"""Heun's predictor-corrector. Stratonovich; strong order 1, or 1/2 for general noise."""

from fastsde.schemes.base import Field, Rows, Step


def heun(sde: Field, step: Step, y: Rows) -> Rows:
    f, noise = sde.f_and_g_prod(step.t0, y, step.dW)
    predicted = f * step.dt + noise
    f, noise = sde.f_and_g_prod(step.t1, y + predicted, step.dW)
    return y + 0.5 * (predicted + f * step.dt + noise)
