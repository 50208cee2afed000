"""Euler-Maruyama on log y, for dy / y = gamma dt + sigma dW. Ito; strong order 1/2 or more.

It keeps the sign of y, and keeps zero absorbing, at any step size.
"""

import torch

from fastsde.schemes.base import Field, Rows, Step


def geometric(sde: Field, step: Step, y: Rows) -> Rows:
    gamma, sigma = sde.rates(step.t0, y)
    return y * torch.exp((gamma - 0.5 * sigma * sigma) * step.dt + sde.prod(sigma, step.dW))
