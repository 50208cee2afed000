"""Vector fields that the tests of odeint and cdeint share."""

import torch
from torch import nn

FIXED = ("euler", "midpoint", "rk4")
METHODS = (*FIXED, "dopri5")


def solver(method, **options):
    """With a first step given, torchdiffeq's gradient too has all steps' sizes as constants."""
    if method == "dopri5":
        return {"rtol": 1e-5, "atol": 1e-7, "options": {"first_step": 0.05, **options}}
    return {"method": method, "options": options}


def times(*values, dtype=torch.float64):
    return torch.tensor(values or (0.1, 0.35, 0.4, 1.3), dtype=dtype)


def state(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


class Network(nn.Module):
    def __init__(self, width=3):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(width, 5), nn.Tanh(), nn.Linear(5, width)).double()

    def forward(self, t, y):
        return self.net(y) * torch.cos(3 * t) - 0.3 * y


class Counting(Network):
    nfe = 0

    def forward(self, t, y):
        self.nfe += 1
        return super().forward(t, y)


class Matrix(nn.Module):
    def __init__(self, hidden=4, channels=3):
        super().__init__()
        self.shape, self.nfe = (hidden, channels), 0
        self.net = nn.Sequential(nn.Linear(hidden, 6), nn.Tanh(), nn.Linear(6, hidden * channels))
        self.double()

    def forward(self, t, z):
        self.nfe += 1
        return self.net(z).tanh().view(*z.shape[:-1], *self.shape)
