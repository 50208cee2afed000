"""PyTorch's random functions, by name and signature, in terms of the kernels' noise.

Each takes first `draw`, which gives new "normal" or "uniform" numbers in the shape of the result.
"""

import math
from collections.abc import Callable
from typing import Any

from fastsde.errors import NotFusableError
from fastsde.program.rows import SUMMED, Rows, mixes_rows

Draw = Callable[[str], Rows]

# From this rate on, the expansion in `_poisson` is as exact as a uniform draw's 24 bits.
_LARGE_RATE = 64
# With more values, those bits would favour some by over a part in 4,096.
_MOST_INTEGERS = 1 << 12


def _fixed(x: Any) -> Any:
    """As in PyTorch, no gradient reaches a distribution's parameters."""
    return x.unary("detach") if isinstance(x, Rows) else x


def _uniform(draw: Draw, low: Any = 0.0, high: Any = 1.0, **bounds: Any) -> Rows:
    low, high = bounds.get("from", low), bounds.get("to", high)
    return draw("uniform") * (high - low) + low


def _normal(draw: Draw, mean: Any = 0.0, std: Any = 1.0, size: Any = None) -> Rows:
    return draw("normal") * _fixed(std) + _fixed(mean)


def _exponential(draw: Draw, lambd: Any = 1.0) -> Rows:
    # Off by half a level, so that it is never zero.
    return -(-(2.0**-25) - draw("uniform") * (1 - 2.0**-24)).unary("log1p") / lambd


def _bernoulli(draw: Draw, input: Any = 0.5, p: Any = None) -> Rows:
    chance = input if p is None else p
    result = draw("uniform") < chance
    if not isinstance(chance, Rows):
        return result
    return ((chance >= 0) * (chance <= 1)).choose(result, math.nan)


def _poisson(draw: Draw, input: Rows) -> Rows:
    """The quantile at a normal draw, which resolves the rare jumps that a uniform one would not."""
    rate, w = _fixed(input), draw("normal")
    is_small = rate < _LARGE_RATE
    small = w.apply("poisson_count", is_small.choose(rate, 0), (-w).unary("ndtr"))
    # Cornish and Fisher's expansion, in powers of 1 / sqrt(rate).
    root, square = rate.unary("sqrt"), w * w
    third = w * (square + 2) * (-1 / 72)
    fourth = (square * (1 / 270) + 7 / 810) * square - 8 / 405
    excess = root * w + (square + 2) * (1 / 6) + (third + fourth / root) / root
    whole = rate.unary("floor")
    large = whole + (rate - whole + excess).unary("floor")
    return (rate >= 0).choose(is_small.choose(small, large), math.nan)


def _integers(draw: Draw, *args: Any, **named: Any) -> Rows:
    bounds = [arg for arg in args if not isinstance(arg, tuple | list)]
    high = named["high"] if "high" in named else bounds.pop()
    low = bounds.pop() if bounds else named.get("low", 0)
    if not isinstance(high - low, int) or high - low > _MOST_INTEGERS:
        raise NotFusableError(f"draws from more than {_MOST_INTEGERS:,} integers")
    return (draw("uniform") * (high - low)).unary("floor") + low


def dropout(input: Rows, p: Any = 0.5, *_: Any, **__: Any) -> Rows:
    if input.axis in (None, SUMMED):
        raise mixes_rows()
    p = p.symbol if isinstance(p, Rows) else p
    kept = input.tracer.draw("uniform", input.symbol.width) >= p
    return Rows(input.symbol * (kept * (0 if p == 1 else 1 / (1 - p))), input.shape, input.axis)


# Those that end in _ or _like come without the tensor that they overwrite or resemble.
DRAWS: dict[str, Callable[..., Rows]] = {
    **dict.fromkeys(("rand", "rand_like"), lambda draw, *_, **__: draw("uniform")),
    **dict.fromkeys(("randn", "randn_like"), lambda draw, *_, **__: draw("normal")),
    "randint": _integers,
    "randint_like": _integers,
    "normal": _normal,
    "bernoulli": _bernoulli,
    "poisson": _poisson,
    "normal_": _normal,
    "uniform_": _uniform,
    "bernoulli_": _bernoulli,
    "exponential_": _exponential,
    "log_normal_": lambda draw, mean=1.0, std=2.0: _normal(draw, mean, std).unary("exp"),
}
