"""How much memory a tape may take, and the reuse of a finished tape's memory for the next.

malloc returns large blocks to the system, which must then clear each page again at the next
training step. That took a fifth of a solve. GPUs need none of this: torch caches their memory.
"""

import math
import numbers
import sys
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

# malloc reuses smaller blocks by itself.
_SMALLEST_BYTES = 1 << 20

# At most one block. Each use of the dict is one operation, so threads need no lock.
_spare: dict[None, np.ndarray] = {}

_budget: int | None = None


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
    _spare.clear()
    return previous


def budget(default: int) -> int:
    return default if _budget is None else _budget


def empty_like(like: Tensor, shape: Sequence[int]) -> Tensor:
    """like.new_empty(shape), in memory that comes back here when the tensor's storage dies."""
    size = math.prod(shape) * like.element_size()
    if size < _SMALLEST_BYTES or not like.is_cpu:
        return like.new_empty(shape)
    block = _spare.pop(None, None)
    if block is None or len(block) < size:
        del block
        block = like.new_empty(size, dtype=torch.uint8).numpy()
    lease = block[:size]
    weakref.finalize(lease, _give_back, block, _budget).atexit = False
    return torch.frombuffer(lease, dtype=like.dtype).view(shape).detach()


def _give_back(block: np.ndarray, budget_then: int | None) -> None:
    if budget_then == _budget:
        _spare[None] = block
