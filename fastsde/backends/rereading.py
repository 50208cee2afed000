"""Backward reads some arrays again where autograd would have saved a result made from them.

A write through NumPy or `.data` moves no version counter, so such an array is copied. One that is
too large to copy gets a checksum, and backward raises if that has changed.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastsde.cache import cached
from fastsde.program.plan import Plan

_LARGEST_COPY = 1 << 20
# A view that skips most of its memory, such as a batch within a data set, is copied instead.
_SPARSEST = 8
# Each block of words gives a prime number of sums, so that shuffled rows fall into other ones.
# A block fits in the cache, as torch goes over it once for every few sums.
_SUMS, _TERMS = 67, 512


# For each array that is guarded: its position, and whether by a copy or else by a checksum.
Guards = list[tuple[int, bool]]


def guard(plan: Plan, arrays: Sequence[Tensor]) -> tuple[Guards, list[Tensor]]:
    """The tensors are for autograd to save, so that checkpointing can drop them."""
    guards: Guards = []
    covered: list[range] = []
    for position in _read_again(plan):
        array = arrays[position]
        is_small = array.nbytes <= _LARGEST_COPY
        if is_small or not array.is_cpu or len(span := _span(array)) > _SPARSEST * array.nbytes:
            guards.append((position, True))
        # A spline's coefficients are neighbouring views, and one pass over them serves for all.
        elif not any(span.start in other and span[-1] - 4096 in other for other in covered):
            covered.append(span)
            guards.append((position, False))
    return guards, [(_copy if copies else _checksum)(arrays[at]) for at, copies in guards]


def as_they_were(arrays: Sequence[Tensor], guards: Guards, saved: Sequence[Tensor]) -> list[Tensor]:
    result = list(arrays)
    for (position, is_copy), before in zip(guards, saved, strict=True):
        if is_copy:
            result[position] = before
        elif not torch.equal(_checksum(arrays[position]), before):
            raise RuntimeError(
                f"A tensor of shape {tuple(arrays[position].shape)} that f or g reads was "
                "refilled between the solve and its backward pass, which needs it again. "
                "Give each solve a tensor of its own, or call backward before refilling."
            )
    return result


@cached(lambda positions, plan: plan.forward.size)
def _read_again(plan: Plan) -> tuple[int, ...]:
    """Without a replay, that leaves out weights: autograd would read those again too."""
    assert plan.backward is not None
    nodes = [n for n in plan.backward.nodes if n.op in ("load", "lookup")]
    nodes += plan.replay.nodes if plan.replay else ()
    return tuple(sorted({array for node in nodes for array in node.arrays}))


def _copy(array: Tensor) -> Tensor:
    if 0 not in array.stride():
        return array.clone()
    return array[tuple(slice(None if s else 1) for s in array.stride())].clone().expand_as(array)


def _span(array: Tensor) -> range:
    last = sum((size - 1) * step for size, step in zip(array.shape, array.stride(), strict=True))
    return range(array.data_ptr(), array.data_ptr() + (last + 1) * array.element_size())


def _checksum(array: Tensor) -> Tensor:
    words = array.as_strided((len(_span(array)) // array.element_size(),), (1,)).view(torch.int32)
    whole = len(words) - len(words) % (_TERMS * _SUMS)
    sums = words[:whole].view(-1, _TERMS, _SUMS).sum(1, dtype=torch.int32)
    return torch.cat([sums.flatten(), words[whole:]])
