"""Philox, and the draws made of it."""

import itertools
import math

import pytest
import torch
from scipy import stats

from fastsde.program import philox
from tests.support import run_program

# Counter, key and result, from Random123's known-answer tests (tests/kat_vectors).
KNOWN_ANSWERS = [
    "00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
    "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd",
    "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
]


def kernel_draws(backend, op, steps, rows, width, dtype=torch.float32, stream=0, **options):
    start = torch.zeros(rows, width, dtype=dtype)
    step = lambda tracer, y: tracer.draw(op, width, stream)  # noqa: E731
    return run_program(backend, step, [start], steps, **options)[0][1:]


@pytest.mark.parametrize("line", KNOWN_ANSWERS)
def test_philox_matches_its_published_vectors(line):
    words = [int(word, 16) for word in line.split()]
    key = torch.tensor(words[4]) | torch.tensor(words[5]) << 32
    assert [int(word) for word in philox.philox(torch.tensor(words[:4]), key)] == words[6:]


def test_the_kernels_words_are_the_published_ones(cpu_target):
    uniforms = kernel_draws("cpu", "uniform", 1, 1, 4, seed=0).flatten()
    assert (uniforms * 2**24).tolist() == [
        int(word, 16) >> 8 for word in KNOWN_ANSWERS[0].split()[6:]
    ]


def test_the_kernels_draws_are_the_defined_ones(cpu_target, dtype):
    seed, steps = -0x123456789ABCDEF, range(9_999_990, 9_999_993)
    for op, tolerance in (("uniform", 0), ("normal", 16 * torch.finfo(dtype).eps)):
        actual = kernel_draws("cpu", op, 3, 70, 37, dtype, 5, seed=seed, first_step=steps.start)
        expected = philox.draw(op, torch.tensor([seed]), 5, steps, 70, 37, torch.float64)
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance)


@pytest.fixture(scope="module")
def normals():
    return kernel_draws("cpu", "normal", 400, 256, 128).double()


def test_moments(normals):
    # E z^k, and the variance of z^k.
    for power, mean, variance in ((1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96), (6, 15, 10170)):
        assert abs(normals.pow(power).mean() - mean) < 5 * math.sqrt(variance / normals.numel())


def test_tails(normals):
    for threshold in (1, 2, 3, 4, 4.5):
        expected = normals.numel() * stats.norm.sf(threshold)
        for side in (normals, -normals):
            assert abs((side > threshold).sum() - expected) < 5 * math.sqrt(expected)


def test_distribution(normals):
    assert stats.kstest(normals[:32].flatten(), "norm").pvalue > 1e-6


def test_independence(normals):
    draws = normals.float()
    others = itertools.chain(
        (draws.roll(lag, axis) for axis in range(3) for lag in (1, 2, 4)),
        (kernel_draws("cpu", "normal", *draws.shape, **o) for o in ({"seed": 4}, {"stream": 1})),
    )
    squares, limit = draws.square() - 1, 5 / math.sqrt(draws.numel())
    for other in others:
        assert (draws * other).mean().abs() < limit
        # A Box-Muller pair with a wrong radius or angle is uncorrelated, but its squares are not.
        assert other.square_().sub_(1).mul_(squares).mean().abs() < 2 * limit
