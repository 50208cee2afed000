"""`patch`: sends other libraries' torchsde calls here."""

import sys
from typing import Any

from fastsde.solver import sdeint

_REPLACEMENTS = {
    "sdeint": (sdeint.torchsde_sdeint, sdeint.sdeint),
    "sdeint_adjoint": (sdeint.torchsde_sdeint_adjoint, sdeint.sdeint_adjoint),
}


class Patch:
    """In force from the moment it is made, until `undo` or the end of its `with` block."""

    def __init__(self) -> None:
        self._undo: list[tuple[dict[str, Any], str]] = []
        # This reaches torchsde itself, and whoever has run `from torchsde import sdeint`.
        for module_name, module in list(sys.modules.items()):
            space = getattr(module, "__dict__", {})
            for name, (theirs, ours) in _REPLACEMENTS.items():
                if space.get(name) is theirs and not module_name.startswith("torchsde."):
                    space[name] = ours
                    self._undo.append((space, name))

    def undo(self) -> None:
        while self._undo:
            space, name = self._undo.pop()
            space[name] = _REPLACEMENTS[name][0]

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch() -> Patch:
    """Makes torchsde.sdeint and torchsde.sdeint_adjoint ours, in the whole process.

    Use it as a context manager, or call .undo() on its result, to put torchsde's back.
    """
    return Patch()
