"""Timings on the CPU: tiny shapes, the simulator, Triton's interpreter and a mock torch.cuda."""

import sys
from unittest import mock

import pytest
import torch

from bench.gpu import cases, timing
from tests.simulated import SimulatedBackend
from tests.targets.triton import INTERPRETER


def main(contenders: list[str]) -> int:
    patch = pytest.MonkeyPatch()
    SimulatedBackend().install(patch)
    INTERPRETER.activate(patch)
    # It refuses the names and arguments that torch.cuda would.
    cuda = mock.create_autospec(torch.cuda)
    cuda.memory_allocated.return_value = cuda.max_memory_allocated.return_value = 0
    # Something for the profiler to see.
    cuda.CUDAGraph.return_value.replay.side_effect = lambda: torch.ones(1)
    for module in (cases, timing):
        patch.setattr(module, "cuda", cuda)

    tiny = {"batch": 2, "points": 3, "channels": 2, "width": 4, "layers": 1}
    entries = [e._replace(workload=e.workload._replace(**tiny)) for e in cases.entries()]
    timing.compile_kernels("cuda", entries[:1], "cpu")
    done = []
    for contender in contenders:
        own = [entry for entry in entries if contender in entry.contenders]
        # At this size, entries that are made alike are the same. Only the quickest takes them all.
        chosen = own if contender == "cuda" else {entry.make: entry for entry in own}.values()
        done.append(timing.run(contender, chosen, "cpu", budget=0))
    return int(not all(done))


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))
