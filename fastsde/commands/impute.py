"""`fastsde impute`."""

import argparse
import sys
import warnings
from pathlib import Path

import pandas as pd

from fastsde.commands import data, fitting
from fastsde.commands.arguments import WINDOWED, given
from fastsde.commands.outputs import check_places, printable, rounded, write_table
from fastsde.estimators import NeuralSDEImputer
from fastsde.readers.channels import levels_of
from fastsde.readers.panel import Contents
from fastsde.readers.wording import listed


def run(arguments: argparse.Namespace) -> None:
    check_places(arguments, arguments.data)
    contents = data.read_unlabelled(arguments)
    X = contents.X
    if empty := [name for name in X if X[name].isna().all()]:
        warnings.warn(f"There is no reading of {listed(empty)}, so it stays blank.", stacklevel=1)
    filled = _filled(X.drop(columns=empty), arguments).reindex(columns=X.columns)
    # Categories help to fill the others, and are written as they came.
    levels = [name for each in getattr(arguments, "categories", ()) for name in levels_of(each, X)]
    X, filled = X.drop(columns=levels), filled.drop(columns=levels)
    write_table(_table(contents, filled), arguments.output)

    count = int((X.isna() & filled.notna()).to_numpy().sum())
    summary = f"{count:,} of {X.size:,} values"
    print(f"Filled {summary} in {len(X.index.unique(0))} series.", file=sys.stderr)
    if arguments.plot:
        from fastsde.commands.series_plots import draw_imputation

        title = f"{printable(Path(arguments.data).name)}: {summary} filled"
        draw_imputation(X, filled, title, arguments.plot)


def _filled(X: pd.DataFrame, arguments: argparse.Namespace) -> pd.DataFrame:
    # A channel that never changes within a series, such as an age, needs no estimate.
    series = X.groupby(level=0)
    static = X.columns[(series.nunique() <= 1).all()]
    X = X.fillna(series[static].transform("first")) if len(static) else X
    if X.notna().all(axis=None):
        return X
    options = {"device": arguments.device, "verbose": not arguments.quiet}
    imputer = NeuralSDEImputer(random_state=arguments.seed, **options, **given(arguments, WINDOWED))
    estimates = fitting.converged(imputer.fit(X)).transform(X)
    if len(static):
        estimates[static] = estimates[static].groupby(level=0).transform("median")
    return X.fillna(rounded(estimates, X))


def _table(contents: Contents, filled: pd.DataFrame) -> pd.DataFrame:
    """The file's own rows and columns, in its order."""
    if contents.cells is None:
        return filled.reset_index()
    table, roles = contents.cells[~contents.cells.index.duplicated()].copy(), contents.roles
    if "value" in roles:  # a row for each reading
        table = table[
            [roles[r] for r in ("series", "time", "label") if roles.get(r) in table]
        ].copy()
    table[list(filled.columns)] = filled.reindex(table.index)
    times = table.index.get_level_values(1)
    if times.dtype.kind in "if":  # which may have had decimal commas
        table[roles["time"]] = times
    return table.reset_index(drop=True)
