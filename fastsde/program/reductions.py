"""PyTorch's reductions and norms, by name and signature, in terms of `Rows`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastsde.errors import NotFusableError
from fastsde.program import products
from fastsde.program.functions import ELEMENTWISE
from fastsde.program.indexing import whole_numbers
from fastsde.program.rows import SUMMED, Rows, mixes_rows, picks, pointwise


def _sum(input: Rows, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Rows:
    if input.factors:
        layer = products.sum_of_product(*input.factors, input.dimensions(dim), len(input.shape))
        if layer is not None:
            return layer.reshape(input.groups(dim, keepdim)[1])
    return input.sum(dim, keepdim)


def mean(input: Rows, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Rows:
    total = input.sum(dim, keepdim)
    result = total.symbol / (input.symbol.width // total.symbol.width)
    if total.axis == SUMMED != input.axis:
        result = result / input.tracer.number(input.tracer.batch)
    return Rows(result, total.shape, total.axis)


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


def largest(x: Rows, dim: Any) -> Rows:
    return _fold(x.unary("detach"), "maximum", dim, True)


def softmax(input: Rows, dim: int, *_: Any, **__: Any) -> Rows:
    powers = (input - largest(input, _given(dim))).unary("exp")
    return powers / powers.sum(dim, True)


def _log_softmax(input: Rows, dim: int, *_: Any, **__: Any) -> Rows:
    shifted = input - largest(input, _given(dim))
    return shifted - shifted.unary("exp").sum(dim, True).unary("log")


def _given(dim: int | None) -> int:
    if dim is None:
        raise NotFusableError("leaves its axis unsaid", "Pass dim.")
    return dim


def _logsumexp(input: Rows, dim: Any, keepdim: bool = False) -> Rows:
    shift = largest(input, dim)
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
    centred = input - mean(input, dim, True)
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


REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": _sum,
    "mean": mean,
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
    "softmax": softmax,
    "log_softmax": _log_softmax,
    "logsumexp": _logsumexp,
    "norm": _norm,
    "linalg_norm": _linalg_norm,
    "linalg_vector_norm": _vector_norm,
    "normalize": _normalize,
}
