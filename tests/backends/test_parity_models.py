"""The built-in models on every fused backend, against torchsde on a shared Brownian motion."""

import random

import pytest
import torch
import torchsde

import fastsde
from fastsde import GSDE, LNSDE, LSDE
from tests.support import assert_same_solve, brownian, model_with_path

MODELS = [LSDE, LNSDE, GSDE]


def odd_shape(*key):
    choose = random.Random(str(key)).choice
    return {
        "batch": choose([1, 3, 7, 17, 35]),
        "width": choose([1, 5, 13, 21, 33]),
        "channels": choose([1, 3, 9, 19]),
        "num_layers": choose([1, 2, 3]),
    }


@pytest.mark.parametrize("kind", MODELS)
def test_euler_matches_torchsde(target, dtype, memory, kind, request):
    shape = odd_shape(request.node.name)
    sde, y0, coeffs, _ = model_with_path(kind, dtype=dtype, device=target.device, **shape)
    # Outputs off the grid, two in one step, none in another, and a short last step.
    ts = torch.tensor([0.0, 0.05, 0.11, 0.6, 1.0], dtype=dtype, device=target.device)
    options = {"bm": brownian(y0), "method": "euler", "dt": 0.22}
    assert_same_solve(
        lambda: fastsde.sdeint(sde, y0, ts, backend=target.backend, **options),
        lambda: torchsde.sdeint(sde, y0, ts, **options),
        [y0, coeffs, *sde.parameters()],
    )


class LogSpace:
    """Equation 11: the SDE of log |z|."""

    noise_type, sde_type = "diagonal", "ito"

    def __init__(self, sde, sign):
        self.sde, self.sign = sde, sign

    def f(self, t, y):
        z = self.sign * y.exp()
        return self.sde.f(t, z) / z - self.g(t, y) ** 2 / 2

    def g(self, t, y):
        z = self.sign * y.exp()
        return self.sde.g(t, z) / z


def test_geometric_matches_torchsde_in_log_space(target, dtype, memory):
    sde, y0, coeffs, _ = model_with_path(
        GSDE, batch=7, width=9, dtype=dtype, device=target.device, num_layers=2
    )
    ts, sign = [0.0, 0.5, 1.0], y0.detach().sign()
    options = {"bm": brownian(y0), "dt": 0.25}
    assert_same_solve(
        lambda: fastsde.sdeint(sde, y0, ts, method="geometric", backend=target.backend, **options),
        lambda: (
            sign
            * torchsde.sdeint(
                LogSpace(sde, sign), y0.abs().log(), ts, method="euler", **options
            ).exp()
        ),
        [y0, coeffs, *sde.parameters()],
    )


@pytest.mark.parametrize("kind", MODELS)
def test_a_seed_gives_the_same_solve_as_the_torch_backend(target, dtype, memory, kind):
    sde, _, coeffs, times = model_with_path(
        kind, batch=18, width=10, dtype=dtype, device=target.device
    )
    assert_same_solve(
        lambda: sde(coeffs, times, backend=target.backend, seed=2**63 + 11),
        lambda: sde(coeffs, times, backend="torch", seed=2**63 + 11),
        [coeffs, *sde.parameters()],
    )


def test_wide_layers(target, dtype):
    sde, _, coeffs, times = model_with_path(
        GSDE, 3, 130, dtype, target.device, points=3, num_layers=2
    )
    assert_same_solve(
        lambda: sde(coeffs, times, backend=target.backend, seed=1),
        lambda: sde(coeffs, times, backend="torch", seed=1),
        [coeffs, *sde.parameters()],
    )


def test_non_contiguous_tensors(target, memory):
    sde, _, coeffs, times = model_with_path(LNSDE, device=target.device)
    y0 = torch.randn(6, 10, dtype=torch.float64).to(target.device).requires_grad_()
    sde.set_X(
        coeffs.permute(2, 1, 0).contiguous().permute(2, 1, 0), times.repeat_interleave(2)[::2]
    )
    weight = sde.drift_layers[1].weight
    weight.data = weight.data.T

    def solve(backend):
        ys = fastsde.sdeint(sde, y0.T[::2], times, method="euler", dt=0.3, seed=0, backend=backend)
        return ys.permute(2, 0, 1).contiguous(), ys.sum()

    def summed(backend):  # The cotangent of a sum has no stride at all.
        return solve(backend)[1]

    for function in (solve, summed):
        assert_same_solve(
            lambda f=function: f(target.backend), lambda f=function: f("torch"), [y0, weight]
        )


def test_an_empty_batch(target):
    sde, _, coeffs, times = model_with_path(GSDE, device=target.device)
    z = sde(coeffs[:0], times, backend=target.backend)
    assert z.shape == (0, 6, 6)
    z.sum().backward()
    assert all(not parameter.grad.any() for parameter in sde.parameters())


def test_inference_gives_the_values_of_training(target):
    sde, _, coeffs, times = model_with_path(GSDE, device=target.device)
    expected = sde(coeffs, times, backend=target.backend, seed=5)
    with torch.no_grad():
        torch.testing.assert_close(
            sde(coeffs, times, backend=target.backend, seed=5), expected, rtol=1e-12, atol=0
        )
