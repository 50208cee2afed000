"""Solves with the state in float64 whatever the SDE's dtype, since diagnostics subtract solves."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastsde.errors import NotFusableError
from fastsde.solver import dispatch, fused, stepwise
from fastsde.solver.problem import Problem


def widened(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float64))


class _Tracing(fused.Tracing):
    """Records f and g in their own dtype, and builds a float64 program from the record."""

    def _find_stretches(self) -> list[fused.Stretch]:
        self.dtype = torch.float64
        return super()._find_stretches()


class PreciseSolver:
    """Solves over a problem's grid from any states, always with the same noise."""

    def __init__(self, problem: Problem, channels: int, backend: str, grad_mode: bool) -> None:
        self._call = functools.partial(call_as_given, problem.y0, grad_mode)
        self._problem, self._channels, self._backend = problem, channels, backend
        self._warn = functools.partial(dispatch.warn_once, problem.equation.owner)
        self._tracing = None
        # The relative rounding error of f and g.
        self.rounding = torch.finfo(torch.float64).eps
        try:
            self._tracing = _Tracing(problem)
        except NotFusableError as error:
            dispatch.refuse_if_named(backend, str(error), error.__cause__)
            if backend == "auto":
                self._warn(f"not fused: {error}. Solving step by step; see fastsde.explain().")
            self.rounding = torch.finfo(problem.y0.dtype).eps

    def __call__(self, states: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The trajectory, and the final value of y and of the scheme's extra state."""
        problem = self._problem._replace(y0=states[0], extra_state=tuple(states[1:]))
        if self._tracing:
            self._tracing.problem = problem
            trajectory, extra = self._tracing.solve(self._backend, self._warn)
        else:
            functions = {
                name: functools.partial(self._call, function)
                for name, function in problem.equation.functions.items()
            }
            equation = problem.equation._replace(functions=functions)
            trajectory, extra = stepwise.solve(problem._replace(equation=equation), self._channels)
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
