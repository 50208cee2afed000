import pytest

from fastsde.backends import cpu
from tests.targets import Target


def _on(name):
    target = Target("cpu", "cpu", lambda monkeypatch: monkeypatch.setenv("FASTSDE_ISA", name))
    return pytest.param(target, id=f"cpu-{name}", marks=pytest.mark.engine)


TARGETS = [_on(name) for name in cpu.instruction_sets()]
