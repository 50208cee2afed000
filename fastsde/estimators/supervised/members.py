"""The SDEs of the ensemble. Their weights are drawn to suit the data, and never trained.

    dz = (tanh(A X(t + lags) + b + c z) - leak z) pace(t) dt + sigma z dW

Each unit of z counts how often one pattern shows in the path X, in all of a series, in a part
of it, or lately.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import fastsde

# When a unit listens: throughout, around one moment of the series, or with a fading memory.
WHOLE, PART, RECENT = range(3)
# A series' length is divided among this many overlapping stretches.
_STRETCHES = 8
_MOST_CHANNELS, _MOST_MIXED = 48, 9
_QUANTILE_SAMPLE = 512
_FEEDBACK, _NOISE = 0.25, 0.2
# Feedback grows with the gain up to here. More would blur the sharpest units.
_SOFT = 8
# A steeper unit would answer to the rounding of float32.
_STEEPEST = 3e4


class View(NamedTuple):
    """What a member reads, and how its weights are drawn."""

    # A key of the paths that the ensemble prepares.
    source: str
    taps: int
    # Whether a unit's weights sum to zero, which makes it blind to the level.
    is_centred: bool
    # The range of the tanh's slope, for an input whose spread is 1.
    gains: tuple[float, float]
    # For WHOLE, PART and RECENT: how many units, and their weight in the readout before it learns.
    units: tuple[int, int, int]
    priors: tuple[float, float, float]


VIEWS = {
    "values": View("values", 1, False, (0.5, 8), (256, 256, 512), (0.1, 0.1, 0.1)),
    "shapes": View("moving", 9, True, (8, 1000), (1536, 1024, 0), (1, 1, 0)),
    "slopes": View("slopes", 9, True, (8, 1000), (768, 512, 0), (1, 1, 0)),
    "levels": View("moving", 9, False, (8, 1000), (512, 512, 0), (1, 1, 0)),
    "presence": View("presence", 1, False, (0.5, 4), (128, 128, 256), (0.1, 0.1, 0.1)),
    "readings": View("readings", 3, False, (0.5, 30), (768, 512, 0), (1, 1, 0)),
    "facts": View("facts", 1, False, (0.3, 3), (256, 0, 0), (0.3, 0, 0)),
}


class Member(nn.Module):
    """One SDE, which reads one view of the series at lags `spacing` points apart."""

    channels: Tensor
    weight: Tensor
    bias: Tensor
    feedback: Tensor
    leak: Tensor
    paces: Tensor
    sigma: Tensor

    def __init__(self, view: str, spacing: int, seed: int, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.view, self.spacing, self.seed = view, spacing, seed
        for name, value in weights.items():
            self.register_buffer(name, value)

    @staticmethod
    def draw(
        view: str,
        spacing: int,
        listening: np.ndarray,
        paths: dict[str, Tensor],
        ends: Tensor,
        rng: np.random.Generator,
    ) -> "Member":
        """A unit for each of `listening`, with its threshold at a quantile of these series."""
        source, taps, is_centred, gains, *_ = VIEWS[view]
        width = len(listening)
        channels = rng.permutation(paths[source].shape[2])[:_MOST_CHANNELS]
        member = Member(
            view, spacing, int(rng.integers(2**32)), {"channels": torch.tensor(channels)}
        )

        weight = rng.standard_normal((taps, len(channels), width))
        weight -= weight.mean(0) * is_centred
        mixed = _log_uniform(rng, 1, min(len(channels), _MOST_MIXED) + 1, width).astype(int)
        weight *= rng.random(weight.shape[1:]).argsort(0) < mixed
        weight = weight.reshape(-1, width)

        ends = _ends(source, paths, ends)
        lagged, is_live = member._lagged(paths, ends)
        cells = is_live.nonzero()[rng.integers(int(is_live.sum()), size=_QUANTILE_SAMPLE)]
        seen = np.sort(weight.T @ lagged[cells[:, 0], cells[:, 1]].double().numpy().T)
        # The quartiles, since a few large swings would hide the detail of all other series.
        quartiles = seen[:, 3 * _QUANTILE_SAMPLE // 4] - seen[:, _QUANTILE_SAMPLE // 4]
        spread = np.where(quartiles > 1e-5, quartiles, seen.std(1) + 1e-2)
        gain = _log_uniform(rng, *gains, width)
        slope = np.minimum(gain / spread, _STEEPEST)
        threshold = seen[np.arange(width), rng.integers(_QUANTILE_SAMPLE, size=width)]

        distances = np.linspace(0, 1, _STRETCHES)[:, None] - rng.random(width)
        around = np.exp(-0.5 * (distances / _log_uniform(rng, 0.05, 0.3, width)) ** 2)
        fading = _log_uniform(rng, 1 / float(ends.max()), 1, width)
        paces = np.r_[np.choose(listening, [1, around, 0]), [fading * (listening == RECENT)]]
        weights = {
            "weight": weight * slope,
            "bias": rng.standard_normal(width) / 2 - threshold * slope,
            "feedback": -_FEEDBACK * np.minimum(gain, _SOFT) * rng.random(width),
            "leak": listening == RECENT,
            "paces": paces,
            "sigma": _NOISE * rng.uniform(-1, 1, width),
        }
        for name, value in weights.items():
            member.register_buffer(name, torch.tensor(value, dtype=torch.float32))
        return member

    def forward(self, paths: dict[str, Tensor], ends: Tensor) -> Tensor:
        """The state at each series' end: (series, units)."""
        return self.solve(paths, ends, path=0, every_step=False)[-1]

    def solve(self, paths: dict[str, Tensor], ends: Tensor, path: int, every_step: bool) -> Tensor:
        """States (times, series, units), along Brownian path number `path`."""
        ends = _ends(VIEWS[self.view].source, paths, ends)
        lagged, is_live = (part.to(self.weight.device) for part in self._lagged(paths, ends))
        sde = _Driven(self, lagged, is_live)
        y0 = lagged.new_zeros(len(ends), len(self.bias))
        ts = sde.times if every_step else sde.times[[0, -1]]
        bm = _OneBrownian(np.random.default_rng([self.seed, path]), len(lagged), y0)
        z: Any = fastsde.sdeint(sde, y0, ts, bm=bm, method="euler", dt=1.0)
        return z

    def _lagged(self, paths: dict[str, Tensor], ends: Tensor) -> tuple[Tensor, Tensor]:
        """What each step reads (steps, series, lags * channels), and which series still last."""
        source, taps, is_centred, *_ = VIEWS[self.view]
        x = paths[source][..., self.channels.cpu()].transpose(0, 1)
        # Widely spaced lags change slowly, so they need fewer steps.
        points = torch.arange(0, len(x), max(1, self.spacing // 4))
        reach = self.spacing // 2
        if reach and not is_centred:
            padded = torch.cat([x[:1].expand(reach + 1, -1, -1), x, x[-1:].expand(reach, -1, -1)])
            totals = padded.double().cumsum(0)
            x = ((totals[2 * reach + 1 :] - totals[: len(x)]) / (2 * reach + 1)).float()
            # The mean goes on changing after a series' end, if the batch has a longer one.
            x = x[torch.minimum(torch.arange(len(x))[:, None], ends - 1), torch.arange(len(ends))]
        lags = self.spacing * (torch.arange(taps) - taps // 2)
        lagged = x[(points[:, None] + lags).clamp(0, len(x) - 1)]
        return lagged.transpose(1, 2).flatten(2), points[:, None] < ends


class _Driven:
    """A member with one batch's paths. One unit of time is one step."""

    noise_type, sde_type = "scalar", "ito"

    def __init__(self, member: Member, lagged: Tensor, is_live: Tensor) -> None:
        self.weight, self.bias, self.feedback = member.weight, member.bias, member.feedback
        self.leak, self.paces, self.sigma = member.leak, member.paces, member.sigma
        self.lagged = lagged
        self.times = torch.arange(len(lagged) + 1).to(lagged)
        live, steps = is_live[..., None].to(lagged), is_live.sum(0)[:, None]
        place = (self.times[:-1, None, None] + 0.5) / steps * (_STRETCHES - 1)
        stretches = (1 - (place - torch.arange(_STRETCHES).to(lagged)).abs()).clamp(min=0)
        # All are 0 after a series' end, which keeps its state as it was.
        self.clocks = torch.cat([stretches / steps, torch.ones_like(live)], -1) * live
        self.volatility = live / steps.sqrt().to(lagged)

    def f(self, t: Tensor, z: Tensor) -> Tensor:
        step = torch.searchsorted(self.times, t)
        drive = torch.tanh(self.lagged[step] @ self.weight + self.bias + self.feedback * z)
        return (drive - self.leak * z) * (self.clocks[step] @ self.paces)

    def g(self, t: Tensor, z: Tensor) -> Tensor:
        step = torch.searchsorted(self.times, t)
        return (self.sigma * z * self.volatility[step])[..., None]


class _OneBrownian:
    """One path for all rows and for any number of steps, so that batches do not matter."""

    levy_area_approximation = "none"

    def __init__(self, rng: np.random.Generator, steps: int, y0: Tensor) -> None:
        self.shape = len(y0), 1
        draws = torch.from_numpy(rng.standard_normal(steps)).to(y0)
        self._increments = draws[:, None, None].expand(steps, *self.shape)

    def __call__(self, t0: Tensor, t1: Tensor) -> Tensor:
        return self._increments[int(t0)]


def _ends(source: str, paths: dict[str, Tensor], on_grid: Tensor) -> Tensor:
    """Along its own readings, a series takes one step for each of them."""
    return paths["counts"] if source == "readings" else on_grid


def _log_uniform(rng: np.random.Generator, low: float, high: float, size: int) -> np.ndarray:
    return np.exp(rng.uniform(math.log(low), math.log(high), size))
