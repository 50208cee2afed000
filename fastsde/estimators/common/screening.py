"""Notices data that would mislead without a word: wild cells, other units and empty series."""

import dataclasses
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd

from fastsde.estimators.common.panel import Panel

# The bulk of a channel is all but this share of its readings at either end.
_TRIMMED, _LEAST_READINGS = 0.01, 10
# In widths of the bulk: how far outside it a cell is wild. A code such as -999999 may fill more
# cells than are trimmed, so the bulk of the distinct values counts too, with a wider berth.
_WILD, _WILD_CODE = 10, 1000
_MOST_NAMED = 3


class Bounds(NamedTuple):
    """What each channel's training readings looked like. NaN where too few were seen to say."""

    # (2, channels): the ends of the bulk, and those beyond which a cell is wild.
    bulk: np.ndarray
    fences: np.ndarray
    # (channels,): the least that one series varied, of those that did.
    least_range: np.ndarray

    @staticmethod
    def fit(panel: Panel) -> "Bounds":
        limits = fences(panel.values)
        tame = np.where(is_outside(panel.values, limits), np.nan, panel.values)
        bulk = np.transpose([_bulk(np.sort(column[~np.isnan(column)])) for column in tame.T])
        series = pd.DataFrame(tame).groupby(panel.series)
        ranges = series.max() - series.min()
        return Bounds(bulk, limits, ranges.where(ranges > 0).min().to_numpy())

    def clipped(self, panel: Panel) -> Panel:
        """Wild cells are moved to the fence, where a real spike still stands out."""
        is_wild = is_outside(panel.values, self.fences)
        is_wild[:, self._warn_of_units(panel, margin=0.5)] = False
        _warn_of_wild(panel, is_wild, "Such a value is clipped")
        values = np.fmin(np.fmax(panel.values, self.fences[0]), self.fences[1])
        return dataclasses.replace(panel, values=np.where(np.isnan(panel.values), np.nan, values))

    def blanked(self, panel: Panel, margin: float | None) -> Panel:
        """Wild cells become gaps, but in a series that lies out there as a whole.

        `margin` is how many widths of the bulk a channel may drift. With None, nothing is said.
        """
        is_wild = is_outside(panel.values, self.fences)
        if is_wild.any():
            medians = pd.DataFrame(panel.values).groupby(panel.series).median().to_numpy()
            is_wild &= ~is_outside(medians, self.fences)[panel.series]
        if margin is not None:
            self._warn_of_units(panel, margin)
            _warn_of_wild(panel, is_wild, "Such a value is read as missing")
        return dataclasses.replace(panel, values=np.where(is_wild, np.nan, panel.values))

    def _warn_of_units(self, panel: Panel, margin: float) -> np.ndarray:
        """Gives the channels that lie mostly `margin` widths outside the bulk, or hardly vary."""
        low, high = self.bulk
        reach = margin * (high - low) * np.c_[[-1, 1]]
        counts = np.isfinite(panel.values).sum(0)
        is_far = 2 * is_outside(panel.values, self.bulk + reach).sum(0) > counts
        least, most = np.fmin.reduce(panel.values), np.fmax.reduce(panel.values)
        is_shrunk = (most > least) & (10 * (most - least) < self.least_range)
        suspects = np.flatnonzero(is_far | (is_shrunk & (counts >= _LEAST_READINGS)))
        for channel in suspects[:_MOST_NAMED]:
            warnings.warn(
                f"Channel {panel.channel_name(channel)!r} runs from {least[channel]:.4g} to "
                f"{most[channel]:.4g}, but in training mostly from {low[channel]:.4g} to "
                f"{high[channel]:.4g}. If it is in other units, convert it: the results cannot be "
                f"trusted as they are.{_others(len(suspects) - _MOST_NAMED, 'channels')}",
                stacklevel=2,
            )
        return suspects


def fences(values: np.ndarray) -> np.ndarray:
    """(2, channels): the values beyond which a cell is wild, or NaN."""
    limits = np.empty((2, values.shape[1]))
    for channel, column in enumerate(values.T):
        cells = np.sort(column[~np.isnan(column)])
        candidates = [
            np.array([low - berth * (high - low), high + berth * (high - low)])
            for (low, high), berth in ((_bulk(cells), _WILD), (_bulk(np.unique(cells)), _WILD_CODE))
        ]
        lows, highs = np.transpose(candidates)
        limits[:, channel] = np.fmax(*lows), np.fmin(*highs)
    return limits


def is_outside(values: np.ndarray, limits: np.ndarray) -> np.ndarray:
    return (values < limits[0]) | (values > limits[1])


def warn_of_empty_series(panel: Panel, consequence: str) -> None:
    readings = np.bincount(panel.series, np.isfinite(panel.values).any(1))
    if len(empty := np.flatnonzero(readings == 0)):
        names = ", ".join(repr(panel.series_name(row)) for row in panel.lasts[empty[:_MOST_NAMED]])
        warnings.warn(
            f"Series {names} has no reading at all, so {consequence}."
            f"{_others(len(empty) - _MOST_NAMED, 'series')}",
            stacklevel=2,
        )


def _bulk(ordered: np.ndarray) -> tuple[float, float]:
    """NaN for a channel of a few events, which are its whole content."""
    cut = max(1, int(_TRIMMED * len(ordered)))
    if len(ordered) < _LEAST_READINGS or ordered[cut] == ordered[-1 - cut]:
        return np.nan, np.nan
    return ordered[cut], ordered[-1 - cut]


def _warn_of_wild(panel: Panel, is_wild: np.ndarray, treatment: str) -> None:
    rows, channels = np.nonzero(is_wild)
    if len(rows):
        cells = "; ".join(
            f"{panel.values[row, channel]:.7g} in {panel.cell_name(row, channel)}"
            for row, channel in zip(rows[:_MOST_NAMED].tolist(), channels.tolist(), strict=False)
        )
        warnings.warn(
            f"Far outside its channel's usual values: {cells}."
            f"{_others(len(rows) - _MOST_NAMED, 'cells')} {treatment}, and sets no scale. If it "
            "stands for a missing value, replace it with NaN.",
            stacklevel=2,
        )


def _others(count: int, things: str) -> str:
    return f" The same holds for {count:,} more {things}." if count > 0 else ""
