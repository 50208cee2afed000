"""The forecaster's errors and 90% intervals on real series, fitted anew at each of several cuts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import mean_absolute_error

from bench.accuracy import series
from bench.paper import runner
from fastsde.estimators import NeuralSDEForecaster

# The share of each series before the first cut.
FIRST_CUT = 0.7


def evaluate(y: pd.Series, cut: int, season: int, seed: int, **settings: Any) -> runner.Cell:
    """Mean absolute errors of one forecast from the first `cut` values, and its coverage."""
    steps = horizon(season)
    past, truth = y[:cut], y[cut : cut + steps].to_numpy()
    forecaster = NeuralSDEForecaster(random_state=seed, **settings)
    lower, upper = forecaster.fit(past, fh=range(1, steps + 1)).predict_interval().to_numpy().T
    return {
        "ours": mean_absolute_error(truth, forecaster.predict()),
        "naive": mean_absolute_error(truth, np.resize(past[-season:], steps)),
        "covered": float(np.mean((lower <= truth) & (truth <= upper))),
    }


def smoothing_errors(y: pd.Series, cut: int, season: int) -> runner.Cell:
    """The same for exponential smoothing, in the form with the lowest AICc."""
    from statsmodels.tsa.exponential_smoothing.ets import ETSModel

    steps = horizon(season)
    past, truth = y[:cut], y[cut : cut + steps].to_numpy()
    kinds = ["add", "mul"] if past.min() > 0 else ["add"]
    # Optimising 52 first states takes minutes.
    start = "estimated" if season < 24 else "heuristic"
    fits = [
        ETSModel(past, kind, trend, is_damped, seasonal, season, start).fit(disp=False)
        for kind in kinds
        for trend, is_damped in ((None, False), ("add", False), ("add", True))
        for seasonal in ([None, kind] if season > 1 else [None])
    ]
    best = min(fits, key=lambda fit: fit.aicc)
    drawn = {"rng": 0} if "mul" in (best.error, best.seasonal) else {}
    table = best.get_prediction(cut, cut + steps - 1, **drawn).summary_frame(0.1)
    return {
        "ets": mean_absolute_error(truth, table["mean"]),
        "ets_covered": float(np.mean((table.pi_lower <= truth) & (truth <= table.pi_upper))),
    }


def horizon(season: int) -> int:
    return min(season, 13) if season > 1 else 8


def main(arguments: Sequence[str] | None = None) -> None:
    parser = runner.parser(__doc__)
    parser.add_argument("--files", type=Path, help="a folder with the CSV files of series.FILES")
    parser.add_argument("--series", nargs="+", choices=series.SEASONS | series.FILES)
    parser.add_argument("--cuts", type=int, default=4)
    args = parser.parse_args(arguments)
    if not args.files and set(args.series or ()) & set(series.FILES):
        parser.error("Those series need --files.")

    def work(name: str, cut: int) -> runner.Cell:
        y, season = series.load(name, args.files), series.season(name)
        return evaluate(y, cut, season, seed=cut) | smoothing_errors(y, cut, season)

    cells = []
    for name in args.series or series.SEASONS | (series.FILES if args.files else {}):
        length, steps = len(series.load(name, args.files)), horizon(series.season(name))
        cuts = np.linspace(FIRST_CUT * length, length - steps, args.cuts)
        cells += [{"name": name, "cut": int(cut)} for cut in np.ceil(cuts)]
    results = runner.run(args.results / "forecasting", cells, work)
    means = results.groupby("name", sort=False).mean().rename_axis("Series")
    table = pd.DataFrame(
        {
            "Our error": means.ours / means.naive,
            "ETS's error": means.ets / means.naive,
            "Our coverage": means.covered,
            "ETS's coverage": means.ets_covered,
        }
    )
    table.loc["Mean"] = table.mean()
    print("Mean absolute error over the naive forecast's, and the 90% intervals' coverage\n")
    print(runner.table(table.map("{:.2f}".format)))


if __name__ == "__main__":
    main()
