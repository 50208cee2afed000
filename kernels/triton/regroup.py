"""`regroup` in Triton: gathers and sums whose indices are formulas of the column.

A table of indices would have to be copied to the device and kept alive there. Slices, repeats,
concatenations and sums of runs all have short formulas, and any other pattern has a long one.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import triton.language as tl

from fastsde.program.operations import Sources

from .device import DeviceFunction, gather, total
from .tiling import MAX_WIDTH, padded, power_of_two


class _Run(NamedTuple):
    """The source columns first, first + stride, ..., `length` in all."""

    first: int
    stride: int
    length: int


def expression(
    x: str, width: int, sources: Sources, columns: str, hoist: Callable[[str], str]
) -> str:
    """Regroups the tile `x`. `hoist` names an expression that is computed before the loop."""
    if sources == (tuple(range(width)),):
        return f"row_sum({x}, {width})"
    if width == 1 and set(sources) == {(0,)}:
        return f"tl.broadcast_to({x}, ({x}.shape[0], {padded(len(sources))}))"
    terms = []
    for runs in itertools.zip_longest(*(_runs(group) for group in sources)):
        present = [run or _Run(0, 0, 0) for run in runs]
        firsts, strides, lengths = (
            hoist(formula(numbers, columns)) for numbers in zip(*present, strict=True)
        )
        longest = max(run.length for run in present)
        depth = power_of_two(longest)
        if longest == 1:
            terms.append(f"pick({x}, {firsts}, {lengths} > 0)")
        elif depth * padded(len(sources)) == padded(width) and all(
            run == (column * depth, 1, depth) for column, run in enumerate(present)
        ):
            terms.append(f"sum_neighbours({x}, {depth})")
        elif depth * padded(len(sources)) <= min(4 * padded(width), MAX_WIDTH):
            terms.append(f"sum_at_once({x}, {firsts}, {strides}, {lengths}, {depth})")
        else:
            terms.append(f"sum_in_turn({x}, {firsts}, {strides}, {lengths}, {longest})")
    return " + ".join(terms)


def _runs(group: Sequence[int]) -> list[_Run]:
    runs = []
    remaining = sorted(group)
    while remaining:
        length = _progression_length(remaining)
        stride = remaining[1] - remaining[0] if length > 1 else 0
        runs.append(_Run(remaining[0], stride, length))
        remaining = remaining[length:]
    return runs or [_Run(0, 0, 0)]


def _progression_length(numbers: Sequence[int]) -> int:
    breaks = (
        i for i in range(2, len(numbers)) if numbers[i] - numbers[i - 1] != numbers[1] - numbers[0]
    )
    return next(breaks, len(numbers))


def formula(numbers: Sequence[int], columns: str) -> str:
    """An expression that is numbers[j] where `columns` is j, and anything beyond their end."""
    pieces = []
    start = 0
    while start < len(numbers):
        length, piece = _first_piece(
            numbers[start:], f"({columns} - {start})" if start else columns
        )
        inside = f"({columns} >= {start}) & ({columns} < {start + length})"
        pieces.append(piece if length == len(numbers) else f"tl.where({inside}, {piece}, 0)")
        start += length
    return _balanced_sum(pieces)


def _first_piece(numbers: Sequence[int], column: str) -> tuple[int, str]:
    """The longest start that is one progression, or equal progressions at equal distances."""
    first, period = numbers[0], _progression_length(numbers)
    stride = numbers[1] - first if period > 1 else 0
    if period < len(numbers):
        leap = numbers[period] - first
        fits = (
            n == first + j % period * stride + j // period * leap for j, n in enumerate(numbers)
        )
        length = len(list(itertools.takewhile(bool, fits)))
        if length >= 2 * period:
            return (
                length,
                f"{first} + {column} % {period} * {stride} + {column} // {period} * {leap}",
            )
    return period, f"{first} + {column} * {stride}"


def _balanced_sum(terms: Sequence[str]) -> str:
    """The compiler recurses once for each level of an expression."""
    if len(terms) <= 4:
        return " + ".join(terms)
    middle = len(terms) // 2
    return f"({_balanced_sum(terms[:middle])}) + ({_balanced_sum(terms[middle:])})"


@DeviceFunction
def row_sum(x: tl.tensor, width: tl.constexpr) -> tl.tensor:
    return total(tl.where(tl.arange(0, x.shape[1])[None, :] < width, x, 0.0), 1)[:, None]


@DeviceFunction
def pick(x: tl.tensor, columns: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """x[:, columns] where wanted, else zero. It selects: multiplying by zero would let NaN in."""
    if x.shape[1] > 1:
        # Padding, and columns that are not wanted, may name any source.
        x = gather(x, columns & (x.shape[1] - 1))
    return tl.where(wanted, x, 0.0)


@DeviceFunction
def sum_neighbours(x: tl.tensor, length: tl.constexpr) -> tl.tensor:
    return total(tl.reshape(x, (x.shape[0], x.shape[1] // length, length)), 2)


@DeviceFunction
def sum_at_once(
    x: tl.tensor, firsts: tl.tensor, strides: tl.tensor, lengths: tl.tensor, depth: tl.constexpr
) -> tl.tensor:
    terms = tl.arange(0, depth)[None, None, :]
    columns = firsts[:, :, None] + strides[:, :, None] * terms
    columns = tl.reshape(columns, (1, firsts.shape[1] * depth))
    wanted = tl.reshape(terms < lengths[:, :, None], columns.shape)
    return sum_neighbours(pick(x, columns, wanted), depth)


@DeviceFunction
def sum_in_turn(
    x: tl.tensor, firsts: tl.tensor, strides: tl.tensor, lengths: tl.tensor, longest: tl.constexpr
) -> tl.tensor:
    result = tl.full((x.shape[0], firsts.shape[1]), 0.0, x.dtype)
    for term in range(longest):
        result += pick(x, firsts + strides * term, lengths > term)
    return result
