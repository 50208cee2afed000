"""Pictures of forecasts and filled gaps, with a panel for each of a few series and channels."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib.dates
import pandas as pd

from fastsde.commands.outputs import natural, short
from fastsde.commands.plots import picture, time_unit

_MOST_PANELS, _ROWS = 6, 120


def draw_forecast(
    y: pd.DataFrame,
    mean: pd.DataFrame,
    lower: pd.DataFrame,
    upper: pd.DataFrame,
    title: str,
    path: Path,
) -> None:
    with _panels(y, y.notna(), title, path) as panels:
        for axes, name, channel, size in panels:
            ahead, low, high = (_line(each, name, channel, size) for each in (mean, lower, upper))
            past = _line(y, name, channel, size).iloc[-max(_ROWS, 4 * len(ahead)) :].dropna()
            axes.plot(past, ".-", color="0.25", linewidth=0.8, markersize=3, label="observed")
            axes.plot(ahead, ".-", color="C0", markersize=3, label="forecast")
            if len(ahead) > 1:
                axes.fill_between(ahead.index, low, high, alpha=0.25, lw=0, label="interval")
            else:
                axes.vlines(ahead.index, low, high, alpha=0.25, lw=6, label="interval")


def draw_imputation(X: pd.DataFrame, filled: pd.DataFrame, title: str, path: Path) -> None:
    is_filled = X.isna() & filled.notna()
    with _panels(X, is_filled, title, path) as panels:
        for axes, name, channel, size in panels:
            seen, whole = (_line(each, name, channel, size) for each in (X, filled))
            # The stretch that has the most changes between readings and gaps.
            changes = seen.isna().astype(int).diff().abs().rolling(_ROWS, min_periods=1).sum()
            start = max(0, int(changes.fillna(0).argmax()) + 5 - _ROWS)
            seen, whole = seen.iloc[start : start + _ROWS], whole.iloc[start : start + _ROWS]
            axes.plot(whole, color="0.7", linewidth=0.8)
            axes.plot(seen, ".", color="0.25", markersize=5, label="observed")
            axes.plot(whole[seen.isna()], "o", color="C1", markersize=4, label="filled")


@contextlib.contextmanager
def _panels(
    X: pd.DataFrame, is_of_interest: pd.DataFrame, title: str, path: Path
) -> Iterator[list[tuple[Any, Any, str, int]]]:
    """Axes, series, channel and unit of time, for the first series that have something to show."""
    moves = (X.groupby(level=0).nunique() > 1) & is_of_interest.groupby(level=0).any()
    moves = moves.loc[sorted(moves.index, key=lambda name: natural(str(name)))].stack()
    pairs = (moves[moves] if moves.any() else moves).index[:_MOST_PANELS]
    times, has_ids = X.index.get_level_values(1), len(X.index.unique(0)) > 1
    unit, size = time_unit(times.max().total_seconds()) if times.dtype.kind == "m" else ("time", 1)
    columns = 1 if len(pairs) < 4 else 2
    rows = math.ceil(len(pairs) / columns)
    with picture(path, title, (7 + 3 * columns, 1.2 + 2.4 * rows)) as figure:
        panels = []
        for place, (name, channel) in enumerate(pairs, 1):
            axes = figure.add_subplot(rows, columns, place)
            axes.set_ylabel(short(channel), parse_math=False)
            axes.set_title(short(name) * has_ids, loc="left", fontsize="medium", parse_math=False)
            axes.grid(alpha=0.3)
            panels.append((axes, name, channel, size))
        yield panels
        for axes, *_ in panels:
            if times.dtype.kind == "M":
                dates = matplotlib.dates.ConciseDateFormatter(axes.xaxis.get_major_locator())
                axes.xaxis.set_major_formatter(dates)
            else:
                axes.set_xlabel(unit)
        legend = panels[0][0].get_legend_handles_labels()
        figure.legend(*legend, loc="outside lower center", ncols=3, frameon=False)


def _line(frame: pd.DataFrame, name: Any, channel: str, size: int) -> pd.Series:
    values = frame[channel].xs(name)
    if values.index.dtype.kind == "m":
        return values.set_axis(values.index.total_seconds() / size)
    return values
