"""What lies between `sdeint` and the kernel: the habits of users' modules, and host time."""

import statistics
import time

import pytest
import torch
import torchsde

import fastsde
from bench import habits, peers
from bench.user_models import PlainGSDE
from bench.workloads import WORKLOADS, Case
from fastsde import _cpu


@pytest.mark.parametrize("contender", ["fastsde", "torchsde"])
@pytest.mark.parametrize("turn", range(3))
@pytest.mark.parametrize("row", habits.HABITS)
def test_habit(take_turn, row, turn, contender):
    library = {"fastsde": fastsde, "torchsde": torchsde}[contender]
    take_turn(lambda: habits.training_step(row, library), "habits", row, contender)


@pytest.mark.parametrize("turn", range(3))
def test_one_step_by_hand(measure, turn):
    measure(habits.one_step_by_hand(), "habits", "one step in all", "loop", 0.3)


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
        patch.setattr(_cpu, "solve", timed(_cpu.solve))
        for _ in range(200):
            in_kernel.clear()
            start = time.perf_counter()
            work()
            shares.append(sum(in_kernel) / (time.perf_counter() - start))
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
