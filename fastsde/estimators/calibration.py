"""Makes the spread of sample paths agree with errors on data that training did not see."""

from typing import NamedTuple

import numpy as np
from scipy import stats

_LEVELS = np.linspace(0, 1, 1001)
# A factor moves halfway from 1 to its own estimate with this many errors.
_PRIOR_COUNT = 20
# Errors that must lie beyond a level for it to be read from them.
_TAIL_COUNT = 5
_TAIL = stats.t(df=3)


class Calibration(NamedTuple):
    # (steps, channels): how errors there compare with all errors.
    factors: np.ndarray
    # The quantiles at _LEVELS of all errors, each divided by its factor.
    sizes: np.ndarray
    # How many values were predicted. Overlapping windows predict each one many times.
    values: int
    is_held_out: bool

    @staticmethod
    def fit(
        errors: np.ndarray, step: np.ndarray, steps: int, values: int, is_held_out: bool
    ) -> "Calibration":
        """`errors` (forecasts, channels), with NaN, are in standard deviations of the paths."""
        sizes = np.abs(errors)
        seen = ~np.isnan(sizes)
        # Means of roots, since a few errors are often far larger than the rest.
        roots = np.sqrt(np.nan_to_num(sizes)) + 1e-6 * seen
        roots /= roots.sum() / seen.sum()
        by_channel = (roots.sum(0) + _PRIOR_COUNT) / (seen.sum(0) + _PRIOR_COUNT)
        totals = np.bincount(step, (roots / by_channel).sum(1), steps)
        by_step = (totals + _PRIOR_COUNT) / (np.bincount(step, seen.sum(1), steps) + _PRIOR_COUNT)
        factors = np.outer(by_step, by_channel) ** 2
        quantiles = np.quantile((sizes / factors[step])[seen], _LEVELS)
        return Calibration(factors, quantiles, values, is_held_out)

    def quantiles(self, alpha: np.ndarray, step: np.ndarray) -> np.ndarray:
        """(forecasts, channels, alpha), in the paths' standard deviations from their mean."""
        coverage = np.abs(2 * alpha - 1)
        # Few errors say little about their tail. A heavy one takes over where they run out.
        known = np.minimum(coverage, np.clip(1 - _TAIL_COUNT / self.values, 0.5, _LEVELS[-2]))
        size = np.interp(known * (1 + 1 / self.values), _LEVELS, self.sizes)
        growth = _TAIL.ppf((1 + coverage) / 2) / np.maximum(_TAIL.ppf((1 + known) / 2), 1e-12)
        return self.factors[step][..., None] * (np.sign(alpha - 0.5) * size * growth)
