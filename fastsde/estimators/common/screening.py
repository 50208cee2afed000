"""Notices data that would mislead: codes, wild cells, units and empty series."""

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
# What data sets write for a missing value.
_CODES = (-99, -99.9, -99.99, -999, -999.9, -999.99, -9999, -9999.9, -99999, -999999, -9999999)
# Times this many times denser or sparser than in training are in another unit. Half as many will
# do where the series' spans bear it out.
_OTHER_UNIT = 5
_MOST_NAMED = 3


class Bounds(NamedTuple):
    """What each channel's training readings looked like. NaN where too few were seen to say."""

    # (2, channels): the ends of the bulk, and those beyond which a cell is wild.
    bulk: np.ndarray
    fences: np.ndarray
    # (channels,): the least that one series varied, of those that did.
    least_range: np.ndarray
    # (4, 2): the least, a low, a high and the greatest of the series' gaps, and of their spans.
    tempo: np.ndarray = np.full((4, 2), np.nan)

    @staticmethod
    def fit(panel: Panel) -> "Bounds":
        tame = tamed(panel.values)
        bulk = np.transpose([_bulk(np.sort(column[~np.isnan(column)])) for column in tame.T])
        series = pd.DataFrame(tame).groupby(panel.series)
        ranges = series.max() - series.min()
        tempo = _tempo(panel).quantile([0, 0.1, 0.9, 1]).to_numpy()
        return Bounds(bulk, fences(panel.values), ranges.where(ranges > 0).min().to_numpy(), tempo)

    def check_time_unit(self, panel: Panel, spans_matter: bool) -> None:
        """Another unit moves gaps and spans alike, where other sampling moves only the gaps."""
        tempo = _tempo(panel)
        # A few series may be like training's extremes, but the median of many is not.
        low, high = self.tempo[[1, 2] if len(tempo) >= _LEAST_READINGS else [0, 3]]
        found, berth = tempo.median().to_numpy(), np.array([_OTHER_UNIT / (1 + spans_matter), 2])
        sides = np.array([found * berth < low, found > high * berth])[:, : 1 + spans_matter]
        if sides.all(1).any():
            ratio, side = max((low[0] / found[0], "closer"), (found[0] / high[0], "further apart"))
            raise ValueError(
                f"The rows are {ratio:.3g} times {side} than in training, so their times seem to "
                "be in another unit. Give them in the unit of training, or train on dates or "
                "durations, which are converted."
            )

    def clipped(self, panel: Panel) -> Panel:
        """Wild cells are moved to the fence, where a real spike still stands out."""
        panel = self._without_codes(panel, is_quiet=False)
        is_wild = is_outside(panel.values, self.fences)
        is_wild[:, self._warn_of_units(panel, margin=0.5)] = False
        _warn_of_wild(panel, is_wild, "Such a value is clipped")
        values = np.fmin(np.fmax(panel.values, self.fences[0]), self.fences[1])
        return dataclasses.replace(panel, values=np.where(np.isnan(panel.values), np.nan, values))

    def blanked(self, panel: Panel, margin: float | None) -> Panel:
        """Wild cells become gaps, unless they are usual for their own series.

        `margin` is how many widths of the bulk a channel may drift. With None, nothing is said.
        """
        panel = self._without_codes(panel, is_quiet=margin is None)
        is_wild = is_outside(panel.values, self.fences)
        if is_wild.any():
            values = pd.DataFrame(panel.values)
            strays = (values - values.groupby(panel.series).transform("median")).abs()
            usual = strays.groupby(panel.series).transform("median")
            is_wild &= (strays > _WILD * usual).to_numpy()
        if margin is not None:
            self._warn_of_units(panel, margin)
            _warn_of_wild(panel, is_wild, "Such a value is read as missing")
        return dataclasses.replace(panel, values=np.where(is_wild, np.nan, panel.values))

    def _without_codes(self, panel: Panel, is_quiet: bool) -> Panel:
        is_code = _is_code(panel.values, self.bulk[0])
        _warn_of_wild(panel, is_code & (not is_quiet), "Such a code is read as missing")
        return dataclasses.replace(panel, values=np.where(is_code, np.nan, panel.values))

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


def tamed(values: np.ndarray) -> np.ndarray:
    """With NaN for codes and wild cells."""
    return np.where(_is_code(values) | is_outside(values, fences(values)), np.nan, values)


def _is_code(values: np.ndarray, usual_least: np.ndarray | float = np.inf) -> np.ndarray:
    """A value such as -999 is one if no reading of its channel goes half as low."""
    is_listed = np.isin(values.astype(np.float32), np.array(_CODES, np.float32))
    least = np.fmin.reduce(np.where(is_listed, np.inf, values))
    return is_listed & (values < 2 * np.fmin(least, usual_least))


def _tempo(panel: Panel) -> pd.DataFrame:
    """The median gap and the span of each series that has three times or more."""
    gaps = np.diff(panel.elapsed, prepend=0)
    tempo = pd.Series(gaps[gaps > 0]).groupby(panel.series[gaps > 0]).agg(["median", "sum", "size"])
    return tempo[tempo.pop("size") > 1]


def fences(values: np.ndarray) -> np.ndarray:
    """(2, channels): the values beyond which a cell is wild, or NaN."""
    limits = np.empty((2, values.shape[1]))
    for channel, column in enumerate(np.where(_is_code(values), np.nan, values).T):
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
