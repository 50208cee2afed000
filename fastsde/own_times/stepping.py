"""Own times for what cannot be fused: f and g are called for each row, with its own scalar t."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastsde import brownian
from fastsde.backends import reference
from fastsde.own_times import resting, row_data
from fastsde.program.symbols import BROWNIAN_STREAM, LEVY_AREA_STREAM
from fastsde.schemes.base import Field, Functions, Step
from fastsde.schemes.calls import call_names
from fastsde.solver.grid import Grid
from fastsde.solver.noise import Noise
from fastsde.solver.problem import Problem
from fastsde.solver.stepwise import Stepwise, normals_by_step

# What a function raises when it is given fewer rows than it holds data for.
_MISMATCHES = (RuntimeError, IndexError, AssertionError)


def stepwise(problem: Problem, *args: Any) -> Stepwise:
    return (RowByRow if problem.own else Stepwise)(problem, *args)


class RowByRow(Stepwise):
    # The names of the functions that run under vmap.
    _mappable: set[str] | None = None

    def advance(
        self, grid: Grid, states: Sequence[Tensor], noise: Noise
    ) -> tuple[Tensor, list[Tensor]]:
        # Before the steps, which the adjoint must be able to repeat call for call.
        if self._mappable is None:
            problem, y = self._problem, states[0]
            assert problem.own is not None
            functions, self._mappable = self._as_given(problem.equation.functions), set()
            for name in dict.fromkeys(call_names(problem.scheme, *problem.equation.kind, True)):
                rows = [y, y.new_zeros(len(y), self.channels)][: 1 + name.endswith("prod")]
                if not self._repeats_calls and _can_map(functions[name], problem.own.starts, *rows):
                    self._mappable.add(name)
        return super().advance(grid, states, noise)

    def take_steps(
        self, functions: Functions, grid: Grid, noise: Noise, states: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        problem, y, mappable = self._problem, states[0], self._mappable
        assert problem.own is not None
        assert mappable is not None
        equation, scheme, y0 = problem.equation, problem.scheme, problem.y0.detach().to(y.dtype)

        def on_own_times(name: str, function: Any) -> Callable[..., Any]:
            call = functools.partial(_mapped, function) if name in mappable else _Caller(function)
            return lambda t, *rows: call(t[:, 0].to(grid.times), *rows)

        own = {name: on_own_times(name, f) for name, f in self._as_given(functions).items()}
        field = Field(own, equation.noise_type, equation.sde_type, self._repeats_calls)
        columns = resting.times_of_steps(grid.times, problem.own.starts)
        t0, t1, dt = (table[..., None].to(y.device) for table in columns)
        dt, rests, seed = dt.to(y.dtype.to_real()), dt == resting.INSTANT, noise.seed()
        tables = [] if noise.bm is None else noise.tables(grid)
        draws = [
            normals_by_step(y, seed, stream, grid, self.channels)
            for stream in (BROWNIAN_STREAM, LEVY_AREA_STREAM)
        ]

        def advance(step: int, current: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            def choose(a: Any, b: Tensor) -> Tensor:
                return torch.where(rests[step].view(-1, *[1] * (b.dim() - 1)), a, b)

            increments: Sequence[Any] = [table[step].clone() for table in tables]
            if not tables and self.channels:
                second = draws[1](step) if scheme.needs_dU else None
                increments = brownian.from_normals(draws[0](step), second, dt[step])
            this = Step(t0[step], t1[step], dt[step], *increments)
            return resting.next_states(scheme, field, this, current, y0, choose)

        schedule = grid.on_host.schedule(torch.empty(0), grid.output_weights.dtype)
        return reference.run_steps(advance, states, schedule)


def _can_map(function: Any, t: Tensor, *rows: Tensor) -> bool:
    """One call tells, since under vmap it cannot choose its operations by t or the state."""
    if _Caller(function).alone(0, t[0], rows) is None:
        return False
    with contextlib.suppress(Exception):
        _mapped(function, t, *rows)
        return True
    return False


def _mapped(function: Any, t: Tensor, *rows: Tensor) -> Any:
    def one(now: Tensor, *row: Tensor) -> tuple[Tensor, ...]:
        return tuple(x[0] for x in _parts(function(now, *(x[None] for x in row))))

    return _whole(torch.vmap(one, randomness="different")(t.clone(), *rows))


class _Caller:
    """Calls a function on each row alone, until it shows that it holds data for each row. Then
    it needs a whole batch: one row, in every place.
    """

    def __init__(self, function: Any) -> None:
        self._function, self._holds_rows = function, False
        # It may take another branch at any time, so each new outline is judged.
        self._judged: set[tuple[row_data.Made, ...]] = set()

    def __call__(self, t: Tensor, *rows: Tensor) -> Any:
        results = [
            self.alone(row, now, rows)
            or [x[row, None] for x in _parts(self._function(*_among_copies(row, now, rows)))]
            for row, now in enumerate(t.unbind())
        ]
        return _whole([torch.cat(kind) for kind in zip(*results, strict=True)])

    def alone(self, row: int, now: Tensor, rows: Sequence[Tensor]) -> Sequence[Tensor] | None:
        """None if that would not be this row's result."""
        if self._holds_rows:
            return None
        try:
            own = (x[row, None].clone() for x in rows)
            result, outline = row_data.outlined(self._function, now.clone(), *own)
            if outline.entries not in self._judged:
                whole, together = row_data.outlined(self._function, *_among_copies(row, now, rows))
                self._judged.add(outline.entries)
                self._holds_rows = row_data.holds_rows(outline, together, len(rows[0])) or not all(
                    len(a) == 1 and torch.allclose(b, b[:1], 1e-4, equal_nan=True)
                    for a, b in zip(_parts(result), _parts(whole), strict=True)
                )
        except _MISMATCHES:
            self._holds_rows = True
        return None if self._holds_rows else _parts(result)


def _among_copies(row: int, now: Tensor, rows: Sequence[Tensor]) -> list[Tensor]:
    return [now.clone(), *(x[row].repeat(len(x), 1) for x in rows)]


def _parts(result: Any) -> Sequence[Tensor]:
    return [result] if isinstance(result, Tensor) else result


def _whole(parts: Sequence[Tensor]) -> Any:
    return parts[0] if len(parts) == 1 else tuple(parts)
