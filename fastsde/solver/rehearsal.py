"""Finds out how a problem would be solved, for those who ask without solving it.

No solve comes this way. It calls f and g as a solve would, and puts back what they changed.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastsde.brownian.seeding import exact_seed
from fastsde.capture.effects import Generators
from fastsde.capture.reach import Reach
from fastsde.capture.snapshot import Snapshot
from fastsde.errors import NotFusableError
from fastsde.precision import without_autocast
from fastsde.program.graph import Program
from fastsde.program.prologue import Sizes
from fastsde.program.symbols import Tracer
from fastsde.solver import run
from fastsde.solver.compile import Record
from fastsde.solver.fused import Fused
from fastsde.solver.grid import Grid
from fastsde.solver.noise import Noise
from fastsde.solver.problem import Problem
from fastsde.solver.watched import Watched

# The largest buffer that is copied beforehand. One that f is seen to write to is put back anyway.
_MAX_ELEMENTS = 1 << 16


class Part(NamedTuple):
    program: Program
    arrays: list[Tensor]
    grid: Grid


class _Idle:
    """Stands in for a Fused. It compiles each stretch, and leaves the states as they are."""

    def __init__(self, fused: Fused, parts: list[Part]) -> None:
        self._fused, self._parts, self.prepare = fused, parts, fused.prepare

    def advance(self, record: Record, grid: Grid, states: Sequence[Tensor], noise: Any) -> Any:
        with without_autocast(states[0]):
            for piece in self.prepare(record, grid, True):
                self._parts.append(
                    Part(piece.solver.program, self._fused.arrays(piece), piece.grid)
                )
        return states[0][None], states


def rehearse(
    problem: Problem, backend: str, make_stepper: Callable[..., Any] = run.stepper_for
) -> tuple[list[Part], list[NotFusableError]]:
    """The kernels that would run, or else all that stands in the way."""
    parts: list[Part] = []
    found: list[NotFusableError] = []
    equation, y0 = problem.equation, problem.y0
    reach = Reach(() if equation.known else equation.functions.values())
    if reach.advanced_iterator:
        return [], [reach.advanced_iterator]
    buffers = [
        x for x in reach.tensors if not x.requires_grad and not torch.nn.parameter.is_lazy(x)
    ]
    before = Snapshot(reach, [x for x in buffers if x.is_cpu and x.numel() <= _MAX_ELEMENTS])
    generators, stepper = Generators(), None

    def refuse(error: NotFusableError) -> None:
        found.append(error)
        if stepper is not None:
            raise error

    y0 = y0.detach().clone().requires_grad_(y0.requires_grad)
    problem = problem._replace(y0=y0, save_memory=False)
    must_pay = backend == "auto"
    try:
        stepper = make_stepper(
            problem, lambda n: _Idle(Fused(problem, n, backend), parts), refuse, must_pay
        )
        if not found:
            with contextlib.suppress(NotFusableError):
                noise = Noise(problem._replace(bm=None, seed=exact_seed(0, y0.device)), True)
                stepper.advance(problem.grid, stepper.first_states(), noise)
        if found and isinstance(stepper, Watched):
            found += [*stepper.watcher.obstacles, *_obstacles_to_lowering(stepper)]
    finally:
        for tensor, values in reversed(
            stepper.watcher.written if isinstance(stepper, Watched) else []
        ):
            tensor.data.copy_(values)
        before.restore()
        generators.restore()
    return parts, found


def _obstacles_to_lowering(stepper: Watched) -> list[NotFusableError]:
    """Those that a solve would meet only once the earlier ones were gone."""
    problem, found = stepper.problem, []
    y0, times = problem.y0, problem.grid.times[[0, 0]]
    for stage in stepper.first.values():
        tracer = Tracer(problem.dtype, y0.device, len(y0))
        symbols = [tracer.state(value.shape[1]) for value in stage.trace.inputs[1:]]
        lowering = stage.lowering(stage.inputs, times, symbols, Sizes(2, len(y0)))
        # Past an obstacle its values are stand-ins, on which anything may fail.
        with contextlib.suppress(Exception):
            lowering.results()
        found += lowering.obstacles
    return found
