"""Milstein's scheme. Ito or Stratonovich; strong order 1.

As in torchsde, the correction is a vector-Jacobian product. That is Milstein's term where each
g_i depends on y_i alone, and only there is the order 1.
"""

from fastsde.schemes.base import Field, Rows, Step


def milstein(sde: Field, step: Step, y: Rows) -> Rows:
    euler_drift = y + sde.f(step.t0, y) * step.dt
    if sde.noise_type == "additive":
        return euler_drift + sde.g_prod(step.t0, y, step.dW)
    g, correction = sde.g_and_dg(step.t0, y, _double_integral(sde, step))
    return euler_drift + sde.prod(g, step.dW) + correction


def derivative_free_milstein(sde: Field, step: Step, y: Rows) -> Rows:
    if sde.noise_type == "additive":
        return milstein(sde, step, y)
    f, g = sde.f_and_g(step.t0, y)
    root_dt = step.dt.sqrt()
    euler_drift = y + f * step.dt
    support = (euler_drift if sde.sde_type == "ito" else y) + sde.column(g) * root_dt
    correction = sde.prod(sde.g(step.t0, support) - g, _double_integral(sde, step)) / root_dt
    return euler_drift + sde.prod(g, step.dW) + correction


def _double_integral(sde: Field, step: Step) -> Rows:
    square = step.dW * step.dW
    return 0.5 * (square - step.dt if sde.sde_type == "ito" else square)
