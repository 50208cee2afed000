"""Fixed-step schemes for ODEs, of orders 1, 2 and 4. A step may run backwards, with dt < 0.

`time_dtype` is that in which f gets t. With `perturb`, f is not called at a step's very ends.
"""

import torch
from torch import Tensor

from fastsde.schemes.base import Field, Rows, Step


def nudged(t: Tensor, direction: Tensor | float, dtype: torch.dtype) -> Tensor:
    """The neighbour of t in `dtype`, so that f is taken on one side of a jump at t."""
    t = t.to(dtype)
    value = t.detach()
    neighbour = torch.nextafter(value, (value + direction).to(dtype))
    return t + (neighbour - value) if t.requires_grad else neighbour


def _start(step: Step, time_dtype: torch.dtype, perturb: bool) -> Tensor:
    return (
        nudged(step.t0, step.dt.detach().sign(), time_dtype) if perturb else step.t0.to(time_dtype)
    )


def euler(ode: Field, step: Step, y: Rows, *, time_dtype: torch.dtype, perturb: bool) -> Rows:
    return y + ode.f(_start(step, time_dtype, perturb), y) * step.dt


def midpoint(ode: Field, step: Step, y: Rows, *, time_dtype: torch.dtype, perturb: bool) -> Rows:
    half = 0.5 * step.dt
    halfway = y + ode.f(_start(step, time_dtype, perturb), y) * half
    return y + ode.f((step.t0 + half).to(time_dtype), halfway) * step.dt


def rk4(ode: Field, step: Step, y: Rows, *, time_dtype: torch.dtype, perturb: bool) -> Rows:
    """Kutta's 3/8 rule."""
    t, dt = step.t0, step.dt
    third = dt * (1 / 3)
    end = nudged(step.t1, -dt.detach().sign(), time_dtype) if perturb else step.t1.to(time_dtype)
    k1 = ode.f(_start(step, time_dtype, perturb), y)
    k2 = ode.f((t + third).to(time_dtype), y + (first := k1 * third))
    k3 = ode.f((t + dt * (2 / 3)).to(time_dtype), y + (k2 * dt - first))
    k4 = ode.f(end, y + (k1 - k2 + k3) * dt)
    return y + (k1 + 3 * (k2 + k3) + k4) * (dt * 0.125)
