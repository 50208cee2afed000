"""The estimate of cycles follows its model."""

import torch

from tests.simulator.compiling import launch, module_of
from tests.simulator.module import LATENCIES

LOADS = 100


def chase(stride=1, **options):
    x = torch.zeros(32, dtype=torch.int32)
    return launch(module_of("instructions.cu"), "chase", 1, 32, x, stride, LOADS, **options)


def test_each_bank_conflict_costs_a_cycle():
    free, clashing = chase(stride=1), chase(stride=32)
    assert free.counts["conflicts"] == 0
    assert clashing.counts["conflicts"] == 31 * (LOADS + 1)
    assert clashing.counts["wavefronts"] == 32 * free.counts["wavefronts"] == 32 * (LOADS + 1)
    assert 16 * LOADS <= clashing.cycles - chase(stride=16).cycles <= 16 * (LOADS + 1)


def test_dependent_loads_take_their_latency():
    cycles = [chase(latencies=name).cycles for name in ("kind", "nominal", "harsh")]
    assert LOADS * LATENCIES["kind"].shared < cycles[0] < cycles[1] < cycles[2]


def test_profile_accounts_for_every_cycle_of_a_lone_warp():
    run = chase()
    rows = [line.split(maxsplit=3) for line in run.profile().splitlines()[1:]]
    assert sum(int(ran) + int(waited) for _, ran, waited, _ in rows) == run.cycles
    assert [int(ran) for _, ran, _, text in rows if text.startswith("LDS")] == [LOADS]
    assert run.counts["LDS"] == LOADS
    assert run.counts["instructions"] == run.counts["warp0"]
