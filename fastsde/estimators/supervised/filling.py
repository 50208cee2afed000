"""Fills the gaps in series on a grid, in the way that best restores hidden training readings.

A channel is modelled as a curve that all series share, plus each series' own level, plus an
autoregression. The likeliest values of the gaps under that model solve one banded system.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy import linalg

import fastsde

_MOST_ORDER = 8
_ROUNDS = 8
# Cells that one channel's model is fitted on, and all channels' together.
_CHANNEL_CELLS, _ALL_CELLS = 30_000, 150_000
_LEAST_SERIES = 16
# A sparser or smaller channel is filled with straight lines.
_LEAST_SHARE, _LEAST_READINGS = 0.15, 100
_HIDDEN_SHARE = 0.2
# A model must bring the error of the simpler one before it down to this share.
_CLEAR_GAIN = 0.98
_RANDOM_WALK = np.array([-1.0, 1.0])


class Filler(NamedTuple):
    # (channels, order + 1): what turns readings into innovations. Zeros stand for straight lines.
    filters: np.ndarray
    # (channels, points): the curve that the series share, or zeros.
    curves: np.ndarray

    @staticmethod
    def fit(x: np.ndarray, ends: np.ndarray, rng: np.random.Generator) -> "Filler":
        """x is (series, points, channels), with NaN in gaps and after each series' end."""
        _, points, channels = x.shape
        order = int(np.clip(np.median(ends) // 5, 1, _MOST_ORDER))
        count = max(_LEAST_SERIES, min(_CHANNEL_CELLS, _ALL_CELLS // channels) // int(ends.mean()))
        rows = rng.permutation(len(x))[:count]
        filler = Filler(np.zeros((channels, order + 1)), np.zeros((channels, points)))
        for channel in range(channels):
            values = x[rows, :, channel].astype(float)
            least = max(_LEAST_READINGS, _LEAST_SHARE * ends[rows].sum())
            if np.isfinite(values).sum() >= least and np.nanmax(values) > np.nanmin(values):
                filler.filters[channel], filler.curves[channel] = _best_model(
                    values, _Layout(ends[rows], points, order), rng
                )
        return filler

    def fill(self, x: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """x without NaN. After its end, a series holds its last value."""
        points = np.arange(x.shape[1])
        filled = _lines(x)
        has_gap = (np.isnan(x) & (points < ends[:, None])[..., None]).any(1)
        for channel in np.flatnonzero(self.filters.any(1) & has_gap.any(0)):
            rows = has_gap[:, channel]
            layout = _Layout(ends[rows], len(points), self.filters.shape[1] - 1)
            curve = self.curves[channel].take(points, mode="clip")
            rest = layout.complete(x[rows, :, channel] - curve, self.filters[channel])
            filled[rows, :, channel] = rest + curve
        return filled[np.arange(len(x))[:, None], np.minimum(points, ends[:, None] - 1)]


class _Layout:
    """Series laid end to end, so that one banded system holds them all and keeps them apart."""

    def __init__(self, ends: np.ndarray, points: int, order: int) -> None:
        self.order, self.is_live = order, np.arange(points) < ends[:, None]
        series, point = np.nonzero(self.is_live)
        # Points before and after each cell in its own series, as far as a filter reaches.
        self._room = np.minimum(point, order), np.minimum(ends[series] - 1 - point, order)

    def complete(
        self, x: np.ndarray, filter_: np.ndarray, shocks: np.ndarray | None = None
    ) -> np.ndarray:
        """x (series, points) with its gaps' means, or with a draw if each cell has a shock."""
        level = _mean(x, 1)[:, None]
        values = (x - level)[self.is_live]
        is_gap = np.isnan(values)
        values[is_gap] = 0
        band = self._precision(filter_)
        pull = np.zeros_like(values)
        for lag in range(1, min(len(band), len(values))):
            pull[lag:] -= band[lag, :-lag] * values[:-lag]
            pull[:-lag] -= band[lag, :-lag] * values[lag:]
            band[lag, :-lag] *= is_gap[lag:] & is_gap[:-lag]
        root = linalg.cholesky_banded(band, lower=True, check_finite=False)
        whitened = linalg.lapack.dtbtrs(root, pull, uplo="L")[0]
        whitened += 0 if shocks is None else shocks
        gaps = linalg.lapack.dtbtrs(root, whitened, uplo="L", trans="T")[0]
        completed = np.zeros_like(x)
        completed[self.is_live] = np.where(is_gap, gaps, values)
        return completed + level

    def _precision(self, filter_: np.ndarray) -> np.ndarray:
        """The lower band of the sum of squared innovations, read forwards and backwards."""
        size = self.order + 1
        table, (before, after) = np.zeros((size, size, size)), np.ogrid[:size, :size]
        # The faint random walk serves series that are shorter than the filter.
        for taps, weight in ((filter_, 0.5), (filter_[::-1], 0.5), (_RANDOM_WALK, 1e-6)):
            for place, tap in enumerate(taps):
                fits = (place <= before) & (len(taps) - 1 - place <= after)
                table[: len(taps) - place] += (weight * tap * taps[place:])[:, None, None] * fits
        table[0] += 1e-10
        return table[:, *self._room]


def _best_model(
    x: np.ndarray, layout: _Layout, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    is_hidden = (rng.random(x.shape) < _HIDDEN_SHARE) & ~np.isnan(x)
    shown = np.where(is_hidden, np.nan, x)

    def error(filled: np.ndarray) -> float:
        # Roots, so that quiet stretches count beside wild ones.
        return float(np.sqrt(np.abs(filled - x)[is_hidden]).sum())

    best = np.zeros(layout.order + 1), np.zeros(x.shape[1])
    least = error(_lines(shown[..., None])[..., 0])
    for has_curve in (False, True):
        filter_, curve = _fit_model(shown, layout, has_curve, rng)
        if (found := error(layout.complete(shown - curve, filter_) + curve)) < _CLEAR_GAIN * least:
            best, least = (filter_, curve), found
    return _fit_model(x, layout, True, rng) if best[1].any() else best


def _fit_model(
    x: np.ndarray, layout: _Layout, has_curve: bool, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Stochastic EM. Fitted to the gaps' means, the filter would take the series for smoother."""
    order, is_live = layout.order, layout.is_live
    filter_, shock = _RANDOM_WALK, 0.0
    curve = np.zeros(x.shape[1])
    if has_curve:
        curve = _lines(np.ma.masked_invalid(x).mean(0).filled(np.nan)[None, :, None])[0, :, 0]
    for _ in range(_ROUNDS):
        if has_curve:
            curve = curve + _mean(np.where(is_live, layout.complete(x - curve, filter_), np.nan), 0)
        drawn = layout.complete(x - curve, filter_, shock * rng.standard_normal(is_live.sum()))
        drawn -= _mean(x - curve, 1)[:, None]
        windows = sliding_window_view(drawn, order + 1, 1)[is_live[:, order:]]
        moments = windows.T @ windows
        moments = (moments + moments[::-1, ::-1]) / (2 * max(len(windows), 1))
        moments += (1e-9 * moments[0, 0] + 1e-30) * np.eye(order + 1)
        filter_ = np.r_[-np.linalg.solve(moments[:-1, :-1], moments[:-1, -1]), 1]
        shock = np.sqrt(filter_ @ moments @ filter_)
    return filter_, curve


def _lines(x: np.ndarray) -> np.ndarray:
    """(series, points, channels) by linear interpolation: flat at the ends, and 0 if empty."""
    padded = np.pad(x, ((0, 0), (0, 1), (0, 0)), constant_values=np.nan)
    return fastsde.linear_interpolation_coeffs(torch.from_numpy(padded)).numpy()[:, :-1]


def _mean(x: np.ndarray, axis: int) -> np.ndarray:
    return np.nansum(x, axis) / np.isfinite(x).sum(axis).clip(1)
