"""PyTorch's elementwise functions, by name and signature, in terms of the operation table.

Each keeps PyTorch's value and gradient at kinks, and never computes an overflow in the branch
that it does not take: 0 * inf would turn the gradient into NaN.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch

from fastsde.program.composites import COMPOSITES

# A Symbol, or for second and later arguments a Python number as well.
Operand = Any

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
_LARGEST_UNROLLED_POWER = 8
# On a bound, x used to get the whole gradient. Now it gets none, or half if the bound is a tensor.
_CLAMP_SHARES_TIES = torch.__version__ >= "2.14"


def _primitive(op: str) -> Callable[..., Operand]:
    def apply(*args: Operand) -> Operand:
        return next(arg for arg in args if hasattr(arg, "tracer")).apply(op, *args)

    return apply


def _scaled(x: Operand, alpha: float) -> Operand:
    return x if alpha == 1 else x * alpha


def _div(a: Operand, b: Operand, rounding_mode: str | None = None) -> Operand:
    if rounding_mode == "floor":
        return _primitive("floor_divide")(a, b)
    return (a / b).unary("trunc") if rounding_mode else a / b


def _round(x: Operand, *, decimals: int = 0) -> Operand:
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return (x / scale).unary("round") * scale
    return (x * scale).unary("round") / scale if decimals else x.unary("round")


def _logit(x: Operand, eps: Operand = None) -> Operand:
    if eps is not None:
        x = (x < eps).choose(eps, (x > 1 - eps).choose(1 - eps, x))
    return x.unary("logit")


def _hardsigmoid(x: Operand, inplace: bool = False) -> Operand:
    return (x <= -3).choose(0, (x >= 3).choose(1, (x + 3) / 6))


def _pow(base: Operand, exponent: Operand) -> Operand:
    if isinstance(exponent, int | float):
        if exponent == 0.5:
            return base.unary("sqrt")
        if exponent in range(1, _LARGEST_UNROLLED_POWER + 1):
            return base if exponent == 1 else _pow(base, exponent - 1) * base
    return _primitive("pow")(base, exponent)


def _clamp(x: Operand, min: Operand = None, max: Operand = None) -> Operand:
    low = -math.inf if min is None else min
    high = math.inf if max is None else max
    # The gradient is x's inside the interval, a bound's beyond it, and nobody's at NaN.
    inside = (x <= math.inf).choose(x, x.unary("detach"))
    clamped = inside if min is None else (x < low).choose(low, inside)
    clamped = clamped if max is None else (clamped > high).choose(high, clamped)
    for bound in (min, max):
        is_tensor = not getattr(bound, "is_number", True)
        if bound is not None and _CLAMP_SHARES_TIES:
            tie = x.equals(bound) * (_primitive("less")(low, high) if is_tensor else 1)
            clamped = tie.choose(0.5 * x + 0.5 * bound if is_tensor else bound, clamped)
        if is_tensor:
            clamped = bound.equals(bound).choose(clamped, math.nan)
    return clamped


def _hardtanh(
    x: Operand, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Operand:
    return (x <= min_val).choose(min_val, (x >= max_val).choose(max_val, x))


def _leaky_relu(x: Operand, negative_slope: float = 0.01, inplace: bool = False) -> Operand:
    return (x > 0).choose(x, x * negative_slope)


def _elu(x: Operand, alpha: float = 1.0, inplace: bool = False) -> Operand:
    positive = x > 0
    return positive.choose(x, _scaled(positive.choose(0, x).unary("expm1"), alpha))


def _softplus(x: Operand, beta: float = 1.0, threshold: float = 20.0) -> Operand:
    scaled = _scaled(x, beta)
    if threshold == 20:
        return _scaled(scaled.unary("softplus"), 1 / beta)
    large = scaled > threshold
    return large.choose(x, _scaled(large.choose(0, scaled).unary("exp").unary("log1p"), 1 / beta))


def _gelu(x: Operand, approximate: str = "none") -> Operand:
    if approximate == "tanh":
        curve = ((x + 0.044715 * x * x * x) * math.sqrt(2 / math.pi)).unary("tanh")
    else:
        curve = (x * math.sqrt(0.5)).unary("erf")
    return 0.5 * x * (1 + curve)


def _is_finite(x: Operand) -> Operand:
    return x.unary("abs") < math.inf


def _nan_to_num(
    x: Operand, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Operand:
    largest = (
        sys.float_info.max if x.tracer.dtype == torch.float64 else torch.finfo(torch.float32).max
    )
    above = largest if posinf is None else posinf
    below = -largest if neginf is None else neginf
    replacement = (x > 0).choose(above, (x < 0).choose(below, 0.0 if nan is None else nan))
    return _is_finite(x).choose(x, replacement)


def _not(x: Operand) -> Operand:
    return x.equals(0) if hasattr(x, "tracer") else float(not x)


_SAME_NAME = """mul maximum minimum where detach neg abs sign sqrt exp expm1 log log1p sin cos erf
    tanh sigmoid floor fmod"""

ELEMENTWISE: dict[str, Callable[..., Operand]] = {
    **{name: _primitive(name) for name in (*_SAME_NAME.split(), *COMPOSITES)},
    "add": lambda a, b, *, alpha=1: a + _scaled(b, alpha),
    "sub": lambda a, b, *, alpha=1: a - _scaled(b, alpha),
    "rsub": lambda a, b, *, alpha=1: b - _scaled(a, alpha),
    "div": _div,
    "rdiv": lambda a, b: b / a,
    "rfloordiv": lambda a, b: _primitive("floor_divide")(b, a),
    "rmod": lambda a, b: _primitive("remainder")(b, a),
    "round": _round,
    "frac": lambda x: x - x.unary("trunc"),
    "logit": _logit,
    "exp2": lambda x: _pow(2, x),
    "pow": _pow,
    "rpow": lambda a, b: _pow(b, a),
    "addcmul": lambda a, b, c, *, value=1: a + _scaled(b * c, value),
    "addcdiv": lambda a, b, c, *, value=1: a + _scaled(b / c, value),
    "tan": lambda x: x.unary("sin") / x.unary("cos"),
    "sinh": lambda x: 0.5 * (x.unary("expm1") - (-x).unary("expm1")),
    "cosh": lambda x: 0.5 * (x.unary("exp") + (-x).unary("exp")),
    "log2": lambda x: x.unary("log") * (1 / math.log(2)),
    "log10": lambda x: x.unary("log") * (1 / math.log(10)),
    "tanhshrink": lambda x: x - x.unary("tanh"),
    "celu": lambda x, alpha=1.0, inplace=False: _scaled(_elu(_scaled(x, 1 / alpha)), alpha),
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "positive": lambda x: x,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.unary("sqrt"),
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "eq": _primitive("equal"),
    "ne": lambda a, b: _not(_primitive("equal")(a, b)),
    "logical_not": _not,
    "logical_and": lambda a, b: _not(_not(a) + _not(b)),
    "logical_or": lambda a, b: _not(_not(a) * _not(b)),
    "logical_xor": lambda a, b: _not(_primitive("equal")(_not(a), _not(b))),
    "isnan": lambda x: _not(x.equals(x)),
    "isinf": lambda x: x.unary("abs").equals(math.inf),
    "isfinite": _is_finite,
    "masked_fill": lambda x, mask, value: mask.choose(value, x),
    "nan_to_num": _nan_to_num,
    "clamp": _clamp,
    "clamp_min": lambda x, min: _clamp(x, min=min),
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "hardtanh": _hardtanh,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x, inplace=False: x * _hardsigmoid(x),
    "hardshrink": lambda x, lambd=0.5: (x.unary("abs") <= lambd).choose(0, x),
    "softshrink": lambda x, lambd=0.5: (x.unary("abs") <= lambd).choose(
        0, x - x.unary("sign") * lambd
    ),
    "threshold": lambda x, threshold, value, inplace=False: (x <= threshold).choose(value, x),
    "relu": lambda x, inplace=False: x.unary("relu"),
    "relu6": lambda x, inplace=False: _hardtanh(x, 0.0, 6.0),
    "leaky_relu": _leaky_relu,
    "elu": _elu,
    "selu": lambda x, inplace=False: _SELU_SCALE * _elu(x, _SELU_ALPHA),
    "silu": lambda x, inplace=False: x * x.unary("sigmoid"),
    "mish": lambda x, inplace=False: x * _softplus(x).unary("tanh"),
    "gelu": _gelu,
    "softplus": _softplus,
    "softsign": lambda x: x / (1 + x.unary("abs")),
    "log_sigmoid": lambda x: -_softplus(-x, threshold=40.0),
}
