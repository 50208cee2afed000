"""How much memory a tape may take, and where it comes from."""

import numbers
import sys

from torch import Tensor

from fastsde.backends.recycling import Recycler

_tapes = Recycler(blocks=1)

_budget: int | None = None


def empty_like(like: Tensor, shape: tuple[int, ...], recycles: bool) -> Tensor:
    return _tapes.new_empty(like, shape) if recycles else like.new_empty(shape)


def set_tape_budget(size: float | None) -> int | None:
    """Sets how many bytes a solve may keep for its backward pass, and returns the last setting.

    A solve that would need more computes its forward pass twice instead. None restores the
    defaults: 64 MB on the CPU and 256 MB on a GPU. The setting holds for the whole process.
    """
    global _budget
    if size is not None:
        if isinstance(size, bool) or not isinstance(size, numbers.Real):
            raise TypeError(f"The tape budget must be a number of bytes or None, not {size!r}.")
        if not size >= 0:
            raise ValueError(f"The tape budget must be at least 0 bytes, not {size}.")
    previous, _budget = _budget, None if size is None else int(min(size, sys.maxsize))
    _tapes.release()
    return previous


def budget(default: int) -> int:
    return default if _budget is None else _budget
