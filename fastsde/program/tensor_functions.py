"""PyTorch's reductions, norms and products, by name and signature, in terms of `Rows`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from fastsde.errors import NotFusableError
from fastsde.program import products
from fastsde.program.functions import ELEMENTWISE
from fastsde.program.indexing import whole_numbers
from fastsde.program.rows import SUMMED, Rows, mixes_rows, picks, pointwise
from fastsde.program.symbols import Symbol, join

_MAX_PSEUDO_INVERSE = 16


def _sum(input: Rows, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Rows:
    return input.sum(dim, keepdim)


def _mean(input: Rows, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Rows:
    total = input.sum(dim, keepdim)
    mean = total.symbol / (input.symbol.width // total.symbol.width)
    if total.axis == SUMMED != input.axis:
        mean = mean / input.tracer.number(input.tracer.batch)
    return Rows(mean, total.shape, total.axis)


def _fold(x: Rows, op: str, dim: Any, keepdim: bool) -> Rows:
    """Reduces with a binary operation, halving the columns each time."""
    groups, shape, axis = x.groups(dim, keepdim)
    if axis == SUMMED:
        raise mixes_rows()
    symbol = x.symbol
    while (size := groups.shape[1]) > 1:
        # The middle of an odd number is taken twice, which only a product minds.
        halves = [
            symbol.regroup(picks(h)) for h in (groups[:, : -(size // 2)], groups[:, size // 2 :])
        ]
        if op == "mul" and size % 2:
            is_middle = np.tile(np.arange(size // 2 + 1) == 0, len(groups))
            halves[1] = whole_numbers(x.tracer, is_middle).symbol.choose(1, halves[1])
        symbol = symbol.apply(op, *halves)
        groups = np.arange(symbol.width).reshape(len(groups), -1)
    return Rows(symbol.regroup(picks(groups)), shape, axis)


def _extreme(op: str) -> Callable[..., Rows]:
    def reduce(input: Rows, dim: Any = None, keepdim: bool = False) -> Rows:
        """Equal extremes share the gradient."""
        fixed = input.unary("detach")
        extreme = _fold(fixed, op, dim, True)
        chosen = fixed.equals(extreme)
        slope = (chosen * fixed.unary("abs").apply("less", fixed.unary("abs"), math.inf)).choose(
            input - fixed, 0
        )
        result = extreme + slope.sum(dim, True) / chosen.sum(dim, True)
        return result if keepdim else result.sum(dim)

    return reduce


def _first_extreme(op: str) -> Callable[..., Any]:
    def reduce(input: Rows, dim: int | None = None, keepdim: bool = False) -> Any:
        """Along an axis, the values and their indices. The first extreme gets all the gradient."""
        if dim is None:
            return _extreme(op)(input)
        places, index = _place_of_extreme(op, input, dim)
        return places.equals(index).choose(input, 0).sum(dim, keepdim), _kept(index, dim, keepdim)

    return reduce


def _arg_extreme(op: str) -> Callable[..., Rows]:
    def reduce(input: Rows, dim: int | None = None, keepdim: bool = False) -> Rows:
        return _kept(_place_of_extreme(op, input, dim)[1], dim, keepdim)

    return reduce


def _place_of_extreme(op: str, x: Rows, dim: int | None) -> tuple[Rows, Rows]:
    """The indices along `dim`, and among them that of the first extreme or NaN."""
    fixed = x.unary("detach")
    is_hit = fixed.equals(fixed).choose(fixed.equals(_fold(fixed, op, dim, True)), 1)
    shape = [size if axis in x.dimensions(dim) else 1 for axis, size in enumerate(x.shape)]
    places = whole_numbers(x.tracer, np.arange(math.prod(shape)).reshape(shape))
    return places, _fold(is_hit.choose(places, math.inf), "minimum", dim, True)


def _kept(reduced: Rows, dim: Any, keepdim: bool) -> Rows:
    return reduced if keepdim else reduced.sum(dim)


def _prod(input: Rows, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Rows:
    return _fold(input, "mul", dim, keepdim)


def _any(input: Rows, dim: Any = None, keepdim: bool = False) -> Rows:
    return _all(input.equals(0), dim, keepdim).equals(0)


def _all(input: Rows, dim: Any = None, keepdim: bool = False) -> Rows:
    return input.equals(0).sum(dim, keepdim).equals(0)


def _shift(x: Rows, dim: Any) -> Rows:
    return _fold(x.unary("detach"), "maximum", dim, True)


def _softmax(input: Rows, dim: int, *_: Any, **__: Any) -> Rows:
    powers = (input - _shift(input, _given(dim))).unary("exp")
    return powers / powers.sum(dim, True)


def _log_softmax(input: Rows, dim: int, *_: Any, **__: Any) -> Rows:
    shifted = input - _shift(input, _given(dim))
    return shifted - shifted.unary("exp").sum(dim, True).unary("log")


def _given(dim: int | None) -> int:
    if dim is None:
        raise NotFusableError("leaves its axis unsaid", "Pass dim.")
    return dim


def _logsumexp(input: Rows, dim: Any, keepdim: bool = False) -> Rows:
    shift = _shift(input, dim)
    shift = shift.unary("abs").equals(math.inf).choose(0, shift)
    result = (input - shift).unary("exp").sum(dim, True).unary("log") + shift
    return result if keepdim else result.sum(dim)


def _norm(input: Rows, p: Any = "fro", dim: Any = None, keepdim: bool = False, **_: Any) -> Rows:
    if p == math.inf:
        return _extreme("maximum")(input.unary("abs"), dim, keepdim)
    if p == 1:
        return input.unary("abs").sum(dim, keepdim)
    p = 2 if p in (None, "fro") else p
    if not isinstance(p, int | float) or p < 1:
        raise NotFusableError("is a norm of an order that cannot be fused", "Use p >= 1.")
    size = input if p == 2 else input.unary("abs")
    return _root(pointwise(ELEMENTWISE["pow"], size, p).sum(dim, keepdim), p)


def _root(total: Rows, p: float) -> Rows:
    """As in PyTorch's norm and std, the gradient at zero is zero."""
    is_zero = total.equals(0)
    return is_zero.choose(0, pointwise(ELEMENTWISE["pow"], is_zero.choose(1, total), 1 / p))


def _vector_norm(
    x: Rows, ord: Any = None, dim: Any = None, keepdim: bool = False, **_: Any
) -> Rows:
    return _norm(x, ord, dim, keepdim)


def _linalg_norm(
    A: Rows, ord: Any = None, dim: Any = None, keepdim: bool = False, **_: Any
) -> Rows:
    if ord not in (None, "fro") and len(A.dimensions(dim)) > 1:
        raise NotFusableError("is a matrix norm other than Frobenius's")
    return _norm(A, ord, dim, keepdim)


def _normalize(input: Rows, p: Any = 2.0, dim: Any = 1, eps: Any = 1e-12, out: None = None) -> Rows:
    return input / pointwise(ELEMENTWISE["clamp_min"], _norm(input, p, dim, True), eps)


def _var(
    input: Rows,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: Any = None,
) -> Rows:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    centred = input - _mean(input, dim, True)
    count = math.prod(input.shape[axis] for axis in input.dimensions(dim))
    return (centred * centred).sum(dim, keepdim) / max(
        0, count - (unbiased if correction is None else correction)
    )


def _cumsum(input: Rows, dim: int, **_: Any) -> Rows:
    if input.axis in input.dimensions(dim) or input.shape[dim] > 256:
        raise mixes_rows() if input.shape[dim] <= 256 else NotFusableError("sums over 256 terms")
    runs = np.moveaxis(input.labels(), dim, -1).reshape(-1, input.shape[dim]).tolist()
    sources = sorted((tuple(run[: i + 1]) for run in runs for i in range(len(run))), key=max)
    return Rows(input.symbol.regroup(tuple(sources)), input.shape, input.axis)


def _affine(x: Rows, weight: Rows | None, bias: Rows | None) -> Rows:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _layer_norm(
    input: Rows,
    normalized_shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
    *_: Any,
) -> Rows:
    dims = tuple(range(-len(normalized_shape), 0))
    centred = input - _mean(input, dims, True)
    scale = 1 / (_mean(centred * centred, dims, True) + eps).unary("sqrt")
    return _affine(centred * scale, weight, bias)


def _group_norm(
    input: Rows, num_groups: int, weight: Any = None, bias: Any = None, eps: Any = 1e-5, *_: Any
) -> Rows:
    if input.has_batch_axis and input.axis:
        raise mixes_rows()
    size = math.prod(input.shape[1:]) // num_groups
    grouped = input.reshape((input.shape[0], num_groups, size))
    normal = _layer_norm(grouped, (size,), eps=eps).reshape(input.shape)
    shape = (input.shape[1], *[1] * (len(input.shape) - 2))
    return _affine(normal, *(x if x is None else x.reshape(shape) for x in (weight, bias)))


def _attention(
    query: Rows,
    key: Rows,
    value: Rows,
    attn_mask: Rows | None = None,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Rows:
    if enable_gqa:
        key, value = (_repeat_heads(x, query.shape[-3]) for x in (key, value))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = products.einsum("...qe,...ke->...qk", query * scale, key)
    if is_causal:
        if scores.axis == len(scores.shape) - 2:
            raise mixes_rows()
        scores = whole_numbers(scores.tracer, np.tri(*scores.shape[-2:])).choose(scores, -math.inf)
    if attn_mask is None:
        weights = _softmax(scores, -1)
    else:
        bias = pointwise(lambda x: x, attn_mask, shape=scores.shape, axis=scores.axis)
        scores = scores + (bias.choose(0, -math.inf) if attn_mask.is_boolean else bias)
        # A query that may see no key gets zeros.
        is_blind = _shift(scores, -1).equals(-math.inf)
        weights = is_blind.choose(0, _softmax(is_blind.choose(0, scores), -1))
    if isinstance(dropout_p, Rows) or dropout_p:
        weights = _dropout(weights, dropout_p)
    return products.matmul(weights, value)


def _repeat_heads(x: Rows, heads: int) -> Rows:
    if x.axis == len(x.shape) - 3 or (x.axis is None and len(x.shape) > 3):
        raise NotFusableError("shares keys between heads in a way that cannot be fused")
    labels = x.labels().repeat(heads // x.shape[-3], -3)
    return Rows(x.symbol.regroup(picks(labels)), (*x.shape[:-3], heads, *x.shape[-2:]), x.axis)


def _rms_norm(
    input: Rows, normalized_shape: Sequence[int], weight: Any = None, eps: Any = None
) -> Rows:
    square = _mean(input * input, tuple(range(-len(normalized_shape), 0)), True)
    eps = torch.finfo(input.tracer.dtype).eps if eps is None else eps
    return _affine(input / (square + eps).unary("sqrt"), weight, None)


def _glu(input: Rows, dim: int = -1) -> Rows:
    if input.axis in input.dimensions(dim):
        raise mixes_rows()
    shape = [
        size // 2 if i in input.dimensions(dim) else size for i, size in enumerate(input.shape)
    ]
    value, gate = (input.symbol.regroup(picks(half)) for half in np.split(input.labels(), 2, dim))
    return Rows(value * gate.unary("sigmoid"), shape, input.axis)


def _batch_norm(
    input: Rows,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Rows:
    if training or input.axis == 1:
        raise NotFusableError("mixes batch rows in training", "Use eval mode, or LayerNorm.")
    shape = (-1, *[1] * (len(input.shape) - 2))
    mean, variance, weight, bias = (
        x if x is None else x.reshape((x.shape[0], *shape[1:]))
        for x in (running_mean, running_var, weight, bias)
    )
    return _affine((input - mean) * (1 / (variance + eps).unary("sqrt")), weight, bias)


def _dropout(input: Rows, p: Any = 0.5, *_: Any, **__: Any) -> Rows:
    if input.axis in (None, SUMMED):
        raise mixes_rows()
    p = p.symbol if isinstance(p, Rows) else p
    kept = input.tracer.draw("uniform", input.symbol.width) >= p
    return Rows(input.symbol * (kept * (0 if p == 1 else 1 / (1 - p))), input.shape, input.axis)


def _prelu(input: Rows, weight: Rows) -> Rows:
    slopes = weight.reshape((math.prod(weight.shape), *[1] * (len(input.shape) - 2)))
    return (input > 0).choose(input, input * slopes)


def _pinv(input: Rows, *tolerances: Any, **options: Any) -> Rows:
    """Greville's method: one column at a time, which copes with a rank that is not full."""
    height, count = input.shape[-2:]
    if any(isinstance(x, Rows) or (x or 0) > 1e-12 for x in (*tolerances, *options.values())):
        raise NotFusableError("has options that cannot be fused", "Leave the tolerance out.")
    if input.has_batch_axis and input.axis not in range(len(input.shape) - 2):
        raise mixes_rows()
    if input.symbol.width != height * count or min(height, count) > _MAX_PSEUDO_INVERSE:
        raise NotFusableError(f"inverts more than one matrix of rank {_MAX_PSEUDO_INVERSE} a row")
    labels = np.arange(height * count).reshape(height, count)
    is_wide = count > height
    columns = [input.symbol.regroup(picks(part)) for part in (labels if is_wide else labels.T)]
    rounding = (16 * torch.finfo(input.tracer.dtype).eps) ** 2

    def dot(a: Symbol, b: Symbol) -> Symbol:
        return (a * b).sum_runs(a.width)

    inverse: list[Symbol] = []
    for column in columns:
        shares: list[Any] = [0.0] * len(inverse)
        rest = column
        # Twice, or the error would grow as the square of the condition number.
        for _ in range(2):
            more = [dot(row, rest) for row in inverse]
            rest = rest - sum(share * other for share, other in zip(more, columns, strict=False))
            shares = [a + b for a, b in zip(shares, more, strict=True)]
        size = dot(rest, rest)
        is_dependent = size <= dot(column, column) * rounding
        dependent = sum(s * row for s, row in zip(shares, inverse, strict=True)) / (
            1 + sum(s * s for s in shares)
        )
        last = is_dependent.choose(dependent, rest / is_dependent.choose(1, size))
        inverse = [*(row - share * last for share, row in zip(shares, inverse, strict=True)), last]
    order = np.arange(height * count).reshape(len(columns), -1)
    result = join(inverse).regroup(picks(order.T if is_wide else order))
    return Rows(result, (*input.shape[:-2], count, height), input.axis)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "sum": _sum,
    "mean": _mean,
    "amax": _extreme("maximum"),
    "amin": _extreme("minimum"),
    "max": _first_extreme("maximum"),
    "min": _first_extreme("minimum"),
    "argmax": _arg_extreme("maximum"),
    "argmin": _arg_extreme("minimum"),
    "prod": _prod,
    "any": _any,
    "all": _all,
    "var": _var,
    "std": lambda *args, **kwargs: _root(_var(*args, **kwargs), 2),
    "cumsum": _cumsum,
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "logsumexp": _logsumexp,
    "norm": _norm,
    "linalg_norm": _linalg_norm,
    "linalg_vector_norm": _vector_norm,
    "normalize": _normalize,
    "layer_norm": _layer_norm,
    "group_norm": _group_norm,
    "rms_norm": _rms_norm,
    "glu": _glu,
    "batch_norm": _batch_norm,
    "dropout": _dropout,
    "prelu": _prelu,
    "pinv": _pinv,
    "linear": products.linear,
    "bilinear": products.bilinear,
    "matmul": products.matmul,
    "rmatmul": lambda a, b: products.matmul(b, a),
    "addmm": products.addmm,
    "baddbmm": products.addmm,
    "addmv": products.addmm,
    "outer": lambda a, b: products.einsum("i,j->ij", a, b),
    "vecdot": lambda x, y, dim=-1: (x * y).sum(dim),
    "einsum": products.einsum,
    "scaled_dot_product_attention": _attention,
    "conv1d": products.conv1d,
}
