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
from fastsde.solver import pieces, stand_in
from fastsde.solver.equation import Equation
from fastsde.solver.grid import Grid
from fastsde.solver.noise import Noise
from fastsde.solver.record import Recorded
from fastsde.torch_internals import FAULT, is_transformed


class Stepwise:
    def __init__(self, recorded: Recorded) -> None:
        self._problem = problem = recorded.problem
        self.channels, self.steps_taken = recorded.channels, 0
        self._repeats_calls = not (problem.equation.known or recorded.capture.is_repeatable)
        self._effects = recorded.capture.effects
        self._recomputes = problem.save_memory and not (FAULT or is_transformed())
        self.prefers_two_passes = self._recomputes and not self._repeats_calls
        self._recomputes &= self.prefers_two_passes or not problem.control

    def first_states(self) -> list[Tensor]:
        problem = self._problem
        states = problem.first_states(self.channels)
        return [
            state.to(problem.dtype) if problem.dtype != problem.y0.dtype else state
            for state in states
        ]

    def advance(
        self, grid: Grid, states: Sequence[Tensor], noise: Noise
    ) -> tuple[Tensor, list[Tensor]]:
        equation = self._problem.equation
        noise.seed()  # Now, or a piece would draw it from torch's generator in its first run alone.
        recomputes = self._recomputes and torch.is_grad_enabled()
        if not (recomputes and stand_in.can_stand_in(equation, self._effects)):
            return self._take_steps(equation, grid, noise, states)

        def second_run(part: Grid) -> pieces.Piece:
            copy = stand_in.as_it_is_now(equation, self._effects)
            return functools.partial(self._take_steps, copy, part, noise)

        length = pieces.root_length(grid.steps)
        parts = [
            grid.piece(start, min(start + length, grid.steps))
            for start in range(0, grid.steps, length)
        ]
        firsts = [functools.partial(self._take_steps, equation, part, noise) for part in parts]
        return pieces.chain(
            firsts, states, True, [functools.partial(second_run, part) for part in parts]
        )

    def _take_steps(
        self, equation: Equation, grid: Grid, noise: Noise, states: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        scheme, y = self._problem.scheme, states[0]
        field = Field(
            self._functions(equation), equation.noise_type, equation.sde_type, self._repeats_calls
        )
        # A copy, since grids are shared between solves and f may write to t.
        times, dts = grid.times.clone().unbind(), grid.times.diff().unbind()
        seed = noise.seed()
        first, second = (
            _normals(y, seed, stream, grid, self.channels)
            for stream in (BROWNIAN_STREAM, LEVY_AREA_STREAM)
        )
        # A product may edit its noise, and that must not reach the bm's own.
        copies = any(name.endswith("prod") for name in equation.functions)

        def advance(step: int, current: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            t0, t1, dt = times[step], times[step + 1], dts[step]
            increments: Sequence[Any]
            if noise.bm is None:
                increments = brownian.from_normals(
                    first(step), second(step) if scheme.needs_dU else None, dt
                )
            else:
                increments = [part.to(y.dtype, copy=copies) for part in noise.ask(t0, t1)]
            return scheme.next_states(field, Step(t0, t1, dt, *increments), *current)

        return reference.run_steps(
            advance, states, grid.on_host.schedule(torch.empty(0), grid.output_weights.dtype)
        )

    def _functions(self, equation: Equation) -> Functions:
        """They get t and y as the caller gave them, though the solve's own may be wider."""
        problem = self._problem
        like, given = problem.time_like, problem.y0.dtype
        if like is None and given == problem.dtype:
            return equation.functions

        def call(function: Callable[..., Any], t: Tensor, *rows: Tensor) -> Any:
            t = t if like is None else t.to(like.dtype).reshape(like.shape)
            result = function(t, *(x.to(given) for x in rows))
            return (
                result.to(problem.dtype)
                if isinstance(result, Tensor)
                else tuple(x.to(problem.dtype) for x in result)
            )

        return {name: functools.partial(call, f) for name, f in equation.functions.items()}


def _normals(
    y: Tensor, seed: Tensor, stream: int, grid: Grid, channels: int
) -> Callable[[int], Tensor]:
    """step -> the draws that a fused solve would make."""

    def draw(steps: range) -> Tensor:
        counters = range(grid.first_step + steps.start, grid.first_step + steps.stop)
        return brownian.normals(seed, stream, counters, len(y), channels, y.dtype, y.device)

    return reference.in_batches(draw, grid.steps, len(y) * channels)
