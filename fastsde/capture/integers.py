"""Integers that depend on the state. A kernel holds them as whole numbers of the solve's dtype."""

import math
from collections.abc import Callable

import torch

from fastsde.capture.trace import Call, Value
from fastsde.program.draws import DRAWS
from fastsde.program.indexing import LOOKUPS
from fastsde.program.moves import MOVES
from fastsde.program.rows import Rows, pointwise

# These may be given fractions, which the integer result then loses.
_CASTS = frozenset(["convert", "expand", "fill", "masked_fill", "setitem", "pad"])
_REMAINDERS = frozenset(["remainder", "rmod", "fmod"])
_AS_ON_FLOATS = frozenset(
    """add sub rsub mul div floor_divide rfloordiv neg abs sign square relu where clamp clamp_min
    clamp_max maximum minimum floor ceil round trunc detach reshape wrap enter_vmap leave_vmap sum
    cumsum prod amax amin max min argmax argmin""".split()  # noqa: SIM905
).union(_CASTS, _REMAINDERS, MOVES, LOOKUPS, DRAWS)


def is_exact(value: Value, call: Call) -> bool:
    """Whether the value is an integer that the operation's rule for floats computes too."""
    is_integer = value.dtype in (torch.int64, torch.int32)
    casts_first = call.kwargs.get("dtype") is not None and call.name not in DRAWS
    return is_integer and call.name in _AS_ON_FLOATS and not casts_first


def whole(result: Rows, call: Call, operand: Callable[[Value], Rows]) -> Rows:
    """The integer, from the result of that rule."""
    if call.name in _CASTS and any(value.dtype.is_floating_point for value in call.inputs()):
        return result.unary("trunc") + 0.0  # An integer has no -0.
    if call.name in _REMAINDERS and isinstance(dividend := call.args[call.name == "rmod"], Value):
        # A large integer has lost its last digits, and a remainder is made of nothing else.
        limit = 2 / torch.finfo(result.tracer.dtype).eps
        return pointwise(
            lambda x, rest: (x.unary("abs") < limit).choose(rest, math.nan),
            operand(dividend),
            result,
        )
    return result
