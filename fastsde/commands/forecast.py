"""`fastsde forecast`."""

import argparse
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from fastsde.commands import data, fitting
from fastsde.commands.arguments import WINDOWED, given
from fastsde.commands.outputs import (
    check_places,
    natural,
    printable,
    rounded,
    write_table,
)
from fastsde.estimators import NeuralSDEForecaster
from fastsde.estimators.common.readings import typical_gap
from fastsde.readers.channels import levels_of
from fastsde.readers.panel import Contents, find
from fastsde.readers.wording import listed


def run(arguments: argparse.Namespace) -> None:
    check_places(arguments, arguments.data)
    if not (arguments.steps or arguments.exogenous):
        raise ValueError("Say how far to forecast, as in --steps 12.")
    contents = data.read_unlabelled(arguments)
    y, X, future = _split(contents.X, arguments)
    steps = arguments.steps or int(future.groupby(level=0).size().min())
    longest = y.groupby(level=0).size().max()
    if steps >= longest:
        raise ValueError(
            f"{arguments.data}: its longest series has {longest} rows, too few to learn to "
            f"forecast {steps} steps. Pass fewer --steps."
        )
    # A step is the usual gap between rows, but the forecaster counts whole numbers by one.
    times = y.index.get_level_values(1)
    gap = round(typical_gap(y.index.codes[0], times.to_numpy())) if times.dtype.kind == "i" else 1

    options = {"device": arguments.device, "verbose": not arguments.quiet}
    estimator = NeuralSDEForecaster(
        random_state=arguments.seed, **options, **given(arguments, WINDOWED)
    )
    fitting.converged(estimator.fit(y, X=X, fh=gap * np.arange(1, steps + 1)))
    known = future if len(future) else None
    bounds = estimator.predict_interval(X=known, coverage=arguments.coverage)
    mean = rounded(estimator.predict(X=known), y)
    lower, upper = (
        rounded(bounds.xs(side, axis=1, level=2).droplevel(1, axis=1), y)
        for side in ("lower", "upper")
    )
    write_table(
        _table(contents, mean, lower, upper),
        arguments.output,
    )

    count = len(y.index.unique(0))
    ahead = f"{steps} step{'s' * (steps > 1)} ahead"
    print(f"Forecast {listed(y.columns)} {ahead} for {count} series.", file=sys.stderr)
    if arguments.plot:
        from fastsde.commands.series_plots import draw_forecast

        title = f"{printable(Path(arguments.data).name)}: {arguments.coverage:.0%} intervals"
        draw_forecast(y, mean, lower, upper, title, arguments.plot)


def _split(
    table: pd.DataFrame, arguments: argparse.Namespace
) -> tuple[pd.DataFrame, pd.DataFrame | None, pd.DataFrame]:
    """What is to be forecast, what helps to, and the rows that give the latter's future."""
    names = list(table.columns)
    try:
        known = [
            each
            for name in arguments.exogenous
            for each in levels_of(name, names) or [find(name, names)]
        ]
    except ValueError as error:
        raise ValueError(f"{arguments.data}: {error}") from None
    categories = getattr(arguments, "categories", ())
    known = list(dict.fromkeys(known + [n for each in categories for n in levels_of(each, names)]))
    y = table.drop(columns=known)
    if empty := [name for name in y if y[name].isna().all()]:
        raise ValueError(f"{arguments.data} has no reading of {listed(empty)}. Pass --ignore.")
    if y.columns.empty:
        raise ValueError("Every channel is exogenous, so none is left to forecast.")
    if not known:
        return y, None, table.iloc[:0]
    # The future is as many rows as end every series without a reading of y.
    to_go = y.groupby(level=0).cumcount(ascending=False)
    is_future = to_go < to_go[y.notna().any(axis=1)].min()
    if not (is_future.any() or arguments.steps):
        raise ValueError(
            f"{arguments.data}: not every series ends in rows that give only {listed(known)}. "
            "Add those rows, for the times to forecast, or pass --steps."
        )
    return y[~is_future], table.loc[~is_future, known], table.loc[is_future, known]


def _table(
    contents: Contents, mean: pd.DataFrame, lower: pd.DataFrame, upper: pd.DataFrame
) -> pd.DataFrame:
    ids, times = (mean.index.get_level_values(level) for level in (0, 1))
    times = times.tz_localize("UTC") if contents.is_utc and times.dtype.kind == "M" else times
    places = {"series": ids, "time": times}
    columns = [(contents.roles[role], places[role]) for role in places if role in contents.roles]
    for name in mean:
        parts = {name: mean, f"{name} lower": lower, f"{name} upper": upper}
        columns += [(title, part[name].to_numpy()) for title, part in parts.items()]
    table = pd.concat([pd.Series(cells, name=title) for title, cells in columns], axis=1)
    return table.iloc[ids.astype(str).map(natural).argsort(kind="stable")]
