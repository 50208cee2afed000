"""The extra peak memory of one step on speech, each in a process of its own. Linux only."""

import ctypes
import multiprocessing
import sys
from pathlib import Path

import pytest

from bench import peers
from bench.workloads import WORKLOADS, Case

SPEECH = WORKLOADS["speech"]
RUNS = {
    "torchsde, training": (SPEECH, peers.with_torchsde, {"train": True}),
    "sdeint, training": (SPEECH, peers.fused, {"train": True}),
    "sdeint_adjoint, training, ten times the steps": (
        SPEECH.times_ten("steps"),
        peers.fused,
        {"train": True, "adjoint": True},
    ),
    "sdeint, inference": (SPEECH, peers.fused, {"train": False}),
}


def kilobytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return int(next(line for line in lines if line.startswith(field)).split()[1])


def extra_peak_megabytes(row):
    workload, contender, options = RUNS[row]
    # A small solve first, so that loading code is not counted.
    contender(Case(workload._replace(batch=64, points=3)), **options)()
    work = contender(Case(workload), **options)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = kilobytes("VmRSS")
    work()
    return (kilobytes("VmHWM") - before) / 1024


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("row", RUNS)
def test_memory(benchmark, row):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        megabytes = benchmark.pedantic(pool.apply, (extra_peak_megabytes, (row,)))
    benchmark.extra_info.update(table="memory", row=row, column="peak", megabytes=megabytes)
