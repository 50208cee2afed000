"""Training steps on each row's own times, and on a shared grid with as many steps.

Own times are new at every call, as a data loader's are, so nothing made from them can be kept.
"""

import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn

import fastsde
from bench import habits, peers
from bench.user_models import LatentSDE, PlainGSDE
from bench.workloads import WORKLOADS, Case

POINTS = 12


class Growth(nn.Module):
    """So small a step that the times are much of the work."""

    noise_type, sde_type = "diagonal", "ito"

    def __init__(self) -> None:
        super().__init__()
        self.rate, self.volatility = (
            nn.Parameter(torch.tensor(0.1)),
            nn.Parameter(torch.tensor(0.2)),
        )

    def f(self, t: Tensor, y: Tensor) -> Tensor:
        return self.rate * y

    def g(self, t: Tensor, y: Tensor) -> Tensor:
        return self.volatility * y


def irregular(batch: int, points: int, end: float) -> Tensor:
    """(batch, points), from 0 to `end`."""
    times = torch.rand(batch, points).add(0.1).cumsum(1)
    return (times - times[:, :1]) / (times[:, -1:] - times[:, :1]) * end


def renewed(times: Tensor) -> Callable[[], Tensor]:
    """A little shorter at each call, which keeps the number of steps."""
    calls = itertools.count()
    return lambda: times * (1 - 2.0**-22 * (next(calls) % 1024))


def model_step(name: str, are_own: bool) -> peers.Work:
    case = Case(WORKLOADS[name])
    times = renewed(irregular(*case.workload[1:3], 1.0)) if are_own else lambda: case.times
    return peers.as_work(lambda: case.model(case.coeffs, times()), case.model.parameters(), True)


def sdeint_step(build: Callable[[], tuple], method: str, are_own: bool) -> peers.Work:
    torch.manual_seed(0)
    sde, y0, steps, dt = build()
    own = irregular(len(y0), POINTS, steps * dt).T.contiguous()
    shared = own[:, 0].clone()
    ts = renewed(own) if are_own else lambda: shared
    return peers.as_work(
        lambda: fastsde.sdeint(sde, y0, ts(), method=method, dt=dt), sde.parameters(), True
    )


def _plain(name: str) -> tuple:
    case = Case(WORKLOADS[name])
    return PlainGSDE(case), case.y0, case.steps, case.dt


def _small(sde_type: str, batch: int = habits.SIZE, steps: int = habits.STEPS) -> tuple:
    sde = habits.Small(habits.plain)
    sde.sde_type = sde_type
    return sde, torch.randn(batch, habits.SIZE), steps, 1 / steps


def _latent() -> tuple:
    return LatentSDE(torch.linspace(0, 1, 65), 256), torch.randn(256, 4), 64, 1 / 64


def _growth() -> tuple:
    return Growth(), torch.ones(4096, 1), 128, 1 / 128


_MODULES = {
    "user's module, motions": (functools.partial(_plain, "motions"), "euler"),
    "user's module, mujoco": (functools.partial(_plain, "mujoco"), "euler"),
    "latent SDE": (_latent, "euler"),
    "small SDE, srk": (functools.partial(_small, "ito"), "srk"),
    "small SDE, reversible_heun": (functools.partial(_small, "stratonovich"), "reversible_heun"),
    "small SDE, 1,024 rows, 2,048 steps": (functools.partial(_small, "ito", 1024, 2048), "euler"),
    "one channel, 4,096 paths": (_growth, "euler"),
}
# Row -> (are_own -> a training step)
ROWS = {
    **{f"GSDE, {n}": functools.partial(model_step, n) for n in ("motions", "sepsis", "mujoco")},
    **{row: functools.partial(sdeint_step, *how) for row, how in _MODULES.items()},
}
