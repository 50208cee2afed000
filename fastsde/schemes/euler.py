"""Euler-Maruyama. Ito; strong order 1/2, or 1 for additive noise."""

from fastsde.schemes.base import Field, Rows, Step


def euler(sde: Field, step: Step, y: Rows) -> Rows:
    f, noise = sde.f_and_g_prod(step.t0, y, step.dW)
    return y + f * step.dt + noise
