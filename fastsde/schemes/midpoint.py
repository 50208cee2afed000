"""The midpoint rule. Stratonovich; strong order 1, or 1/2 for general noise."""

from fastsde.schemes.base import Field, Rows, Step


def midpoint(sde: Field, step: Step, y: Rows) -> Rows:
    f, noise = sde.f_and_g_prod(step.t0, y, step.dW)
    halfway = y + 0.5 * (f * step.dt + noise)
    f, noise = sde.f_and_g_prod(step.t0 + 0.5 * step.dt, halfway, step.dW)
    return y + f * step.dt + noise
