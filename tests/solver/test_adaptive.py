"""Adaptive steps: the same Brownian motion gives torchsde's accepted steps and values."""

import math

import pytest
import torch
import torchsde

import fastsde
from tests.sdes import SIZE, Custom, Neural, assert_equals_torchsde, initial_state, named
from tests.support import assert_matches, brownian, values_and_gradients

pytestmark = pytest.mark.filterwarnings("ignore:.*(Euler|euler|minimum allowed step size)")

TS = [0, 0.2, 0.21, 0.7, 1]


class Smooth:
    """Rounding moves each accepted time a little. A rough path would magnify that."""

    levy_area_approximation = "space-time"

    def __init__(self, *shape):
        self.shape, self.asked = shape, []
        self.rates = torch.linspace(5, 40, math.prod(shape)).double().view(shape)

    def __call__(self, t0, t1, return_U=False):
        self.asked += [float(t0), float(t1)]
        a, b = self.rates * t0, self.rates * t1
        dW, dU = b.sin() - a.sin(), (a.cos() - b.cos()) / self.rates - a.sin() * (t1 - t0)
        return (dW, dU) if return_U else dW


def assert_adapts_alike(sde, y0, channels, solve=fastsde.sdeint, backend="cpu", **options):
    options = {"dt": 0.3, "adaptive": True, "rtol": 3e-2, "atol": 3e-2, **options}
    ours, theirs = Smooth(len(y0), channels), Smooth(len(y0), channels)
    found = solve(sde, y0, TS, ours, backend=backend, **options)
    expected = torchsde.sdeint(sde, y0, TS, theirs, **options)
    assert len(theirs.asked) > 12
    assert ours.asked[: len(theirs.asked)] == pytest.approx(theirs.asked, abs=1e-9)
    results = [
        values_and_gradients(torch.utils._pytree.tree_leaves(each), [y0, *sde.parameters()])
        for each in (found, expected)
    ]
    for actual, right in zip(*results, strict=True):
        assert_matches(actual, right, tolerance=1e-8)


@pytest.mark.parametrize(
    ("method", "sde_type", "noise_type"),
    [
        ("srk", "ito", "diagonal"),
        ("srk", "ito", "additive"),
        ("euler", "ito", "general"),
        ("milstein", "ito", "scalar"),
        ("heun", "stratonovich", "general"),
        ("reversible_heun", "stratonovich", "diagonal"),
    ],
)
def test_each_method(method, sde_type, noise_type):
    sde = Neural(noise_type, sde_type)
    assert_adapts_alike(
        sde, initial_state(5, 3), sde.channels, method=method, extra=True, rtol=1e-2, atol=1e-2
    )


@pytest.mark.parametrize("solve", [fastsde.sdeint, fastsde.sdeint_adjoint])
@pytest.mark.parametrize(
    "case",
    named(
        {
            "fused": (lambda s, t, y: s.layer(y).tanh() * s.vector, "cpu"),
            "t in Python": (lambda s, t, y: s.layer(y) * math.cos(t) if t < 0.5 else -y, "cpu"),
            "step by step": (lambda s, t, y: s.layer(y).tanh() - y.mean(0), "torch"),
        }
    ),
)
def test_each_route(case, solve):
    assert_adapts_alike(Custom(case[0]), initial_state(), SIZE, solve, case[1], method="euler")


def test_logqp_and_the_smallest_step():
    sde = Neural("diagonal", "ito")
    with pytest.warns(UserWarning, match="dt_min"):
        assert_adapts_alike(
            sde, initial_state(5, 3), 4, logqp=True, rtol=1e-6, atol=1e-6, dt_min=0.09
        )


def test_torchsdes_own_brownian_motion():
    sde, y0 = Custom(lambda s, t, y: s.layer(y).tanh()), initial_state()
    ours, theirs = (
        library.sdeint(sde, y0, TS, brownian(y0), dt=0.3, adaptive=True, rtol=1e-3, atol=1e-3)
        for library in (fastsde, torchsde)
    )
    assert_matches(ours, theirs, tolerance=1e-6)


def test_with_no_bm_it_converges_to_the_exact_solution():
    sde = Custom(lambda s, t, y: 0 * y, lambda s, t, y: 0.5 * y)
    y0 = torch.ones(4000, SIZE).double()
    logs = fastsde.sdeint(sde, y0, [0, 1], dt=0.5, adaptive=True, rtol=1e-3, atol=1e-3, seed=1)[
        -1
    ].log()
    assert logs.mean().item() == pytest.approx(-0.125, abs=0.02)
    assert logs.std().item() == pytest.approx(0.5, abs=0.015)


def test_nan_and_stalled_time_are_errors():
    with pytest.raises(AssertionError, match="NaN"):
        fastsde.sdeint(
            Custom(lambda s, t, y: y.log()), -initial_state().abs(), [0, 1], adaptive=True
        )
    with pytest.raises(ValueError, match="cannot advance"):
        fastsde.sdeint(
            Custom(lambda s, t, y: -y), initial_state(), torch.tensor([1e9, 2e9]), adaptive=True
        )


def test_a_diffusion_of_zeros():
    sde = Custom(lambda s, t, y: s.layer(y).tanh(), lambda s, t, y: torch.zeros_like(y))
    assert_equals_torchsde(sde, backend="cpu", method="srk", adaptive=True, rtol=1e-3, atol=1e-3)
