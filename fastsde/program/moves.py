"""Operations that only move elements. They are run on labels, which shows where each one goes."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastsde.errors import NotFusableError
from fastsde.program.rows import Rows, Shape, common_axis, mixes_rows, without
from fastsde.program.symbols import Literal, Symbol, join
from fastsde.torch_internals import tree_leaves, tree_map

MOVES = frozenset(
    """getitem setitem cat stack hstack vstack column_stack split chunk tensor_split unbind narrow
    select permute transpose swapaxes movedim T mT t flip fliplr roll repeat tile repeat_interleave
    index_select gather diag_embed diagonal tril triu pad unfold""".split()  # noqa: SIM905
)
_MAX_GUESSES = 32


def move(
    name: str,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    output: int | None,
    shape: Shape,
) -> Rows:
    """The result has `shape`, and is the function's `output` if it has several."""
    if not args:
        raise NotFusableError("takes its tensors by keyword", "Pass them by position.")
    moved = tree_leaves(args[0])
    if name == "setitem":
        moved.append(args[2])
        args = args[:2]
    elif name == "pad" and _padding(args, kwargs) is not None:
        moved.append(_padding(args, kwargs))
        args, kwargs = (args[0], args[1] if len(args) > 1 else kwargs["pad"]), {}
    leader = next((x for x in moved if isinstance(x, Rows) and x.axis is not None), None)
    if leader is None:
        raise mixes_rows()
    moved = [x if isinstance(x, Rows) else Rows(Literal(leader.tracer, x), (), None) for x in moved]
    rest, kwargs = _with_indices((args[1:], kwargs))

    def run(labels: list[Tensor]) -> Tensor:
        remaining = iter(labels)
        first = tree_map(lambda _: next(remaining), args[0])
        if name == "pad" and len(labels) == 2:
            return torch.nn.functional.pad(first, rest[0], value=float(labels[1]))
        if name == "setitem" and len(first[rest[0]].unique()) < first[rest[0]].numel():
            raise NotFusableError("assigns to one element twice")
        result = function(first, *rest, *remaining, **kwargs)
        return result if output is None else result[output]

    batch = leader.shape[leader.axis] if leader.has_batch_axis else None  # type: ignore[index]
    for axes in itertools.islice(_guesses(moved, leader, batch), _MAX_GUESSES):
        if _touches_rows(name, len(moved[0].shape), axes[0], rest, kwargs):
            continue
        if found := _follow_labels(run, moved, axes, shape, batch):
            columns, axis = found
            kept = [(x, a) for x, a in zip(moved, axes, strict=True) if 0 not in x.shape]
            pieces: list[Symbol] = [(x if a == x.axis else x.along(a)).symbol for x, a in kept]
            if name == "pad" and len(pieces) == 2 and not isinstance(pieces[1], Literal):
                pieces[1] = pieces[1].unary("detach")  # PyTorch reads the padding as a number.
            joined = pieces[0] if len(pieces) == 1 else join(pieces)
            if joined.width > 1 or not all(columns):
                joined = joined.regroup(tuple((c - 1,) if c else () for c in columns))
            return Rows(
                joined, shape, common_axis([x.axis for x in moved]) if axis is None else axis
            )
    indices = [x for x in tree_leaves((rest, kwargs)) if isinstance(x, Tensor)]
    if any(batch in index.shape for index in indices):
        advice = "To pick within each row, multiply by a mask or use torch.where."
        raise NotFusableError("has an index that differs by row, or mixes batch rows", advice)
    raise mixes_rows()


def _with_indices(item: Any) -> Any:
    def one(part: Any) -> Any:
        if isinstance(part, slice):
            return slice(*map(one, (part.start, part.stop, part.step)))
        return part.indices() if isinstance(part, Rows) else part

    return tree_map(one, item)


def _padding(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if kwargs.get("mode", args[2] if len(args) > 2 else "constant") != "constant":
        return None
    return kwargs.get("value", args[3] if len(args) > 3 else None)


def _touches_rows(
    name: str, rank: int, axis: int | None, rest: tuple[Any, ...], kwargs: dict[str, Any]
) -> bool:
    """These keep their shape, and may treat the labels' few rows alike but not a larger batch."""
    if axis is None or axis < 0:
        return False
    if name == "roll":
        dims = rest[1] if len(rest) > 1 else kwargs.get("dims")
        return dims in (None, (), []) or axis in np.ravel(dims) % rank
    if name == "pad":
        amounts = rest[0] if rest else kwargs["pad"]
        return any(amounts[2 * (rank - 1 - axis) :][:2])
    if name == "setitem":
        parts = rest[0] if isinstance(rest[0], tuple) else (rest[0],)
        by_axis = [part for part in parts for _ in range(_axes_taken(part))]
        at = next((i for i, part in enumerate(by_axis) if part is Ellipsis), len(by_axis))
        by_axis[at : at + 1] = [slice(None)] * (rank - len(by_axis) + (at < len(by_axis)))
        return not isinstance(by_axis[axis], slice) or by_axis[axis] != slice(None)
    return name in ("tril", "triu") and axis >= rank - 2


def _axes_taken(part: Any) -> int:
    if isinstance(part, Tensor | list) and (mask := torch.as_tensor(part)).dtype == torch.bool:
        return mask.dim()
    return 0 if part is None or isinstance(part, bool) else 1


def _guesses(moved: list[Rows], leader: Rows, batch: int | None) -> Iterator[tuple[Any, ...]]:
    """Each choice of a batch axis for the operands that are free of the state, likeliest first."""

    def choices(x: Rows) -> list[int | None]:
        if x.axis is not None:
            return [x.axis]
        fitting = [axis for axis, size in enumerate(x.shape) if size == batch]
        return [*sorted(fitting, key=lambda axis: axis != leader.axis), None]

    return itertools.product(*map(choices, moved))


def _follow_labels(
    run: Callable[[list[Tensor]], Tensor],
    moved: list[Rows],
    axes: tuple[int | None, ...],
    shape: Shape,
    batch: int | None,
) -> tuple[list[int], int | None] | None:
    """For each of the result's columns, 1 + its place among all operands' columns, or 0; and the
    result's batch axis. The labels have another batch size, so that axis is the one that differs.
    """
    rows = 4 if batch == 3 else 3
    if batch is None:
        common_axis(axes)
    elif any(axis is not None and axis < 0 for axis in axes):
        return None
    # A label is row * stride + column + 1, with row 0 for what all rows share, and 0 for nothing.
    row_shapes = [without(x.shape, axis) for x, axis in zip(moved, axes, strict=True)]
    stride, start = sum(map(math.prod, row_shapes)) + 1, 1
    own_rows = torch.arange(1, rows + 1, device="cpu")[:, None]
    labels = []
    for row_shape, axis in zip(row_shapes, axes, strict=True):
        label = torch.arange(start, start + math.prod(row_shape), dtype=torch.float64, device="cpu")
        start += len(label)
        if axis is not None and axis >= 0:
            label = (label + stride * own_rows).reshape(rows, *row_shape).movedim(0, axis)
        labels.append(label if axis is not None and axis >= 0 else label.reshape(row_shape))
    try:
        result = run(labels).long()
    except (RuntimeError, IndexError):
        return None
    if batch is None:
        return (result.flatten().tolist(), None) if result.shape == shape else None
    differing = [i for i, (a, b) in enumerate(zip(result.shape, shape, strict=False)) if a != b]
    if result.dim() != len(shape) or len(differing) != 1:
        return None
    (axis,) = differing
    if (result.shape[axis], shape[axis]) != (rows, batch):
        return None
    result = result.movedim(axis, 0).reshape(rows, math.prod(without(shape, axis)))
    from_rows, columns = result // stride, result % stride
    if not (((from_rows == 0) | (from_rows == own_rows)) & (columns == columns[0])).all():
        return None
    return columns[0].tolist(), axis
