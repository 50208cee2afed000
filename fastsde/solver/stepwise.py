"""The same schemes and noise, one step at a time in PyTorch, for what cannot be fused."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastsde import brownian
from fastsde.backends import reference
from fastsde.program.symbols import BROWNIAN_STREAM, LEVY_AREA_STREAM
from fastsde.schemes.base import Field, Functions, Step
from fastsde.solver import adjoint, pieces
from fastsde.solver.grid import Grid
from fastsde.solver.noise import Noise
from fastsde.solver.problem import Problem
from fastsde.torch_internals import FAULT, is_transformed


class Stepwise:
    draws = False

    def __init__(
        self,
        problem: Problem,
        channels: int,
        is_repeatable: bool = False,
        written: Sequence[Tensor] | None = (),
    ) -> None:
        """`is_repeatable`: calling f and g more or less often than torchsde makes no difference.
        `written`: the tensors that they change in place, or None if they keep state out of reach.
        """
        self._problem, self.channels, self.steps_taken = problem, channels, 0
        self._repeats_calls, self._written = not is_repeatable, list(written or ())
        self._recomputes = (
            problem.save_memory and written is not None and not (FAULT or is_transformed())
        )
        self.prefers_two_passes = self._recomputes and is_repeatable
        self._recomputes &= is_repeatable or not problem.control

    def first_states(self) -> list[Tensor]:
        return self._problem.working_states(self._problem.first_states(self.channels))

    def advance(
        self, grid: Grid, states: Sequence[Tensor], noise: Noise
    ) -> tuple[Tensor, list[Tensor]]:
        equation, functions = self._problem.equation, self._problem.equation.functions
        if not (self._recomputes and torch.is_grad_enabled() and grid.steps > 1):
            return self.take_steps(functions, grid, noise, states)
        noise.seed()  # Now, or a piece would draw it from torch's generator in its first run alone.
        roots = equation.known.inputs if equation.known else list(functions.values())
        length, parts = pieces.root_length(grid.steps), []
        for start in range(0, grid.steps, length):
            part = grid.piece(start, min(start + length, grid.steps))
            piece = functools.partial(self.take_steps, functions, part, noise)
            parts.append(functools.partial(adjoint.recomputed, piece, roots, self._written))
        return pieces.chain(parts, states)

    def take_steps(
        self, functions: Functions, grid: Grid, noise: Noise, states: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        equation, scheme, y = self._problem.equation, self._problem.scheme, states[0]
        field = Field(
            self._as_given(functions), equation.noise_type, equation.sde_type, self._repeats_calls
        )
        # A copy, since grids are shared between solves and f may write to t.
        times, dts = grid.times.clone().unbind(), grid.times.diff().unbind()
        on_host = grid.original.times.unbind() if grid.original else times
        seed = noise.seed()
        first, second = (
            normals_by_step(y, seed, stream, grid, self.channels)
            for stream in (BROWNIAN_STREAM, LEVY_AREA_STREAM)
        )
        # A product may edit its noise, and that must not reach the bm's own.
        copies = any(name.endswith("prod") for name in functions)

        def advance(step: int, current: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            t0, t1, dt = times[step], times[step + 1], dts[step]
            increments: Sequence[Any] = ()
            if noise.bm is None and self.channels:
                increments = brownian.from_normals(
                    first(step), second(step) if scheme.needs_dU else None, dt
                )
            elif self.channels:
                answer = noise.ask(on_host[step], on_host[step + 1])
                increments = [part.to(y.dtype, copy=copies) for part in answer]
            return scheme.next_states(field, Step(t0, t1, dt, *increments), *current)

        return reference.run_steps(
            advance, states, grid.on_host.schedule(torch.empty(0), grid.output_weights.dtype)
        )

    def _as_given(self, functions: Functions) -> Functions:
        """They get t and y as the caller gave them, though the solve's own may be wider."""
        problem = self._problem
        like, given = problem.time_like, problem.y0.dtype
        if like is None and given == problem.dtype:
            return functions

        def call(function: Callable[..., Any], t: Tensor, *rows: Tensor) -> Any:
            t = t if like is None else t.to(like.dtype).reshape(like.shape)
            result = function(t, *(x.to(given) for x in rows))
            return (
                result.to(problem.dtype)
                if isinstance(result, Tensor)
                else tuple(x.to(problem.dtype) for x in result)
            )

        return {name: functools.partial(call, f) for name, f in functions.items()}


def normals_by_step(
    y: Tensor, seed: Tensor, stream: int, grid: Grid, channels: int
) -> Callable[[int], Tensor]:
    """step -> the draws that a fused solve would make."""

    def draw(steps: range) -> Tensor:
        counters = range(grid.first_step + steps.start, grid.first_step + steps.stop)
        return brownian.normals(seed, stream, counters, len(y), channels, y.dtype, y.device)

    return reference.in_batches(draw, grid.steps, len(y) * channels)
