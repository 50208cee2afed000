"""One Brownian path made of counter-based noise.

The path is a row of cells, which queries lay down as they reach new times. Cell k holds the draws
of a kernel's step k, so the first solve's steps are the cells. A later time inside a cell splits
it by a Brownian bridge. Only times are kept: any value can be drawn again.
"""

import bisect
import functools
import math
from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastsde.brownian.draws import normals
from fastsde.brownian.pieces import Piece, bridge, join, own_area, wedge
from fastsde.brownian.recent import Recent
from fastsde.program.symbols import BROWNIAN_STREAM, LEVY_AREA_STREAM
from fastsde.torch_internals import FAULT, outside_transforms

# Far above the streams that a step program takes for dropout.
_BRIDGE_W, _BRIDGE_H, _CELL_AREA, _PART_AREA = range(1 << 30, (1 << 30) + 4)
# Cells before the first have negative numbers, and count back from the largest step.
_STEPS = 1 << 31
_NUMBERS_PER_DRAW = 1 << 16
_MOST_STEPS_PER_DRAW = 128
_KEPT_DRAWS = 8


class Part(NamedTuple):
    """A cell, or one side of a split."""

    start: float
    end: float
    # The cell's number; for a side, twice the split's number, plus 1 on the right.
    number: int
    # The number of splits between it and its cell.
    depth: int


class Path:
    def __init__(
        self,
        seed: int,
        size: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        levy_area: str,
        cache_size: int | None,
    ) -> None:
        # Signed, as a kernel takes it.
        self.seed = (seed + 2**63) % 2**64 - 2**63
        self.size, self.dtype, self.device = size, dtype, device
        self._levy_area, self._has_H = levy_area, levy_area != "none"
        # On small arrays, a NumPy operation costs a quarter of PyTorch's.
        self._on_numpy = device.type == "cpu" and size != () and not FAULT
        self._edges = array("d")
        # Where cell 0 starts in `_edges`.
        self._origin = 0
        self._sides: dict[Part, tuple[Part, Part]] = {}
        self._parents: list[Part] = []
        numbers = math.prod(size)
        # A power of two, so that blocks of cells line up with draws.
        at_once = min(max(1, _NUMBERS_PER_DRAW // numbers), _MOST_STEPS_PER_DRAW)
        self._steps_per_draw = 1 << at_once.bit_length() - 1
        self._draws = Recent(_KEPT_DRAWS)
        self._pieces = Recent.of_increments(numbers, cache_size)

    def lay(self, times: np.ndarray) -> int | None:
        """Makes the steps between increasing float64 `times` cells, and numbers the first.

        None if earlier queries rule that out.
        """
        edges = self._edges
        if edges and times[0] < edges[self._origin]:
            return None
        at = bisect.bisect_left(edges, times[0])
        laid, wanted = edges[at : at + len(times)].tobytes(), times.tobytes()
        if not wanted.startswith(laid):
            return None
        edges.frombytes(wanted[len(laid) :])
        return at - self._origin

    def table(self, first: int, count: int, needs_U: bool) -> list[Tensor]:
        """[W] or [W, U] of `count` cells, stacked. They do not straddle cell 0's start."""
        at = first + self._origin
        lengths = np.diff(self._edges[at : at + count + 1]).reshape(-1, *[1] * len(self.size))
        steps = range(first, first + count)
        W = self._normals(BROWNIAN_STREAM, steps, self.size).mul_(self._tensor(np.sqrt(lengths)))
        if not needs_U:
            return [W]
        H = self._normals(LEVY_AREA_STREAM, steps, self.size)
        H *= self._tensor(np.sqrt(lengths / 12))
        return [W, H.add_(W, alpha=0.5).mul_(self._tensor(lengths))]

    def increment(self, ta: float, tb: float, needs_U: bool) -> tuple[Tensor, ...]:
        """(W,) or (W, U) for ta < tb, in memory of their own."""
        before, cells, after = self._cover(ta, tb)
        pieces = [*map(self._value, before)]
        if cells:
            pieces += [self._block(*block) for block in _aligned_blocks(cells)]
        pieces += map(self._value, after)
        W, H, length = functools.reduce(join, pieces)
        results = (1.0 * W, (H + 0.5 * W) * length) if needs_U else (1.0 * W,)
        return (*map(torch.from_numpy, results),) if self._on_numpy else results

    def area(self, ta: float, tb: float) -> Tensor:
        """The Levy area: approximated on each part, and joined by Chen's relation."""
        before, cells, after = self._cover(ta, tb)
        size = (*self.size, self.size[-1])
        total, A = self._tensor(np.zeros(self.size)), self._tensor(np.zeros(size))
        for part in (*before, *map(self._cell, cells), *after):
            W, H, length = self._value(part)
            piece = Piece(torch.as_tensor(W), torch.as_tensor(H), length)
            stream = _PART_AREA if part.depth else _CELL_AREA
            noise = self._normals(stream, range(part.number, part.number + 1), size)[0]
            A = A + own_area(piece, noise, self._levy_area) + 0.5 * wedge(total, piece.W)
            total = total + piece.W
        return A

    def outline(self) -> Iterator[Part]:
        """Every cell in order, each followed by its parts."""
        stack = [self._cell(at - self._origin) for at in reversed(range(len(self._edges) - 1))]
        while stack:
            yield (part := stack.pop())
            stack += reversed(self._sides.get(part, ()))

    def _cover(self, ta: float, tb: float) -> tuple[list[Part], range, list[Part]]:
        """The parts of a first cell, the whole cells, and the parts of a last cell."""
        edges = self._edges
        if not edges or ta > edges[-1]:
            edges.append(ta)
        if tb > edges[-1]:
            edges.append(tb)
        for t in (tb, ta):
            if t < edges[0]:
                edges.insert(0, t)
                self._origin += 1
        inner, outer = bisect.bisect_left(edges, ta), bisect.bisect_right(edges, tb) - 1
        cells = range(inner - self._origin, outer - self._origin)
        if inner > outer:
            return self._parts(cells.stop, ta, tb), cells, []
        before = self._parts(cells.start - 1, ta, edges[inner]) if ta < edges[inner] else []
        after = self._parts(cells.stop, edges[outer], tb) if edges[outer] < tb else []
        return before, cells, after

    def _cell(self, number: int) -> Part:
        at = number + self._origin
        return Part(self._edges[at], self._edges[at + 1], number, 0)

    def _parts(self, number: int, ta: float, tb: float) -> list[Part]:
        """The largest parts of a cell that make up [ta, tb], splitting where it must."""
        cell = self._cell(number)
        found, stack = [], [cell]
        while stack:
            part = stack.pop()
            if ta <= part.start and part.end <= tb:
                found.append(part)
                continue
            left, right = self._sides.get(part) or self._split(
                part, ta if ta > part.start else tb, cell.end - cell.start
            )
            if tb > left.end:
                stack.append(right)
            if ta < left.end:
                stack.append(left)
        return found

    def _split(self, part: Part, t: float, cell_length: float) -> tuple[Part, Part]:
        start, end, _, depth = part
        # Steps through a long cell would make a chain. Halving keeps its depth logarithmic.
        middle = 0.5 * (start + end)
        if depth > 8 + 4 * math.log2(cell_length / (end - start)) and start < middle < end:
            t = middle
        number = 2 * len(self._parents)
        self._parents.append(part)
        sides = Part(start, t, number, depth + 1), Part(t, end, number + 1, depth + 1)
        self._sides[part] = sides
        return sides

    def _value(self, part: Part) -> Piece:
        descent = []
        while (piece := self._pieces.get(part)) is None and part.depth:
            descent.append(part)
            part = self._parents[part.number // 2]
        if piece is None:
            length = part.end - part.start
            W = self._normal(BROWNIAN_STREAM, part.number) * math.sqrt(length)
            H = None
            if self._has_H:
                H = self._normal(LEVY_AREA_STREAM, part.number) * math.sqrt(length / 12)
            self._pieces.put(part, piece := Piece(W, H, length))
        for side in reversed(descent):
            left, right = self._sides[part]
            first = self._normal(_BRIDGE_W, side.number // 2)
            second = self._normal(_BRIDGE_H, side.number // 2) if self._has_H else None
            pieces = bridge(piece, left.end - left.start, right.end - right.start, first, second)
            self._pieces.put(left, pieces[0])
            self._pieces.put(right, pieces[1])
            part, piece = side, pieces[side.number % 2]
        return piece

    def _block(self, first: int, count: int) -> Piece:
        """2^k cells as one. Kept, so that asking for W(t) at every step is not quadratic."""
        if count == 1:
            return self._value(self._cell(first))
        piece = self._pieces.get((first, count))
        if piece is not None:
            return piece
        if count == self._steps_per_draw:
            piece = self._sum(first, count)
        else:
            half = count // 2
            piece = join(self._block(first, half), self._block(first + half, half))
        if count >= self._steps_per_draw:
            self._pieces.put((first, count), piece)
        return piece

    def _sum(self, first: int, count: int) -> Piece:
        at = first + self._origin
        start, end = self._edges[at], self._edges[at + count]
        with outside_transforms():
            W, *U = self.table(first, count, self._has_H)
            H = None
            if U:
                ends = np.reshape(self._edges[at + 1 : at + count + 1], (-1, *[1] * len(self.size)))
                lead = self._tensor((end - ends) / (end - start) - 0.5)
                H = self._array((U[0] / (end - start) + W * lead).sum(0))
            return Piece(self._array(W.sum(0)), H, end - start)

    def _normal(self, stream: int, step: int) -> Any:
        first = step - step % self._steps_per_draw
        draws = self._draws.get((stream, first))
        if draws is None:
            # Under torch.func's transforms a new tensor is a wrapper, which must not be kept.
            with outside_transforms():
                steps = range(first, first + self._steps_per_draw)
                draws = self._array(self._normals(stream, steps, self.size))
            self._draws.put((stream, first), draws)
        return draws[step - first]

    def _array(self, tensor: Tensor) -> Any:
        return tensor.numpy() if self._on_numpy else tensor

    def _normals(self, stream: int, steps: range, size: tuple[int, ...]) -> Tensor:
        first = steps.start % _STEPS
        width = size[-1] if len(size) > 1 else 1
        counters, rows = range(first, first + len(steps)), math.prod(size) // width
        draws = normals(self.seed, stream, counters, rows, width, self.dtype, self.device)
        return draws.reshape(len(steps), *size)

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device, self.dtype)


def _aligned_blocks(cells: range) -> Iterator[tuple[int, int]]:
    """(first, count), each count a power of two that divides its first."""
    first = cells.start
    while first < cells.stop:
        count = 1 << (cells.stop - first).bit_length() - 1
        if first:
            count = min(count, first & -first)
        yield first, count
        first += count
