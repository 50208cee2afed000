import functools
import importlib.util

import pytest
import torch

from fastsde.kernels.cuda.team import Team
from tests.targets import Target


@functools.cache
def _backend(team, **card):
    from tests.simulated import SimulatedBackend

    return SimulatedBackend(team, **card)


def _simulated(name, team=None, **card):
    target = Target("cuda", "cpu", lambda patch: _backend(team, **card).install(patch))
    return pytest.param(target, id=f"cuda-simulated-{name}", marks=pytest.mark.matrix)


# The parity suite's small programs would nearly all get a warp to a row, so other teams are forced.
TARGETS = [
    _simulated("chosen", multiprocessors=2),
    _simulated("tensor-cores", Team(16, 2, tensor_cores=True), multiprocessors=1),
    _simulated("four-rows", Team(64, 4)),
]
if importlib.util.find_spec("cuda") is None:
    TARGETS = []
elif torch.cuda.is_available():
    TARGETS = [pytest.param(Target("cuda", "cuda"), id="cuda-gpu", marks=pytest.mark.gpu)]
