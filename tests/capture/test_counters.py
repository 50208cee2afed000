"""An f or g that counts its calls fuses, and the count ends where torchsde leaves it."""

import math

import pytest
import torch
import torchsde

import fastsde
from tests.sdes import Neural, initial_state, named
from tests.support import brownian

CALLS = 0


def in_an_attribute(sde):
    def count():
        sde.calls += 1

    return count, lambda: sde.calls


def spelt_out(sde):
    def count():
        sde.calls = sde.calls + 2

    return count, lambda: sde.calls


def in_a_dict(sde):
    sde.stats = {"rate": 1.0}

    def count():
        stats = sde.stats
        stats["calls"] = stats.get("calls", 0) + 1
        return stats["rate"]

    return count, lambda: sde.stats["calls"]


def twice_and_by_rows(sde):
    sde.tallies = {"drift": 0}

    def inner(rows):
        sde.calls += rows

    def count():
        sde.calls += 1
        sde.tallies["drift"] += 1
        inner(5)

    return count, lambda: (sde.calls, sde.tallies)


def in_a_list(sde):
    calls = [0]

    def count():
        calls[0] += 1

    return count, lambda: calls[0]


def in_a_closure(sde):
    calls = 0

    def count():
        nonlocal calls
        calls += 1

    return count, lambda: calls


def in_a_global(sde):
    def count():
        global CALLS
        CALLS += 1

    start = CALLS
    return count, lambda: CALLS - start


def in_a_buffer(sde):
    sde.register_buffer("evaluations", torch.tensor(0.0))

    def count():
        sde.evaluations += 1

    return count, lambda: sde.evaluations.item()


class Counting(Neural):
    def __init__(self, counter, *args):
        super().__init__(*args)
        self.calls = self.diffusions = 0
        self.count, self.total = counter(self)

    def f(self, t, y):
        self.count()
        return super().f(t, y) * (math.cos(t) if t < 0.6 else 1)

    def g(self, t, y):
        self.diffusions += 1
        return super().g(t, y)


def assert_counts_alike(counter, noise_type="diagonal", sde_type="ito", **options):
    counts = []
    for solve, more in ((torchsde.sdeint, {}), (fastsde.sdeint, {"backend": "cpu"})):
        torch.manual_seed(0)
        sde, y0 = Counting(counter, noise_type, sde_type), initial_state(5, 3)
        bm = brownian(y0, sde.channels + options.get("logqp", 0))
        solve(sde, y0, [0, 1], bm, dt=0.15, **options, **more)
        counts.append((sde.total(), sde.diffusions))
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    "counter",
    [
        in_an_attribute,
        spelt_out,
        in_a_dict,
        twice_and_by_rows,
        in_a_list,
        in_a_closure,
        in_a_global,
        in_a_buffer,
    ],
)
def test_a_counter_ends_where_torchsde_leaves_it(counter):
    assert_counts_alike(counter, method="euler")


@pytest.mark.parametrize(
    "options",
    named(
        {
            "srk": {"method": "srk"},
            "srk, additive": {"method": "srk", "noise_type": "additive"},
            "milstein": {"method": "milstein"},
            "milstein without derivatives": {"method": "milstein", "options": {"grad_free": True}},
            "logqp": {"method": "srk", "logqp": True},
            "adaptive": {"method": "srk", "adaptive": True, "rtol": 1e-2, "atol": 1e-2},
            **{
                method: {"method": method, "sde_type": "stratonovich"}
                for method in ("midpoint", "heun", "euler_heun", "reversible_heun")
            },
        }
    ),
)
def test_counters_under_every_method(options):
    assert_counts_alike(in_an_attribute, **options)
