"""The growth rate of a small perturbation under shared noise, by Benettin's method."""

import dataclasses
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fastsde.diagnostics import bound as bounds
from fastsde.diagnostics.experiment import (
    Experiment,
    ToolOptions,
    experiment_on,
    standard_error,
    step_size,
)
from fastsde.diagnostics.plotting import axes_or_new
from fastsde.solver import grid
from fastsde.solver.sdeint import Times

_RECORDED_TIMES = 200
_FIRST_LENGTH = 64
# The share of the exponent by which halving the perturbation may change it.
_LINEAR = 0.01


@dataclasses.dataclass(frozen=True)
class LyapunovResult:
    """What `lyapunov_exponent` measured. Tensors are float64, on the CPU."""

    exponent: float
    stderr: float
    # None where no bound is known. The note says why, or what the bound rests on.
    bound: float | None
    bound_note: str
    lipschitz: float | None
    # The root mean square over time and channels. Additive noise counts as 0.
    sigma: float | None
    # From the end of the burn-in.
    times: Tensor = dataclasses.field(repr=False)
    # (times, paths): the logarithm of the factor that each perturbation has grown by.
    log_growth: Tensor = dataclasses.field(repr=False)

    def plot(self, ax: Any = None) -> Any:
        """Draws the estimate as the horizon grows, beside the bound. Returns the axes."""
        ax = axes_or_new(ax)
        times = self.times[1:]
        rates = self.log_growth[1:] / (times - self.times[0])[:, None]
        mean, margin = rates.mean(1), 2 * standard_error(rates)
        (line,) = ax.plot(times, mean, label=f"measured: {self.exponent:.3g} ± {self.stderr:.1g}")
        ax.fill_between(times, mean - margin, mean + margin, color=line.get_color(), alpha=0.2)
        if self.bound is not None:
            label = f"upper bound: {self.bound:.3g} (L = {self.lipschitz:.3g}, "
            label += rf"$\sigma$ = {self.sigma:.3g})"
            ax.axhline(self.bound, color=line.get_color(), linestyle="--", label=label)
            if self.bound > 100 * (scale := float(mean.abs().max())) > 0:
                ax.set_yscale("symlog", linthresh=scale)
        ax.axhline(0, color="grey", linewidth=0.8)
        ax.set(xlabel="t", ylabel="growth rate of a perturbation (stable below 0)")
        ax.legend()
        return ax


def lyapunov_exponent(
    sde: Any,
    y0: Tensor,
    ts: Times,
    *,
    dt: float | None = None,
    burn_in: float = 0.1,
    lipschitz: float | None = None,
    sigma: float | Sequence[float] | Tensor | None = None,
    samples: int | None = None,
    method: str | None = None,
    options: Mapping[str, Any] | None = None,
    names: Mapping[str, str] | None = None,
    noise_channels: int | None = None,
    backend: str = "auto",
    seed: int = 0,
) -> LyapunovResult:
    """The rate at which two nearby solutions with the same noise part, from ts[0] to ts[-1].

    `sde, y0, ts` are sdeint's, or a built-in model with the `coeffs, times` that it is called on.
    Options that are not listed here are sdeint's.

    Args:
        burn_in: The share of the steps left out while the perturbation finds its direction.
        lipschitz: The drift's Lipschitz constant in y. A built-in model's weights give one.
        sigma: The factor in g = sigma y, for the bound: one number, or one for each channel.
        samples: Paths for each row of y0. By default, enough for 256 in all.
        noise_channels: The number of Brownian motions, if the SDE has only g_prod to show it.
    """
    if not 0 <= burn_in < 1:
        raise ValueError(f"burn_in must be a share of the steps in [0, 1), not {burn_in!r}.")
    settings = ToolOptions(samples, method, options, names, noise_channels, backend, seed)
    with experiment_on(sde, y0, ts, settings) as experiment:
        experiment.plan()
        times = experiment.grid(step_size(sde, y0, dt)).times
        first, last = int(burn_in * (len(times) - 1)), len(times) - 1
        bound = bounds.find(experiment, times[first:], lipschitz, sigma)
        records = [_measure(experiment, times, first, rows) for rows in experiment.rounds()]
        marks = _marks(first, last)[: min(record.shape[1] for record in records)]
        if len(marks) < 2:
            raise ValueError(
                "The solution is NaN or infinite before the burn-in ends. "
                "Use a smaller dt or a shorter ts, or check f and g."
            )
        if marks[-1] < last:
            warnings.warn(
                f"The solution is NaN or infinite soon after t = {times[marks[-1]]:g}, "
                "so the exponent is measured up to there.",
                RuntimeWarning,
                stacklevel=2,
            )
            bound = bounds.find(experiment, times[first : marks[-1] + 1], lipschitz, sigma)

    log_growth, of_half, size_integrals = (
        torch.cat([part[: len(marks)] for part in parts], 1) for parts in zip(*records, strict=True)
    )
    times = times[marks].double().cpu()
    span = float(times[-1] - times[0])
    rates = log_growth[-1] / span
    limit, lipschitz, sigma = None, bound.lipschitz, None
    if lipschitz is not None:
        if bound.per_unit_of_state:
            lipschitz += bound.per_unit_of_state * float(size_integrals[-1].mean()) / span
        limit, sigma = lipschitz + bound.noise_term, math.sqrt(bound.variance)
    exponent, stderr = float(rates.mean()), float(standard_error(rates))
    with_half = float(of_half[-1].mean()) / span
    if abs(with_half - exponent) > _LINEAR * (abs(exponent) + 1 / span):
        warnings.warn(
            f"The exponent is {exponent:.3g}, but {with_half:.3g} with half the perturbation, so "
            "the SDE is not linear at that size and neither figure holds. Rescale the state so "
            "that its channels are of like size and stay near 1, or use float64.",
            RuntimeWarning,
            stacklevel=2,
        )
    return LyapunovResult(exponent, stderr, limit, bound.note, lipschitz, sigma, times, log_growth)


def _marks(first: int, last: int) -> list[int]:
    """The steps after which the growth so far is kept."""
    return [*range(first, last, math.ceil((last - first) / _RECORDED_TIMES)), last]


def _measure(experiment: Experiment, times: Tensor, first: int, rows: int) -> Tensor:
    """(3, marks reached, rows): the log growths since step `first`, and the integral of max |y|."""
    marks = torch.tensor(_marks(first, len(times) - 1), device="cpu")
    dts = times.double().diff().cpu()
    kept = [dts.new_zeros(3, 1, rows)]
    total = kept[0]
    for start, growth, sizes in _pieces(experiment, times):
        stop = start + len(sizes)
        gains = torch.stack([*growth.cpu(), sizes.cpu() * dts[start:stop, None]])[..., :rows]
        if stop > first:
            start, gains = max(start, first), gains[:, max(0, first - start) :]
            sums = total + gains.cumsum(1)
            kept.append(sums[:, marks[(marks > start) & (marks <= stop)] - start - 1])
            total = sums[:, -1:]
    return torch.cat(kept, 1)


def _pieces(experiment: Experiment, times: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """A piece's first step, and for each of its steps and rows the log growth and max |y|.

    The growth is given twice: of the perturbation, and as a check, of one half its size.
    The perturbation is rescaled between pieces. A piece is cut short where it would leave the
    range in which it is both far above rounding and small enough to be linear. Noise is counted by
    step, so where the cuts fall changes nothing. It ends early if the solution is not finite.
    """
    steps = grid.through(times, times.device)
    states = experiment.first_states()
    # A state that passes through 0 is still rounded at the size of the terms that make it.
    smallest_scale = min(1.0, float(states[0].abs().max())) or 1.0
    directions = _random_directions(experiment, states)
    start, length = 0, _FIRST_LENGTH
    while start < steps.steps:
        length = min(length, experiment.piece_length, steps.steps - start)
        solver = experiment.solver(steps.piece(start, start + length))
        if solver.rounding > torch.finfo(torch.float32).eps:
            raise TypeError(
                f"An SDE that is not fused cannot resolve a small perturbation in "
                f"{experiment.y0.dtype}. Convert it and y0 to float32."
            )
        size = math.sqrt(solver.rounding) * states[0].abs().amax(1).clamp(min=smallest_scale)
        before = experiment.snapshot()
        nearby, nearby_finals = solver(_moved(states, directions, size))
        before.restore()
        halfway, _ = solver(_moved(states, directions, size / 2))
        before.restore()
        clean, finals = solver(states)

        sizes = clean.abs().amax(2)
        scales = sizes.clamp(min=smallest_scale)
        differences = (torch.stack([nearby, halfway]) - clean) / scales[..., None]
        both = torch.linalg.vector_norm(differences, dim=3)
        gaps = both[0]
        # 1 at the edge of the range: a factor of 1,350 either way in float64, and 24 in float32.
        strays = (gaps / gaps[0]).log().abs().amax(1) / (-0.2 * math.log(solver.rounding))
        in_range = int((strays[1:] <= 1).cumprod(0).sum())
        if in_range < length and length > 1:
            before.restore()
            length = max(1, in_range * 3 // 4)
            continue
        if not gaps.isfinite().all():
            return
        growth = (both[:, 1:] / both[:, :-1] * (scales[1:] / scales[:-1])).log()
        yield start, growth, sizes[:-1]

        directions = [
            _scaled(_scaled(moved - final, 1 / scales[-1]), 1 / gaps[-1])
            for moved, final in zip(nearby_finals, finals, strict=True)
        ]
        # Two solutions that have merged exactly have grown by log 0, and need a new direction.
        if (merged := gaps[-1] == 0).any():
            for direction, fresh in zip(
                directions, _random_directions(experiment, states), strict=True
            ):
                direction[merged] = fresh[merged]
        states, start = finals, start + length
        length = math.ceil(length * min(4, 0.75 / (float(strays.max()) + 1e-9))) or 1


def _random_directions(experiment: Experiment, states: list[Tensor]) -> list[Tensor]:
    unit = torch.nn.functional.normalize(torch.randn_like(states[0]), dim=1)
    roles = ("y", *experiment.scheme.extra_state)
    return [
        unit.clone() if role == "y" else torch.zeros_like(state)
        for role, state in zip(roles, states, strict=True)
    ]


def _moved(states: list[Tensor], directions: list[Tensor], size: Tensor) -> list[Tensor]:
    return [state + _scaled(d, size) for state, d in zip(states, directions, strict=True)]


def _scaled(rows: Tensor, factors: Tensor) -> Tensor:
    return rows * factors.reshape(-1, *[1] * (rows.dim() - 1))
