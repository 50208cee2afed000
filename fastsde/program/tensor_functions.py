"""PyTorch's layers and products, by name and signature, in terms of `Rows`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from fastsde.errors import NotFusableError
from fastsde.program import products
from fastsde.program.attention import ATTENTIONS
from fastsde.program.draws import dropout
from fastsde.program.reductions import REDUCTIONS, mean
from fastsde.program.rows import Rows, mixes_rows, picks
from fastsde.program.symbols import Symbol, join

_MAX_PSEUDO_INVERSE = 16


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
    centred = input - mean(input, dims, True)
    scale = 1 / (mean(centred * centred, dims, True) + eps).unary("sqrt")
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


def _rms_norm(
    input: Rows, normalized_shape: Sequence[int], weight: Any = None, eps: Any = None
) -> Rows:
    square = mean(input * input, tuple(range(-len(normalized_shape), 0)), True)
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
    if input.axis == 1:
        raise mixes_rows()
    if running_mean is None:
        raise NotFusableError("has no running statistics, so it mixes batch rows", "Use LayerNorm.")
    if training:
        raise NotFusableError("mixes batch rows in training", "Use eval mode, or LayerNorm.")
    shape = (-1, *[1] * (len(input.shape) - 2))
    centre, variance, weight, bias = (
        x if x is None else x.reshape((x.shape[0], *shape[1:]))
        for x in (running_mean, running_var, weight, bias)
    )
    return _affine((input - centre) * (1 / (variance + eps).unary("sqrt")), weight, bias)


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
    **REDUCTIONS,
    **ATTENTIONS,
    "layer_norm": _layer_norm,
    "group_norm": _group_norm,
    "rms_norm": _rms_norm,
    "glu": _glu,
    "batch_norm": _batch_norm,
    "dropout": dropout,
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
    "conv1d": products.conv1d,
}
