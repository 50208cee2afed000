"""Tensors of any rank on symbols: a symbol holds one batch row of such a tensor, flattened.

Whether an operation keeps rows apart is judged from the axis that carries the batch, never from
sizes, since the batch may well equal a width.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fastsde.errors import NotFusableError
from fastsde.program.graph import Arithmetic
from fastsde.program.operations import Sources
from fastsde.program.symbols import Symbol, Tracer

MAX_WIDTH = 1 << 16

# In place of an axis: the whole tensor is one row, as under vmap or in a batch of one; and it is
# a sum over all rows, of which the symbol holds this row's term.
HIDDEN, SUMMED = -1, -2

Shape = tuple[int, ...]


def mixes_rows() -> NotFusableError:
    return NotFusableError("mixes batch rows", "Treat each row of the batch alone.")


class Rows(Arithmetic):
    """`axis` is that of the batch, or None if all rows share the tensor."""

    # The tensor itself, if it is the same at every step.
    constant: Tensor | None = None
    # Known only of a call's own operands.
    is_boolean = False
    # If it is the product of two tensors, whose sum may then be a layer.
    factors: tuple[Rows, Rows] | None = None

    def __init__(self, symbol: Symbol, shape: Sequence[int], axis: int | None) -> None:
        self.shape, self.axis = tuple(shape), axis
        width = math.prod(self.row_shape)
        if not 0 < width <= MAX_WIDTH:
            raise NotFusableError(f"has {width:,} columns, outside 1 to {MAX_WIDTH:,}")
        self.symbol = symbol.widen(width)

    @property
    def tracer(self) -> Tracer:
        return self.symbol.tracer

    @property
    def has_batch_axis(self) -> bool:
        return self.axis is not None and self.axis >= 0

    @property
    def row_shape(self) -> Shape:
        return without(self.shape, self.axis)

    def along(self, axis: int) -> Rows:
        """The same tensor, with its rows along `axis`."""
        if axis != self.axis:
            raise mixes_rows()
        return self

    def indices(self) -> Tensor:
        """Its values, on the CPU."""
        raise NotFusableError("picks columns by t or by the state", "Multiply by a mask instead.")

    def apply(self, op: str, *args: Any) -> Rows:
        def function(*symbols: Any) -> Symbol:
            return next(s for s in symbols if isinstance(s, Symbol)).apply(op, *symbols)

        return pointwise(function, *args)

    def dimensions(self, dim: Any) -> Shape:
        """`dim` as non-negative axes. None or () stands for all."""
        listed = (dim,) if isinstance(dim, int) else tuple(dim or range(len(self.shape)))
        return tuple(sorted(axis % len(self.shape) for axis in listed)) if self.shape else ()

    def labels(self) -> np.ndarray:
        """Each element's column, in the tensor's shape with a batch of one."""
        shape = [1 if i == self.axis else size for i, size in enumerate(self.shape)]
        return np.arange(math.prod(shape)).reshape(shape)

    def groups(self, dim: Any, keepdim: bool) -> tuple[np.ndarray, Shape, int | None]:
        """For a reduction: the columns of each element of the result, its shape and its axis."""
        dims = self.dimensions(dim)
        labels = np.moveaxis(self.labels(), dims, range(-len(dims), 0))
        shape = [
            1 if i in dims else n for i, n in enumerate(self.shape) if keepdim or i not in dims
        ]
        axis = self.axis
        if axis is not None and axis >= 0:
            axis = (
                SUMMED if axis in dims else axis - (0 if keepdim else sum(d < axis for d in dims))
            )
        return (
            labels.reshape(math.prod(labels.shape[: labels.ndim - len(dims)]), -1),
            tuple(shape),
            axis,
        )

    def sum(self, dim: Any = None, keepdim: bool = False) -> Rows:
        groups, shape, axis = self.groups(dim, keepdim)
        return Rows(self.symbol.regroup(tuple(map(tuple, groups.tolist()))), shape, axis)

    def reshape(self, shape: Sequence[int]) -> Rows:
        axis = self.axis
        if axis is not None and axis >= 0:
            before, batch = math.prod(self.shape[:axis]), self.shape[axis]
            fits = (i for i, n in enumerate(shape) if n == batch and math.prod(shape[:i]) == before)
            if (axis := next(fits, None)) is None:
                raise NotFusableError(
                    "merges the batch axis with another", "Keep the batch as an axis of its own."
                )
        return Rows(self.symbol, shape, axis)


def without(shape: Sequence[int], axis: int | None) -> Shape:
    return tuple(size for i, size in enumerate(shape) if i != axis)


def picks(labels: np.ndarray) -> Sources:
    return tuple((label,) for label in labels.ravel().tolist())


def common_axis(axes: Sequence[int | None]) -> int | None:
    found = set(axes) - {None}
    if len(found) > 1 or SUMMED in found:
        raise mixes_rows()
    return found.pop() if found else None


def pointwise(
    function: Callable[..., Symbol], *operands: Any, shape: Shape = (), axis: int | None = None
) -> Rows:
    """function(*symbols) with broadcasting, to at least `shape`. Numbers pass as they are."""
    tensors = [x for x in operands if isinstance(x, Rows)]
    shape = np.broadcast_shapes(shape, *(x.shape for x in tensors))
    axes = [x.axis + len(shape) - len(x.shape) if x.has_batch_axis else x.axis for x in tensors]  # type: ignore[operator]
    axis = common_axis([axis, *axes])
    row = without(shape, axis)
    if math.prod(row) > MAX_WIDTH:
        raise NotFusableError(f"has {math.prod(row):,} columns, outside 1 to {MAX_WIDTH:,}")

    def spread(x: Rows) -> Symbol:
        missing = len(shape) - len(x.shape)
        if axis is not None and axis >= missing and x.shape[axis - missing] != 1:
            x = x.along(axis - missing)
        if x.symbol.width in (1, math.prod(row)):
            return x.symbol
        labels = np.arange(x.symbol.width).reshape(without((1,) * missing + x.shape, axis))
        return x.symbol.regroup(picks(np.broadcast_to(labels, row)))

    return Rows(function(*(spread(x) if isinstance(x, Rows) else x for x in operands)), shape, axis)
