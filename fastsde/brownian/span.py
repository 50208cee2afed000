"""Brings the times of a query within the span of a Brownian motion."""

import math
import warnings
from typing import Any

import numpy as np

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
# Samplers compute their times in float32, as in exp(log(t1)), and land a few steps off.
_ROUNDING = 4 * float(np.finfo(np.float32).eps)


def as_float32(t: float) -> float:
    return float(np.float32(t)) if abs(t) <= _LARGEST_FLOAT32 else t


def within(bm: Any, ta: float, tb: float) -> tuple[float, float]:
    """Clamps as torchsde does, but is silent about an end that only rounding has moved."""
    if bm._start <= ta <= tb <= bm._end:
        return ta, tb
    ta, tb = _clamp(bm, ta, "ta"), _clamp(bm, tb, "tb")
    if ta > tb:
        raise RuntimeError(f"Query times ta={ta} and tb={tb} must respect ta <= tb.")
    return ta, tb


def _clamp(bm: Any, t: float, name: str) -> float:
    if math.isnan(t):
        raise ValueError(f"A Brownian motion cannot be asked for {name}=nan.")
    end: float = min(max(t, bm._start), bm._end)
    length = bm._end - bm._start
    slack = bm._tol + min(_ROUNDING * max(abs(end), length), length / 1000)
    if abs(t - end) > slack and t != as_float32(end) and end != as_float32(t):
        rule, bound = (">=", "t0") if t < end else ("<=", "t1")
        # Worded as torchsde's, so that users' filters still match.
        warnings.warn(
            f"Should have {name}{rule}{bound} but got {name}={t} and {bound}={end}.", stacklevel=4
        )
    return end
