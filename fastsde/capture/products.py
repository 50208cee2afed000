"""The lowering of linear layers, matmul and einsum."""

from __future__ import annotations

import functools
import math
import string
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from fastsde.capture.columns import MAX_WIDTH, MIXES_ROWS, is_per_row, spread
from fastsde.capture.trace import Call, Traced
from fastsde.program import symbols
from fastsde.program.symbols import Symbol

if TYPE_CHECKING:
    from fastsde.capture.lowering import Lowering

_MATMULS = {
    (2, 1): "bk,k->b",
    (2, 2): "bk,km->bm",
    (3, 1): "bnk,k->bn",
    (3, 2): "bnk,km->bnm",
    (2, 3): "nk,bkm->bnm",
    (1, 3): "k,bkm->bm",
    (3, 3): "bnk,bkm->bnm",
}
# Beyond this, PyTorch's product with a matrix that all rows share beats one formed pointwise.
_MAX_SHARED_PRODUCTS = 2048


def linear(lowering: Lowering, call: Call, value: Traced) -> Symbol:
    def layer(input: Traced, weight: Traced, bias: Traced | None = None) -> Symbol:
        if len(input.shape) < 2 or len(weight.shape) != 2:
            raise call.refusal(*MIXES_ROWS)
        if weight.constant is not None and (bias is None or _is_plain(bias, weight)):
            return _with_weight(
                lowering.rows(input), weight.constant, bias.constant if bias else None
            )
        middle = string.ascii_uppercase[: len(input.shape) - 2]
        product = _contract(lowering, call, f"b{middle}k,mk->b{middle}m", [input, weight])
        return product if bias is None else product + lowering.broadcast(call, bias, value.shape)

    return layer(*call.args, **call.kwargs)


def matmul(lowering: Lowering, call: Call, value: Traced) -> Symbol:
    ranks = tuple(len(operand.shape) for operand in call.inputs())
    if call.kwargs or ranks not in _MATMULS:
        raise call.refusal(f"multiplies tensors of ranks {ranks}, or takes them by keyword")
    return _contract(lowering, call, _MATMULS[ranks[0], ranks[1]], call.args)


def einsum(lowering: Lowering, call: Call, value: Traced) -> Symbol:
    equation = call.args[0]
    if not isinstance(equation, str) or "->" not in equation or "." in equation:
        raise call.refusal("must spell out its axes and its output to be fused")
    return _contract(lowering, call, equation.replace(" ", ""), call.inputs())


def _is_plain(bias: Traced, weight: Traced) -> bool:
    return bias.constant is not None and bias.shape == weight.shape[:1]


def _with_weight(x: Symbol, weight: Tensor, bias: Tensor | None = None) -> Symbol:
    """Applies the layer to each run of columns that is as long as its input."""
    size = weight.shape[1]
    runs = (tuple((i,) for i in range(start, start + size)) for start in range(0, x.width, size))
    parts = [symbols.linear(x.regroup(run), weight, bias) for run in runs]
    return parts[0] if len(parts) == 1 else symbols.join(parts)


def _contract(lowering: Lowering, call: Call, equation: str, operands: Sequence[Traced]) -> Symbol:
    """An einsum within each row."""
    inputs, output = equation.split("->")
    subscripts, batch = inputs.split(","), output[0]
    if any(batch in letters[1:] or len(set(letters)) < len(letters) for letters in subscripts):
        raise call.refusal(*MIXES_ROWS)
    # Each operand's axes within a row, with their sizes.
    axes = [
        {
            letter: size
            for letter, size in zip(letters, operand.shape, strict=True)
            if letter != batch
        }
        for letters, operand in zip(subscripts, operands, strict=True)
    ]
    per_row = [
        letters.startswith(batch) and is_per_row(operand, lowering.batch)
        for letters, operand in zip(subscripts, operands, strict=True)
    ]
    for x, w in ((0, 1), (1, 0)) if len(operands) == 2 else ():
        weight = operands[w].constant
        summed = {letter: size for letter, size in axes[w].items() if letter not in output}
        is_layer = summed == {k: n for k, n in axes[x].items() if k in axes[w] or k not in output}
        if weight is not None and batch not in subscripts[w] and per_row[x] and summed and is_layer:
            return _as_layer(lowering.rows(operands[x]), axes[x], weight, axes[w], output[1:])

    sizes = {letter: max(own.get(letter, 0) for own in axes) for own in axes for letter in own}
    order = [*output[1:], *(letter for letter in sizes if letter not in output)]
    products, limit = math.prod(sizes.values()), MAX_WIDTH if all(per_row) else _MAX_SHARED_PRODUCTS
    if products > limit:
        raise call.refusal(f"takes {products:,} products in each row, and the limit is {limit:,}")
    factors = [
        _arranged(lowering.operand(call, operand, flag), own, {k: sizes[k] for k in order})
        for operand, own, flag in zip(operands, axes, per_row, strict=True)
    ]
    run = math.prod(size for letter, size in sizes.items() if letter not in output)
    return functools.reduce(Symbol.__mul__, factors).sum_runs(run)


def _as_layer(
    x: Symbol, x_axes: dict[str, int], weight: Tensor, w_axes: dict[str, int], output: str
) -> Symbol:
    summed = {letter: size for letter, size in w_axes.items() if letter not in output}
    x_kept, w_kept = ({k: n for k, n in own.items() if k in output} for own in (x_axes, w_axes))
    matrix = weight.permute([list(w_axes).index(letter) for letter in w_kept | summed])
    result = _with_weight(
        _arranged(x, x_axes, x_kept | summed), matrix.reshape(-1, math.prod(summed.values()))
    )
    kept = x_kept | w_kept
    return _arranged(result, kept, {letter: kept[letter] for letter in output})


def _arranged(x: Symbol, own: dict[str, int], wanted: dict[str, int]) -> Symbol:
    """Permutes and broadcasts a row with the axes `own` to the axes `wanted`."""
    places = tuple(list(wanted).index(letter) for letter in own)
    return x.regroup(spread(tuple(own.values()), tuple(wanted.values()), places))
