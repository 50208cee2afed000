"""Euler's drift with Heun's noise. Stratonovich; strong order 1, or 1/2 for general noise."""

from fastsde.schemes.base import Field, Rows, Step


def euler_heun(sde: Field, step: Step, y: Rows) -> Rows:
    f, noise = sde.f_and_g_prod(step.t0, y, step.dW)
    corrected = sde.g_prod(step.t1, y + noise, step.dW)
    return y + f * step.dt + 0.5 * (noise + corrected)
