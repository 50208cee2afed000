"""Where an operation that only moves elements sends each column.

The operation is run on labels in place of numbers. That shows exactly where every element goes,
so whether rows mix is never guessed from a shape: the batch may well equal the width.
"""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastsde.capture.trace import Call, Depends, Traced, leaves, substitute
from fastsde.program.operations import Sources

MAX_WIDTH = 1 << 16
MIXES_ROWS = ("mixes batch rows", "Keep the batch as the first axis, and treat each row alone.")

MOVES = frozenset(
    """getitem setitem cat stack hstack column_stack split chunk tensor_split unbind narrow select
    permute transpose swapaxes movedim T mT t flip roll repeat tile repeat_interleave index_select
    gather expand diag_embed diagonal tril triu pad""".split()  # noqa: SIM905
)

_MAX_REMEMBERED = 4096
_remembered: dict[str, Sources] = {}


def is_per_row(value: Traced, batch: int) -> bool:
    return value.shape[:1] == (batch,)


def moved_values(call: Call) -> list[Any]:
    """The tensors and numbers whose elements the call moves, as opposed to its indices."""
    if not call.args:
        raise call.refusal("takes its tensors by keyword", "Pass them by position.")
    moved: list[Any] = leaves(call.args[0])
    if call.name == "setitem":
        if any(isinstance(part, list | Traced) for part in _index_parts(call.args[1])):
            raise call.refusal(
                "assigns through a list or tensor of indices", "Use slices, or torch.where."
            )
        if not isinstance(call.args[2], Traced | int | float):
            raise call.refusal(f"assigns a {type(call.args[2]).__name__}")
        moved.append(call.args[2])
    elif call.name == "pad" and _padding(call) is not None:
        moved.append(_padding(call))
    return moved


def sources(value: Traced, batch: int) -> Sources:
    """For each of value's columns, its position among the columns of all `moved_values`."""
    call = value.call
    assert call is not None
    moved = moved_values(call)
    indices = call.inputs()
    for item in moved:
        if isinstance(item, Traced):
            indices.remove(item)
    if any(index.depends for index in indices):
        raise call.refusal("picks columns by t or by the state")
    if indices:
        return _follow_labels(value, moved, batch)
    shapes = substitute((call.args, call.kwargs), Traced, lambda v: v.shape)
    key = repr(
        (
            call.name,
            getattr(call.function, "__name__", ""),
            shapes,
            value.shape,
            value.output,
            batch,
        )
    )
    if "array(" in key:
        return _follow_labels(value, moved, batch)
    if key not in _remembered:
        if len(_remembered) > _MAX_REMEMBERED:
            _remembered.clear()
        found = _remembered[key] = _follow_labels(value, moved, batch)
        return found
    return _remembered.get(key) or _follow_labels(value, moved, batch)


def _follow_labels(value: Traced, moved: list[Any], batch: int) -> Sources:
    call = value.call
    assert call is not None
    # A label is row * stride + column + 1, with row 0 for what all rows share, and 0 for nothing.
    widths = [_width(item, batch) for item in moved]
    stride, start = sum(widths) + 1, 1
    labels = []
    for item, width in zip(moved, widths, strict=True):
        label = torch.arange(start, start + width, dtype=torch.float64, device="cpu")
        if isinstance(item, Traced) and is_per_row(item, batch):
            label = label + stride * torch.arange(1, batch + 1, device="cpu")[:, None]
        labels.append(label.reshape(getattr(item, "shape", ())))
        start += width

    remaining = iter(labels)
    first = substitute(call.args[0], Traced, lambda _: next(remaining))
    rest, kwargs = substitute((call.args[1:], call.kwargs), Traced, _on_host)
    if call.name == "expand":
        result = first.expand(value.shape)
    elif call.name == "setitem":
        result = call.function(first, rest[0], labels[-1])
    elif call.name == "pad" and len(labels) == 2:
        result = torch.nn.functional.pad(
            first, rest[0] if rest else kwargs["pad"], value=float(labels[-1])
        )
    else:
        result = call.function(first, *rest, **kwargs)
    result = (result if value.output is None else result[value.output]).long().reshape(batch, -1)

    rows, columns = result // stride, result % stride
    own_rows = torch.arange(1, batch + 1, device="cpu")[:, None]
    if not (((rows == 0) | (rows == own_rows)) & (columns == columns[0])).all():
        raise call.refusal(*MIXES_ROWS)
    return tuple((column - 1,) if column else () for column in columns[0].tolist())


def _on_host(value: Traced) -> Tensor | None:
    return (
        value.constant.cpu()
        if value.depends == Depends.NOTHING and value.constant is not None
        else None
    )


def _width(item: Any, batch: int) -> int:
    if not isinstance(item, Traced):
        return 1
    return item.row_width if is_per_row(item, batch) else math.prod(item.shape)


def _padding(call: Call) -> Any:
    if call.kwargs.get("mode", call.args[2] if len(call.args) > 2 else "constant") != "constant":
        return None
    return call.kwargs.get("value", call.args[3] if len(call.args) > 3 else None)


def _index_parts(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def stepped_axis(call: Call) -> tuple[Traced, int, tuple[Any, ...]] | None:
    """For constant[..., i(t), ...]: i, the axis that it indexes, and the rest of the index."""
    if call.name != "getitem" or call.args[0].depends:
        return None
    parts = _index_parts(call.args[1])
    tensors = leaves(parts)
    if len(tensors) != 1 or tensors[0].depends != Depends.TIME or tensors[0].shape != ():
        return None
    (index,) = tensors
    plain = [part for part in parts if part is not index]
    if index.dtype not in (torch.int64, torch.int32) or len(plain) == len(parts):
        return None
    if not all(part is Ellipsis or type(part) in (int, slice) for part in plain):
        return None
    position = next(i for i, part in enumerate(parts) if part is index)
    axis = position - len(parts) if Ellipsis in parts[:position] else position
    return index, axis, tuple(plain)


@functools.lru_cache(maxsize=1024)
def spread(
    own: tuple[int, ...], shape: tuple[int, ...], axes: tuple[int, ...] | None = None
) -> Sources:
    """Broadcasts a row of shape `own`, whose axes become `axes`, to `shape`."""
    labels = np.arange(math.prod(own)).reshape(own + (1,) * (len(shape) - len(own)))
    if axes is not None:
        labels = np.moveaxis(labels, range(len(axes)), axes)
    return tuple((label,) for label in np.broadcast_to(labels, shape).ravel().tolist())


@functools.lru_cache(maxsize=1024)
def groups(shape: tuple[int, ...], axes: tuple[int, ...]) -> Sources:
    """Sums a row of `shape` over `axes`."""
    labels = np.moveaxis(np.arange(math.prod(shape)).reshape(shape), axes, range(-len(axes), 0))
    return tuple(map(tuple, labels.reshape(-1, math.prod(shape[axis] for axis in axes)).tolist()))
