"""An ODE as the solver's problem, and a stepper that calls f as often as torchdiffeq would."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastsde.errors import NotFusableError
from fastsde.precision import without_autocast
from fastsde.schemes import dopri5, runge_kutta
from fastsde.schemes.base import Scheme
from fastsde.single_thread import one_thread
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
    """Capture's call of f is taken back, or else stands for the solve's own first one."""

    def __init__(
        self,
        problem: OrdinaryProblem,
        backend: str,
        start: Tensor,
        obstacle: NotFusableError | None,
        makes_spare_call: bool,
    ) -> None:
        """`start` is the time at which the scheme first calls f.

        `makes_spare_call`: there is to be one call before that.
        """
        self.problem, self._start = problem, start
        equation, y0 = problem.equation, problem.y0
        refusals = self._refusals = list[NotFusableError]()

        # Not a method: a cycle would keep the solve's tensors until the next collection.
        def refuse(error: NotFusableError) -> None:
            refusals.append(error)
            report(equation.owner, backend, error, "Solving step by step")

        if isinstance(equation, Ordinary):
            equation.start = start.to(y0.dtype.to_real(), copy=True)
        if obstacle:
            refuse(obstacle)
        self._inner: Any = (
            Stepwise(problem, 0)
            if obstacle
            else run.stepper_for(
                problem, lambda _: Fused(problem, 0, backend), refuse, backend == "auto"
            )
        )
        self._watcher = watcher = getattr(self._inner, "watcher", None)
        self._noise = Noise(problem, True, is_needed=False)
        # The result of capture's call, if that has had effects which cannot be taken back.
        self._slope: Tensor | None = None
        if makes_spare_call:
            if not watcher:
                self.first_slope()
        elif watcher and (refusals or not watcher.is_settled) and not problem.own:
            self._slope = getattr(equation, "slope", None)
        else:
            self.take_back_calls(1)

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
        given, function = self.problem.y0.dtype, self.problem.equation.functions["f"]
        inputs = t.to(given.to_real()), y.to(given)
        if isinstance(self._inner, Stepwise) or self._refusals:
            slope: Tensor = function(*inputs)
        else:
            # In a kernel's precision, and with its bits on any number of threads.
            with without_autocast(y), one_thread():
                watcher = self._watcher
                slope = watcher.call_unrecorded(function, *inputs) if watcher else function(*inputs)
        return slope.to(self.problem.dtype)

    def take_back_calls(self, calls: int) -> None:
        """From f's counters."""
        if self._watcher:
            self._watcher.count(["f"], -calls)

    def first_states(self) -> list[Tensor]:
        return [self.problem.y0.to(self.problem.dtype)]

    def advance(self, grid: Grid, states: Sequence[Tensor], noise: Any = None) -> Solution:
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
        # The first step goes on from capture's call.
        slopes = [self.first_slope()]
        functions = {"f": lambda t, y: slopes.pop() if slopes else self.f(t, y)}
        take = Stepwise(self.problem, 0).take_steps
        first, states = take(functions, grid.piece(0, 1), self._noise, [y0])
        if grid.steps == 1:
            return first
        rest = self.advance(grid.piece(1, grid.steps), states)[0]
        if self._refusals:
            return torch.cat([first, rest[1:]])
        # Its effects were harmless. With the kernel's first step, all solves give the same bits.
        return self.advance_again(grid, [y0])[0]

    def finish(self) -> None:
        if isinstance(self._inner, Watched):
            self._inner.finish()
