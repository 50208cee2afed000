"""The operation table: everything a step program can contain.

Every value is a row of `width` numbers. A pointwise operation broadcasts arguments of width 1,
and comparisons give 0 or 1. An array is a tensor read as (steps, rows, columns), with missing
leading dimensions shared and unit stride along columns.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastsde.program.composites import COMPOSITES

Sources = tuple[tuple[int, ...], ...]

MAX_POISSON_COUNT = 160


class Pointwise(NamedTuple):
    arity: int
    reference: Callable[..., Tensor]


def _poisson_count(rate: Tensor, chance: Tensor) -> Tensor:
    """The least count that a Poisson draw exceeds with at most this chance."""
    rate, chance = torch.broadcast_tensors(rate.detach(), chance.detach())
    mass, tail, count = torch.exp(-rate), -torch.expm1(-rate), torch.zeros_like(rate)
    goes_on = chance < tail
    for k in range(1, MAX_POISSON_COUNT + 1):
        if not goes_on.any():
            break
        count = count + goes_on
        mass = mass * (rate / k)
        tail = tail - mass
        # Rounding leaves a little of the tail over for ever.
        goes_on = goes_on & (chance < tail) & ((rate > k) | (mass > 1e-9))
    return count


# What each kernel backend implements. A new function is seldom one of these: see `composites`.
PRIMITIVES: dict[str, Pointwise] = {
    "add": Pointwise(2, torch.add),
    "sub": Pointwise(2, torch.sub),
    "mul": Pointwise(2, torch.mul),
    "div": Pointwise(2, torch.div),
    "pow": Pointwise(2, torch.pow),
    "maximum": Pointwise(2, torch.maximum),
    "minimum": Pointwise(2, torch.minimum),
    "less": Pointwise(2, lambda a, b: (a < b).to(a.dtype)),
    "less_equal": Pointwise(2, lambda a, b: (a <= b).to(a.dtype)),
    "equal": Pointwise(2, lambda a, b: (a == b).to(a.dtype)),
    "where": Pointwise(3, lambda a, b, c: torch.where(a != 0, b, c)),
    "multiply_add": Pointwise(3, lambda a, b, c: a * b + c),
    "detach": Pointwise(1, torch.detach),
    "neg": Pointwise(1, torch.neg),
    "abs": Pointwise(1, torch.abs),
    "sign": Pointwise(1, torch.sign),
    "floor": Pointwise(1, torch.floor),
    "fmod": Pointwise(2, torch.fmod),
    "poisson_count": Pointwise(2, _poisson_count),
    "sqrt": Pointwise(1, torch.sqrt),
    "exp": Pointwise(1, torch.exp),
    "expm1": Pointwise(1, torch.expm1),
    "log": Pointwise(1, torch.log),
    "log1p": Pointwise(1, torch.log1p),
    "sin": Pointwise(1, torch.sin),
    "cos": Pointwise(1, torch.cos),
    "erf": Pointwise(1, torch.erf),
    "tanh": Pointwise(1, torch.tanh),
    "sigmoid": Pointwise(1, torch.sigmoid),
    "softplus": Pointwise(1, torch.nn.functional.softplus),
    "relu": Pointwise(1, torch.relu),
    # The commonest derivatives in one pass each: (the function's output, a cotangent).
    "relu_slope": Pointwise(2, lambda a, b: torch.where(a <= 0, 0.0, b)),
    "softplus_slope": Pointwise(2, lambda a, b: b * torch.where(a > 20, 1.0, -torch.expm1(-a))),
    "tanh_slope": Pointwise(2, lambda a, b: b * (1 - a * a)),
}

POINTWISE = PRIMITIVES | {
    name: Pointwise(each.definition.__code__.co_argcount, each.reference)
    for name, each in COMPOSITES.items()
}

# The rest of a step program. In brackets: args; arrays; detail.
STRUCTURAL: dict[str, str] = {
    "state": "[;;] a value carried from step to step; node i is state i",
    "constant": "[;; repr of a float] that number in every column",
    "load": "[; table; per_step, per_row] table[step, row]",
    "lookup": "[; index, basis, *data;] sum over j of basis[step, 0, j] * data[j][index[step], "
    "row]",
    "take": "[index; table; per_step, per_row, length] column j is table[step, row, index[j]], or "
    "NaN if that is outside the table's `length` columns",
    "normal": "[;; stream] standard normal draws",
    "uniform": "[;; stream] draws from [0, 1)",
    "matmul": "[x; weight; transposed] x @ weight.T, or x @ weight if transposed",
    "row_matmul": "[x; matrices; transposed] matmul, whose weight is matrices[row] unflattened",
    "regroup": "[x;; *sources] column j is the sum of x's columns sources[j]",
}

# What `plan` adds to make the loops of a solve. Those of width 0 are run for their effect.
PLUMBING: dict[str, str] = {
    "emit": "[before, after;;] trajectory[1 + o] = weights[o] . (before, after) for this step's o",
    "collect": "[x;; side] x + sum over this step's o of weights[o, side] * trajectory[1 + o]",
    "save": "[x;; column] write x to this step's tape, from that column on",
    "restore": "[;; column] read this step's tape, from that column on",
    "load_gradient": "[cotangent; table; per_step, per_row] add to the table's gradient",
    "lookup_gradient": "[cotangent; index, basis, *data;] add to the gradient of each data array",
    "weight_gradient": "[left, right; weight;] add the outer product to the weight's gradient",
    "take_gradient": "[cotangent, index; table; as take] add to the table's gradient",
    "row_matmul_gradient": "[left, right; matrices;] add the outer product to the row's gradient",
}

MAX_LOOKUP_TERMS = 4


def transpose_sources(sources: Sources, width: int) -> Sources:
    """The regrouping that sends each column back to the `width` columns it was summed from."""
    targets: list[list[int]] = [[] for _ in range(width)]
    for target, group in enumerate(sources):
        for source in group:
            targets[source].append(target)
    return tuple(map(tuple, targets))
