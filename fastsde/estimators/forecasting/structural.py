"""Forecasts each series from its own past, as a level, a trend and seasons that drift, plus noise.

Each part is a linear SDE, so their sum is a Gaussian process. Models differ in the parts'
variances, and in whether they read the values or their logarithms. A forecast averages them, by
how well each has predicted that series so far. So it takes its scale from that series alone.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from fastsde.estimators.common.readings import Readings
from fastsde.estimators.forecasting.seasons import likely_seasons

# In steps: the least and the most that is read back, and the age at which an error counts half.
_LEAST_REACH, _MOST_REACH, _HALF_LIFE = 256, 1500, 24
# Times are rounded to this many ticks in a step.
_TICKS = 32
# The mean and spread of each variance's log10: the noise's, and then as in `_variograms`.
_PRIOR = [(0, 1), (-0.7, 1), (-2.7, 1), (-2.3, 1), (-1.5, 1), (-1.5, 1)]
_SEASON_PRIOR = [(0, 1.3), (-0.7, 1.3), (-1, 1.3), (-0.7, 1), (-1, 1), (-1.5, 1.3)]
# Counts of readings.
_FEWEST, _SHORT, _LONG = 4, 160, 512
_DRAWS = stats.norm.ppf(stats.qmc.Sobol(18, seed=0).random(128))
_MOST_SEASONS, _CLIMBS = 2, 10
# No model is the truth, so the evidence counts only this much.
_TEMPER = 0.5
_NUMBERS_AT_ONCE = 2**21

# Ticks (readings,), and the values (readings, series) of all that were read at just those.
Group = tuple[np.ndarray, np.ndarray]


class Structural(NamedTuple):
    # In steps.
    seasons: list[float]
    # (models, parts), as log10.
    variances: Tensor
    # (channels,): what standardising made of 0, and this forecast's share in the final one.
    zero: np.ndarray
    weight: np.ndarray

    @property
    def reach(self) -> int:
        return int(np.clip(8 * max(self.seasons, default=0), _LEAST_REACH, _MOST_REACH))

    @staticmethod
    def fit(readings: Readings, zero: np.ndarray) -> "Structural":
        """Finds the seasons, and keeps the models that suit a sample of the series."""
        rng, model = np.random.default_rng(0), Structural([], torch.empty(0), zero, 0 * zero + 0.5)
        lasts = np.unique(readings.last)
        seen = np.add.reduceat(readings.seen, np.unique(readings.first), dtype=int)
        cells = [(lasts[series], channel) for series, channel in rng.permutation(np.argwhere(seen))]

        def sample(reach: int) -> list[Group]:
            return _grouped([model._past(readings, *cell, reach)[1:] for cell in cells[:32]])

        for _ in range(_MOST_SEASONS):
            gains = {}
            for season, odds in likely_seasons(_on_grid(sample(_MOST_REACH)), model.seasons):
                richer = model._replace(seasons=[*model.seasons, season])
                groups, count = sample(richer.reach), 16 if richer.reach < _LONG else 6
                new, old = (one._drawn(count)._evidence(groups) for one in (richer, model))
                # Each series may have the season or not, and long seasons see more readings.
                gain = np.logaddexp(0, (new.logsumexp(0) - old.logsumexp(0)).numpy()) - np.log(2)
                gains[season] = (gain.sum() + odds) / min(richer.reach, readings.time.max())
            if max(gains.values(), default=0) <= 0:
                break
            # A long season can stand in for a far shorter one, which then goes first.
            best = max(gains, key=gains.__getitem__)
            shorter = [p for p in gains if 3 * p < best and gains[p] > 0.7 * gains[best]]
            model.seasons.append(max(shorter, key=gains.__getitem__, default=best))
        return model._fitted(sample(model.reach))

    def forecast(self, readings: Readings, origins: np.ndarray, lead: np.ndarray) -> np.ndarray:
        """Means, standard deviations and counts of readings: (3, forecasts, channels).

        Each is `lead` steps after the row `origins`, and NaN after too few readings.
        """
        found = np.full((3, len(lead), len(self.zero)), np.nan)
        # Forecasts from one stretch share their work, and so do series with the same times.
        stretch, jobs = self.stretches(readings, origins), defaultdict(list)
        for part in np.split(np.arange(len(lead)), np.flatnonzero(np.diff(stretch)) + 1):
            for channel in range(len(self.zero)):
                rows, ticks, values = self._past(readings, origins[part].max(), channel, self.reach)
                counts = np.searchsorted(rows, origins[part], "right")
                if len(asked := part[is_enough := counts >= _FEWEST]):
                    times = readings.time[origins[asked]] + lead[asked] - readings.time[rows[0]]
                    key = tuple(x.tobytes() for x in (ticks, counts[is_enough], _ticks(times)))
                    jobs[key].append((asked, channel, values))
        for key, job in jobs.items():
            asked, channels, values = map(np.array, zip(*job, strict=True))
            ticks, counts, targets = (np.frombuffer(x, np.int64) for x in key)
            mean, spread = self._averaged((ticks, values.T), counts, targets)
            found[:, asked.T, channels] = np.broadcast_arrays(mean, spread, counts[:, None])
        found[0] += self.zero
        return found

    def stretches(self, readings: Readings, rows: np.ndarray) -> np.ndarray:
        """A number that is the same for nearby rows of a series."""
        to_go = readings.time[readings.last[rows]] - readings.time[rows]
        return readings.last[rows] + len(readings) * (4 * to_go // self.reach)

    def _past(
        self, readings: Readings, last: np.ndarray, channel: int, reach: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows, ticks and values that are read up to the row `last`."""
        rows = np.arange(readings.row_at(last, -reach) + 1, last + 1)
        rows = rows[readings.seen[rows, channel]][-reach:]
        values = readings.values[rows, channel] - self.zero[channel]
        return rows, _ticks(readings.time[rows] - readings.time[rows[:1]]), values

    def _prior(self) -> Tensor:
        return torch.tensor(np.transpose(_PRIOR + _SEASON_PRIOR * len(self.seasons)))

    def _drawn(self, count: int) -> "Structural":
        mean, spread = self._prior()
        return self._replace(variances=mean + spread * torch.tensor(_DRAWS[:count, : len(mean)]))

    @torch.enable_grad()
    def _fitted(self, groups: list[Group]) -> "Structural":
        """The best of some draws, and of the steps by which the very best climb their evidence."""
        # Long series are dearer and leave less doubt. On short ones, climbing would overfit.
        longest = max((len(ticks) for ticks, _ in groups), default=0)
        count, climbs = 128 if longest < _LONG else 32, _CLIMBS if longest > _SHORT else 0
        pool, (mean, spread) = self._drawn(count).variances, self._prior()
        evidence = self._replace(variances=pool)._evidence(groups)
        climbers = _best(pool, evidence, count // 32).requires_grad_()
        optimiser = torch.optim.Rprop([climbers], 0.4, step_sizes=(0.05, 0.8))
        for _ in range(climbs):
            found = self._replace(variances=climbers)._evidence(groups)
            pool = torch.cat([pool, climbers.detach()])
            evidence = torch.cat([evidence, found.detach()])
            optimiser.zero_grad()
            (((climbers - mean) / spread).square().sum() / 2 - found.logsumexp(0).sum()).backward()
            optimiser.step()
        return self._replace(variances=_best(pool, evidence, count // 4))

    def _evidence(self, groups: list[Group]) -> Tensor:
        """(models, series): log-likelihoods."""
        found = [self.variances[:, :0]]
        for group in groups:
            fits = self._fits(group, np.array([len(group[0])]), group[0][:1])
            found.append(torch.cat([fit[0] for fit in fits])[:, 0].logsumexp(1))
        return torch.cat(found, 1)

    def _averaged(self, group: Group, counts: np.ndarray, targets: np.ndarray) -> list[np.ndarray]:
        fits = zip(*self._fits(group, counts, targets), strict=True)
        evidence, means, variances = (
            torch.cat(part).transpose(1, 2).flatten(0, 1) for part in fits
        )
        weights = (_TEMPER * evidence).softmax(0)
        mean = (weights * means).sum(0)
        spread = (weights * (variances + (means - mean) ** 2)).sum(0).sqrt()
        return [mean.numpy(), spread.numpy()]

    def _fits(
        self, group: Group, counts: Any, targets: Any
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """The evidence of the first `counts` readings, and the mean and variance at `targets`.

        Each is (some models, forecasts, values or logarithms, series). A Cholesky factor turns
        readings into one-step errors in order, so that one factor serves all the counts.
        """
        counts, count = map(torch.tensor, np.unique(counts, return_inverse=True))
        targets, target = map(torch.tensor, np.unique(targets, return_inverse=True))
        ticks, values = torch.tensor(group[0][1:]), torch.tensor(group[1])
        is_positive = (values > 1e-9 * values.abs().amax(0)).all(0)
        logs = torch.where(is_positive, values, 1).log()
        y = torch.cat([values, logs], 1)
        age = counts[:, None] - 2 - torch.arange(len(ticks))
        is_read, degrees = (age >= 0).double(), (counts[:, None] - 1).double()
        recency = is_read * 0.5 ** (age.clamp(min=0).double() / _HALF_LIFE)
        recency /= recency.sum(1, keepdim=True).clamp(min=1)
        stretching = is_read @ logs[1:] + torch.where(is_positive, 0, torch.inf)
        table = _variograms(int(max(group[0][-1], targets[-1])), self.seasons)
        lags = [(x, (ticks[:, None] - x).abs()) for x in (ticks, targets)]
        size = (len(ticks) + len(counts) * y.shape[1]) * (len(ticks) + len(targets))
        for variances in (10**self.variances).split(1 + _NUMBERS_AT_ONCE // size):
            # All is measured from the first reading, whose noise is therefore in every other.
            noise, apart = variances[:, :1, None], variances[:, 1:] @ table
            within, ahead = (
                apart.index_select(1, lag.flatten())
                .view(len(apart), *lag.shape)
                .neg_()
                .add_(apart[:, ticks, None] + noise)
                .add_(apart[:, None, x])
                for x, lag in lags
            )
            within.diagonal(0, 1, 2).add_(noise[:, 0] + 1e-10 * apart[:, ticks])
            root = torch.linalg.cholesky(within)
            errors = torch.linalg.solve_triangular(root, y[1:] - y[0], upper=False)
            gains = torch.linalg.solve_triangular(root, ahead, upper=False)
            scale = (is_read @ errors**2 / degrees.clamp(min=1)).clamp(min=1e-200)
            log_roots = root.diagonal(0, 1, 2).log()[..., None]
            evidence = -is_read @ log_roots - degrees / 2 * scale.log()
            evidence[..., len(is_positive) :] -= stretching
            mean = y[0] + torch.einsum("mrs,cr,mrt->mcts", errors, is_read, gains)[:, count, target]
            left = 2 * (apart[:, None, targets] + noise) - is_read @ gains**2
            variance = left[:, count, target, None].clamp(min=0) * (recency @ errors**2)[:, count]
            evidence, mean, variance = (
                x.unflatten(-1, (2, -1)) for x in (evidence[:, count], mean, variance)
            )
            mean[:, :, 1] = mean[:, :, 1].minimum(logs.amax(0) + 5).exp()
            variance[:, :, 1] *= mean[:, :, 1] ** 2
            yield evidence, mean, variance


def _variograms(most_ticks: int, seasons: list[float]) -> Tensor:
    """(parts, ticks): half the variance of each part's change over that time."""
    lag = np.arange(most_ticks + 1) / _TICKS
    # A random walk, a straight line, a slope that fades, and two pulls back to the level.
    parts = [lag / 2, lag**2 / 2, 300 * (lag / 10 + np.expm1(-lag / 10))]
    parts += [-np.expm1(-lag / 2), -np.expm1(-lag / 12)]
    for season in seasons:
        phase, cycles = np.sin(np.pi * lag / season) ** 2, lag / season
        smooth, finer, sharp = (np.exp(-2 * phase * (season / np.pi) ** k) for k in (0, 1, 2))
        # Three fixed shapes, two that change slowly, and a cycle that loses its phase.
        parts += [1 - smooth, 1 - finer, 1 - sharp]
        parts += [1 - shape * np.exp(-cycles / 20) for shape in (smooth, sharp)]
        parts += [1 - (1 - 2 * phase) * np.exp(-cycles / 2)]
    return torch.tensor(np.array(parts))


def _best(variances: Tensor, evidence: Tensor, count: int) -> Tensor:
    votes = (_TEMPER * evidence).log_softmax(0).logsumexp(1)
    return variances[votes.argsort(descending=True, stable=True)[:count]]


def _grouped(series: list[tuple[np.ndarray, ...]]) -> list[Group]:
    """Those that vary, and fewer groups if they are long."""
    groups = defaultdict(list)
    for ticks, values in series:
        if len(values) >= _FEWEST and np.ptp(values):
            groups[ticks.tobytes()].append(values)
    found = [(np.frombuffer(key, np.int64), np.transpose(group)) for key, group in groups.items()]
    work = np.cumsum([len(ticks) ** 3 for ticks, _ in found])
    return found[: max(3, int(np.searchsorted(work, 2**27)))]


def _on_grid(groups: list[Group]) -> list[np.ndarray]:
    return [
        np.interp(np.arange(0, ticks[-1] + 1, _TICKS), ticks, series)
        for ticks, values in groups
        for series in values.T
    ]


def _ticks(steps: np.ndarray) -> np.ndarray:
    return np.rint(steps * _TICKS).astype(np.int64)
