"""Linear layers, matmul, einsum and small convolutions, within each row."""

import functools
import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fastsde.errors import NotFusableError
from fastsde.program import symbols
from fastsde.program.rows import MAX_WIDTH, SUMMED, Rows, common_axis, mixes_rows, picks
from fastsde.program.symbols import Computed, Symbol, Table

# Beyond these, PyTorch's one product beats the kernel's many small ones.
_MAX_SHARED_PRODUCTS = 2048
_MAX_RUNS = 256
_SMALLEST_ROW_MATRIX = 256

# Letter -> size, in order.
Axes = dict[str, int]


def linear(input: Rows, weight: Rows, bias: Rows | None = None) -> Rows:
    is_plain = bias is None or (bias.constant is not None and bias.shape == weight.shape[:1])
    is_layer = len(weight.shape) == 2 and input.axis not in (None, SUMMED, len(input.shape) - 1)
    if is_layer and is_plain and weight.constant is not None:
        result = with_weight(input.symbol, weight.constant, None if bias is None else bias.constant)
        return Rows(result, (*input.shape[:-1], weight.shape[0]), input.axis)
    product = einsum("...k,mk->...m" if len(weight.shape) == 2 else "...k,k->...", input, weight)
    return product if bias is None else product + bias


def matmul(input: Rows, other: Rows) -> Rows:
    left, right = "...nk"[-1 if len(input.shape) == 1 else 0 :], "...km"
    right = "k" if len(other.shape) == 1 else right
    return einsum(f"{left},{right}->...{'n' * (left != 'k')}{'m' * (right != 'k')}", input, other)


def addmm(input: Rows, a: Rows, b: Rows, *, beta: Any = 1, alpha: Any = 1) -> Rows:
    product = matmul(a, b) if alpha == 1 else matmul(a, b) * alpha
    return product if beta == 0 else product + (input if beta == 1 else input * beta)


def bilinear(a: Rows, b: Rows, weight: Rows, bias: Rows | None = None) -> Rows:
    product = einsum("...ok,...k->...o", einsum("...j,ojk->...ok", a, weight), b)
    return product if bias is None else product + bias


def einsum(equation: str, *operands: Any) -> Rows:
    operands = tuple(operands[0]) if isinstance(operands[0], list | tuple) else operands
    subscripts, output = _spelt_out(equation, operands)
    sizes: Axes = {}
    for letters, operand in zip(subscripts, operands, strict=True):
        for letter, size in zip(letters, operand.shape, strict=True):
            sizes[letter] = max(size, sizes.get(letter, 0))
    carriers = {s[x.axis] for s, x in zip(subscripts, operands, strict=True) if x.has_batch_axis}
    axis = common_axis([0 if x.has_batch_axis else x.axis for x in operands])
    if len(carriers) > 1:
        raise mixes_rows()
    batch = carriers.pop() if carriers else "?"
    if axis == 0:
        axis = output.index(batch) if batch in output else SUMMED

    factors: list[tuple[Rows, Axes]] = []
    for letters, x in zip(subscripts, operands, strict=True):
        if len(set(letters)) < len(letters):
            raise NotFusableError("repeats an axis of one operand", "Use torch.diagonal.")
        own = dict(zip(letters, x.shape, strict=True))
        factors.append((x.along(letters.index(batch)) if own.pop(batch, 1) > 1 else x, own))
    wanted = {letter: sizes[letter] for letter in output if letter != batch}
    return Rows(_contract(factors, wanted), [sizes[letter] for letter in output], axis)


def sum_of_product(a: Rows, b: Rows, dims: Sequence[int], rank: int) -> Rows | None:
    """(a * b).sum(dims) as a layer, if one factor is a large constant matrix."""
    weight, x = (a, b) if a.axis is None else (b, a)
    if weight.axis is not None or not x.has_batch_axis or len(x.shape) != rank or x.axis in dims:
        return None
    letters = string.ascii_letters[:rank]
    own = [axis for axis, size in enumerate(x.shape) if size > 1 or axis == x.axis]
    matrix = [
        size for axis, size in enumerate(weight.shape, rank - len(weight.shape)) if axis != x.axis
    ]
    if math.prod(matrix) < _SMALLEST_ROW_MATRIX or 1 in matrix or weight.constant is None:
        return None
    if set(own) != {x.axis, *dims} or len(own) == rank:
        return None
    kept = "".join(letter for axis, letter in enumerate(letters) if axis not in dims)
    equation = f"{letters[-len(weight.shape) :]},{''.join(letters[axis] for axis in own)}->{kept}"
    is_whole = len(matrix) == rank - 1
    return (
        einsum(equation, weight, x.reshape([x.shape[axis] for axis in own])) if is_whole else None
    )


def _spelt_out(equation: str, operands: Sequence[Rows]) -> tuple[list[str], str]:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if not arrow:
        once = sorted(c for c in set(inputs) if c.isalpha() and inputs.count(c) == 1)
        output = "..." + "".join(once)
    spare = "".join(c for c in string.ascii_letters if c not in equation)
    subscripts, longest = [], 0
    for letters, operand in zip(inputs.split(","), operands, strict=True):
        count = len(operand.shape) - len(letters.replace("...", ""))
        subscripts.append(letters.replace("...", spare[:count][::-1]))
        longest = max(longest, count)
    return subscripts, output.replace("...", spare[:longest][::-1])


def _contract(factors: list[tuple[Rows, Axes]], wanted: Axes) -> Symbol:
    # A constant matrix is a layer on whichever factor has the axes that it sums over.
    for (weight, w_axes), (x, x_axes) in _ordered_pairs(factors):
        others = [factor for factor in factors if factor[0] is not weight and factor[0] is not x]
        needed = {*wanted, *(letter for _, own in others for letter in own)}
        summed = {letter: size for letter, size in w_axes.items() if letter not in needed}
        lost = {k: n for k, n in x_axes.items() if k in w_axes or k not in needed}
        is_layer = summed and summed == lost and len(others) == len(factors) - 2
        if is_layer and x.axis is not None and weight.axis is None and weight.constant is not None:
            result, axes = _as_layer(x.symbol, x_axes, weight, w_axes, summed)
        elif is_layer and x.axis is not None and _is_row_layer(weight, x, summed):
            result, axes = _as_row_layer(x.symbol, x_axes, weight.symbol, w_axes, summed)
        else:
            continue
        if not others:
            return _arranged(result, axes, wanted)
        return _contract([(Rows(result, (result.width,), -1), axes), *others], wanted)

    sizes = dict(wanted)
    for _, own in factors:
        sizes |= {letter: max(size, sizes.get(letter, 0)) for letter, size in own.items()}
    products = math.prod(sizes.values())
    limit = MAX_WIDTH if all(x.axis is not None for x, _ in factors) else _MAX_SHARED_PRODUCTS
    if products > limit:
        raise NotFusableError(
            f"takes {products:,} products in each row, and the limit is {limit:,}",
            "If a matrix is scaled by a function of t, scale its input or output instead.",
        )
    arranged = [_arranged(x.symbol, own, sizes) for x, own in factors]
    return functools.reduce(Symbol.__mul__, arranged).sum_runs(
        products // math.prod(wanted.values())
    )


def _ordered_pairs(items: list[Any]) -> list[tuple[Any, Any]]:
    return [(a, b) for a in items for b in items if a is not b]


def _as_layer(
    x: Symbol, x_axes: Axes, weight: Rows, w_axes: Axes, summed: Axes
) -> tuple[Symbol, Axes]:
    x_kept, w_kept = ({k: n for k, n in own.items() if k not in summed} for own in (x_axes, w_axes))
    assert weight.constant is not None
    matrix = weight.constant
    if len(weight.shape) != len(w_axes):
        matrix = matrix.reshape(tuple(w_axes.values()))
    if list(w_axes) != list(w_kept | summed):
        matrix = matrix.permute([list(w_axes).index(letter) for letter in w_kept | summed])
    if (len(w_kept), len(summed)) != (1, 1):
        matrix = matrix.reshape(-1, math.prod(summed.values()))
    return with_weight(_arranged(x, x_axes, x_kept | summed), matrix), x_kept | w_kept


def _is_row_layer(weight: Rows, x: Rows, summed: Axes) -> bool:
    """Whether each row has a constant matrix of its own, and one large enough to read in place."""
    if weight.axis is None or isinstance(x.symbol, Table):
        return False
    table, runs = weight.symbol, x.symbol.width // math.prod(summed.values())
    is_own = isinstance(table, Table) and table.per_row and not table.per_step
    return is_own and table.width >= _SMALLEST_ROW_MATRIX and runs * table.width <= MAX_WIDTH


def _as_row_layer(
    x: Symbol, x_axes: Axes, table: Any, w_axes: Axes, summed: Axes
) -> tuple[Symbol, Axes]:
    x_kept, w_kept = ({k: n for k, n in own.items() if k not in summed} for own in (x_axes, w_axes))
    transposed = bool(w_kept) and list(w_axes) == list(summed | w_kept)
    table = table if transposed else _arranged(table, w_axes, w_kept | summed)
    tracer, outputs = x.tracer, math.prod(w_kept.values())
    arrays = (tracer.array(table.tensor, (False, True)),)
    parts = [
        Computed(
            tracer, tracer.graph.add("row_matmul", outputs, [run.value], arrays, (transposed,))
        )
        for run in _runs(_arranged(x, x_axes, x_kept | summed), table.width // outputs)
    ]
    return parts[0] if len(parts) == 1 else symbols.join(parts), x_kept | w_kept


def _runs(x: Symbol, size: int) -> list[Symbol]:
    """Many are cut by halves, or each one's cotangent would be as wide as the whole."""
    count = x.width // size
    length = size if count <= 4 else size * -(-count // 2)
    starts = range(0, x.width, length)
    parts = [x.regroup(picks(np.arange(at, min(at + length, x.width)))) for at in starts]
    return parts if count <= 4 else [run for part in parts for run in _runs(part, size)]


def with_weight(x: Symbol, weight: Tensor, bias: Tensor | None = None) -> Symbol:
    """Applies the layer to each run of columns that is as long as its input."""
    size = weight.shape[1]
    if not size or x.width > _MAX_RUNS * size:
        raise NotFusableError(f"applies a layer to more than {_MAX_RUNS} places in each row")
    parts = [symbols.linear(run, weight, bias) for run in _runs(x, size)]
    return parts[0] if len(parts) == 1 else symbols.join(parts)


def _arranged(x: Symbol, own: Axes, wanted: Axes) -> Symbol:
    """Permutes and broadcasts a row with the axes `own` to the axes `wanted`."""
    labels = np.arange(x.width).reshape((*own.values(), *[1] * (len(wanted) - len(own))))
    labels = np.moveaxis(labels, range(len(own)), [list(wanted).index(letter) for letter in own])
    return x.regroup(picks(np.broadcast_to(labels, tuple(wanted.values()))))


def conv1d(
    input: Rows,
    weight: Rows,
    bias: Rows | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Rows:
    """A layer on the window at each position."""
    if input.has_batch_axis and (input.axis, len(input.shape)) != (0, 3):
        raise mixes_rows()
    if weight.constant is None or input.axis in (None, SUMMED):
        raise NotFusableError("has a kernel that depends on t or the state")
    outputs, channels, taps = weight.shape
    stride, dilation = int(np.ravel(stride)[0]), int(np.ravel(dilation)[0])
    span = dilation * (taps - 1)
    total = (
        {"same": span, "valid": 0}[padding]
        if isinstance(padding, str)
        else 2 * np.ravel(padding)[0]
    )
    labels = np.arange(input.symbol.width).reshape(-1, groups, channels, input.shape[-1])
    labels = np.pad(labels, [(0, 0)] * 3 + [(total // 2, total - total // 2)], constant_values=-1)
    windows = np.lib.stride_tricks.sliding_window_view(labels, span + 1, -1)
    # (groups, samples in a row, positions, channels, taps)
    windows = windows[..., ::stride, ::dilation].transpose(1, 0, 3, 2, 4)
    if windows.size > MAX_WIDTH or math.prod(windows.shape[:3]) > _MAX_RUNS:
        raise NotFusableError(f"is too large a convolution: it has over {_MAX_RUNS} windows")
    parts = []
    for window, matrix in zip(windows, weight.constant.flatten(1).chunk(groups), strict=True):
        sources = tuple((c,) if c >= 0 else () for c in window.ravel().tolist())
        parts.append(with_weight(input.symbol.regroup(sources), matrix))
    samples, positions = windows.shape[1:3]
    own = {"g": groups, "s": samples, "p": positions, "o": outputs // groups}
    result = _arranged(symbols.join(parts), own, {letter: own[letter] for letter in "sgop"})
    rows = Rows(result, (*input.shape[:-2], outputs, positions), input.axis)
    return rows if bias is None else rows + bias.reshape((outputs, 1))
