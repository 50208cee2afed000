import functools

import pytest
import torch

from tests.shim import ShimBackend, shaped
from tests.targets import Target


def _on_shim(name, adjust=None):
    backend = functools.cache(lambda: ShimBackend(adjust))
    target = Target("cuda", "cpu", lambda monkeypatch: backend().install(monkeypatch))
    return pytest.param(target, id=f"cuda-shim-{name}")


# The parity suite's small batches would all get one row to a block, so other blocks are forced.
TARGETS = [
    _on_shim("chosen"),
    _on_shim("2x2-mixed", shaped(lanes=64, groups=2, rows_per_thread=2, resident=1)),
    _on_shim("2x4-streamed-unfed", shaped(groups=2, rows_per_thread=4, fed=False)),
]
if torch.cuda.is_available():
    TARGETS.append(pytest.param(Target("cuda", "cuda"), id="cuda-gpu", marks=pytest.mark.gpu))
