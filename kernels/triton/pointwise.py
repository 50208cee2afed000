"""The pointwise primitives in Triton, for float32 and float64.

Compiled, Triton's float32 `/`, `sqrt` and `exp` are approximate; interpreted, it has no libdevice.
The functions here are accurate, and the same code runs both ways. A Python float takes a tile's
precision only as an operand of arithmetic: assigned to a name or compared, it is a float32.
"""

import triton.language as tl

from fastsde.program.operations import MAX_POISSON_COUNT

from .device import DeviceFunction, is_any

_MAX_POISSON_COUNT = tl.constexpr(MAX_POISSON_COUNT)

# Operation -> its expression, of the names of its arguments.
EXPRESSIONS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "divide({0}, {1})",
    "pow": "power({0}, {1})",
    "maximum": "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "minimum": "tl.where(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "less": "({0} < {1}).to({0}.dtype)",
    "less_equal": "({0} <= {1}).to({0}.dtype)",
    "equal": "({0} == {1}).to({0}.dtype)",
    "where": "tl.where({0} != 0, {1}, {2})",
    "multiply_add": "{0} * {1} + {2}",
    "detach": "{0}",
    "neg": "{0} * -1.0",  # Triton's -x is 0 - x, which loses the sign of zero.
    "abs": "tl.abs({0})",
    "sign": "({0} > 0).to({0}.dtype) - ({0} < 0).to({0}.dtype)",
    "floor": "tl.floor({0})",
    "fmod": "fmod({0}, {1})",
    "poisson_count": "poisson_count({0}, {1})",
    "sqrt": "sqrt({0})",
    "exp": "exp({0})",
    "expm1": "expm1({0})",
    "log": "tl.log({0})",
    "log1p": "log1p({0})",
    "sin": "tl.sin({0})",
    "cos": "tl.cos({0})",
    "erf": "tl.erf({0})",
    "tanh": "tanh({0})",
    "sigmoid": "sigmoid({0})",
    "softplus": "tl.where({0} > 20, {0}, log1p(exp({0})))",
    "relu": "tl.where({0} < 0, 0.0, {0})",
    "relu_slope": "tl.where({0} <= 0, 0.0, {1})",
    "softplus_slope": "tl.where({0} > 20, {1}, {1} * expm1({0} * -1.0) * -1.0)",
    "tanh_slope": "{1} * (1.0 - {0} * {0})",
}


@DeviceFunction
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b


@DeviceFunction
def sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@DeviceFunction
def _expm1_series(x: tl.tensor) -> tl.tensor:
    """Taylor's series, to the last bit for |x| <= 0.75."""
    tail = tl.full(x.shape, 1 / 3628800, x.dtype)
    if x.dtype == tl.float64:
        for term in tl.static_range(17, 10, -1):
            tail = 1 / 3628800 + tail * x * (1 / term)
    tail = 1 / 5040 + x * (1 / 40320 + x * (1 / 362880 + x * tail))
    tail = 1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720 + x * tail))))
    return x + x * x * tail


@DeviceFunction
def _exp_float32(x: tl.tensor) -> tl.tensor:
    x = tl.where(x > 89, 89.0, tl.where(x < -104, -104.0, x))
    twos = tl.floor(x * 1.4426950408889634 + 0.5)
    # ln 2 in two parts, the first short enough to multiply exactly.
    rest = x - twos * 0.693359375 + twos * 2.1219444005469058e-4
    # In halves, because 2 ** twos alone may be out of range.
    half = tl.floor(twos * 0.5)
    return (1.0 + _expm1_series(rest)) * tl.exp2(half) * tl.exp2(twos - half)


@DeviceFunction
def exp(x: tl.tensor) -> tl.tensor:
    return _exp_float32(x) if x.dtype == tl.float32 else tl.exp(x)


@DeviceFunction
def expm1(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < 0.75, _expm1_series(x), exp(x) - 1.0)


@DeviceFunction
def log1p(x: tl.tensor) -> tl.tensor:
    """The quotient undoes the rounding of 1 + x."""
    rounded = 1.0 + x
    corrected = tl.log(rounded) * divide(x, rounded - 1.0)
    return tl.where((rounded == 1) | (x == float("inf")), x, corrected)


@DeviceFunction
def tanh(x: tl.tensor) -> tl.tensor:
    exponent = tl.abs(x) * -2.0
    # The quick exp will do: its error grows only as its value vanishes beside 1.
    less_one = tl.where(exponent > -0.75, _expm1_series(exponent), tl.exp(exponent) - 1.0)
    magnitude = divide(less_one, -2.0 - less_one)
    return tl.where(x == 0, x, tl.where(x < 0, magnitude * -1.0, magnitude))


@DeviceFunction
def sigmoid(x: tl.tensor) -> tl.tensor:
    return divide(tl.full(x.shape, 1.0, x.dtype), 1.0 + exp(x * -1.0))


@DeviceFunction
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """C's pow, through float64, where it is off by up to |log(result)| units in the last place."""
    a, b = base.to(tl.float64), exponent.to(tl.float64)
    size = tl.abs(a)
    result = tl.where((b == 0) | (size == 1), 1.0, tl.exp(b * tl.log(size)))
    is_whole = tl.floor(b) == b
    is_odd = is_whole & (tl.floor(b * 0.5) != b * 0.5)
    result = tl.where(is_odd & (a.to(tl.int64, bitcast=True) < 0), result * -1.0, result)
    is_complex = (a < 0) & (size < float("inf")) & (tl.floor(b) != b)
    return tl.where(is_complex, float("nan"), result).to(base.dtype)


@DeviceFunction
def fmod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """C's, by long division. Compiled, Triton's `%` rounds a product, and so is not exact."""
    rest, divisor = tl.broadcast(tl.abs(a), tl.abs(b))
    is_defined = (rest < float("inf")) & (divisor > 0)
    rest = tl.where(is_defined, rest, float("nan"))
    multiple = divisor
    while is_any(multiple * 2.0 <= rest):
        multiple = tl.where(multiple * 2.0 <= rest, multiple * 2.0, multiple)
    while is_any(rest >= divisor):
        rest = tl.where((rest >= multiple) & (rest >= divisor), rest - multiple, rest)
        multiple = multiple * 0.5
    return tl.where(a < 0, rest * -1.0, tl.where(is_defined & (a == 0), a, rest))


@DeviceFunction
def poisson_count(rate: tl.tensor, chance: tl.tensor) -> tl.tensor:
    rate, chance = tl.broadcast(rate, chance)
    mass, tail = exp(rate * -1.0), expm1(rate * -1.0) * -1.0
    count = tl.full(rate.shape, 0.0, rate.dtype)
    goes_on = chance < tail
    while is_any(goes_on):
        count += goes_on.to(rate.dtype)
        mass = mass * divide(rate, count)
        tail = tail - mass
        has_more = ((rate > count) | (mass * 1e9 > 1)) & (count < _MAX_POISSON_COUNT)
        goes_on = goes_on & (chance < tail) & has_more
    return count
