"""A checked problem's way to a kernel: record, look up or compile, run."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastsde.backends import operators
from fastsde.errors import NotFusableError, NotWorthFusingError
from fastsde.precision import without_autocast
from fastsde.program.prologue import Sizes
from fastsde.solver import adaptive, pieces
from fastsde.solver.compile import CompiledStep, Record, Setting, build, compiled, widths_of
from fastsde.solver.grid import Grid
from fastsde.solver.noise import Noise
from fastsde.solver.problem import Problem
from fastsde.solver.record import Recorded
from fastsde.solver.reporting import report, warn_once
from fastsde.solver.single_thread import one_thread
from fastsde.solver.stepwise import Stepwise

STEP_BY_STEP = "Solving step by step; see fastsde.explain()"

# The most that a prologue may hold at once. A longer solve is run in pieces.
_MAX_TABLE_NUMBERS = 1 << 25


def solve(problem: Problem, backend: str) -> tuple[Tensor, list[Tensor]]:
    """The trajectory, and the scheme's final extra state."""
    recorded = Recorded(problem, must_pay=backend == "auto")
    dropout = any(stage.recording.draws_dropout for stage in recorded.capture.first.values())
    noise = (
        adaptive.AdaptiveNoise(problem, recorded.channels)
        if problem.control
        else Noise(problem, dropout)
    )
    if problem.has_work_to_fuse:
        try:
            fused = Fused(recorded, backend)
            result = _solve_with(fused, problem, noise)
        except NotFusableError as error:
            report(problem.equation.owner, backend, error, STEP_BY_STEP)
        else:
            recorded.count_calls(fused.steps_taken)
            return result
    return _solve_with(Stepwise(recorded), problem, noise)


def _solve_with(stepper: Any, problem: Problem, noise: Any) -> tuple[Tensor, list[Tensor]]:
    states, y0 = stepper.first_states(), problem.y0
    if not problem.grid.steps:
        trajectory, finals = y0[None].clone(), states
    elif problem.control:
        trajectory, finals = adaptive.solve(stepper, problem, noise, states)
    else:
        trajectory, finals = stepper.advance(problem.grid, states, noise)
    extra = zip(finals[1:], problem.state_shapes(stepper.channels)[1:], strict=True)
    if trajectory.dtype != y0.dtype and problem.dtype != y0.dtype:
        trajectory = trajectory.to(y0.dtype)
    return trajectory, [final.reshape(shape).to(y0.dtype) for final, shape in extra]


class Fused:
    """Takes steps in a kernel. Raises NotFusableError where it cannot, having changed nothing."""

    # A search for adaptive steps keeps no tape, so gradients take a second pass.
    prefers_two_passes = True

    def __init__(self, recorded: Recorded, backend: str, must_pay: bool = False) -> None:
        """`must_pay`: refuse what would be quicker step by step, as `auto` does."""
        if recorded.obstacles:
            raise recorded.obstacles[0]
        self._recorded, self._problem, self._backend = recorded, recorded.problem, backend
        self.channels, self._must_pay = recorded.channels, must_pay or backend == "auto"
        if self._must_pay:
            recorded.check_pays()
        self.warn = functools.partial(warn_once, self._problem.equation.owner)
        self.steps_taken = 0

    def first_states(self) -> list[Tensor]:
        dtype = self._problem.dtype
        with without_autocast(self._problem.y0):
            states = self._recorded.first_states()
        return [s if (s.dim(), s.dtype) == (2, dtype) else s.flatten(1).to(dtype) for s in states]

    def advance(
        self, grid: Grid, states: Sequence[Tensor], noise: Noise
    ) -> tuple[Tensor, list[Tensor]]:
        self.steps_taken += grid.steps
        with without_autocast(states[0]):
            if torch.compiler.is_compiling():
                return self._advance_in_graph(grid, states, noise)
            # The kernels bound their own memory, but not that of a table of increments.
            recomputes = self._problem.save_memory and noise.bm is not None
            parts = [
                functools.partial(self._run, *piece, noise)
                for piece in self.pieces(grid, noise.bm is None, recomputes)
            ]
            return pieces.chain(parts, states, recomputes)

    def pieces(
        self, grid: Grid, draws_noise: bool, are_short: bool = False
    ) -> list[tuple[CompiledStep, Record, Grid]]:
        setting, batch = self._setting(grid, draws_noise), self._problem.y0.shape[0]

        def find(tabulates: bool) -> list[tuple[CompiledStep, Record, Grid]]:
            found = []
            for start, stop, record in self._recorded.stretches(
                grid.times, tabulates, self._must_pay
            ):
                step = compiled(record, setting, grid.times[start:] if start else grid.times, batch)
                length = max(1, _MAX_TABLE_NUMBERS // max(1, step.prologue.numbers_per_step(batch)))
                length = min(length, pieces.root_length(grid.steps)) if are_short else length
                for first in range(start, stop, length):
                    last = min(stop, first + length)
                    part = record.piece(first - start, last - start) if record.tables else record
                    found.append((step, part, grid.piece(first, last)))
            return found

        with one_thread():
            try:
                return find(tabulates=True)
            except NotFusableError as error:
                if not self._recorded.capture.hands_t_to_python or isinstance(
                    error, NotWorthFusingError
                ):
                    raise
                # Such as a matrix picked by int(t): too large for a table, but it seldom changes.
                try:
                    return find(tabulates=False)
                except NotFusableError:
                    raise error from None

    def _setting(self, grid: Grid, draws_noise: bool) -> Setting:
        problem, equation = self._problem, self._problem.equation
        return Setting(
            problem.scheme,
            equation.noise_type,
            equation.sde_type,
            widths_of(problem.state_shapes(self.channels)),
            int(self.channels),
            draws_noise,
            problem.dtype,
            problem.y0.device,
            grid.times.dtype,
            grid.times.device,
            self._recorded.grad_enabled,
        )

    def arrays(self, step: CompiledStep, record: Record, grid: Grid) -> list[Tensor]:
        try:
            with one_thread():
                sizes = (grid.steps, self._problem.y0.shape[0])
                return step.prologue(grid.signature, grid.times, *sizes, *record.inputs)
        except (RuntimeError, IndexError) as error:
            if self._problem.equation.known or isinstance(error, torch.OutOfMemoryError):
                raise
            raise NotFusableError(
                f"the part of f or g that depends on t raised {error!r}"
            ) from error

    def _run(
        self, step: CompiledStep, record: Record, grid: Grid, noise: Noise, states: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        y, arrays = states[0], self.arrays(step, record, grid)
        tables = [] if noise.bm is None else noise.tables(grid)
        for position, kind in step.increments:
            arrays[position] = tables[kind].to(y.dtype).expand(-1, y.shape[0], -1)
        schedule = grid.schedule(noise.seed(step.draws_dropout), y.dtype)
        return operators.run(self._backend, step.program, states, arrays, schedule, self.warn)

    def _advance_in_graph(
        self, grid: Grid, states: Sequence[Tensor], noise: Noise
    ) -> tuple[Tensor, list[Tensor]]:
        """torch.compile is tracing a built-in model, and is itself the cache and the prologue."""
        known, batch = self._problem.equation.known, states[0].shape[0]
        assert known is not None
        functions = known.functions(known.inputs, Sizes(grid.steps, batch), [])
        program, arrays = build(functions, self._setting(grid, True), grid.times, batch)
        schedule = grid.schedule(noise.seed(), states[0].dtype)
        return operators.run(self._backend, program, states, arrays, schedule, self.warn)
