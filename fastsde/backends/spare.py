"""Keeps the memory of one finished tape for the next.

malloc returns large blocks to the system, which must then clear each page again at the next
training step. That took a fifth of a solve. GPUs need none of this: torch caches their memory.
"""

import math
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

# malloc reuses smaller blocks by itself.
_SMALLEST_BYTES = 1 << 20

# At most one block. Each use of the dict is one operation, so threads need no lock.
_spare: dict[None, np.ndarray] = {}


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
    weakref.finalize(lease, _spare.__setitem__, None, block).atexit = False
    return torch.frombuffer(lease, dtype=like.dtype).view(shape).detach()
