"""Dormand and Prince's (1980) pair for ODEs: order 5, with Shampine's (1986) error and midpoint.

Its states are what dense output needs of the latest step, then y, f at y, and the step's error.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from fastsde.schemes.base import Field, Rows, Step
from fastsde.schemes.runge_kutta import nudged

ORDER = 5
# The first state holds so many values as wide as y.
DENSE_PARTS = 5

_SHARES = (1 / 5, 3 / 10, 4 / 5, 8 / 9)
_STAGES = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
)
_ORDER_4 = (1951 / 21600, 0, 22642 / 50085, 451 / 720, -12231 / 42400, 649 / 6300, 1 / 60)
_ERROR = tuple(a - b for a, b in zip((*_STAGES[-1], 0), _ORDER_4, strict=True))
# The mean slope over the first half of the step.
_FIRST_HALF = (
    6025192743 / 30085553152,
    0,
    51252292925 / 65400821598,
    -2691868925 / 45128329728,
    187940372067 / 1594534317056,
    -1776094331 / 19743644256,
    11237099 / 235043384,
)


def dopri5(
    ode: Field, step: Step, _: Rows, y: Rows, f: Rows, error: Rows, *, time_dtype: torch.dtype
) -> Rows:
    t, dt = step.t0.to(time_dtype), step.dt.to(time_dtype)
    end = nudged(step.t1, -dt.detach().sign(), time_dtype)
    times, slopes = [*(t + share * dt for share in _SHARES), end, end], [f]
    for time, weights in zip(times, _STAGES, strict=True):
        mean = _combined(weights, slopes)
        slopes.append(ode.f(time, after := y + mean * dt))
    dense = torch.cat([y, f, _combined(_FIRST_HALF, slopes), mean, slopes[-1]], -1)
    return dense, after, slopes[-1], _combined(_ERROR, slopes) * dt


def dense_weights(x: Any, dt: Any) -> list[Any]:
    """For each part of the first state but y, its weight at the share x of a step.

    They give the quartic through y at the start, middle and end, with the slopes at both ends.
    """
    rest, bend, elapsed = 1 - x, 1 - 2 * x, x * dt
    return [
        elapsed * rest * rest * bend,
        elapsed * 8 * x * rest * rest,
        elapsed * x * bend * (4 * x - 5),
        elapsed * x * rest * bend,
    ]


def _combined(weights: Sequence[float], slopes: Sequence[Rows]) -> Rows:
    terms = [slope * weight for weight, slope in zip(weights, slopes, strict=True) if weight]
    return functools.reduce(operator.add, terms)
