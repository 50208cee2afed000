"""Solves with the state in float64 whatever the SDE's dtype, since diagnostics subtract solves."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastsde.errors import NotFusableError
from fastsde.solver.fused import Fused
from fastsde.solver.noise import Noise
from fastsde.solver.problem import Problem
from fastsde.solver.rehearsal import rehearse
from fastsde.solver.reporting import report
from fastsde.solver.run import STEP_BY_STEP, stepper_for
from fastsde.solver.stepwise import Stepwise


def widened(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float64))


class PreciseSolver:
    """Solves over a problem's grid from any states, always with the same noise."""

    def __init__(self, problem: Problem, channels: int, backend: str, grad_mode: bool) -> None:
        # f and g are recorded in their own dtype, and the program built from that is float64.
        self._problem = problem = problem._replace(dtype=widened(problem.y0[:0]).dtype)
        self._noise = Noise(problem, True)
        # The relative rounding error of f and g.
        self.rounding = torch.finfo(torch.float64).eps
        refuse = functools.partial(report, problem.equation.owner, backend, instead=STEP_BY_STEP)
        try:
            obstacles = rehearse(problem, backend)[1]
        except RuntimeError as error:  # As from autograd.grad, since gradients are off here.
            obstacles = [NotFusableError(f"f or g raised {error!r} while it was recorded")]
        if not obstacles:
            self._stepper = stepper_for(
                problem, lambda n: Fused(problem, n, backend), refuse, False
            )
            return
        refuse(obstacles[0])
        self.rounding = torch.finfo(problem.y0.dtype).eps
        call = functools.partial(call_as_given, problem.y0, grad_mode)
        functions = problem.equation.functions
        equation = problem.equation._replace(
            functions={n: functools.partial(call, f) for n, f in functions.items()}
        )
        self._stepper = Stepwise(
            problem._replace(equation=equation, y0=widened(problem.y0)), channels
        )

    def __call__(self, states: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The trajectory, and the final value of y and of the scheme's extra state."""
        trajectory, finals = self._stepper.advance(self._problem.grid, states, self._noise)
        extra = (final.view_as(state) for final, state in zip(finals[1:], states[1:], strict=True))
        return trajectory, [trajectory[-1], *extra]


def call_as_given(
    y0: Tensor, grad_mode: bool, function: Callable[..., Any], t: Tensor, *rows: Tensor
) -> Any:
    """Calls one of an SDE's functions as the caller's own solve would, and widens its result."""
    is_differentiated = torch.is_grad_enabled()
    # f may take the gradient of a potential, which needs autograd even where the solve does not.
    with torch.set_grad_enabled(grad_mode or is_differentiated):
        y, *noise = (tensor.to(y0.dtype, copy=True) for tensor in rows)
        result = function(t, y.requires_grad_() if y0.requires_grad else y, *noise)

    def widen(value: Tensor) -> Tensor:
        return (value if is_differentiated else value.detach()).to(widened(y0[:0]).dtype)

    return widen(result) if isinstance(result, Tensor) else tuple(map(widen, result))
