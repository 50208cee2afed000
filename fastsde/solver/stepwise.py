"""The same schemes and noise, one step at a time in PyTorch, for what cannot be fused."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastsde.backends import reference
from fastsde.precision import working_dtype
from fastsde.program import philox
from fastsde.program.symbols import BROWNIAN_STREAM, LEVY_AREA_STREAM, Tracer
from fastsde.schemes.base import Step
from fastsde.solver import launch, noise, pieces
from fastsde.solver.grid import Grid, through
from fastsde.solver.problem import Problem


def solve(problem: Problem, channels: int) -> tuple[Tensor, list[Tensor]]:
    states = problem.first_states(channels)
    if problem.grid.steps == 0:
        return problem.y0[None].clone(), list(states[1:])
    seed = problem.noise_seed()
    grids = pieces.split(problem.grid) if problem.save_memory else [problem.grid]
    parts = [functools.partial(_solve_piece, problem, grid, seed, channels) for grid in grids]
    trajectory, finals = pieces.chain(
        parts, states, problem.save_memory, problem.equation.functions.values()
    )
    return trajectory, finals[1:]


def _solve_piece(
    problem: Problem, grid: Grid, seed: Tensor, channels: int, states: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    scheme, field = problem.scheme, problem.equation.field()
    # A copy, since grids are shared between solves and f may write to t.
    times, dts = grid.times.clone().unbind(), grid.times.diff().unbind()
    first, second = (
        _normals(problem.y0, seed, stream, grid, channels)
        for stream in (BROWNIAN_STREAM, LEVY_AREA_STREAM)
    )

    def advance(step: int, current: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        t0, t1, dt = times[step], times[step + 1], dts[step]
        if problem.bm is None:
            increments = noise.from_normals(
                first(step), second(step) if scheme.needs_dU else None, dt
            )
            return scheme.next_states(field, Step(t0, t1, dt, *increments), *current)
        return scheme.next_states(
            field, Step(t0, t1, dt, *noise.query(problem.bm, t0, t1, scheme.needs_dU)), *current
        )

    return reference.run_steps(advance, states, grid.schedule(seed, grid.output_weights.dtype))


def _normals(
    y0: Tensor, seed: Tensor, stream: int, grid: Grid, channels: int
) -> Callable[[int], Tensor]:
    """step -> the draws that a fused solve would make."""
    dtype = working_dtype(y0.real.dtype)
    batch, width = len(y0), channels * (1 + y0.is_complex())

    def draw(steps: range) -> Tensor:
        counters = range(grid.first_step + steps.start, grid.first_step + steps.stop)
        if torch._C._are_functorch_transforms_active():
            normals = philox.draw("normal", seed, stream, counters, batch, width, dtype)
        else:
            # A kernel whose state is just the draw: Philox in PyTorch operations is far slower.
            tracer = Tracer(dtype, y0.device)
            tracer.state(width)
            program, _ = tracer.finish([tracer.draw("normal", width, stream)])
            schedule = through(grid.times[: len(steps) + 1], y0.device).schedule(seed, dtype)
            start = torch.zeros(batch, width, dtype=dtype, device=y0.device)
            normals = launch.run(
                "auto", program, [start], [], schedule._replace(first_step=counters.start), _quiet
            )[0][1:]
        if y0.is_complex():
            normals = torch.complex(normals[..., :channels], normals[..., channels:]) * math.sqrt(
                0.5
            )
        return normals.to(y0.dtype)

    return reference.in_batches(draw, grid.steps, batch * width)


def _quiet(message: str) -> None:
    """The solve has already said that it is not fused."""
