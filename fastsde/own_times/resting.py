"""A step for rows of which some have ended. The same lines serve tensors and symbols.

A row at rest takes a step too, whose result is dropped. Where it ended, f or its derivative may not
be finite, and a cotangent of zero would not stop a NaN. So that step starts where its first did.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastsde.schemes.base import Field, Rows, Scheme, Step

# The length of such a step: it moves nothing, yet a scheme can divide by it in float32.
# A kernel knows the step by it, so its digits are those of no round number, and float32 holds them.
INSTANT = 12_345_677 * 2.0**-84


def times_of_steps(times: Tensor, starts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """t0, t1 and dt, each (steps, batch)."""
    t0, t1 = times[:-1], times[1:]
    moves = t1 > t0
    dt = torch.threshold(t1 - t0, 0, INSTANT)
    return torch.where(moves, t0, starts), torch.where(moves, t1, starts), dt


def next_states(
    scheme: Scheme,
    field: Field,
    step: Step,
    states: Sequence[Rows],
    y0: Rows,
    choose: Callable[[Any, Any], Rows],
) -> tuple[Rows, ...]:
    """choose(a, b) is `a` in the rows at rest, and `b` in the others. `y0` has no gradient."""
    pairs = zip(states, ("y", *scheme.extra_state), strict=True)
    safe = [choose(y0 if role == "y" else 0.0, state) for state, role in pairs]
    return tuple(map(choose, states, scheme.next_states(field, step, *safe)))
