"""Makes the spread of sample paths agree with errors on data that training did not see."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

LEVELS = np.linspace(0, 1, 1001)
# The variance that one normal error leaves in the logarithm of a factor.
_FACTOR_NOISE = 0.72
# Errors that must lie beyond a level for it to be read from them.
_TAIL_COUNT = 5
# With this many independent errors, half of a proven correction is used.
_HALF_TRUSTED = 30
_TAIL = stats.t(df=3)

# Ways to group forecasts. Each is the group of every forecast, and how many groups there are.
Groupings = Sequence[tuple[np.ndarray, int]]


class Calibration(NamedTuple):
    # For each grouping, how the errors in each group compare with all errors.
    factors: list[np.ndarray]
    # The quantiles at LEVELS of all errors, each divided by its factors.
    sizes: np.ndarray
    # How many values were predicted. Overlapping windows predict each one many times.
    values: int
    is_held_out: bool = True

    @staticmethod
    def fit(errors: np.ndarray, groupings: Groupings, values: int, cases: float) -> "Calibration":
        """`errors` have NaN where there is no answer, and are worth `cases` independent ones."""
        seen = ~np.isnan(errors)
        sizes, factors = np.abs(errors[seen]), []
        for groups, count in groupings:
            groups = np.broadcast_to(groups, errors.shape)[seen]
            # Means of roots, since a few errors are often far larger than the rest.
            roots, counts = np.sqrt(sizes) + 1e-6, np.bincount(groups, minlength=count)
            totals = np.bincount(groups, roots / roots.mean(), count)
            logs = 2 * np.log((totals + 0.1) / (counts + 0.1))
            # Groups differ only as far as chance does not explain it.
            chance = _FACTOR_NOISE * len(sizes) / cases / counts.clip(1)
            real = max(0, np.average(logs**2 - chance, weights=counts))
            factors.append(np.exp(logs * real / (real + chance)))
            sizes = sizes / factors[-1][groups]
        return Calibration(factors, np.quantile(sizes, LEVELS), values)

    def quantiles(self, alpha: np.ndarray, groupings: Groupings) -> np.ndarray:
        """For each forecast and then each alpha, the distance from the mean in the errors' unit."""
        if not self.is_held_out:
            warnings.warn(
                "No data was held out when this model was saved, so its intervals come from "
                "training errors and may be too narrow. Fit it again.",
                stacklevel=3,
            )
        coverage = np.abs(2 * alpha - 1)
        # Few errors say little about their tail. A heavy one takes over where they run out.
        known = np.minimum(coverage, np.clip(1 - _TAIL_COUNT / self.values, 0.5, LEVELS[-2]))
        size = np.interp(known * (1 + 1 / self.values), LEVELS, self.sizes)
        growth = _TAIL.ppf((1 + coverage) / 2) / np.maximum(_TAIL.ppf((1 + known) / 2), 1e-12)
        quantiles = np.sign(alpha - 0.5) * size * growth
        for factors, (groups, _) in zip(self.factors, groupings, strict=False):
            quantiles = quantiles * factors[groups][..., None]
        return quantiles


def earned_share(errors: np.ndarray, corrections: np.ndarray, clusters: np.ndarray) -> float:
    """How much of `corrections` held-out `errors` bear out: 0 unless the gain is beyond chance.

    Errors in different `clusters` count as independent.
    """
    clusters = np.unique(clusters, return_inverse=True)[1]
    size = np.square(corrections).sum()
    if not size > 0 or clusters.max() < 2:
        return 0.0
    slope = (errors * corrections).sum() / size
    scatter = np.bincount(clusters, (errors - slope * corrections) * corrections)
    chance = stats.t.ppf(0.975, clusters.max()) * np.linalg.norm(scatter) / size
    if slope <= chance:
        return 0.0
    # The same errors chose when to stop training, so a few of them flatter the network.
    trust = 1 / (1 + (_HALF_TRUSTED / len(scatter)) ** 2)
    return float(trust * min(1, slope - chance**2 / slope))
