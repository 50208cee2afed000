"""The places where a fused backend can be run on this machine. Parity tests run on each."""

from collections.abc import Callable
from typing import NamedTuple

import pytest


class Target(NamedTuple):
    backend: str
    device: str
    # Applies whatever makes `backend` run this way, for one test.
    activate: Callable[[pytest.MonkeyPatch], None] = lambda monkeypatch: None
