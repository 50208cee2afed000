"""What lies between `sdeint` and the kernel: the habits of users' modules, and host time."""

import math
import statistics
import time

import pytest
import torch
import torchsde
from torch import nn

import fastsde
from bench import peers
from bench.user_models import PlainGSDE
from bench.workloads import WORKLOADS, Case
from fastsde.backends.cpu import CpuBackend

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


@pytest.mark.parametrize("contender", ["fastsde", "torchsde"])
@pytest.mark.parametrize("turn", range(3))
@pytest.mark.parametrize("row", HABITS)
def test_habit(take_turn, row, turn, contender):
    drift, of_bm, options = HABITS[row]
    library = {"fastsde": fastsde, "torchsde": torchsde}[contender]
    torch.manual_seed(0)
    sde, y0, ts = Small(drift), torch.randn(SIZE, SIZE), torch.tensor([0.0, 1.0])

    def final_state():
        bm = None
        if of_bm is not None:
            bm = library.BrownianInterval(0.0, 1.0, (SIZE, SIZE), dt=1 / STEPS, **of_bm)
        return library.sdeint(sde, y0, ts, bm, **{"method": "euler", "dt": 1 / STEPS, **options})[
            -1
        ]

    take_turn(lambda: peers.as_work(final_state, sde.parameters(), True), "habits", row, contender)


@pytest.mark.parametrize("row", ["built-in", "user's module"])
def test_host_time(measure, row, monkeypatch):
    case = Case(WORKLOADS["motions"])
    work = peers.fused(case, True, sde=None if row == "built-in" else PlainGSDE(case))
    work()
    with torch.profiler.profile() as profile:
        work()
    operations = [event for event in profile.events() if event.name.startswith("aten::")]
    outermost = sum(event.cpu_parent not in operations for event in operations)

    in_kernel = []

    def timed(method):
        def run(*args):
            start = time.perf_counter()
            method(*args)
            in_kernel.append(time.perf_counter() - start)

        return run

    shares = []
    with monkeypatch.context() as patch:
        for name in ("forward", "backward"):
            patch.setattr(CpuBackend, name, timed(getattr(CpuBackend, name)))
        for _ in range(200):
            start = time.perf_counter()
            work()
            shares.append(sum(in_kernel[-2:]) / (time.perf_counter() - start))
    share = statistics.median(shares)
    measure(
        work,
        "host",
        row,
        "fastsde",
        0.5,
        shares={"kernel": share, "host": 1 - share},
        operations=outermost,
    )
