"""A checked problem's way to its solution: the choice of a stepper, and of the steps."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastsde.errors import NotFusableError, NotWorthFusingError
from fastsde.own_times import solving as own_times
from fastsde.own_times.stepping import stepwise
from fastsde.precision import is_autocasting, without_autocast
from fastsde.program.rows import MAX_WIDTH
from fastsde.schemes.calls import call_names
from fastsde.solver import adaptive
from fastsde.solver.fused import Fused
from fastsde.solver.noise import Noise
from fastsde.solver.problem import Problem
from fastsde.solver.reporting import report
from fastsde.solver.watched import Watched
from fastsde.torch_internals import FAULT, is_transformed

STEP_BY_STEP = "Solving step by step; see fastsde.explain()"
TRANSFORMED = "forward-mode differentiation or a torch.func transform is active"


def solve(problem: Problem, backend: str) -> tuple[Tensor, list[Tensor]]:
    """The trajectory, and the scheme's final extra state."""
    stepper = stepper_for(
        problem,
        lambda channels: Fused(problem, channels, backend),
        functools.partial(report, problem.equation.owner, backend, instead=STEP_BY_STEP),
        must_pay=backend == "auto",
    )
    states, y0 = [] if problem.own else stepper.first_states(), problem.y0
    if problem.own:
        trajectory, finals = own_times.solve(stepper, problem)
    elif not problem.grid.steps:
        trajectory, finals = y0[None].clone(), states
    elif problem.control:
        noise = adaptive.AdaptiveNoise(problem, stepper.channels)
        trajectory, finals = adaptive.solve(stepper, problem, noise, states)
    else:
        trajectory, finals = stepper.advance(problem.grid, states, Noise(problem, stepper.draws))
    if isinstance(stepper, Watched):
        stepper.finish()
    if trajectory.dtype != y0.dtype and problem.dtype != y0.dtype:
        trajectory = trajectory.to(y0.dtype)
    if len(finals) == 1:
        return trajectory, []
    extra = zip(finals[1:], problem.state_shapes(stepper.channels)[1:], strict=True)
    return trajectory, [final.reshape(shape).to(y0.dtype) for final, shape in extra]


def stepper_for(
    problem: Problem,
    kernel: Callable[[int], Any],
    refuse: Callable[[NotFusableError], None],
    must_pay: bool,
) -> Any:
    """The arguments are those of `Watched`. It calls each of the user's functions once."""
    equation, y0 = problem.equation, problem.y0
    obstacle = _obstacle(problem, must_pay)
    is_stepped = obstacle or not problem.has_work_to_fuse
    if equation.known:
        channels = equation.noise_channels(y0, problem.bm, y0.shape[1])
    elif is_stepped:
        channels = equation.check_by_calling(problem.first_time(), y0, problem.bm)
    else:
        return Watched(problem, kernel, refuse, must_pay)
    if not is_stepped:
        return Known(problem, channels, kernel(channels))
    if obstacle and problem.has_work_to_fuse:
        refuse(obstacle)
    return stepwise(problem, channels, bool(equation.known))


def _obstacle(problem: Problem, must_pay: bool) -> NotFusableError | None:
    """One that shows without a call of f or g."""
    if problem.y0.shape[1] > MAX_WIDTH:
        return NotFusableError(f"the state has over {MAX_WIDTH:,} channels")
    if problem.dtype not in (torch.float32, torch.float64):
        return NotFusableError(f"the state is {problem.y0.dtype}")
    if FAULT or is_transformed():
        return NotFusableError(FAULT or TRANSFORMED)
    if must_pay and _is_one_small_step(problem):
        return NotWorthFusingError("one step of this method is quicker unfused")
    return None


def _is_one_small_step(problem: Problem) -> bool:
    """Recording costs more than such a step. Only a fused one obeys `seed` in dropout, or stays
    out of autocast.
    """
    if problem.grid.steps != 1 or problem.equation.known or problem.control or problem.own:
        return False
    calls = call_names(problem.scheme, *problem.equation.kind)
    return len(calls) <= 2 and problem.seed is None and not is_autocasting(problem.y0)


class Known:
    """The stepper of a built-in model, which has its record without being called."""

    draws = False
    # A search for adaptive steps keeps no tape, so gradients take a second pass.
    prefers_two_passes = True
    steps_taken = 0

    def __init__(self, problem: Problem, channels: int, kernel: Any) -> None:
        self.channels, self._problem = channels, problem
        self.advance = functools.partial(kernel.advance, problem.equation.known)

    def first_states(self) -> list[Tensor]:
        with without_autocast(self._problem.y0):
            return self._problem.working_states(self._problem.first_states(self.channels))
