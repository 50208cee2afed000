"""The classifier and the regressor on the official splits of the UCR, UEA and TSER archives."""

import functools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import sktime
from sklearn import base, ensemble, linear_model, metrics, neighbors, pipeline, preprocessing
from sktime.transformations.panel.rocket import MiniRocketMultivariate

from bench.paper import runner
from bench.paper.table4 import split_files
from fastsde.estimators import NeuralSDEClassifier, NeuralSDERegressor, drop
from fastsde.readers import read

IN_SKTIME = Path(sktime.__file__).parent / "datasets" / "data"
CLASSIFICATION = (
    *("ACSF1", "ArrowHead", "BasicMotions", "GunPoint", "ItalyPowerDemand", "JapaneseVowels"),
    *("OSULeaf", "PLAID"),
)
REGRESSION = ("Covid3Month", "Tecator")
MODELS = {
    "ours": "Ours",
    "minirocket": "MiniRocket",
    "forest": "Forest",
    "neighbour": "1-NN",
    "paper": "Paper's",
}
RATES = (0.0, 0.5)
# MiniRocket's kernels are this long.
_LEAST_POINTS = 9


class _MiniRocket(base.TransformerMixin, base.BaseEstimator):
    """sktime's, whose fit does not survive scikit-learn's pipelines."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def fit(self, x: np.ndarray, y: Any = None) -> "_MiniRocket":
        self.rocket_ = MiniRocketMultivariate(random_state=self.seed).fit(x)
        return self

    def transform(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(self.rocket_.transform(x), float)


def filled(*frames: pd.DataFrame) -> list[np.ndarray]:
    """(series, channels, time) for the baselines: linear in gaps, and flat past a series' end."""
    series = [
        [one.interpolate(limit_direction="both").fillna(0).to_numpy().T for _, one in groups]
        for groups in (frame.groupby(level=0, sort=False) for frame in frames)
    ]
    points = max(_LEAST_POINTS, *(one.shape[1] for part in series for one in part))
    return [
        np.float32([np.pad(one, ((0, 0), (0, points - one.shape[1])), "edge") for one in part])
        for part in series
    ]


def make_model(model: str, is_regression: bool, seed: int) -> Any:
    if model in ("ours", "paper"):
        kind = NeuralSDERegressor if is_regression else NeuralSDEClassifier
        return kind(random_state=seed, architecture="auto" if model == "ours" else "paper")
    if model == "minirocket":
        ridge = linear_model.RidgeCV if is_regression else linear_model.RidgeClassifierCV
        steps = _MiniRocket(seed), preprocessing.StandardScaler()
        return pipeline.make_pipeline(*steps, ridge(np.logspace(-3, 5, 17)))
    if model == "forest":
        kind = ensemble.ExtraTreesRegressor if is_regression else ensemble.ExtraTreesClassifier
        last = kind(200, random_state=seed)
    else:
        last = (neighbors.KNeighborsRegressor if is_regression else neighbors.KNeighborsClassifier)(
            1
        )
    flatten = preprocessing.FunctionTransformer(lambda x: x.reshape(len(x), -1))
    return pipeline.make_pipeline(flatten, last)


def evaluate(
    files: list[Path], is_regression: bool, model: str, rate: float, seed: int
) -> runner.Cell:
    """Accuracy or R^2, and the CPU seconds of fitting and predicting."""
    (X, y), (new, truth) = (_read(file, is_regression) for file in files)
    X, new = drop(X, rate, 2 * seed), drop(new, rate, 2 * seed + 1)
    if model not in ("ours", "paper"):
        X, new = filled(X, new)
    _warm_up(model)
    start = time.process_time()
    estimator = make_model(model, is_regression, seed).fit(X, y)
    predicted = estimator.predict(new)
    seconds = time.process_time() - start
    metric = metrics.r2_score if is_regression else metrics.accuracy_score
    result = {"score": float(metric(truth, predicted)), "seconds": seconds}
    if hasattr(estimator, "predict_interval"):
        lower, upper = estimator.predict_interval(new).T
        result["covered"] = float(np.mean((lower <= truth) & (truth <= upper)))
    return result


@functools.lru_cache(maxsize=2)
def _read(file: Path, is_regression: bool) -> tuple[pd.DataFrame, np.ndarray]:
    X, y = read(file)
    return X, np.asarray(y, float if is_regression else str)


@functools.cache
def _warm_up(model: str) -> None:
    """numba's compilation is not MiniRocket's time."""
    if model == "minirocket":
        x = np.random.default_rng(0).random((2, 1, _LEAST_POINTS), np.float32)
        MiniRocketMultivariate().fit_transform(x)


def summary(results: pd.DataFrame) -> pd.DataFrame:
    """A row for each set. Each cell has a score for each rate."""
    scores = results.pivot_table("score", "name", ["model", "rate"], sort=False).sort_index()
    scores.loc["Mean"] = scores.mean()
    text = scores.map("{:.3f}".format)
    seconds = results.groupby(["model", "rate"]).seconds.median()
    text.loc["Median CPU seconds"] = seconds.map("{:.1f}".format)
    columns = {
        MODELS[model]: text[model].agg(" / ".join, axis=1) for model in results.model.unique()
    }
    return pd.DataFrame(columns).rename_axis("Set")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = runner.parser(__doc__, data="holds NAME/NAME_TRAIN and _TEST, as .ts, .tsv or .arff")
    parser.add_argument("--regression", action="store_true", help="the sets have numeric targets")
    parser.add_argument("--sets", nargs="+", help="default: all in the folder, and sktime's")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*MODELS])
    parser.add_argument("--rates", nargs="+", type=float, default=RATES)
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args(arguments)
    sets = {
        name: files
        for folder, names in (
            (IN_SKTIME, REGRESSION if args.regression else CLASSIFICATION),
            (args.data, [path.name for path in args.data.iterdir()]),
        )
        for name in names
        if (files := split_files(folder, name))
    }
    if absent := [name for name in args.sets or () if name not in sets]:
        parser.error(f"{args.data} lacks {', '.join(absent)}.")
    cells = [
        {"name": name, "model": model, "rate": rate, "seed": seed}
        for name in args.sets or sorted(sets)
        for model in args.models
        for rate in args.rates
        for seed in range(args.seeds)
    ]
    results = runner.run(
        args.results / ("regression" if args.regression else "classification"),
        cells,
        lambda name, **cell: evaluate(sets[name], args.regression, **cell),
    )
    rates = " / ".join(f"{rate:.0%}" for rate in args.rates)
    print(f"Test {'R^2' if args.regression else 'accuracy'} with {rates} missing\n")
    print(runner.table(summary(results)))
    if "covered" in results:
        covered = results.dropna().pivot_table("covered", ["name", "rate"], "model")
        print("\nShare of test values inside the 90% interval\n")
        print(runner.table(covered.rename(columns=MODELS).map("{:.2f}".format)))


if __name__ == "__main__":
    main()
