"""The error of each vector function, against a wider type: see csrc/cpu/vector_math.h."""

import math

import numpy as np
import pytest
import torch
from scipy import special

from tests.support import run_program

# Operation -> its reference, and its largest error in ULP.
FUNCTIONS = {
    "exp": (np.exp, 2),
    "expm1": (np.expm1, 3),
    "log": (np.log, 2),
    "log1p": (np.log1p, 3),
    "tanh": (np.tanh, 4),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 4),
    "softplus": (lambda x: np.where(x > 20, x, np.logaddexp(x, 0)), 5),
    "sqrt": (np.sqrt, 1),
    "erf": (lambda x: special.erf(x.astype(np.float64)), 4),
    "sin": (np.sin, 2),
    "cos": (np.cos, 2),
}


def arguments(dtype):
    """Every order of magnitude, and densely where the functions change."""
    limits = torch.finfo(dtype)
    spread = torch.logspace(
        math.log10(limits.tiny), math.log10(limits.max) - 0.01, 20_000, dtype=torch.float64
    )
    dense = [
        torch.rand(20_000, dtype=torch.float64) * top for top in (1, 2, 10, 110, 760, 1e4, 1e6)
    ]
    magnitudes = torch.cat([spread, *dense])
    return torch.cat([magnitudes, -magnitudes]).to(dtype).reshape(-1, 100)


@pytest.mark.parametrize("op", FUNCTIONS)
def test_error(cpu_target, dtype, op):
    reference, bound = FUNCTIONS[op]
    x = arguments(dtype)
    actual = run_program("cpu", lambda tracer, y: y.unary(op), [x])[1].numpy()
    with np.errstate(all="ignore"):
        exact = reference(x.numpy().astype(np.float64 if dtype == torch.float32 else np.longdouble))
        rounded = exact.astype(actual.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    size = np.abs(rounded[finite]) if op not in ("sin", "cos") else actual.dtype.type(1)
    # A result that is denormal, or nearly, may have been flushed.
    error = np.maximum(np.abs(actual[finite] - exact[finite]) - 4 * torch.finfo(dtype).tiny, 0)
    assert (error / np.spacing(size)).max() <= bound


def test_the_log_of_a_denormal(cpu_target):
    x = torch.tensor([[1e-40, 1e-44]])
    torch.testing.assert_close(
        run_program("cpu", lambda tracer, y: y.unary("log"), [x])[1], x.log()
    )
