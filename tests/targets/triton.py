import importlib.util

import pytest
import torch

from tests.support import skip_first_use_check
from tests.targets import Target


def _interpret(monkeypatch):
    # Imported first: with the variable set, triton's own library would stay interpreted for good.
    importlib.import_module("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    skip_first_use_check(monkeypatch)


INTERPRETER = Target("triton", "cpu", _interpret)

if importlib.util.find_spec("triton") is None:
    TARGETS = []
elif torch.cuda.is_available():
    TARGETS = [pytest.param(Target("triton", "cuda"), id="triton-gpu", marks=pytest.mark.gpu)]
else:
    TARGETS = [pytest.param(INTERPRETER, id="triton-interpreter")]
