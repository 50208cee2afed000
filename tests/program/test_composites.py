"""Each composite operation's error, over all orders of magnitude and on every backend.

A new one is picked up by itself, here and by the parity tests, which check its derivative and its
NaN and infinities.
"""

import functools
import math

import mpmath
import numpy as np
import pytest
import torch

from fastsde.program.composites import COMPOSITES
from fastsde.program.operations import POINTWISE
from tests.support import assert_same_solve, run_program

# Where PyTorch's own float64 loses digits. For the rest it is within a unit in the last place.
EXACT = {
    "ndtr": lambda x: mpmath.ncdf(min(max(x, -50), 50)),
    "logit": lambda x: mpmath.log(x / (1 - x)),
    "digamma": mpmath.digamma,
    "lgamma": lambda x: mpmath.loggamma(x).real,
}
# A sum of terms of this size, with zeros where they cancel. Its error is relative to the terms.
TERMS = {
    "lgamma": lambda x: (x < 0) * (1 + np.abs(x) * np.abs(np.log(np.abs(x)))),
    "digamma": lambda x: (x < 0) * (1 + np.log1p(np.abs(x))),
    "logaddexp": lambda a, b: np.minimum(np.abs(np.maximum(a, b)), 1),
}


@functools.cache
def arguments(arity, dtype):
    """Every order of magnitude, densely near the origin, and next to whole and half numbers."""
    rng, limits = np.random.default_rng(0), torch.finfo(dtype)
    spread = 10 ** rng.uniform(math.log10(limits.tiny), math.log10(limits.max) - 0.01, 256)
    dense = [rng.uniform(0, top, 256) for top in (1, 1, 3, 10, 40)]
    halves = rng.integers(0, 7, 512) / 2
    near = halves + rng.choice([-1, 0, 1], 512) * 2.0 ** rng.uniform(-54, -3, 512)
    sizes = np.concatenate([spread, *dense, near])
    values = np.concatenate([sizes, -sizes])
    return [torch.tensor(rng.permutation(values)).to(dtype).reshape(8, -1) for _ in range(arity)]


@functools.cache
def exact(op, dtype):
    inputs = arguments(POINTWISE[op].arity, dtype)
    result = POINTWISE[op].reference(*(x.double() for x in inputs))
    if op in EXACT:
        with mpmath.workprec(100):
            finite = result.isfinite()
            values = [float(EXACT[op](mpmath.mpf(x))) for x in inputs[0][finite].tolist()]
            result[finite] = torch.tensor(values, dtype=torch.float64)
    return result.numpy()


def fused(backend, op, inputs):
    return run_program(backend, lambda tracer, *xs: (xs[0].apply(op, *xs), *xs[1:]), inputs)[1]


@pytest.mark.parametrize("op", COMPOSITES)
def test_error(target, dtype, op):
    inputs = arguments(POINTWISE[op].arity, dtype)
    actual = fused(target.backend, op, [x.to(target.device) for x in inputs]).cpu().numpy()
    with np.errstate(all="ignore"):
        expected = exact(op, dtype).astype(actual.dtype)
        terms = TERMS[op](*(x.numpy() for x in inputs)) if op in TERMS else 0
    if op == "remainder":  # PyTorch's vectorised fmod gives NaN where the quotient overflows.
        with np.errstate(all="ignore"):
            expected = np.remainder(*(x.numpy() for x in inputs))
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    # A result that is denormal, or nearly, may have been flushed.
    error = np.maximum(np.abs(actual[finite] - expected[finite]) - 4 * torch.finfo(dtype).tiny, 0)
    size = np.maximum(np.abs(expected), np.nan_to_num(terms)).astype(actual.dtype)[finite]
    assert (error / np.spacing(size)).max() <= COMPOSITES[op].ulp


@pytest.mark.parametrize("op", COMPOSITES)
def test_a_derivative_has_a_derivative(op):
    """As Milstein's scheme and a potential's gradient need."""
    inputs = [torch.rand(3, 4, dtype=torch.float64) * 0.8 + 0.1 for _ in range(POINTWISE[op].arity)]
    if POINTWISE[op].reference(*inputs).isnan().any():
        inputs[0] += 1
    elif not POINTWISE[op].reference(-inputs[0], *inputs[1:]).isnan().any():
        inputs[0][0] *= -1
    inputs = [x.requires_grad_() for x in inputs]

    def step(tracer, *xs):
        return (xs[0].apply(op, *xs) + xs[0] * xs[0]).vjp(xs[0], xs[-1]), *xs[1:]

    def by_autograd():
        value = POINTWISE[op].reference(*inputs)
        return torch.autograd.grad(value + inputs[0] ** 2, inputs[0], inputs[-1], create_graph=True)

    if op in ("lgamma", "digamma"):  # PyTorch's trigamma is right to eight digits.
        assert torch.autograd.gradcheck(lambda *xs: run_program("cpu", step, xs)[1], inputs)
    else:
        assert_same_solve(lambda: run_program("cpu", step, inputs)[1], by_autograd, inputs)


@pytest.mark.parametrize("op", [*COMPOSITES, "floor", "fmod"])
def test_the_sign_of_a_zero_argument_counts_as_in_torch(op):
    numbers = torch.tensor([0.0, -0.0, 1.0, -1.0, 0.3, -0.3], dtype=torch.float64)
    inputs = list(torch.meshgrid(*[numbers] * 2, indexing="ij"))[: POINTWISE[op].arity]
    actual, expected = fused("cpu", op, inputs), POINTWISE[op].reference(*inputs)
    torch.testing.assert_close(actual, expected, equal_nan=True)
