"""What is said when a solve is not fused: an error if a backend was named, else one warning."""

import contextlib
import sys
import warnings
import weakref
from pathlib import Path
from typing import Any

import torch

from fastsde.backends.choosing import registry
from fastsde.errors import FallbackWarning, NotFusableError, NotWorthFusingError

_LIBRARIES = (str(Path(__file__).parents[1]), str(Path(torch.__file__).parent))

# id of a living SDE -> what it has been warned about.
_warned: dict[int, set[str]] = {}


def report(sde: Any, backend: str, error: NotFusableError, instead: str) -> None:
    advice = f" {error.advice}" if error.advice else ""
    if backend in registry.FUSED:
        raise NotFusableError(
            f"backend={backend!r} cannot run this solve: {error}.{advice} "
            "backend='auto' would solve it unfused.",
            error.advice,
        ) from error.__cause__
    if backend == "auto" and not isinstance(error, NotWorthFusingError):
        warn_once(sde, f"not fused: {error}.{advice} {instead}.")


def warn_once(sde: Any, message: str, category: type[Warning] = FallbackWarning) -> None:
    if message in _warned.get(id(sde), ()):
        return
    warn(message, category)
    # An object that cannot be weakly referenced is left to Python's once-per-line filter.
    with contextlib.suppress(TypeError):
        weakref.finalize(sde, _warned.pop, id(sde), None)
        _warned.setdefault(id(sde), set()).add(message)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns at the caller's line."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
