"""The noise of `fastsde.program.philox`, in Triton.

Each element runs Philox for its own group of four columns. That repeats arithmetic, but no thread
waits for another. `rows` is (rows, 1) and `columns` is (1, columns).
"""

import triton.language as tl

from fastsde.program import philox

from .device import DeviceFunction
from .pointwise import sqrt

_ROUNDS = tl.constexpr(philox.ROUNDS)
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(tl.constexpr, philox.MULTIPLIERS)
_LOW_INCREMENT, _HIGH_INCREMENT = map(tl.constexpr, philox.KEY_INCREMENTS)


@DeviceFunction
def _pair_of_words(
    seed: tl.tensor, step: tl.tensor, stream: tl.constexpr, rows: tl.tensor, columns: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The words of the even and the odd column of each column's pair."""
    a, b = (columns >> 2).to(tl.uint32), rows.to(tl.uint32)
    c, d = step.to(tl.uint32), tl.full((), stream, tl.uint32)
    low_key, high_key = seed, seed >> 32
    for _ in tl.static_range(_ROUNDS):
        first, second = a.to(tl.uint64) * _FIRST_MULTIPLIER, c.to(tl.uint64) * _SECOND_MULTIPLIER
        a, b = (second >> 32).to(tl.uint32) ^ b ^ low_key.to(tl.uint32), second.to(tl.uint32)
        c, d = (first >> 32).to(tl.uint32) ^ d ^ high_key.to(tl.uint32), first.to(tl.uint32)
        low_key, high_key = low_key + _LOW_INCREMENT, high_key + _HIGH_INCREMENT
    is_first_pair = (columns & 2) == 0
    return tl.where(is_first_pair, a, c), tl.where(is_first_pair, b, d)


@DeviceFunction
def _cosine_of_turns(turns: tl.tensor) -> tl.tensor:
    """cos(2 pi turns) for |turns| <= 1. The reduction is exact, and needs no slow path."""
    angle = (tl.abs(tl.abs(turns) - 0.5) - 0.25) * 6.283185307179586
    square = angle * angle
    series = tl.full(angle.shape, 1.0, angle.dtype)
    for term in tl.static_range(12 if angle.dtype == tl.float32 else 20, 0, -2):
        series = 1.0 - series * (square * (1 / (term * (term + 1))))
    return angle * series


@DeviceFunction
def uniform(
    seed: tl.tensor,
    step: tl.tensor,
    stream: tl.constexpr,
    rows: tl.tensor,
    columns: tl.tensor,
    dtype: tl.constexpr,
) -> tl.tensor:
    even, odd = _pair_of_words(seed, step, stream, rows, columns)
    return (tl.where((columns & 1) == 0, even, odd) >> 8).to(dtype) * 2.0**-24


@DeviceFunction
def normal(
    seed: tl.tensor,
    step: tl.tensor,
    stream: tl.constexpr,
    rows: tl.tensor,
    columns: tl.tensor,
    dtype: tl.constexpr,
) -> tl.tensor:
    even, odd = _pair_of_words(seed, step, stream, rows, columns)
    tail = ((even >> 1) | 1).to(tl.float32).to(dtype) * 2.0**-31
    # An odd column takes the sine: the cosine of a quarter turn less.
    turns = (odd >> 8).to(dtype) * 2.0**-24 - (columns & 1).to(dtype) * 0.25
    return sqrt(tl.log(tail) * -2.0) * _cosine_of_turns(turns)
