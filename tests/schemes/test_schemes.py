"""Every method against torchsde, and against an exact solution."""

import itertools

import numpy as np
import pytest
import torch

import fastsde
from fastsde.program import philox
from fastsde.schemes import SCHEMES
from tests.sdes import Neural, assert_equals_torchsde, initial_state
from tests.support import assert_same_solve

METHODS = [
    pytest.param(
        name,
        sde_type,
        noise_type,
        options,
        id=f"{name}{'-free' * bool(options)}-{sde_type}-{noise_type}",
    )
    for name, scheme in SCHEMES.items()
    if name != "geometric"
    for sde_type, noise_type in itertools.product(scheme.sde_types, scheme.noise_types)
    for options in ([None, {"grad_free": True}] if name == "milstein" else [None])
]
each_method = pytest.mark.parametrize(("method", "sde_type", "noise_type", "options"), METHODS)


class Unfusable(Neural):
    def f(self, t, y):
        return super().f(t, y) + 0 * y.mean(0)


@each_method
@pytest.mark.parametrize("logqp", [False, True])
@pytest.mark.parametrize("kind", [Neural, Unfusable])
def test_matches_torchsde(kind, logqp, method, sde_type, noise_type, options):
    sde = kind(noise_type, sde_type)
    channels = sde.channels + (logqp and noise_type == "diagonal")
    warned = assert_equals_torchsde(
        sde, initial_state(5, 3), channels, method=method, options=options, logqp=logqp, extra=True
    )
    assert bool(warned) == (kind is Unfusable)


@pytest.mark.parametrize(
    ("method", "sde_type", "noise_type"),
    [
        ("srk", "ito", "diagonal"),
        ("milstein", "ito", "scalar"),
        ("reversible_heun", "stratonovich", "general"),
    ],
)
def test_on_every_backend(target, method, sde_type, noise_type):
    sde, y0 = (
        Neural(noise_type, sde_type).to(target.device),
        initial_state(5, 3, device=target.device),
    )
    logqp = method == "srk"
    assert_equals_torchsde(
        sde, y0, sde.channels + logqp, backend=target.backend, method=method, logqp=logqp, dt=0.4
    )


@each_method
def test_step_by_step_draws_the_kernels_noise(method, sde_type, noise_type, options):
    sde, y0 = Neural(noise_type, sde_type), initial_state(5, 3)

    def solve(kind, backend):
        sde.__class__ = kind
        return fastsde.sdeint(
            sde, y0, [0, 0.5, 1], None, method, 0.2, options=options, seed=4, backend=backend
        )

    assert_same_solve(
        lambda: solve(Unfusable, "torch"), lambda: solve(Neural, "cpu"), [y0, *sde.parameters()]
    )


class Products(Neural):
    """Its products differ from g's, which shows whose turn it is."""

    def g_prod(self, t, y, v):
        return 2 * (
            self.g(t, y) * v
            if self.noise_type == "diagonal"
            else (self.g(t, y) @ v[..., None])[..., 0]
        )


class FusedProducts(Products):
    def f_and_g(self, t, y):
        return 0.5 * self.f(t, y), 3 * self.g(t, y)

    def f_and_g_prod(self, t, y, v):
        return -self.f(t, y), 0.7 * self.g_prod(t, y, v)


@each_method
@pytest.mark.parametrize("kind", [Products, FusedProducts])
def test_optional_functions_take_torchsdes_precedence(kind, method, sde_type, noise_type, options):
    sde = kind(noise_type, sde_type)
    assert_equals_torchsde(
        sde, initial_state(5, 3), sde.channels, backend="cpu", method=method, options=options
    )


def test_renamed_functions():
    names = {"drift": "h", "prior_drift": "f"}
    assert_equals_torchsde(
        Neural("diagonal", "ito"), initial_state(5, 3), 4, backend="cpu", names=names, logqp=True
    )


def test_extra_state_carries_a_solve_on():
    sde = Neural("general", "stratonovich")
    extra = [torch.randn(shape).double().requires_grad_() for shape in ((5, 3), (5, 3, 2), (5, 3))]
    options = {"method": "reversible_heun", "extra": True, "extra_solver_state": extra}
    assert_equals_torchsde(sde, initial_state(5, 3), 2, inputs=extra, backend="cpu", **options)


class Arctangent:
    """y = arctan(W + tan y0) in either calculus."""

    noise_type = "diagonal"

    def __init__(self, sde_type):
        self.sde_type = sde_type

    def f(self, t, y):
        return -y.sin() * y.cos() ** 3 if self.sde_type == "ito" else torch.zeros_like(y)

    def g(self, t, y):
        return y.cos() ** 2


class Integrator:
    """dx = dW and dv = x dt: additive noise, and a solution that depends on dU."""

    noise_type, sde_type = "additive", "ito"

    def f(self, t, y):
        return torch.nn.functional.pad(y[:, :1], (1, 0))

    def g(self, t, y):
        return y.new_tensor([[1.0], [0.0]]).expand(len(y), 2, 1)


def own_brownian_endpoint(seed, steps, rows):
    normals = philox.draw("normal", torch.tensor([seed]), 0, range(steps), rows, 1, torch.float64)
    return normals.sum(0) / steps**0.5


@pytest.mark.parametrize(
    ("method", "sde_type", "options", "order"),
    [
        ("euler", "ito", None, 0.5),
        ("milstein", "ito", None, 1),
        ("milstein", "ito", {"grad_free": True}, 1),
        ("milstein", "stratonovich", None, 1),
        ("srk", "ito", None, 1.5),
        ("midpoint", "stratonovich", None, 1),
        ("heun", "stratonovich", None, 1),
        ("euler_heun", "stratonovich", None, 1),
        ("reversible_heun", "stratonovich", None, 0.5),
    ],
)
def test_strong_order_with_the_kernels_noise(method, sde_type, options, order):
    # At these steps srk is still 0.075 short of its order, which leaves less room for noise.
    rows = 6000 if method == "srk" else 2000
    y0, counts, errors = torch.full((rows, 1), 0.3).double(), [32, 64, 128, 256], []
    for steps in counts:
        ys = fastsde.sdeint(
            Arctangent(sde_type),
            y0,
            [0, 1],
            None,
            method,
            1 / steps,
            options=options,
            seed=steps,
            backend="cpu",
        )
        exact = torch.atan(own_brownian_endpoint(steps, steps, len(y0)) + y0.tan())
        errors.append((ys[-1] - exact).abs().mean().item())
    measured = -np.polyfit(np.log(counts), np.log(errors), 1)[0]
    # Reversible Heun's 1/2 is a guarantee for any noise, which one-dimensional noise may beat.
    assert order - 0.12 < measured < (1.12 if method == "reversible_heun" else order + 0.12)


def test_the_levy_area_has_the_law_of_brownian_motions():
    """srk is exact here, so one step gives (W(1), the integral of W), whose covariance is known."""
    ys = fastsde.sdeint(
        Integrator(), torch.zeros(400_000, 2).double(), [0, 1], dt=1.0, backend="cpu"
    )
    expected = torch.tensor([[1, 1 / 2], [1 / 2, 1 / 3]]).double()
    torch.testing.assert_close(ys[-1].T.cov(), expected, rtol=0.015, atol=0)
