"""Own times for what cannot be fused: f and g are called for each row, with its own scalar t."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastsde import brownian
from fastsde.backends import reference
from fastsde.own_times import resting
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
    _ways: dict[str, Callable[..., Any]] | None = None

    def advance(
        self, grid: Grid, states: Sequence[Tensor], noise: Noise
    ) -> tuple[Tensor, list[Tensor]]:
        # Before the steps, which the adjoint must be able to repeat call for call.
        if self._ways is None:
            problem, y = self._problem, states[0]
            assert problem.own is not None
            functions, self._ways = self._as_given(problem.equation.functions), {}
            for name in dict.fromkeys(call_names(problem.scheme, *problem.equation.kind, True)):
                rows = [y, y.new_zeros(len(y), self.channels)][: 1 + name.endswith("prod")]
                may_map = not self._repeats_calls
                self._ways[name] = _way(functions[name], may_map, problem.own.starts, *rows)
        return super().advance(grid, states, noise)

    def take_steps(
        self, functions: Functions, grid: Grid, noise: Noise, states: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        problem, y, ways = self._problem, states[0], self._ways
        assert problem.own is not None
        assert ways is not None
        equation, scheme, y0 = problem.equation, problem.scheme, problem.y0.detach().to(y.dtype)

        def call(name: str, function: Any, t: Tensor, *rows: Tensor) -> Any:
            return ways[name](function, t[:, 0].to(grid.times), *rows)

        own = {n: functools.partial(call, n, f) for n, f in self._as_given(functions).items()}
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


def _way(function: Any, may_map: bool, t: Tensor, *rows: Tensor) -> Callable[..., Any]:
    """The quickest of the ways below that suits this function, found by calling it."""
    try:
        among_copies = _parts(function(t[0].clone(), *(_copies(x, 0) for x in rows)))
        if not all(torch.allclose(x, x[:1], 1e-4, equal_nan=True) for x in among_copies):
            return _among_copies
        alone = _parts(function(t[0].clone(), *(x[:1].clone() for x in rows)))
    except _MISMATCHES:
        return _among_copies
    if [x.shape for x in alone] != [x[:1].shape for x in among_copies]:
        return _among_copies
    with contextlib.suppress(Exception):
        if may_map:
            _mapped(function, t, *rows)
            return _mapped
    return _alone


def _mapped(function: Any, t: Tensor, *rows: Tensor) -> Any:
    def one(now: Tensor, *row: Tensor) -> tuple[Tensor, ...]:
        return tuple(x[0] for x in _parts(function(now, *(x[None] for x in row))))

    return _whole(torch.vmap(one, randomness="different")(t.clone(), *rows))


def _alone(function: Any, t: Tensor, *rows: Tensor) -> Any:
    each = zip(t.unbind(), *(x.split(1) for x in rows), strict=True)
    results = [_parts(function(*(x.clone() for x in inputs))) for inputs in each]
    return _whole([torch.cat(kind) for kind in zip(*results, strict=True)])


def _among_copies(function: Any, t: Tensor, *rows: Tensor) -> Any:
    """A function that holds data for each row needs a whole batch: one row, in every place."""
    results = [
        [x[row] for x in _parts(function(now.clone(), *(_copies(x, row) for x in rows)))]
        for row, now in enumerate(t.unbind())
    ]
    return _whole([torch.stack(kind) for kind in zip(*results, strict=True)])


def _copies(x: Tensor, row: int) -> Tensor:
    return x[row].repeat(len(x), 1)


def _parts(result: Any) -> Sequence[Tensor]:
    return [result] if isinstance(result, Tensor) else result


def _whole(parts: Sequence[Tensor]) -> Any:
    return parts[0] if len(parts) == 1 else tuple(parts)
