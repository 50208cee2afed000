"""A small SDE, with the habits that users' modules and solves have."""

import math
from typing import Any

import torch
from torch import nn

from bench import peers

SIZE, STEPS = 32, 128


class Small(nn.Module):
    noise_type, sde_type = "diagonal", "ito"

    def __init__(self, drift):
        super().__init__()
        self.drift, self.calls = drift, 0
        self.net = nn.Sequential(nn.Linear(SIZE, SIZE), nn.Tanh(), nn.Linear(SIZE, SIZE), nn.Tanh())
        self.noise = nn.Sequential(nn.Linear(SIZE, SIZE), nn.Sigmoid())
        self.ts, self.context = torch.arange(STEPS + 1) / STEPS, torch.randn(STEPS + 1, SIZE, SIZE)

    def f(self, t, y):
        return self.drift(self, t, y)

    def g(self, t, y):
        return 0.3 * self.noise(y)


def plain(s, t, y):
    return s.net(y)


def counting(s, t, y):
    s.calls += 1
    return s.net(y)


def potential(s, t, y):
    y = y.requires_grad_()
    return -torch.autograd.grad(s.net(y).sum(), y, create_graph=True)[0]


# Row -> the drift, the options of the bm (None for no bm) and those of the solve.
HABITS = {
    "a bm": (plain, {}, {}),
    "a bm with entropy=": (plain, {"entropy": 1}, {}),
    "adaptive srk, tolerance 1e-3": (
        plain,
        None,
        {"method": "srk", "adaptive": True, "rtol": 1e-3, "atol": 1e-3},
    ),
    "adaptive srk, default tolerance": (plain, None, {"method": "srk", "adaptive": True}),
    "a call counter": (counting, {}, {}),
    "the gradient of a potential": (potential, {}, {}),
    "context[int(searchsorted(ts, t))]": (
        lambda s, t, y: s.net(y + s.context[int(torch.searchsorted(s.ts, t))]),
        {},
        {},
    ),
    "math.exp(-t)": (lambda s, t, y: s.net(y) * math.exp(-t), {}, {}),
    "if t < 0.5": (lambda s, t, y: s.net(y) if t < 0.5 else -y, {}, {}),
    "one step in all": (plain, None, {"dt": 1.0}),
}


def training_step(row: str, library: Any) -> peers.Work:
    drift, of_bm, options = HABITS[row]
    torch.manual_seed(0)
    sde, y0, ts = Small(drift), torch.randn(SIZE, SIZE), torch.tensor([0.0, 1.0])
    options = {"method": "euler", "dt": 1 / STEPS, **options}

    def final_state():
        bm = None
        if of_bm is not None:
            bm = library.BrownianInterval(0.0, 1.0, (SIZE, SIZE), dt=1 / STEPS, **of_bm)
        return library.sdeint(sde, y0, ts, bm, **options)[-1]

    return peers.as_work(final_state, sde.parameters(), True)


def one_step_by_hand() -> peers.Work:
    sde, y0, t, dt = Small(plain), torch.randn(SIZE, SIZE), torch.tensor(0.0), 1.0
    return peers.as_work(
        lambda: y0 + sde.f(t, y0) * dt + sde.g(t, y0) * (torch.randn_like(y0) * dt**0.5),
        sde.parameters(),
        True,
    )
