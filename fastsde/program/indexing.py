"""Searches and look-ups at places that depend on the state.

An integer is held as a whole number of the solve's dtype. A kernel cannot raise, so an index that
is out of range gives NaN.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from fastsde.errors import NotFusableError
from fastsde.program.rows import HIDDEN, MAX_WIDTH, Rows, mixes_rows, picks, pointwise
from fastsde.program.symbols import Computed, Symbol, Table, Tracer

# float32 holds every whole number up to this.
MAX_TABLE = 1 << 24


def take(source: Symbol, index: Symbol) -> Symbol:
    """Column j is the source's column index[j]."""
    tracer, length = source.tracer, source.width
    if isinstance(source, Table):
        flags = (source.per_step, source.per_row)
        arrays = (tracer.array(source.tensor, flags),)
        return Computed(
            tracer, tracer.graph.add("take", index.width, [index.value], arrays, (*flags, length))
        )
    # Made in the loop, so it has no array to read. Every column is offered to every index.
    pairs = length * index.width
    if pairs > MAX_WIDTH:
        raise NotFusableError(f"picks {index.width:,} of {length:,} values made in the step")
    places = whole_numbers(tracer, np.tile(np.arange(length), index.width)).symbol
    is_hit = index.regroup(picks(np.arange(pairs) // length)).equals(places)
    return _inside(index, length, is_hit.choose(source.widen(pairs), 0).sum_runs(length))


def whole_numbers(tracer: Tracer, numbers: np.ndarray) -> Rows:
    """The same for all rows."""
    tensor = torch.tensor(numbers.ravel().tolist(), dtype=tracer.dtype, device="cpu")
    return Rows(tracer.table(tensor), numbers.shape, None)


def _inside(index: Any, length: int, value: Any) -> Any:
    return ((index >= 0) * (index < length)).choose(value, math.nan)


def _wrapped(index: Any, length: int) -> Any:
    return (index < 0).choose(index + length, index)


def _taken(source: Rows, places: Rows) -> Rows:
    axis = source.axis if places.axis is None else places.axis
    return Rows(take(source.symbol, places.symbol), places.shape, axis)


def _strides(source: Rows) -> list[int]:
    if math.prod(source.row_shape) > MAX_TABLE:
        raise NotFusableError(f"looks up a table of over {MAX_TABLE:,} numbers")
    sizes = [1 if axis == source.axis else size for axis, size in enumerate(source.shape)]
    return [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]


def _moved_by(places: Rows, offsets: np.ndarray, axis: int | None = None, shape: Any = ()) -> Rows:
    if offsets.any():
        extra = whole_numbers(places.tracer, offsets)
        return pointwise(Symbol.__add__, places, extra, shape=shape, axis=axis)
    return pointwise(lambda x: x, places, shape=shape, axis=axis)


def _beside(source: Rows, other: Rows, dim: int) -> tuple[Rows, Rows]:
    """Two tensors whose axes, but for `dim`, run together. Each row sees its own of both."""
    if source.axis == dim:
        raise mixes_rows()
    if source.axis is not None:
        return source, _with_axis(other, source.axis)
    is_shared = other.axis in (None, dim, HIDDEN) or source.shape[other.axis] == 1
    return (source if is_shared else _with_axis(source, other.axis)), other


def _with_axis(x: Rows, axis: int | None) -> Rows:
    if axis is None or (axis == HIDDEN and x.axis is None):
        return x
    return x.along(axis)


def _firsts(source: Rows, shape: Sequence[int], dim: int, axis: int | None) -> np.ndarray:
    """For each element of a result, the source's column where its run along `dim` starts."""
    sizes = [1 if i in (dim, axis) else size for i, size in enumerate(shape)]
    return np.tensordot(
        np.multiply(_strides(source), np.greater(source.shape, 1)), np.indices(sizes), 1
    )


def gather(input: Rows, dim: int, index: Rows, *, sparse_grad: bool = False) -> Rows:
    (dim,) = input.dimensions(dim)
    source, index = _beside(input, index, dim)
    places = _inside(index, source.shape[dim], index * _strides(source)[dim])
    firsts = _firsts(source, index.shape, dim, index.axis)
    return _taken(source, _moved_by(places, firsts, source.axis, index.shape))


def searchsorted(
    sorted_sequence: Rows,
    input: Rows,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
) -> Rows:
    """By halving. NaN comes after every boundary, as in PyTorch."""
    boundaries, dim = sorted_sequence, len(sorted_sequence.shape) - 1
    if dim:
        boundaries, input = _beside(boundaries, input, dim)
        firsts = _firsts(boundaries, input.shape, dim, input.axis)
    elif boundaries.has_batch_axis:
        raise mixes_rows()
    else:
        _strides(boundaries)
        firsts = np.zeros((), int)
    start = _moved_by(whole_numbers(input.tracer, np.zeros(())), firsts, input.axis, input.shape)
    # The answer is one of `count` places from `first` on.
    first, count = start, boundaries.shape[-1] + 1
    while count > 1:
        half = count // 2
        boundary = _taken(boundaries, first + (half - 1))
        is_before = input < boundary if right or side == "right" else input <= boundary
        first, count = is_before.choose(first, first + half), count - half
    return first - start if firsts.any() else first


def getitem(source: Rows, index: Any) -> Rows:
    parts = list(index) if isinstance(index, tuple) else [index]
    count = sum(part is not None and part is not Ellipsis for part in parts)
    at = next((i for i, part in enumerate(parts) if part is Ellipsis), len(parts))
    parts[at : at + 1] = [slice(None)] * (len(source.shape) - count)

    # For each sliced or new axis of the result, its columns; None for the batch's.
    sliced: list[Sequence[int] | None] = []
    terms: list[tuple[Rows, int, int]] = []
    # Of the tensors among the parts: their shapes, and how many sliced axes come before each.
    shapes, positions = [], []
    offset, batch_from_end = 0, None
    axes = iter(enumerate(zip(source.shape, _strides(source), strict=True)))
    for part in parts:
        if part is None:
            sliced.append([0])
            continue
        axis, (size, stride) = next(axes)
        if isinstance(part, Rows) and part.shape:
            shapes.append(part.shape)
            positions.append(len(sliced))
        if axis == source.axis:
            if isinstance(part, slice) and part == slice(None):
                sliced.append(None)
            else:
                batch_from_end = _counts_rows(part, size)
        elif isinstance(part, Rows):
            terms.append((part, size, stride))
        elif isinstance(part, slice):
            sliced.append([column * stride for column in range(size)[part]])
        elif type(part) is int:
            offset += part % size * stride
        else:
            raise NotFusableError("mixes a list with an index that depends on the state")

    def columns(*indices: Symbol) -> Symbol:
        found = []
        for each, (_, size, stride) in zip(indices, terms, strict=True):
            wrapped = _wrapped(each, size)
            # `take` checks the range of the whole table.
            is_whole = size == math.prod(source.row_shape)
            found.append(wrapped if is_whole else _inside(wrapped, size, wrapped * stride))
        return sum(found[1:], found[0])

    # The tensors' axes stand where the tensors did if those are neighbours, and else first.
    before = positions[0] if len(set(positions)) == 1 else 0
    middle = np.broadcast_shapes(*shapes)
    places = pointwise(
        columns,
        *(part for part, _, _ in terms),
        shape=middle,
        axis=None if batch_from_end is None else len(middle) - batch_from_end,
    )
    places = places.reshape((*[1] * before, *middle, *[1] * (len(sliced) - before)))
    runs = [*sliced[:before], *[[0]] * len(middle), *sliced[before:]]
    batch = source.shape[source.axis] if source.has_batch_axis else 0  # type: ignore[index]
    shape = tuple(batch if run is None else len(run) for run in runs)
    offsets = np.asarray(sum(np.ix_(*([0] if run is None else run for run in runs)), offset))
    result_axis = runs.index(None) if None in runs else HIDDEN if source.axis == HIDDEN else None
    return _taken(source, _moved_by(places, offsets, result_axis, shape))


def _counts_rows(part: Any, batch: int) -> int:
    """For arange(batch), perhaps with further axes of size 1: its axis, counted from the end."""
    if not isinstance(part, Rows) or part.axis is not None or batch not in part.shape:
        raise mixes_rows()
    if part.indices().flatten().tolist() != list(range(batch)):
        raise mixes_rows()
    return len(part.shape) - part.shape.index(batch)


def _index_select(input: Rows, dim: int, index: Rows) -> Rows:
    index = _not_negative(index).reshape(index.shape or (1,))
    return getitem(input, (*[slice(None)] * input.dimensions(dim)[0], index))


def _not_negative(index: Rows) -> Rows:
    return (index < 0).choose(math.nan, index)


def _take(input: Rows, index: Rows) -> Rows:
    if input.has_batch_axis:
        raise mixes_rows()
    return getitem(input, index) if len(input.shape) == 1 else getitem(_Flat(input), index)


class _Flat(Rows):
    """Unlike `reshape`, for a table of any size."""

    def __init__(self, table: Rows) -> None:
        self.symbol, self.shape, self.axis = table.symbol, (math.prod(table.shape),), table.axis


def _embedding(
    input: Rows,
    weight: Rows,
    padding_idx: int | None = None,
    max_norm: Any = None,
    *rest: Any,
    **options: Any,
) -> Rows:
    if max_norm is not None or any(
        [*rest[1:], options.get("scale_grad_by_freq"), options.get("sparse")]
    ):
        raise NotFusableError("has options that cannot be fused", "Index the weight instead.")
    found = getitem(weight, _not_negative(input))
    if padding_idx is None:
        return found
    is_padding = input.equals(padding_idx % weight.shape[0]).reshape((*input.shape, 1))
    return is_padding.choose(found.unary("detach"), found)


def _one_hot(input: Rows, num_classes: int = -1) -> Rows:
    if num_classes < 0:
        raise NotFusableError("takes its size from the state", "Pass num_classes.")
    index = input.reshape((*input.shape, 1))
    classes = whole_numbers(input.tracer, np.arange(num_classes))
    return _inside(index, num_classes, index.equals(classes))


# For calls whose index or searched value depends on the state.
LOOKUPS: dict[str, Callable[..., Rows]] = {
    "getitem": getitem,
    "gather": gather,
    "take_along_dim": lambda input, indices, dim: gather(
        input, dim, _wrapped(indices, input.shape[dim])
    ),
    "index_select": _index_select,
    "take": _take,
    "embedding": _embedding,
    "one_hot": _one_hot,
    "searchsorted": searchsorted,
    "bucketize": lambda input, boundaries, **options: searchsorted(boundaries, input, **options),
}
