"""Takes steps in a kernel, given a record of f and g."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastsde.backends import operators
from fastsde.errors import NotWorthFusingError
from fastsde.precision import without_autocast
from fastsde.program.prologue import Sizes
from fastsde.solver import pieces
from fastsde.solver.adjoint import recomputed
from fastsde.solver.compile import Record, Setting, build, compiled, widths_of
from fastsde.solver.grid import Grid
from fastsde.solver.noise import Noise
from fastsde.solver.problem import Problem
from fastsde.solver.reporting import warn_once
from fastsde.solver.solver import Solver

# The most that a solve may hold in tables at once. A longer one is run in pieces.
_MAX_TABLE_NUMBERS = 1 << 25
# With its plans, a larger step would not stay in the cache, and would be built at every solve.
_MAX_PROGRAM_BYTES = 8 << 20


class Piece(NamedTuple):
    solver: Solver
    record: Record
    grid: Grid


class Fused:
    """Raises NotFusableError where it cannot take the steps, having changed nothing."""

    def __init__(self, problem: Problem, channels: int, backend: str) -> None:
        equation, y0 = problem.equation, problem.y0
        self.warn = functools.partial(warn_once, equation.owner)
        self._backend, self._batch, self._dtype = backend, y0.shape[0], problem.dtype
        self._saves_memory, own = problem.save_memory, problem.own
        # With own times: where each row starts, and whether each call takes only some steps.
        self._origin = own and (own.starts, y0.detach().to(problem.dtype))
        self._is_cut = bool(own and own.is_cut)
        self._setting = functools.partial(
            Setting,
            problem.scheme,
            equation.noise_type,
            equation.sde_type,
            widths_of(problem.state_shapes(channels)),
            int(channels),
            problem.dtype,
            y0.device,
            torch.is_grad_enabled(),
        )

    def prepare(
        self, record: Record, grid: Grid, draws_noise: bool, are_short: bool = False
    ) -> list[Piece]:
        """Looks the solver up, or builds it, and cuts the grid as memory demands. Runs nothing."""
        times, steps = grid.times, grid.steps
        setting = self._setting(draws_noise, times.dtype, times.device, bool(self._origin))
        if self._origin:
            record = record._replace(inputs=[*record.inputs, *self._origin])
        solver = compiled(record, setting, times, self._batch)
        if self._backend == "auto" and solver.program.size > _MAX_PROGRAM_BYTES:
            raise NotWorthFusingError(
                "f or g moves so many columns within a row that fusing would not pay",
                "Make each trial a row of the batch.",
            )
        length = max(1, _MAX_TABLE_NUMBERS // max(1, solver.numbers_per_step(self._batch)))
        length = min(length, pieces.root_length(steps)) if are_short else length
        if steps <= length:
            return [Piece(solver, record, grid)]
        ends = [(first, min(steps, first + length)) for first in range(0, steps, length)]
        return [Piece(solver, record.piece(*part), grid.piece(*part)) for part in ends]

    def arrays(self, piece: Piece) -> list[Tensor]:
        """Those of its step program, by PyTorch, with None for tables of increments."""
        return piece.solver.arrays(piece.record.inputs, piece.grid, self._batch)

    def advance(
        self, record: Record, grid: Grid, states: Sequence[Tensor], noise: Noise
    ) -> tuple[Tensor, list[Tensor]]:
        """The trajectory, and the final states with one row for each of y's."""
        dtype = self._dtype
        states = [
            s if s.dim() == 2 and s.dtype is dtype else s.flatten(1).to(dtype) for s in states
        ]
        with without_autocast(states[0]):
            if torch.compiler.is_compiling():
                return self._advance_in_graph(record, grid, states, noise)
            # The kernels bound their own memory, but not that of a table of increments.
            recomputes = self._saves_memory and noise.bm is not None
            parts = self.prepare(record, grid, noise.bm is None, recomputes)
            recomputes |= self._is_cut
            if len(parts) == 1 and not recomputes:
                return self._run(parts[0], noise, states)
            runs = [functools.partial(self._run, part, noise) for part in parts]
            if recomputes and torch.is_grad_enabled():
                runs = [functools.partial(recomputed, run, record.inputs, []) for run in runs]
            return pieces.chain(runs, states)

    def _run(
        self, piece: Piece, noise: Noise, states: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        solver, record, grid = piece
        return solver(record.inputs, states, grid, noise, self._backend, self.warn)

    def _advance_in_graph(
        self, record: Record, grid: Grid, states: Sequence[Tensor], noise: Noise
    ) -> tuple[Tensor, list[Tensor]]:
        """torch.compile is tracing a built-in model, and is itself the cache and the prologue."""
        functions = record.functions(record.inputs, Sizes(grid.steps, self._batch), [])
        setting = self._setting(True, grid.times.dtype, grid.times.device)
        program, arrays = build(functions, setting, grid.times, self._batch)
        schedule = grid.schedule(noise.seed(), self._dtype)
        return operators.run(self._backend, program, states, arrays, schedule, self.warn)
