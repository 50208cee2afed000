"""Backward reads some tensors again where autograd would have saved a result made from them.

A write through NumPy or `.data` moves no version counter, so their memory is copied, all in one
operation. What is too large to copy is hashed, and backward raises if the hash has changed.
"""

import collections
import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from fastsde.program.plan import Plan
from fastsde.torch_internals import storage_id

_LARGEST_COPY = 1 << 20
# Of a view that skips most of its memory, such as a batch in a data set, a compact copy is made.
_SPARSEST = 8


class Guard(NamedTuple):
    # (the tensor's position, which copy holds it, where it starts there, its strides)
    copied: list[tuple[int, int, int, tuple[int, ...]]]
    # (the position of one tensor in the memory, its address, the memory, the memory's hash)
    hashed: list[tuple[int, int, range, bytes]]


class _Region(NamedTuple):
    """Overlapping views, such as a spline's terms, by position. The first starts the region."""

    tensors: dict[int, Tensor]
    length: int


def read_again(plan: Plan) -> set[int]:
    """Without a replay, that leaves out weights: autograd would read those again too."""
    assert plan.backward is not None
    nodes = [n for n in plan.backward.nodes if n.width and n.op != "matmul"]
    nodes += plan.replay.nodes if plan.replay else ()
    return {array for node in nodes for array in node.arrays}


def guard(tensors: Sequence[Tensor], positions: Sequence[int]) -> tuple[Guard | None, list[Tensor]]:
    """The copies are for autograd to save, so that checkpointing can drop them."""
    if not positions:
        return None, []
    found = Guard([], [])
    parts: dict[torch.dtype, list[Tensor]] = {}
    for region in _regions({position: tensors[position] for position in positions}):
        position, first = next(iter(region.tensors.items()))
        is_large = any(tensor.nbytes > _LARGEST_COPY for tensor in region.tensors.values())
        if is_large and first.is_cpu and not _is_sparse(region):
            memory = range(first.data_ptr(), first.data_ptr() + region.length * first.itemsize)
            found.hashed.append((position, first.data_ptr(), memory, _hash(memory)))
            continue
        own = parts.setdefault(first.dtype, [])
        for members, length in _compacted(region) if _is_sparse(region) else [region]:
            first = next(iter(members.values()))
            shift = sum(part.shape[0] for part in own) - first.storage_offset()
            copy = list(parts).index(first.dtype)
            found.copied.extend(
                (at, copy, int(shift + t.storage_offset()), t.stride()) for at, t in members.items()
            )
            own.append(first.as_strided((length,), (1,)))
    return found, [torch.cat(own) for own in parts.values()]


def as_they_were(
    tensors: Sequence[Tensor], guard: Guard | None, copies: Sequence[Tensor]
) -> Sequence[Tensor]:
    if guard is None:
        return tensors
    result, copies = list(tensors), [copy.contiguous() for copy in copies]
    for position, copy, start, strides in guard.copied:
        start += int(copies[copy].storage_offset())
        result[position] = copies[copy].as_strided(tensors[position].shape, strides, start)
    for position, address, memory, digest in guard.hashed:
        tensor, storage = tensors[position], tensors[position].untyped_storage()
        # Anywhere else it is a copy, which a saved-tensor hook has made.
        is_same = tensor.data_ptr() == address and memory.stop <= storage.data_ptr() + len(storage)
        if is_same and _hash(memory) != digest:
            raise _refilled(f"A tensor of shape {tuple(tensor.shape)} that f or g reads")
    return result


def check_repeated(found: Tensor, expected: Tensor) -> None:
    """A kernel gives the same bits for the same tensors."""
    if not torch.allclose(found, expected, 0, 0, equal_nan=True):
        raise _refilled("y0, or a tensor that f or g reads,")


def _refilled(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} was refilled between the solve and its backward pass, which needs it again. "
        "Give each solve a tensor of its own, or call backward before refilling."
    )


def _regions(tensors: dict[int, Tensor]) -> list[_Region]:
    by_storage: dict[Any, list[tuple[int, int]]] = collections.defaultdict(list)
    for position, tensor in tensors.items():
        key = (storage_id(tensor.untyped_storage()), tensor.dtype)
        by_storage[key].append((int(tensor.storage_offset()), position))
    regions: list[_Region] = []
    for views in by_storage.values():
        start = stop = -1
        for offset, position in sorted(views):
            members = regions.pop().tensors if offset < stop else {}
            start = start if members else offset
            stop = max(stop, offset + _extent(tensors[position]))
            regions.append(_Region(members | {position: tensors[position]}, stop - start))
    return regions


def _extent(tensor: Tensor) -> int:
    """In elements, from its first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


def _is_sparse(region: _Region) -> bool:
    return region.length > _SPARSEST * sum(tensor.numel() for tensor in region.tensors.values())


def _compacted(region: _Region) -> list[_Region]:
    return [_Region({at: t.contiguous()}, t.numel()) for at, t in region.tensors.items()]


def _hash(memory: range) -> bytes:
    return xxhash.xxh3_128_digest((ctypes.c_char * len(memory)).from_address(memory.start))
