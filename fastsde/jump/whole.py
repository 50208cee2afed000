"""All the steps in one kernel, drift included, for a drift that capture can record."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastsde.backends import operators
from fastsde.errors import KernelUnavailableError, NotFusableError
from fastsde.jump.step import JumpSettings, advance
from fastsde.precision import working_dtype
from fastsde.program.prologue import as_one_call
from fastsde.program.rows import MAX_WIDTH
from fastsde.schemes.base import Field, Functions, Rows, Scheme, Step
from fastsde.solver import grid
from fastsde.solver.equation import Equation
from fastsde.solver.fused import Fused
from fastsde.solver.noise import Noise
from fastsde.solver.problem import Problem
from fastsde.solver.rehearsal import rehearse
from fastsde.solver.reporting import warn_once
from fastsde.solver.stepwise import Stepwise
from fastsde.solver.watched import Watched

Drift = Callable[[Tensor, Tensor], Tensor]
# (drift, some steps, the state before them) -> the state after them
Steps = Callable[[Drift, range, Tensor], Tensor]


class _Drift(Equation):
    def check_results(self, name: str, result: Any, y: Tensor) -> int:
        check_drift(result, y)
        return y.shape[1]


def problem_of(drift: Drift, settings: JumpSettings, h: Tensor, seed: Tensor | None) -> Problem:
    """For an image, it raises NotFusableError."""
    # The engines would unroll a layer over any further axis, which PyTorch does in one product.
    if h.dim() != 2 or not h.numel() or h.shape[1] > MAX_WIDTH:
        raise NotFusableError(f"the state is not (batch, 1 to {MAX_WIDTH:,} channels)")
    dtype = working_dtype(h.dtype)
    steps = _grid(settings.dt, settings.steps, dtype, torch.is_inference_mode_enabled()).to(
        h.device
    )
    like = None if dtype == h.dtype else h.new_empty(())
    equation = _Drift(drift, {"f": drift}, "diagonal", "ito")
    return Problem(equation, _scheme(settings), h, steps, None, seed, dtype, time_like=like)


class _Steps(Stepwise):
    def __init__(self, take: Steps, drift: Drift, problem: Problem) -> None:
        super().__init__(problem, problem.y0.shape[1])
        self._take, self._drift = take, drift

    def advance(self, grid: grid.Grid, states: Sequence[Tensor], noise: Noise) -> Any:
        return self.take_steps({"f": self._drift}, grid, noise, states)

    def take_steps(
        self, functions: Functions, grid: grid.Grid, noise: Noise, states: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        span = range(grid.first_step, grid.first_step + grid.steps)
        return states[0][None], [self._take(functions["f"], span, states[0])]


class _Watched(Watched):
    """Its first call of the drift is the first step's too, and `take` takes unfused steps."""

    _needs_first_results = True

    def __init__(self, take: Steps, problem: Problem, kernel: Any, refuse: Any, *_: Any) -> None:
        self._take = take
        self._unused: list[Tensor] = []
        super().__init__(problem, kernel, refuse, True)

    def _first_call(self, *arguments: Any) -> Any:
        self._unused.append(super()._first_call(*arguments))
        return self._unused[0]

    def _later_call(self, name: str, t: Tensor, y: Tensor, *noise: Tensor) -> Any:
        return (
            (self._unused.pop(), self.first[name])
            if self._unused
            else super()._later_call(name, t, y)
        )

    def _drift(self, t: Tensor, h: Tensor) -> Tensor:
        return self._unused.pop() if self._unused else self.problem.equation.functions["f"](t, h)

    def _stepwise(self, is_repeatable: bool = False, written: Any = ()) -> Stepwise:
        return _Steps(self._take, self._drift, self.problem)

    def _count(self, earlier: int, coming: int) -> None:
        if earlier and self._unused:
            self._unused, self._steps_counted = [], 1  # A kernel has taken the first step.
        super()._count(earlier, coming)


class _Kernel(Fused):
    def advance(self, *args: Any) -> tuple[Tensor, list[Tensor]]:
        try:
            return super().advance(*args)
        except KernelUnavailableError as error:
            raise NotFusableError(str(error)) from None


def check(problem: Problem, backend: str, take: Steps) -> None:
    """Raises NotFusableError if the drift must stay with PyTorch."""
    parts, obstacles = rehearse(problem, backend, functools.partial(_Watched, take))
    if obstacles:
        raise obstacles[0]
    states, warn = (
        [problem.y0.to(problem.dtype)],
        functools.partial(warn_once, problem.equation.owner),
    )
    try:
        for program, arrays, part in parts:
            operators.choose(backend, program, states, arrays, part.steps, warn)
    except KernelUnavailableError as error:
        raise NotFusableError(str(error)) from None


def start(problem: Problem, backend: str, take: Steps) -> Watched:
    """Makes the first step's call of the drift. What cannot be fused is left to `take`."""
    return _Watched(take, problem, lambda n: _Kernel(problem, n, backend), lambda error: None)


def solve(stepper: Watched, draws: bool) -> Tensor:
    noise = Noise(stepper.problem, True, is_needed=draws)
    _, (final,) = stepper.advance(stepper.problem.grid, stepper.first_states(), noise)
    stepper.finish()
    return final


@functools.lru_cache(maxsize=16)
def _grid(dt: float, steps: int, dtype: torch.dtype, in_inference: bool) -> grid.Grid:
    """With no outputs, and t as the steps taken one by one give it. The last time is 1 exactly."""
    times = torch.arange(steps + 1, dtype=dtype, device="cpu") * dt
    times[-1] = 1
    starts = torch.from_numpy(np.zeros(steps + 1, np.int64))
    return grid.Grid(times, starts, times.new_empty(0, 2), signature=(dt, dtype, in_inference))


@functools.lru_cache(maxsize=256)
def _scheme(settings: JumpSettings) -> Scheme:
    def step_with_jumps(sde: Field, step: Step, h: Rows) -> Rows:
        dt, probability = (
            _by_step(step.t1, number(0), number(settings.steps - 1))
            for number in (settings.step_size, settings.probability)
        )
        return advance(settings, h, sde.f(step.t0, h), dt, probability, h.tracer.draw, h.width)

    return Scheme(step_with_jumps, ("ito",))


@as_one_call
def _by_step(ends: Tensor, usual: float, last: float) -> Tensor:
    return torch.full_like(ends, usual).masked_fill(ends == 1, last)


def check_drift(f: Any, h: Tensor) -> None:
    if not isinstance(f, Tensor) or f.is_complex():
        found = f.dtype if isinstance(f, Tensor) else type(f).__name__
        raise TypeError(f"drift(t, h) must return a real tensor, not {found}.")
    if f.shape != h.shape or f.device != h.device:
        raise ValueError(
            f"drift(t, h) has shape {tuple(f.shape)} on {f.device}, but must match h, which has "
            f"shape {tuple(h.shape)} on {h.device}."
        )
