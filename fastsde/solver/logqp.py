"""`logqp=True`: one more state channel integrates the KL divergence from the prior drift h."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastsde.schemes.base import Functions

_SMALLEST_DIFFUSION = 1e-7


def augment(functions: Functions, noise_type: str, check: Callable[..., Any]) -> Functions:
    if not functions.keys() >= {"f", "g", "h"}:
        raise AttributeError("logqp=True needs the drift f, the diffusion g and the prior drift h.")
    f, g, h = (functions[name] for name in "fgh")
    # The new channel has no noise: a column of zeros in a diagonal g, else a row.
    padding = (0, 1) if noise_type == "diagonal" else (0, 0, 0, 1)

    def f_and_g(t: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        y = state[:, :-1]
        drift, diffusion, prior = f(t, y), g(t, y), h(t, y)
        check("f_and_g", (drift, diffusion), y)
        u = _solve_for_noise(diffusion, drift - prior)
        return torch.cat([drift, 0.5 * u.square().sum(1, keepdim=True)], 1), pad(diffusion, padding)

    return {
        "f": lambda t, state: f_and_g(t, state)[0],
        "g": lambda t, state: pad(g(t, state[:, :-1]), padding),
        "f_and_g": f_and_g,
    }


def separate(trajectory: Tensor) -> tuple[Tensor, Tensor]:
    """The states, and the divergence gained over each interval of ts."""
    return trajectory[..., :-1], trajectory[..., -1].diff(dim=0)


def _solve_for_noise(g: Tensor, gap: Tensor) -> Tensor:
    """The least-squares u with g u = gap."""
    if g.dim() == 2:
        # Zero counts as positive, which keeps the result finite where g vanishes.
        floor = torch.where(g < 0, torch.full_like(g, -_SMALLEST_DIFFUSION), _SMALLEST_DIFFUSION)
        return gap / torch.where(g.abs() > _SMALLEST_DIFFUSION, g, floor)
    if g.shape[2] == 1 and not g.is_complex():
        column = g[..., 0]
        norm = column.square().sum(1, keepdim=True)
        return (column * gap).sum(1, keepdim=True) / torch.where(norm == 0, 1.0, norm)
    return torch.bmm(torch.linalg.pinv(g, rtol=1e-15), gap[..., None])[..., 0]
