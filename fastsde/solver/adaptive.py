"""Adaptive steps, under torchsde's error norm and step-size controller.

Each attempt takes one whole step and two halves, and the halves are kept if the two agree. Where
that search keeps no tape, a second solve over the accepted halves gives the gradients.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastsde import brownian
from fastsde.brownian.seeding import random_seed
from fastsde.solver import grid
from fastsde.solver.noise import Noise
from fastsde.solver.problem import Control, Problem
from fastsde.solver.reporting import warn

_SMALLEST = 1e-7
_SAFETY, _LEAST_FACTOR, _GREATEST_FACTOR = 0.9, 0.2, 1.4


class AdaptiveNoise(Noise):
    """Keeps the increments that were accepted, since a bm need not give the same again."""

    def __init__(self, problem: Problem, channels: int) -> None:
        bm, y0, ts = problem.bm, problem.y0, problem.grid.on_host.times
        if bm is None and len(ts) > 1:
            bm = brownian.seeded(
                int(random_seed(y0.device) if problem.seed is None else problem.seed),
                float(ts[0]),
                float(ts[-1]),
                (len(y0), channels),
                problem.dtype,
                y0.device,
                levy_area_approximation="space-time" if problem.scheme.needs_dU else "none",
            )
        super().__init__(problem, True, bm)
        self._ask = brownian.asker(self.bm, problem.scheme.needs_dU, ts.dtype)
        self.latest: dict[tuple[float, float], tuple[Tensor, ...]] = {}
        self.kept: dict[tuple[float, float], tuple[Tensor, ...]] = {}

    def ask(self, t0: Any, t1: Any) -> tuple[Tensor, ...]:
        key = (float(t0), float(t1))
        if key not in self.kept:
            self.latest[key] = tuple(part.expand(self.bm.shape) for part in self._ask(t0, t1))
        return self.kept.get(key) or self.latest[key]

    def tables(self, steps: grid.Grid) -> list[Tensor]:
        parts = itertools.starmap(self.ask, itertools.pairwise(steps.on_host.times.tolist()))
        tables = [torch.stack(kind) for kind in zip(*parts, strict=True)]
        if steps.steps > 2:
            self.latest.clear()
        return tables


def solve(
    stepper: Any, problem: Problem, noise: AdaptiveNoise, states: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    if problem.method == "euler" and problem.equation.noise_type != "additive":
        warn("With adaptive steps and non-additive noise, euler may converge to a wrong solution.")
    ts = problem.grid.on_host.times.numpy()
    has_two_passes = torch.is_grad_enabled() and stepper.prefers_two_passes
    with torch.set_grad_enabled(torch.is_grad_enabled() and not has_two_passes):
        keeps_noise = has_two_passes and not problem.save_memory
        times, ends, ys, finals = _search(stepper, problem, noise, states, keeps_noise)
    # The accepted step that each output falls in, and the ends of those steps.
    after = np.searchsorted(times[ends], ts[1:])
    marks = np.unique(np.concatenate([[0], after - 1, after]))
    # A stepper that met an obstacle in the search has kept its graph after all.
    if has_two_passes and stepper.prefers_two_passes:
        counted = stepper.steps_taken
        known, finals = stepper.advance(
            grid.marked(times, ends[marks[1:]], problem.grid), states, noise
        )
        stepper.steps_taken = counted
    else:
        known = torch.stack([ys[mark] for mark in marks])
    t0, t1 = times[ends[after - 1]], times[ends[after]]
    weights = [(t1 - ts[1:]) / (t1 - t0), (ts[1:] - t0) / (t1 - t0)]
    earlier, later = (
        torch.from_numpy(weight).to(known.device, known.dtype)[:, None, None]
        * known[torch.from_numpy(np.searchsorted(marks, end)).to(known.device)]
        for weight, end in zip(weights, (after - 1, after), strict=True)
    )
    return torch.cat([known[:1], earlier + later]), finals


def _search(
    stepper: Any,
    problem: Problem,
    noise: AdaptiveNoise,
    states: Sequence[Tensor],
    keeps_noise: bool,
) -> tuple[np.ndarray, np.ndarray, dict[int, Tensor], list[Tensor]]:
    """The times of all accepted halves; the positions of whole steps' ends among them; y at those
    ends that are next to an output; and the final states.
    """
    assert problem.control is not None
    ts, controller = problem.grid.on_host.times.numpy(), _Controller(problem.control)
    times, ends, ys, outputs_passed = [ts[0]], [0], {0: states[0]}, 1

    def take(*points: np.floating) -> list[Tensor]:
        steps = grid.marked(np.array(points), (), problem.grid)._replace(first_step=len(times) - 1)
        return stepper.advance(steps, states, noise)[1]

    while (t := times[-1]) < ts[-1]:
        end = min(t + ts.dtype.type(controller.step_size), ts[-1])
        if end == t:
            raise grid.cannot_advance(t, controller.step_size)
        grid.check_step_count(len(times))
        noise.latest.clear()
        points, whole = [t, (t + end) / 2, end], take(t, end)
        if t < points[1] < end:
            halves = take(*points)
            if not controller.accepts(whole[0].detach(), halves[0].detach()):
                continue
        else:
            points, halves = [t, end], whole  # One unit in the last place cannot be halved.
        if keeps_noise:
            pairs = itertools.pairwise(map(float, points))
            # A step whose g is zero asks for none.
            noise.kept.update((pair, noise.latest[pair]) for pair in pairs if pair in noise.latest)
        times += points[1:]
        ends.append(len(times) - 1)
        if ts[outputs_passed] <= end:
            ys.update({len(ends) - 2: states[0], len(ends) - 1: halves[0]})
            outputs_passed = int(np.searchsorted(ts, end, side="right"))
        states = halves
    return np.array(times), np.array(ends), ys, list(states)


class _Controller:
    """A proportional-integral controller on the root mean square of the scaled error."""

    def __init__(self, control: Control) -> None:
        self._control, self.step_size = control, control.first_step
        self._last_ratio: float | None = None

    def accepts(self, whole: Tensor, halves: Tensor) -> bool:
        """Judges an attempt, and sets `step_size` for the next."""
        control = self._control
        scale = (control.rtol * torch.maximum(whole.abs(), halves.abs()) + control.atol).clamp_min(
            _SMALLEST
        )
        error = (
            float(((whole - halves).abs() / scale).square().mean().sqrt().clamp_min(_SMALLEST))
            if whole.numel()
            else _SMALLEST
        )
        if error != error:
            # Of the type that torchsde raises.
            raise AssertionError(
                "The error of an adaptive step is NaN. Check f and g, or loosen rtol and atol."
            )
        ratio = _SAFETY / error
        if error > 1:
            factor = max(_LEAST_FACTOR, ratio ** (1 / 1.5))
            self._last_ratio = self._last_ratio or ratio
        else:
            factor = max(1.0, ratio ** (1 / 4.5) * (ratio / (self._last_ratio or ratio)) ** 0.13)
            self._last_ratio = ratio
        self.step_size *= min(_GREATEST_FACTOR, factor)
        if self.step_size < control.dt_min:
            warn("Adaptive steps have reached dt_min, the minimum allowed step size.")
            self.step_size, self._last_ratio = control.dt_min, None
        return error <= 1 or self.step_size <= control.dt_min
