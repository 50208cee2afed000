"""An ODE as the solver's problem, and a stepper that calls f as often as torchdiffeq would."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastsde.errors import NotFusableError
from fastsde.schemes import dopri5, runge_kutta
from fastsde.schemes.base import Scheme
from fastsde.solver import run
from fastsde.solver.adjoint import recomputed
from fastsde.solver.equation import Equation
from fastsde.solver.fused import Fused
from fastsde.solver.grid import Grid
from fastsde.solver.noise import Noise
from fastsde.solver.problem import Problem
from fastsde.solver.reporting import report
from fastsde.solver.stepwise import Stepwise
from fastsde.solver.watched import Solution, Watched
from fastsde.torch_internals import FAULT, is_transformed

METHODS = ("euler", "midpoint", "rk4", "dopri5")


@functools.cache
def scheme_for(method: str, time_dtype: torch.dtype, perturb: bool = False) -> Scheme:
    """One object for each, since compiled steps are looked up by it."""
    if method == "dopri5":
        advance = functools.partial(dopri5.dopri5, time_dtype=time_dtype)
        return Scheme(advance, (), extra_state=("y", "f", "error"))
    fixed = getattr(runge_kutta, method)
    return Scheme(functools.partial(fixed, time_dtype=time_dtype, perturb=perturb), ())


class Ordinary(Equation):
    """It has only f, and no channel of noise."""

    # The time of a solve's first call, and then that call's result.
    start: Tensor
    slope: Tensor | None = None

    def check_by_calling(
        self, t: Tensor, y0: Tensor, bm: Any, call: Callable[..., Any] | None = None
    ) -> int:
        """Only capture needs a call. Each checks its own result."""
        if call:
            self.slope = call("f", self.functions["f"], self.start, y0)
        return 0


class OrdinaryProblem(Problem):
    def state_shapes(self, channels: int) -> list[tuple[int, ...]]:
        rows, width = self.y0.shape
        if not self.control:
            return [(rows, width)]
        return [(rows, dopri5.DENSE_PARTS * width), *[(rows, width)] * 3]


class Stepper:
    """Capture's call of f is the solve's own first one, unless the caller wants a spare call."""

    def __init__(
        self,
        problem: OrdinaryProblem,
        backend: str,
        start: Tensor,
        obstacle: NotFusableError | None,
        makes_spare_call: bool,
    ) -> None:
        """`start` is the time at which the scheme first calls f."""
        self.problem, self._backend, self._start = problem, backend, start
        self._is_refused = False
        self._inner: Any = None
        equation, y0 = problem.equation, problem.y0
        if isinstance(equation, Ordinary):
            equation.start = start.to(y0.dtype.to_real(), copy=True)
        if obstacle:
            self._refuse(obstacle)
            self._inner = Stepwise(problem, 0)
        else:
            self._inner = run.stepper_for(
                problem, lambda _: Fused(problem, 0, backend), self._refuse, backend == "auto"
            )
        self._watcher = getattr(self._inner, "watcher", None)
        self._noise = Noise(problem, True, is_needed=False)
        self._slope: Tensor | None = getattr(equation, "slope", None)
        if makes_spare_call:
            self.first_slope()

    def _refuse(self, error: NotFusableError) -> None:
        self._is_refused = True
        report(self.problem.equation.owner, self._backend, error, "Solving step by step")

    @property
    def prefers_two_passes(self) -> bool:
        return bool(self._inner.prefers_two_passes)

    def first_slope(self) -> Tensor:
        slope, self._slope = self._slope, None
        if slope is None:
            return self.f(self._start.clone(), self.problem.y0)
        return slope.to(self.problem.dtype)

    def f(self, t: Tensor, y: Tensor) -> Tensor:
        """A real call, outside any step."""
        problem = self.problem
        function = problem.equation.functions["f"]
        if self._watcher and not self._is_refused:
            function = functools.partial(self._watcher.call_unrecorded, function)
        slope: Tensor = function(t.to(problem.y0.dtype.to_real()), y.to(problem.y0.dtype))
        return slope.to(problem.dtype)

    def take_back_calls(self, calls: int) -> None:
        """From f's counters."""
        if self._watcher:
            self._watcher.count(["f"], -calls)

    def advance(self, grid: Grid, states: Sequence[Tensor]) -> Solution:
        solution: Solution = self._inner.advance(grid, states, self._noise)
        return solution

    def advance_again(self, grid: Grid, states: Sequence[Tensor]) -> Solution:
        """Over steps that have been counted."""
        counted = self._inner.steps_taken
        solution = self.advance(grid, states)
        self._inner.steps_taken = counted
        return solution

    def advance_once(self, grid: Grid, states: Sequence[Tensor]) -> Solution:
        """One step that autograd follows. For an adjoint it keeps only its states."""
        watcher, problem = self._watcher, self.problem
        can_repeat = not (FAULT or is_transformed() or (watcher and watcher.has_hidden_state))
        if not (problem.save_memory and can_repeat and torch.is_grad_enabled()):
            return self.advance(grid, states)
        written = [tensor for tensor, _ in watcher.written] if watcher else []
        roots = problem.equation.functions.values()
        return recomputed(functools.partial(self.advance, grid), roots, written, states)

    def through(self, grid: Grid, y0: Tensor) -> Tensor:
        """The trajectory of a scheme with fixed steps, from the start of the solve."""
        if self._slope is None:
            return self.advance(grid, [y0])[0]
        if self._watcher and self._watcher.is_settled and not self._is_refused:
            self.take_back_calls(1)
            return self.advance(grid, [y0])[0]
        # That call has had its effects, so the first step goes on from it.
        slopes = [self.first_slope()]
        functions = {"f": lambda t, y: slopes.pop() if slopes else self.f(t, y)}
        take = Stepwise(self.problem, 0).take_steps
        first, states = take(functions, grid.piece(0, 1), self._noise, [y0])
        if grid.steps == 1:
            return first
        rest = self.advance(grid.piece(1, grid.steps), states)[0]
        if self._is_refused:
            return torch.cat([first, rest[1:]])
        # They were harmless. With the kernel's first step, all solves give the same bits.
        return self.advance_again(grid, [y0])[0]

    def finish(self) -> None:
        if isinstance(self._inner, Watched):
            self._inner.finish()
