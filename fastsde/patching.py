"""`patch`: sends other libraries' calls of torchsde, torchdiffeq and torchcde here."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from fastsde.ode import cdeint, odeint
from fastsde.solver import sdeint

_NAMES = ("sdeint", "sdeint_adjoint", "odeint", "odeint_adjoint", "cdeint")
# Their own modules go on calling the originals.
_LIBRARIES = ("torchsde.", "torchdiffeq.", "torchcde.", "fastsde.")


def _or_else(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(ours)
    def either(*args: Any, **kwargs: Any) -> Any:
        is_sde = "torchsde" in (kwargs.get("backend"), *(x for x in args if isinstance(x, str)))
        is_missing = odeint.missing_feature(kwargs.get("method"), kwargs.get("event_fn"))
        return (theirs if is_missing and not is_sde else ours)(*args, **kwargs)

    return either


@functools.cache
def _replacements() -> dict[int, Callable[..., Any]]:
    """By the id of the original. Importing these two takes SciPy with it, so it waits till now."""
    import torchcde
    import torchdiffeq

    pairs = (
        (odeint.odeint, torchdiffeq.odeint),
        (odeint.odeint_adjoint, torchdiffeq.odeint_adjoint),
        (cdeint.cdeint, torchcde.cdeint),
    )
    return {
        id(sdeint.torchsde_sdeint): sdeint.sdeint,
        id(sdeint.torchsde_sdeint_adjoint): sdeint.sdeint_adjoint,
        **{id(theirs): _or_else(ours, theirs) for ours, theirs in pairs},
    }


class Patch:
    """In force from the moment it is made, until `undo` or the end of its `with` block."""

    def __init__(self) -> None:
        self._undo: list[tuple[dict[str, Any], str, Any]] = []
        replacements = _replacements()
        # This reaches the libraries, and whoever has run `from torchsde import sdeint` or
        # `from torchdiffeq import odeint_adjoint as odeint`.
        for module_name, module in list(sys.modules.items()):
            space = {} if module_name.startswith(_LIBRARIES) else getattr(module, "__dict__", {})
            for name in _NAMES:
                if ours := replacements.get(id(space.get(name))):
                    self._undo.append((space, name, space[name]))
                    space[name] = ours

    def undo(self) -> None:
        while self._undo:
            space, name, theirs = self._undo.pop()
            space[name] = theirs

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch() -> Patch:
    """Makes these ours in the whole process: torchsde's sdeint and sdeint_adjoint, torchdiffeq's
    odeint and odeint_adjoint, and torchcde's cdeint. What we lack goes on to the original.

    Use it as a context manager, or call .undo() on its result, to put the originals back.
    """
    return Patch()
