"""Pictures of training and scores. Names from the data are never drawn as mathematics."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fastsde.commands.data import Examples
from fastsde.commands.outputs import short
from fastsde.files import replacing

_MOST_SERIES, _PATHS = 6, 12


def draw_training(estimator: Any, examples: Examples, title: str, path: Path) -> None:
    """One series of each class, sample paths of the state that it drives, and the losses."""
    examples = examples.take(_representatives(examples))
    times, z = estimator.sample_paths(examples.X, _PATHS)
    # (paths, series, times): the state along the direction in which it varies most.
    states = z[np.isfinite(z).all(-1)]
    z = z @ np.linalg.svd(states - states.mean(0), full_matrices=False)[2][0]
    has_dates = examples.X.index.dtypes.iloc[1].kind in "Mm"
    unit, size = time_unit(times[-1]) if has_dates else ("time", 1)
    moving = examples.X.drop(columns=estimator.static_channels_, errors="ignore")
    channel = (examples.X if moving.columns.empty else moving).count().idxmax()

    with picture(path, title, (13, 4.2)) as figure:
        observed, paths, losses = figure.subplots(1, 3)
        for place, name in enumerate(examples.ids):
            values = examples.X.loc[name, channel]
            elapsed = values.index - values.index[0]
            values = values.set_axis((elapsed.total_seconds() if has_dates else elapsed) / size)
            observed.plot(values.dropna(), ".-", color=f"C{place}", linewidth=0.5, markersize=4)
            paths.plot(times / size, z[:, place].T, color=f"C{place}", linewidth=0.7, alpha=0.5)
        observed.set(title="Observations", xlabel=f"{unit} since the start")
        observed.set_ylabel(short(channel), parse_math=False)
        paths.set(
            title=f"{_PATHS} sample paths for each series",
            xlabel=f"{unit} since the start",
            ylabel="state, first principal component",
        )
        lines = [Line2D([], [], color=f"C{place}") for place in range(len(examples.y))]
        # Set afterwards, since a legend leaves out names that start with an underscore.
        legend = paths.legend(lines, ["name"] * len(lines), fontsize="small")
        for text, label in zip(legend.get_texts(), examples.y, strict=True):
            text.set(text=f"{label:.4g}" if examples.is_regression else short(label))
            text.set_parse_math(False)
        for (name, curve), color in zip(estimator.history_.items(), ("0.6", "k"), strict=False):
            losses.plot(range(1, len(curve) + 1), curve, color, label=name.removesuffix("_loss"))
        step = "epoch" if estimator.architecture_ == "paper" else "round of fitting the readout"
        losses.set(title="Learning curves", xlabel=step, ylabel="loss", ylim=(0, None))
        losses.locator_params("x", integer=True)
        losses.legend(fontsize="small")


def draw_robustness(summary: pd.DataFrame, metric: str, title: str, path: Path) -> None:
    """`summary` has the columns mean and std, and the index (dropped, model)."""
    with picture(path, title, (7, 4.2)) as figure:
        axes = figure.subplots()
        for model, scores in summary.groupby(level="model", sort=False):
            rates = 100 * scores.index.get_level_values("dropped")
            spread = scores["std"].fillna(0)
            axes.errorbar(rates, scores["mean"], spread, marker="o", capsize=3, label=model.upper())
        axes.set(xlabel="values dropped (%)", ylabel=f"test {metric}", xticks=rates)
        axes.set_ylim(0, 1.05 if metric == "accuracy" else None)
        axes.grid(alpha=0.3)
        axes.legend()


@contextlib.contextmanager
def picture(path: Path, title: str, size: tuple[float, float]) -> Iterator[Figure]:
    # The user's own style might send text through TeX.
    with matplotlib.style.context("default"):
        figure = Figure(size, layout="constrained")
        figure.suptitle(title, parse_math=False)
        yield figure
        with replacing(path) as file:
            figure.savefig(file, format=path.suffix[1:].casefold(), dpi=120)


def _representatives(examples: Examples) -> np.ndarray:
    """Positions of each class's first series, or of the lowest, middle and highest target."""
    if examples.is_regression:
        return np.unique(examples.y.argsort()[[0, len(examples.y) // 2, -1]])
    return np.sort(np.unique(examples.y, return_index=True)[1][:_MOST_SERIES])


def time_unit(seconds: float) -> tuple[str, int]:
    units = (("days", 86400), ("hours", 3600), ("minutes", 60))
    return next((unit for unit in units if seconds >= 3 * unit[1]), ("seconds", 1))
