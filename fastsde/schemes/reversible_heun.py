"""Reversible Heun (Kidger et al., 2021). Stratonovich; strong order 1/2, or 1 for additive noise.

It carries a second solution z, with f and g evaluated there, so a step needs one evaluation.
"""

from fastsde.schemes.base import Field, Rows, Step


def reversible_heun(sde: Field, step: Step, y: Rows, f: Rows, g: Rows, z: Rows) -> Rows:
    change = f * step.dt + sde.prod(g, step.dW)
    z = 2 * y - z + change
    f, g = sde.f_and_g(step.t1, z)
    return y + 0.5 * (change + f * step.dt + sde.prod(g, step.dW)), f, g, z
