"""Table 1: interpolating the PhysioNet 2012 records from 50% to 90% of their time points."""

import functools
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bench.paper import protocol, runner
from fastsde.estimators import NeuralSDEImputer
from fastsde.estimators.common.networks import MODELS
from fastsde.estimators.common.readings import Readings, between

HEADER = "Time,Parameter,Value"
# Facts noted at admission. The other 37 parameters are series.
FIXED = ("RecordID", "Age", "Gender", "Height", "ICUType")
PERCENTAGES = (50, 60, 70, 80, 90)
BASELINES = {"mean": "Training mean", "linear": "Linear interpolation"}


def read_records(files: Sequence[Path]) -> pd.DataFrame:
    """A frame indexed by (stay, minute). Values that share a minute are averaged."""
    records = [file.read_text().split()[1:] for file in files]
    lines = io.StringIO("\n".join([HEADER, *(line for record in records for line in record)]))
    rows = pd.read_csv(lines).assign(stay=np.repeat(range(len(files)), [*map(len, records)]))
    # -1 stands for unknown.
    rows = rows[~rows.Parameter.isin(FIXED) & (rows.Value != -1)]
    rows = rows.assign(minute=60 * rows.Time.str[:-3].astype(int) + rows.Time.str[-2:].astype(int))
    return rows.pivot_table("Value", ["stay", "minute"], "Parameter")


def hide_times(X: pd.DataFrame, percentage: int, seed: int) -> pd.DataFrame:
    """X with only this share of each stay's rows, rounded up, left observed."""
    lots = pd.Series(np.random.default_rng(seed).random(len(X)), X.index).groupby(level=0)
    is_shown = 100 * (lots.rank() - 1) < percentage * lots.transform("size")
    return X.where(is_shown, axis=0)


def interpolate(X: pd.DataFrame, mean: pd.Series) -> pd.DataFrame:
    """Linear in time and flat at the ends. A channel that a stay lacks takes `mean`."""
    stay, minute = pd.factorize(X.index.get_level_values(0))[0], X.index.get_level_values(1)
    readings = Readings(stay, minute.to_numpy(float), (X - mean).to_numpy())
    line = between(*readings.around(np.arange(len(X))[:, None], np.arange(X.shape[1])))
    return X.fillna(pd.DataFrame(line, X.index, X.columns) + mean)


def evaluate(X: pd.DataFrame, model: str, seed: int, **settings: Any) -> runner.Cell:
    """One fit on 80% of the stays, scored on the hidden values of the others."""
    stay = X.index.get_level_values(0)
    stays = np.random.default_rng(seed).permutation(stay.unique())
    is_test = stay.isin(stays[: len(stays) // 5])
    training, test = X[~is_test], X[is_test]
    mean = training.mean().fillna(0)
    if model == "mean":
        fill = functools.partial(pd.DataFrame.fillna, value=mean)
    elif model == "linear":
        fill = functools.partial(interpolate, mean=mean)
    else:
        fill = NeuralSDEImputer(model, seed, **settings).fit(training).transform
    # As in the paper's pipeline. It is the unit of the score alone: no model is told of it.
    unit = X.max().replace(0, 1)
    scores = {}
    for percentage in PERCENTAGES:
        shown = hide_times(test, percentage, seed)
        errors = ((fill(shown) - test) / unit).to_numpy()[(shown.isna() & test.notna()).to_numpy()]
        scores[f"{percentage}%"] = float(np.mean(errors**2))
    return scores


def _is_record(file: Path) -> bool:
    with file.open(errors="replace") as text:
        return text.readline().strip() == HEADER


def main(arguments: Sequence[str] | None = None) -> None:
    parser = runner.parser(__doc__, data="holds the challenge's .txt records, at any depth")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*MODELS])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--max-epochs", type=int, default=8)
    args = parser.parse_args(arguments)
    files = [file for file in sorted(args.data.rglob("*.txt")) if _is_record(file)]
    if len(files) < 5:
        parser.error(f"{args.data} holds {len(files)} records, but a split needs at least 5.")
    load = functools.cache(lambda: read_records(files))

    settings = {"n_paths": 4, "max_epochs": args.max_epochs}
    data = [str(args.data.resolve()), len(files)]
    cells = [
        {"data": data, "model": model, "seed": seed} | ({} if model in BASELINES else settings)
        for seed in range(args.seeds)
        for model in [*BASELINES, *args.models]
    ]
    results = runner.run(
        args.results / "interpolation", cells, lambda data, **cell: evaluate(load(), **cell)
    )
    results["Model"] = results.model.map(protocol.NAMES | BASELINES)
    errors = results.groupby("Model", sort=False)[[f"{p}%" for p in PERCENTAGES]]
    print(f"Test MSE in thousandths, by share observed, with {len(files):,} stays in all\n")
    print(runner.table(errors.agg(lambda mse: runner.spread(1000 * mse, 2))))


if __name__ == "__main__":
    main()
