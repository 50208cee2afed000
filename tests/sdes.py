"""SDEs written as users write them."""

import warnings

import pytest
import torch
import torchsde
from torch import nn

import fastsde
from tests.support import assert_same_solve, brownian

# The batch equals the width on purpose: no shape then tells rows from columns.
SIZE = 4


class Custom(nn.Module):
    """drift(sde, t, y) and diffusion(sde, t, y), with a stock of parameters to use."""

    noise_type, sde_type = "diagonal", "ito"

    def __init__(self, drift, diffusion=lambda s, t, y: 0.3 * y.sin(), batch=SIZE):
        super().__init__()
        self.drift, self.diffusion = drift, diffusion
        self.layer, self.wide = nn.Linear(SIZE, SIZE), nn.Linear(SIZE + 1, 3 * SIZE)
        self.norm = nn.LayerNorm(SIZE)
        self.vector, self.matrix = (
            nn.Parameter(torch.randn(SIZE)),
            nn.Parameter(torch.randn(SIZE, SIZE) / 2),
        )
        self.context = nn.Parameter(torch.randn(5, batch, SIZE))
        self.register_buffer("knots", torch.linspace(0, 1, 5))
        self.double()

    def f(self, t, y):
        return self.drift(self, t, y)

    def g(self, t, y):
        return self.diffusion(self, t, y)


class Neural(nn.Module):
    """Networks for f, g and h, with any kind of noise. Its diagonal g mixes columns."""

    def __init__(self, noise_type, sde_type, width=3):
        super().__init__()
        self.noise_type, self.sde_type = noise_type, sde_type
        self.channels = {"diagonal": width, "scalar": 1}.get(noise_type, 2)
        outputs = width * (1 if noise_type == "diagonal" else self.channels)
        self.drift = nn.Sequential(nn.Linear(1 + width, 5), nn.Tanh(), nn.Linear(5, width))
        self.noise = nn.Linear(1 if noise_type == "additive" else 1 + width, outputs)
        self.pull = nn.Parameter(torch.rand(width))
        self.double()

    def f(self, t, y):
        return self.drift(torch.cat([t.expand(len(y), 1), y], 1))

    def g(self, t, y):
        t = t.expand(len(y), 1)
        g = torch.sigmoid(self.noise(t if self.noise_type == "additive" else torch.cat([t, y], 1)))
        return g if self.noise_type == "diagonal" else g.view(len(y), -1, self.channels)

    def h(self, t, y):
        return -self.pull * y


def initial_state(batch=SIZE, width=SIZE, **options):
    return torch.randn(batch, width, **{"dtype": torch.float64, **options}).requires_grad_()


def assert_equals_torchsde(
    sde, y0=None, channels=None, inputs=(), solve=fastsde.sdeint, backend="auto", **options
):
    """Returns the FallbackWarnings that were given."""
    y0 = initial_state() if y0 is None else y0
    ts = torch.tensor([0.0, 0.33, 1.0], dtype=y0.real.dtype, device=y0.device)
    options = {"bm": brownian(y0, channels), "method": "euler", "dt": 0.15, **options}
    parameters = list(sde.parameters()) if isinstance(sde, nn.Module) else []

    def flat(result):
        return torch.utils._pytree.tree_leaves(result)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same_solve(
            lambda: flat(solve(sde, y0, ts, backend=backend, **options)),
            lambda: flat(torchsde.sdeint(sde, y0, ts, **options)),
            [y0, *inputs, *parameters],
        )
    return [w for w in caught if w.category is fastsde.FallbackWarning]


def named(cases):
    """Parameters from a dict, with its keys as their ids."""
    return [pytest.param(case, id=name) for name, case in cases.items()]
