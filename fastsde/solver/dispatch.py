"""Fused if possible, else step by step; and the warning that says which."""

import contextlib
import functools
import sys
import warnings
import weakref
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastsde.backends import registry
from fastsde.errors import FallbackWarning, NotFusableError
from fastsde.solver import fused, noise, stepwise
from fastsde.solver.problem import Problem

_LIBRARIES = (str(Path(__file__).parents[1]), str(Path(torch.__file__).parent))

# id of a living SDE -> what it has been warned about.
_warned: dict[int, set[str]] = {}


def solve(problem: Problem, backend: str) -> tuple[Tensor, list[Tensor]]:
    """The trajectory, and the scheme's final extra state."""
    equation = problem.equation
    noise.check_matches(problem.bm, problem.y0)
    reason = None
    if problem.has_work_to_fuse:
        try:
            tracing = fused.Tracing(problem)
        except NotFusableError as error:
            refuse_if_named(backend, str(error), error.__cause__)
            reason = str(error)
        else:
            return tracing.solve(backend, functools.partial(warn_once, equation.owner))
    channels = equation.check_by_calling(problem.grid.times[0].clone(), problem.y0, problem.bm)
    if reason and backend == "auto":
        warn_once(
            equation.owner, f"not fused: {reason}. Solving step by step; see fastsde.explain()."
        )
    return stepwise.solve(problem, channels)


def refuse_if_named(backend: str, reason: str, cause: BaseException | None = None) -> None:
    if backend in registry.FUSED:
        raise NotFusableError(
            f"backend={backend!r} cannot run this solve: {reason}. "
            "backend='auto' would solve it unfused."
        ) from cause


def warn_once(sde: Any, message: str, category: type[Warning] = FallbackWarning) -> None:
    if message in _warned.get(id(sde), ()):
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
    # An object that cannot be weakly referenced is left to Python's once-per-line filter.
    with contextlib.suppress(TypeError):
        weakref.finalize(sde, _warned.pop, id(sde), None)
        _warned.setdefault(id(sde), set()).add(message)
