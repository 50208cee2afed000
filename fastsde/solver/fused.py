"""A solve as step programs: one, or one for each stretch of time between branches on t."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastsde.backends.registry import Warn
from fastsde.capture import MAX_WIDTH, BranchChanges, Capture
from fastsde.errors import NotFusableError
from fastsde.precision import without_autocast, working_dtype
from fastsde.program.graph import Program
from fastsde.program.symbols import Tracer
from fastsde.schemes.base import Step
from fastsde.solver import launch, noise, pieces, recipes
from fastsde.solver.grid import Grid
from fastsde.solver.problem import Problem
from fastsde.solver.serial import one_thread

# Each stretch is captured anew, which costs as much as several steps taken one by one.
_MAX_BRANCH_CHANGES = 32

TRANSFORMED = "forward-mode differentiation or a torch.func transform is active"


def is_transformed() -> bool:
    forward_mode = torch.autograd.forward_ad._current_level >= 0
    return forward_mode or torch._C._are_functorch_transforms_active()


class Stretch(NamedTuple):
    grid: Grid
    program: Program
    arrays: list[Tensor]


class Tracing:
    """Raises NotFusableError, before anything is solved, if the problem cannot be fused."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        y0 = problem.y0
        self.dtype = working_dtype(y0.dtype)
        if self.dtype not in (torch.float32, torch.float64):
            raise NotFusableError(f"the state is {y0.dtype}")
        if is_transformed():
            raise NotFusableError(TRANSFORMED)
        if y0.shape[1] > MAX_WIDTH:
            raise NotFusableError(f"the state has more than {MAX_WIDTH:,} channels")
        equation = problem.equation
        with without_autocast(y0), one_thread():
            self._capture = None
            channels: int | None = y0.shape[1]
            if not equation.takes_symbols:
                self._capture = Capture(
                    equation.functions, y0, equation.check_results, problem.scheme.differentiates_g
                )
                channels = self._capture.noise_channels(problem.grid.times[0])
            self.channels = equation.noise_channels(y0, problem.bm, channels)
            self.state_shapes = problem.state_shapes(self.channels)
            self.stretches = self._find_stretches()

    def _find_stretches(self) -> list[Stretch]:
        grid = self.problem.grid
        equation = self.problem.equation
        if equation.signature and grid.signature:
            key = (equation.signature, grid.signature, self.problem.scheme, self.dtype)
            traced = recipes.trace_or_follow(
                key, equation.inputs, lambda: self.trace(grid, with_bm=False)[1:]
            )
            return [Stretch(grid, *traced)]
        stretches: list[Stretch] = []
        start, stop = 0, grid.steps
        while start < grid.steps:
            try:
                stretches.append(self.trace(grid.piece(start, stop), with_bm=False))
            except BranchChanges as change:
                if len(stretches) + change.changes > _MAX_BRANCH_CHANGES:
                    raise NotFusableError(
                        f"{change} changes more than {_MAX_BRANCH_CHANGES} times",
                        "Use torch.where, or index a tensor by t.",
                    ) from None
                stop = start + change.step
            else:
                start, stop = stop, grid.steps
        return stretches

    def trace(self, grid: Grid, with_bm: bool) -> Stretch:
        equation, scheme, y0 = self.problem[:3]
        tracer = Tracer(self.dtype, y0.device)
        states = [tracer.state(int(math.prod(shape[1:]))) for shape in self.state_shapes]
        t0, t1 = grid.times[:-1], grid.times[1:]
        dt = t1 - t0
        if with_bm:
            increments = noise.tabulated(
                tracer,
                self.problem.bm,
                grid.on_host.times,
                (len(y0), self.channels),
                scheme.needs_dU,
            )
        else:
            increments = list(noise.drawn(tracer, self.channels, dt, scheme.needs_dU))
        field = equation.field(self._capture.functions if self._capture else None)
        next_states = scheme.next_states(field, Step(t0, t1, dt, *increments), *states)
        if [state.width for state in next_states] != [state.width for state in states]:
            raise ValueError(f"The SDE's functions do not return y0's {y0.shape[1]} channels.")
        return Stretch(grid, *tracer.finish(next_states))

    def solve(self, backend: str, warn: Warn) -> tuple[Tensor, list[Tensor]]:
        problem, y0 = self.problem, self.problem.y0
        draws_dropout = any(n.op == "uniform" for s in self.stretches for n in s.program.nodes)
        seed = problem.noise_seed(draws_dropout)

        def advance(stretch: Stretch, states: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
            with without_autocast(y0):
                if problem.bm is not None:
                    with one_thread():
                        stretch = self.trace(stretch.grid, with_bm=True)
                schedule = stretch.grid.schedule(seed, self.dtype)
                return launch.run(backend, stretch.program, states, stretch.arrays, schedule, warn)

        stretches = self.stretches
        # The kernels bound their own memory, but not that of a table of increments.
        recompute = problem.save_memory and problem.bm is not None
        if recompute:
            stretches = [s._replace(grid=grid) for s in stretches for grid in pieces.split(s.grid)]
        with without_autocast(y0):
            states = [
                state.flatten(1).to(self.dtype) for state in problem.first_states(self.channels)
            ]
        trajectory, finals = pieces.chain(
            [functools.partial(advance, s) for s in stretches], states, recompute
        )
        extra = zip(finals[1:], self.state_shapes[1:], strict=True)
        return trajectory.to(y0.dtype), [
            final.reshape(shape).to(y0.dtype) for final, shape in extra
        ]
