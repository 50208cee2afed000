"""Pointwise operations that are written once, in terms of others, and so run on every backend.

A step program holds each as one node: the `torch` backend gives it to PyTorch, and `pull_back`
takes its derivative. `expansion` then writes the definition out, so a kernel knows only primitives.
Nothing differentiates a definition, so a branch that it does not take may hold anything.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastsde.program import polynomials

# A graph's Value. In arithmetic, a Python number will do as well.
X = Any
Formula = Callable[..., Any]

_LOG_2 = math.log(2)
# Beyond this, x * x + 1 is x * x in float64.
_HUGE = 1e9


class Composite(NamedTuple):
    definition: Formula
    reference: Callable[..., Tensor]
    # (cotangent, result, *arguments) -> a cotangent for each argument, None where it is zero.
    derivative: Formula
    # The largest error in units in the last place, which the tests check on every backend.
    ulp: int


COMPOSITES: dict[str, Composite] = {}


def composite(
    reference: Callable[..., Tensor], derivative: Formula, ulp: int
) -> Callable[[Formula], Formula]:
    """Adds a definition as an operation. Name it as PyTorch does, after an underscore."""

    def add(definition: Formula) -> Formula:
        name = definition.__name__.removeprefix("_")
        COMPOSITES[name] = Composite(definition, reference, derivative, ulp)
        return definition

    return add


def _flat(g: X, y: X, *arguments: X) -> tuple[None, ...]:
    return (None,) * len(arguments)


def _polynomial(x: X, coefficients: Sequence[float]) -> X:
    total: X = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = x.apply("multiply_add", total, x, coefficient)
    return total


def _has_minus(x: X) -> X:
    """True of -0 too."""
    return x.equals(0).choose(1 / x, x) < 0


def _with_sign_of(x: X, size: X) -> X:
    """For an odd function, which is x at either zero."""
    return (x < 0).choose(-size, x.equals(0).choose(x, size))


@composite(torch.ceil, _flat, ulp=0)
def _ceil(x: X) -> X:
    return -(-x).unary("floor")


@composite(torch.trunc, _flat, ulp=0)
def _trunc(x: X) -> X:
    return (x < 0).choose(_ceil(x), x.unary("floor"))


@composite(torch.round, _flat, ulp=0)
def _round(x: X) -> X:
    """Halves go to the even neighbour."""
    size = x.unary("abs")
    below = size.unary("floor")
    rest, is_odd = size - below, (below * 0.5).unary("floor") < below * 0.5
    return _with_sign_of(x, below + rest.equals(0.5).choose(is_odd, rest > 0.5))


def _is_one_divisor_off(rest: X, b: X) -> X:
    return (b < 0).choose(rest > 0, rest < 0)


@composite(torch.remainder, lambda g, y, a, b: (g, -g * a.apply("floor_divide", a, b)), ulp=0)
def _remainder(a: X, b: X) -> X:
    rest = a.apply("fmod", a, b)
    return _is_one_divisor_off(rest, b).choose(rest + b, rest)


@composite(lambda a, b: torch.div(a, b, rounding_mode="floor"), _flat, ulp=2)
def _floor_divide(a: X, b: X) -> X:
    """Python's. floor(a / b) would be one too large where the quotient rounds up."""
    rest = a.apply("fmod", a, b)
    near = (a - rest) / b - _is_one_divisor_off(rest, b)
    below = near.unary("floor")
    whole = near.equals(0).choose(a / b * 0, below + (near - below > 0.5))
    return b.equals(0).choose(a / b, whole)


def _small_arc_tangent(x: X) -> X:
    return x * _polynomial(x * x, polynomials.ARC_TANGENT)


@composite(torch.atan, lambda g, y, x: (g / (x * x + 1),), ulp=3)
def _atan(x: X) -> X:
    is_steep = x.unary("abs") > 1
    angle = _small_arc_tangent(is_steep.choose(1 / x, x))
    return is_steep.choose(x.unary("sign") * (math.pi / 2) - angle, angle)


def _atan2_derivative(g: X, y: X, a: X, b: X) -> tuple[X, X]:
    square = a * a + b * b
    is_origin = square.equals(0)
    scale = is_origin.choose(0, 1 / is_origin.choose(1, square))
    return g * b * scale, g * -a * scale


@composite(torch.atan2, _atan2_derivative, ulp=4)
def _atan2(a: X, b: X) -> X:
    rise, run = a.unary("abs"), b.unary("abs")
    is_steep = rise > run
    ratio = is_steep.choose(run, rise) / is_steep.choose(rise, run)
    angle = _small_arc_tangent(rise.equals(run).choose(rise > 0, ratio))
    angle = is_steep.choose(math.pi / 2 - angle, angle)
    angle = _has_minus(b).choose(math.pi - angle, angle)
    return _has_minus(a).choose(-angle, angle)


def _cosine_of_arc_sine(x: X) -> X:
    return ((1 - x) * (1 + x)).unary("sqrt")


@composite(torch.asin, lambda g, y, x: (g / _cosine_of_arc_sine(x),), ulp=4)
def _asin(x: X) -> X:
    return _atan(x / _cosine_of_arc_sine(x))


@composite(torch.acos, lambda g, y, x: (-g / _cosine_of_arc_sine(x),), ulp=4)
def _acos(x: X) -> X:
    return 2 * _atan(((1 - x) / (1 + x)).unary("sqrt"))


def _log_of_twice_or(size: X, excess: X) -> X:
    """log(2 size) if size is huge, and else log(1 + excess)."""
    is_huge = size > _HUGE
    return is_huge.choose(size - 1, excess).unary("log1p") + is_huge * _LOG_2


@composite(torch.asinh, lambda g, y, x: (g / (x * x + 1).unary("sqrt"),), ulp=4)
def _asinh(x: X) -> X:
    size, square = x.unary("abs"), x * x
    excess = size + square / (1 + (square + 1).unary("sqrt"))
    return _with_sign_of(x, _log_of_twice_or(size, excess))


def _sinh_of_acosh(x: X) -> X:
    return ((x - 1) * (x + 1)).unary("sqrt")


@composite(torch.acosh, lambda g, y, x: (g / _sinh_of_acosh(x.unary("abs")),), ulp=4)
def _acosh(x: X) -> X:
    excess = (x - 1) + _sinh_of_acosh(x)
    return (x < 1).choose(math.nan, _log_of_twice_or(x, excess))


@composite(torch.atanh, lambda g, y, x: (g / ((1 - x) * (1 + x)),), ulp=4)
def _atanh(x: X) -> X:
    size = x.unary("abs")
    return _with_sign_of(x, 0.5 * (2 * (size / (1 - size))).unary("log1p"))


def _logit_derivative(g: X, y: X, x: X) -> tuple[X]:
    return (((x < 0) + (x > 1)).choose(math.nan, g / (x * (1 - x))),)


@composite(torch.logit, _logit_derivative, ulp=4)
def _logit(x: X) -> X:
    # The odds less 1 keep their digits near a half, where the odds themselves would not.
    return (x > 0.3).choose(((2 * x - 1) / (1 - x)).unary("log1p"), (x / (1 - x)).unary("log"))


def _upper_tail(x: X, square_scale: float) -> X:
    """erfc(x sqrt(square_scale)), for a scale that is a power of two."""
    size = x.apply("minimum", x.unary("abs"), 28 / math.sqrt(square_scale))
    z = size * math.sqrt(square_scale)
    scaled = _polynomial((z - 3) / (z + 3), polynomials.SCALED_ERFC) / (1 + 2 * z)
    # exp would magnify the rounding of a square, and that of `head` is exact.
    head = (size * 64).unary("floor") * (1 / 64)
    rest = ((head - size) * (head + size) * square_scale).unary("exp")
    tail = scaled * rest * (head * head * -square_scale).unary("exp")
    return (x < 0).choose(2 - tail, tail)


def _bell(g: X, x: X, square_scale: float) -> X:
    return g * (x * x * -square_scale).unary("exp") * math.sqrt(square_scale / math.pi)


@composite(torch.erfc, lambda g, y, x: (-2 * _bell(g, x, 1),), ulp=6)
def _erfc(x: X) -> X:
    return _upper_tail(x, 1)


@composite(torch.special.ndtr, lambda g, y, x: (_bell(g, x, 0.5),), ulp=7)
def _ndtr(x: X) -> X:
    return 0.5 * _upper_tail(-x, 0.5)


def _logaddexp_derivative(g: X, y: X, a: X, b: X) -> tuple[X, X]:
    return g * (a - b).unary("sigmoid"), g * (b - a).unary("sigmoid")


@composite(torch.logaddexp, _logaddexp_derivative, ulp=4)
def _logaddexp(a: X, b: X) -> X:
    gap = a.equals(b).choose(0, (a - b).unary("abs"))
    return a.apply("maximum", a, b) + (-gap).unary("softplus")


@composite(torch.hypot, lambda g, y, a, b: (g * (a / y), g * (b / y)), ulp=3)
def _hypot(a: X, b: X) -> X:
    a, b = a.unary("abs"), b.unary("abs")
    large, small = a.apply("maximum", a, b), a.apply("minimum", a, b)
    ratio = small.equals(0).choose(0, small / large)
    is_infinite = a.equals(math.inf) + b.equals(math.inf)
    return is_infinite.choose(math.inf, large * (ratio * ratio + 1).unary("sqrt"))


def _half_turns(x: X) -> X:
    """pi x, less whole half turns. The difference is exact."""
    return (x - x.unary("round")) * math.pi


def _stirling(x: X, weight: Callable[[int], float]) -> X:
    """The sum over even n >= 2 of weight(n) B_n / x^(n - 2)."""
    terms = [b * weight(2 * k) for k, b in enumerate(polynomials.BERNOULLI, 1)]
    return _polynomial(1 / (x * x), terms)


@composite(torch.lgamma, lambda g, y, x: (g * x.unary("digamma"),), ulp=7)
def _lgamma(x: X) -> X:
    size = x.unary("abs")
    log, is_small = size.unary("log"), size < 0.5
    # A small argument is moved up by 1. The factors are zero at the roots, 1 and 2.
    factors = (size - 1) * is_small.choose(size, size - 2)
    near = factors * _polynomial(((size + is_small) * 0.5).unary("log"), polynomials.LOG_GAMMA)
    series = _stirling(size, lambda n: 1 / (n * (n - 1))) / size
    far = (size - 0.5) * (log - 1) + (series + (math.log(2 * math.pi) - 1) / 2)
    positive = (size > 8).choose(far, near - is_small.choose(log, 0))
    sine = _half_turns(x).unary("sin").unary("abs")
    reflected = -((sine * (1 / math.pi)).unary("log") + log) - positive
    is_pole = (x <= 0) * x.equals(x.unary("floor"))
    return is_pole.choose(math.inf, (x < 0).choose(reflected, positive))


def _trigamma(x: X) -> X:
    """In ordinary operations, so that every higher derivative follows from it."""
    is_negative = x < 0
    z = is_negative.choose(1 - x, x)
    far = z + 8
    total = (1 + (0.5 + _stirling(far, lambda n: 1) / far) / far) / far
    for shift in reversed(range(8)):
        total = total + 1 / ((z + shift) * (z + shift))
    sine = is_negative.choose(_half_turns(x), 1).unary("sin") * (1 / math.pi)
    return is_negative.choose(1 / (sine * sine) - total, total)


@composite(torch.digamma, lambda g, y, x: (g * _trigamma(x),), ulp=7)
def _digamma(x: X) -> X:
    is_low = x < 1
    # From 1 up: psi(x) = psi(x + 1) - 1 / x = psi(1 - x) - pi cot(pi x).
    z = is_low.choose(1 + x.unary("abs"), x)
    head, rest = polynomials.DIGAMMA_ROOT
    near = ((z - head) - rest) / z * _polynomial((z * (1 / 3)).unary("log"), polynomials.DIGAMMA)
    far = z.unary("log") - (0.5 + _stirling(z, lambda n: 1 / n) / z) / z
    angle = _half_turns(x)
    cotangent = angle.equals(0).choose(math.nan, angle.unary("cos") / angle.unary("sin"))
    correction = (x < 0).choose(math.pi * cotangent, is_low.choose(1 / x, 0))
    return (z > 10).choose(far, near) - correction
