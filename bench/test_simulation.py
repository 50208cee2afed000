"""Tiny states on many paths, and jumps drawn in f, beside a loop written by hand."""

import pytest
import torch
import torchsde
from torch import nn

import fastsde
from bench import peers

STEPS = 128
DT = 1 / STEPS


class Heston(nn.Module):
    """The price and its variance, which is truncated at a floor wherever it is used."""

    noise_type, sde_type = "general", "ito"

    def __init__(self):
        super().__init__()
        # The rate; the variance's speed, mean and volatility; the correlation.
        self.numbers = nn.Parameter(torch.tensor([0.05, 2.0, 0.04, 0.3, -0.7]))

    def start(self, paths):
        return torch.tensor([1.0, 0.04]).repeat(paths, 1)

    def f(self, t, y):
        rate, speed, mean, _, _ = self.numbers
        return torch.stack([rate * y[:, 0], speed * (mean - y[:, 1].clamp(min=1e-8))], 1)

    def g(self, t, y):
        *_, volatility, correlation = self.numbers
        root = y[:, 1].clamp(min=1e-8).sqrt()
        shares = volatility * torch.stack([correlation, (1 - correlation**2).sqrt()])
        of_price = torch.stack([y[:, 0] * root, torch.zeros_like(root)], 1)
        return torch.stack([of_price, root[:, None] * shares], 1)

    def loop(self, y0):
        """With a contiguous vector for each variable, and the constants worked out once."""
        rate, speed, mean, volatility, correlation = self.numbers
        growth, pull = 1 + rate * DT, speed * DT
        common, own = volatility * correlation, volatility * (1 - correlation**2).sqrt()
        price, variance = y0.T.contiguous()
        for _ in range(STEPS):
            first, second = torch.randn(2, len(price))
            floored = variance.clamp(min=1e-8)
            root = (floored * DT).sqrt()
            price = price * torch.addcmul(growth, root, first)
            shock = torch.addcmul(common * first, own, second)
            variance = torch.addcmul(variance, pull, mean - floored).addcmul(root, shock)
        return torch.stack([price, variance], 1)


class Jumps(nn.Module):
    noise_type, sde_type = "diagonal", "ito"

    def __init__(self, width=32):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))
        self.size = nn.Parameter(torch.full((width,), 0.1))

    def start(self, paths):
        return torch.randn(paths, len(self.size))

    def jumps(self, y):
        return self.size * torch.poisson(torch.full_like(y, 2 * DT)) * torch.randn_like(y)

    def f(self, t, y):
        return self.net(y) + self.jumps(y) / DT

    def g(self, t, y):
        return torch.full_like(y, 0.2)

    def loop(self, y):
        for _ in range(STEPS):
            y = y.add(self.net(y), alpha=DT).add(torch.randn_like(y), alpha=0.2 * DT**0.5)
            y = y + self.jumps(y)
        return y


# Row -> the model, its paths, and whether it trains.
ROWS = {
    "Heston, 100,000 paths": (Heston, 100_000, False),
    "Heston, 100,000 paths, with gradients": (Heston, 100_000, True),
    "Heston, 1,000 paths, with gradients": (Heston, 1000, True),
    "Poisson jumps in f, 32 x 32, with gradients": (Jumps, 32, True),
    "Poisson jumps in f, 1,024 x 32": (Jumps, 1024, False),
}


@pytest.mark.parametrize("contender", ["fastsde", "loop", "torchsde"])
@pytest.mark.parametrize("turn", range(3))
@pytest.mark.parametrize("row", ROWS)
def test_simulation(take_turn, row, turn, contender):
    kind, paths, trains = ROWS[row]
    torch.manual_seed(0)
    sde, ts = kind(), torch.tensor([0.0, 1.0])
    y0 = sde.start(paths)

    def final_state():
        if contender == "loop":
            return sde.loop(y0)
        if contender == "fastsde":
            return fastsde.sdeint(sde, y0, ts, method="euler", dt=DT, backend="cpu")[-1]
        bm = torchsde.BrownianInterval(0.0, 1.0, y0.shape, dt=DT)
        return torchsde.sdeint(sde, y0, ts, bm, "euler", DT)[-1]

    take_turn(
        lambda: peers.as_work(final_state, sde.parameters(), trains), "simulation", row, contender
    )
