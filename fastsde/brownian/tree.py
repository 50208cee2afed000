"""Asks a torchsde BrownianInterval at a fraction of its own cost, for the same bits.

Its values follow from its tree of splits and each split's seeds. We grow that tree as its own
queries would, so the two can take turns. Only the cache of values is our own.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torchsde
from torch import Tensor
from torchsde._brownian.brownian_interval import _Interval

from fastsde.brownian import span
from fastsde.brownian.recent import Recent
from fastsde.brownian.seeds import spawner
from fastsde.torch_internals import outside_transforms, transforms_active

# The release whose private fields and arithmetic this file follows.
IS_KNOWN = torchsde.__version__ == "0.2.6"

# A sliver of a step can ask for a tree so fine that torchsde would never finish it.
_MOST_LEAVES = 1 << 24
_LARGEST_BUCKET = 100


class Reader:
    def __init__(self, bm: Any) -> None:
        self.bm = bm
        self._seeds = spawner(bm._entropy, bm._pool_size)
        self._round = bm._round if bm._tol else float
        self._values = Recent.of_increments(math.prod(bm._size), bm._cache_size)
        W, H = bm._w_h
        # NumPy rounds as PyTorch does, and costs a third as much on small arrays.
        self._on_numpy = (
            all(type(x) is Tensor and x.is_cpu and not x.requires_grad for x in (W, H))
            and W.dtype in (torch.float32, torch.float64)
            and W.dim() > 0
            and not transforms_active()
            and all(torch.autograd.forward_ad.unpack_dual(x).tangent is None for x in (W, H))
        )
        self._root = (W.numpy(), H.numpy()) if self._on_numpy else (W, H)

    def ask(self, ta: float, tb: float, needs_U: bool) -> tuple[Tensor, ...]:
        """(W,) or (W, U), in memory of their own."""
        W, *U = self._ask(ta, tb, needs_U)
        return (*map(torch.from_numpy, (W.copy(), *U)),) if self._on_numpy else (W.clone(), *U)

    def table(self, times: list[float], needs_U: bool) -> list[Tensor]:
        """[W] or [W, U] for each step between `times`, stacked."""
        steps = map(self._ask, times, times[1:], [needs_U] * len(times))
        kinds = zip(*steps, strict=True)
        return [torch.from_numpy(np.array(x)) if self._on_numpy else torch.stack(x) for x in kinds]

    def midways(self) -> list[float | None]:
        """The tree without its depth, which would overflow pickle's stack."""
        return [node._midway for node in self._walk()]

    def regrow(self, midways: list[float | None]) -> None:
        for node, midway in zip(self._walk(), midways, strict=True):
            if midway is not None:
                self._split(node, midway)

    def _walk(self) -> Iterator[Any]:
        stack = [self.bm]
        while stack:
            yield (node := stack.pop())
            if node._midway is not None:
                stack += node._right_child, node._left_child

    def _ask(self, ta: float, tb: float, needs_U: bool) -> tuple[Any, ...]:
        bm = self.bm
        ta, tb = span.within(bm, ta, tb)
        nodes = []
        if ta < tb:
            if bm._dt is None and not bm._halfway_tree:
                self._count(tb - ta)
            nodes = self._locate(bm._last_interval, ta, tb)
        if not nodes:
            zeros = np.zeros_like if self._on_numpy else torch.zeros_like
            return tuple(zeros(self._root[0]) for _ in range(1 + needs_U))
        bm._last_interval = nodes[-1]
        W, H = self._value(nodes[0])
        for node in nodes[1:]:
            next_W, next_H = self._value(node)
            if needs_U:
                later = (node._end - node._start) * (next_H + 0.5 * W)
                H = (later + (node._start - ta) * (H - 0.5 * next_W)) / (node._end - ta)
            W = W + next_W
        return (W, (tb - ta) * (0.5 * W + H)) if needs_U else (W,)

    def _count(self, step: float) -> None:
        """With no dt given, the tree is refined whenever the mean step has halved."""
        bm = self.bm
        count = bm._num_evaluations = bm._num_evaluations + 1
        if count <= 0:
            return
        bm._average_dt = (step + bm._average_dt * (count - 1)) / count
        if not bm._average_dt < 0.5 * bm._tree_dt:
            return
        bucket = _LARGEST_BUCKET if bm._cache_size is None else min(bm._cache_size, _LARGEST_BUCKET)
        step = min(bm._tree_dt, step)
        longest = step * bucket * 0.8
        if longest * _MOST_LEAVES < bm._end - bm._start:
            return
        bm._tree_dt = step
        for node in self._walk():
            if node._end - node._start > longest:
                middle = self._round((node._end + node._start) / 2)
                if node._start < middle < node._end:
                    self._locate(node, node._start, middle)

    def _locate(self, node: Any, ta: float, tb: float) -> list[Any]:
        """The nodes that make up [ta, tb]: none if that is shorter than the tree resolves."""
        ta, tb = self._round(ta), self._round(tb)
        found = []
        later: list[tuple[Any, float, float]] = []
        while True:
            if ta < node._start or tb > node._end:
                node = node._parent
            elif ta == node._start and tb == node._end:
                found.append(node)
                if not later:
                    return found
                node, ta, tb = later.pop()
            elif node._midway is None:
                from_start = ta == node._start
                if not self._reach(node, tb if from_start else ta):
                    return []
                node = node._left_child if from_start else node._right_child
            elif tb <= node._midway:
                node = node._left_child
            elif ta >= node._midway:
                node = node._right_child
            else:
                later.append((node._right_child, node._midway, tb))
                node, tb = node._left_child, node._midway

    def _reach(self, node: Any, t: float) -> bool:
        """Splits a leaf until t is an edge. False if halving would go on for ever."""
        if not self.bm._halfway_tree:
            self._split(node, t)
            return True
        while True:
            middle = self._round(0.5 * (node._end + node._start))
            if middle != t and not node._start < middle < node._end:
                return False
            self._split(node, middle)
            if middle == t:
                return True
            node = node._right_child if t > middle else node._left_child

    def _split(self, node: Any, midway: float) -> None:
        parent = node._parent
        key = node._spawn_key = 0 if parent is None else 2 * parent._spawn_key + 1 - node._is_left
        depth = node._depth = 0 if parent is None else parent._depth + 1
        node._W_seed, node._H_seed, node._left_a_seed, node._right_a_seed = self._seeds(key, depth)
        left = node._left_child = _Interval.__new__(_Interval)
        right = node._right_child = _Interval.__new__(_Interval)
        left._start, left._end, left._is_left = node._start, midway, True
        right._start, right._end, right._is_left = midway, node._end, False
        left._parent = right._parent = node
        left._top = right._top = self.bm
        left._midway = right._midway = None
        node._midway = midway

    def _value(self, node: Any) -> tuple[Any, Any]:
        descent = []
        while (value := self._values.get(node)) is None and node._parent is not None:
            descent.append(node)
            node = node._parent
        value = value or self._root
        for child in reversed(descent):
            left, right = self._children(node, *value)
            self._values.put(node._left_child, left)
            self._values.put(node._right_child, right)
            node, value = child, left if child._is_left else right
        return value

    def _children(self, node: Any, W: Any, H: Any) -> tuple[Any, Any]:
        """The bridge. Each product and sum is in torchsde's order, which decides the last bit."""
        inverse = 1 / (node._end - node._start)
        left, right = node._midway - node._start, node._end - node._midway
        first = self._normal(node._W_seed, 0)
        if not self.bm._have_H:
            left_W = left * W * inverse + math.sqrt(left * right * inverse) * first
            return (left_W, None), (W - left_W, None)
        second = self._normal(node._H_seed, 1)
        scale = 0.5 * math.sqrt(left * right / (left * left**2 + right * right**2))
        a, b, c = scale * left**2 * inverse, scale * right**2 * inverse, scale * (1 / math.sqrt(3))
        bulge = 2 * (a * left + b * right) * inverse * first
        p, q = left * inverse, right * inverse
        return (
            (
                p * W + 6 * p * right * inverse * H + bulge,
                p**2 * H - a * first + c * right * second,
            ),
            (q * W - 6 * q * left * inverse * H - bulge, q**2 * H - b * first - c * left * second),
        )

    @functools.cached_property
    def _generator(self) -> torch.Generator:
        return torch.Generator(self.bm._device)

    @functools.cached_property
    def _buffers(self) -> list[tuple[Tensor, np.ndarray]]:
        arrays = [np.empty(self.bm._size, self._root[0].dtype) for _ in range(2)]
        with torch.inference_mode(False), outside_transforms():
            return [(torch.from_numpy(array), array) for array in arrays]

    def _normal(self, seed: int, slot: int) -> Any:
        generator, bm = self._generator.manual_seed(int(seed)), self.bm
        if self._on_numpy:
            tensor, array = self._buffers[slot]
            with outside_transforms():
                tensor.normal_(generator=generator)
            return array
        return torch.randn(bm._size, dtype=bm._dtype, device=bm._device, generator=generator)
