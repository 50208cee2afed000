"""The imputer against linear interpolation on real series, with scattered gaps and long ones."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from sklearn.metrics import mean_squared_error

from bench.accuracy import series
from bench.paper import runner
from fastsde.estimators import NeuralSDEImputer

# How many values in a row each gap hides, and the share of the series that the gaps cover.
GAPS = {"Scattered": (1, 0.3), "Runs of 6": (6, 0.2)}


def evaluate(y: pd.Series, gaps: str, seed: int) -> runner.Cell:
    """Squared errors on the hidden values. The imputer is fitted to the series with its gaps."""
    length, share = GAPS[gaps]
    lots = np.random.default_rng(seed).permutation(len(y) // length + 1)
    shown = y.mask(lots.repeat(length)[: len(y)] < share * len(lots))
    ours = NeuralSDEImputer(random_state=seed).fit_transform(shown)
    line = shown.interpolate(limit_direction="both")
    return {"ours": mean_squared_error(y, ours), "line": mean_squared_error(y, line)}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = runner.parser(__doc__)
    parser.add_argument("--series", nargs="+", choices=series.SEASONS, default=[*series.SEASONS])
    parser.add_argument("--seeds", type=int, default=2)
    args = parser.parse_args(arguments)
    cells = [
        {"name": name, "gaps": gaps, "seed": seed}
        for name in args.series
        for gaps in GAPS
        for seed in range(args.seeds)
    ]
    results = runner.run(
        args.results / "imputation", cells, lambda name, **cell: evaluate(series.load(name), **cell)
    )
    errors = results.groupby(["name", "gaps"], sort=False)[["ours", "line"]].sum()
    table = (errors.ours / errors.line).unstack(sort=False).rename_axis("Series")
    table.loc["Mean"] = table.mean()
    print("Mean squared error over linear interpolation's\n")
    print(runner.table(table.map("{:.2f}".format)))


if __name__ == "__main__":
    main()
