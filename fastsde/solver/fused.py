"""Takes steps in a kernel: looks up or compiles a record's step, and runs it."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastsde.backends import operators
from fastsde.errors import NotFusableError
from fastsde.precision import without_autocast
from fastsde.program.prologue import Sizes
from fastsde.solver import pieces
from fastsde.solver.compile import CompiledStep, Record, Setting, build, compiled, widths_of
from fastsde.solver.grid import Grid
from fastsde.solver.noise import Noise
from fastsde.solver.problem import Problem
from fastsde.solver.reporting import warn_once
from fastsde.solver.single_thread import one_thread

# The most that a prologue may hold at once. A longer solve is run in pieces.
_MAX_TABLE_NUMBERS = 1 << 25


class Piece(NamedTuple):
    solver: CompiledStep
    record: Record
    grid: Grid


class Fused:
    """Raises NotFusableError where it cannot run a record, having changed nothing."""

    def __init__(self, problem: Problem, channels: int, backend: str) -> None:
        self._problem, self._channels, self._backend = problem, channels, backend
        self._grad_enabled = torch.is_grad_enabled()
        self.warn = functools.partial(warn_once, problem.equation.owner)

    def advance(
        self, record: Record, grid: Grid, states: Sequence[Tensor], noise: Noise
    ) -> tuple[Tensor, list[Tensor]]:
        dtype = self._problem.dtype
        states = [s if (s.dim(), s.dtype) == (2, dtype) else s.flatten(1).to(dtype) for s in states]
        with without_autocast(states[0]):
            if torch.compiler.is_compiling():
                return self._advance_in_graph(grid, states, noise)
            # The kernels bound their own memory, but not that of a table of increments.
            recomputes = self._problem.save_memory and noise.bm is not None
            parts = [
                functools.partial(self._run, piece, noise)
                for piece in self.prepare(record, grid, noise.bm is None, recomputes)
            ]
            return pieces.chain(parts, states, recomputes)

    def prepare(
        self, record: Record, grid: Grid, draws_noise: bool, are_short: bool = False
    ) -> list[Piece]:
        batch = self._problem.y0.shape[0]
        with one_thread(), without_autocast(self._problem.y0):
            step = compiled(record, self._setting(grid, draws_noise), grid.times, batch)
        length = max(1, _MAX_TABLE_NUMBERS // max(1, step.prologue.numbers_per_step(batch)))
        length = min(length, pieces.root_length(grid.steps)) if are_short else length
        spans = [(first, min(grid.steps, first + length)) for first in range(0, grid.steps, length)]
        return [
            Piece(step, record.piece(*span) if record.tables else record, grid.piece(*span))
            for span in spans
        ]

    def _setting(self, grid: Grid, draws_noise: bool) -> Setting:
        problem, equation = self._problem, self._problem.equation
        return Setting(
            problem.scheme,
            equation.noise_type,
            equation.sde_type,
            widths_of(problem.state_shapes(self._channels)),
            int(self._channels),
            draws_noise,
            problem.dtype,
            problem.y0.device,
            grid.times.dtype,
            grid.times.device,
            self._grad_enabled,
        )

    def arrays(self, piece: Piece) -> list[Tensor]:
        step, record, grid = piece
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
        self, piece: Piece, noise: Noise, states: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        step, _, grid = piece
        y, arrays = states[0], self.arrays(piece)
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
