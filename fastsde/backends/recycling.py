"""Keeps the memory of large tensors that have died for the next ones.

malloc returns large blocks to the system, which must then clear each page again at the next
training step. That can cost more than a kernel. GPUs need none of this: torch caches their memory.
"""

import collections
import math
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

# malloc reuses smaller blocks by itself.
_SMALLEST_BYTES = 1 << 20


class Recycler:
    """Holds at most `blocks`, of up to `largest` bytes and `slack` times what they are used for."""

    def __init__(self, blocks: int, largest: float = math.inf, slack: float = math.inf) -> None:
        self._largest, self._slack = largest, slack
        # Each use of it is one operation, so threads need no lock.
        self._spare: collections.deque[np.ndarray] = collections.deque(maxlen=blocks)

    def new_empty(self, like: Tensor, shape: Sequence[int]) -> Tensor:
        """like.new_empty(shape), in memory that comes back here when the tensor's storage dies."""
        size = math.prod(shape) * like.element_size()
        if not (_SMALLEST_BYTES <= size <= self._largest and like.is_cpu):
            return like.new_empty(shape)
        block = self._take(size)
        if block is None:
            block = like.new_empty(size, dtype=torch.uint8).numpy()
        lease = block[:size]
        weakref.finalize(lease, self._spare.append, block).atexit = False
        flat = torch.frombuffer(lease, dtype=like.dtype)
        return flat if len(shape) == 1 else flat.view(shape).detach()

    def release(self) -> None:
        """Frees what is held now. What is still in use will be freed by the end of its tensors."""
        old, self._spare = self._spare, collections.deque(maxlen=self._spare.maxlen)
        old.clear()

    def _take(self, size: int) -> np.ndarray | None:
        try:
            block = self._spare.pop()
        except IndexError:
            return None
        return block if size <= len(block) <= size * self._slack else None
