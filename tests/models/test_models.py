"""The built-in models: their equations, their options and what users do to them."""

import pytest
import torch
import torchcde
import torchsde
from torch import nn
from torch.nn.utils import parametrizations

import fastsde
from fastsde import GSDE, LNSDE, LSDE, NeuralSDE
from fastsde.capture.watcher import Watcher
from fastsde.models.base import ACTIVATIONS
from fastsde.models.naive import DIFFUSIONS
from tests.sdes import assert_equals_torchsde, named
from tests.support import assert_matches, assert_same_solve, brownian, model_with_path


@pytest.mark.parametrize("kind", [LSDE, LNSDE, GSDE])
@pytest.mark.parametrize("time", [-0.1, 0.0, 0.37, 1.0, 1.2])
def test_the_equations(kind, time):
    sde, z, coeffs, times = model_with_path(kind, num_layers=2)
    t = torch.tensor(time, dtype=torch.float64)
    code = torch.stack([t.sin(), t.cos()]).expand(len(z), 2)
    inputs = [code] * (kind is not LSDE) + [z, torchcde.CubicSpline(coeffs, times).evaluate(t)]
    (zeta, first, second), (inner, outer) = sde.drift_layers, sde.diffusion_layers
    gamma = second(first(zeta(torch.cat(inputs, 1)).relu()).relu()).tanh()
    sigma = outer(inner(code).relu()).tanh()
    assert_matches(sde.f(t, z), gamma * z if kind is GSDE else gamma)
    assert_matches(sde.g(time, z), sigma if kind is LSDE else sigma * z)


OPTIONS = {
    "no control": {"control": False},
    "affine sigma": {"affine_sigma": True},
    "inner width": {"inner_channels": 11, "num_layers": 3},
    "frequencies": {"frequencies": 3},
    **{name: {"activation": name} for name in ACTIVATIONS},
}


@pytest.mark.parametrize("options", named(OPTIONS))
@pytest.mark.parametrize("kind", [LSDE, GSDE])
def test_options(kind, options):
    sde, y0, coeffs, _ = model_with_path(kind, **options)
    assert_equals_torchsde(sde, y0, inputs=[coeffs], backend="cpu")


@pytest.mark.parametrize("method", ["euler", "milstein", "srk"])
@pytest.mark.parametrize("diffusion", DIFFUSIONS)
def test_the_naive_model(diffusion, method):
    sde, y0, coeffs, _ = model_with_path(NeuralSDE, diffusion=diffusion)
    assert_equals_torchsde(sde, 0.1 * y0, inputs=[coeffs], backend="cpu", method=method)


@pytest.mark.parametrize("method", ["milstein", "srk", None])
@pytest.mark.parametrize("kind", [LSDE, LNSDE, GSDE])
def test_higher_order_methods(kind, method):
    sde, y0, coeffs, _ = model_with_path(kind)
    assert_equals_torchsde(sde, y0, inputs=[coeffs], backend="cpu", method=method)


def test_forward_takes_one_step_for_each_interval():
    sde, y0, coeffs, times = model_with_path(LNSDE)
    bm = brownian(y0)

    def by_hand():
        zs = [sde.initial(torchcde.CubicSpline(coeffs, times).evaluate(times[0]))]
        for interval in times.unfold(0, 2, 1):
            zs.append(torchsde.sdeint(sde, zs[-1], interval, bm, "euler", dt=1)[-1])
        return torch.stack(zs, 1)

    assert_same_solve(lambda: sde(coeffs, times, bm=bm), by_hand, [coeffs, *sde.parameters()])


def test_forward_with_a_step_size_and_without_touching_the_set_path():
    sde, y0, coeffs, times = model_with_path(LNSDE)
    drift = sde.f(0.5, y0)
    z = sde(2 * coeffs, times, dt=0.07, seed=1)
    assert torch.equal(sde.f(0.5, y0), drift)
    sde.set_X(2 * coeffs, times)
    assert torch.equal(
        z, fastsde.sdeint(sde, z[:, 0], times, method="euler", dt=0.07, seed=1).transpose(0, 1)
    )


def test_geometric_keeps_signs_and_zeros_at_any_step():
    sde, y0, _, _ = model_with_path(GSDE, batch=50)
    y0 = y0.detach() * (torch.rand(y0.shape) < 0.8)
    geometric, euler = (
        fastsde.sdeint(sde, y0, [0, 60], method=m, dt=20, seed=0)[-1]
        for m in ("geometric", "euler")
    )
    assert torch.equal(geometric.sign(), y0.sign())
    assert not torch.equal(euler.sign(), y0.sign())


def test_built_in_models_are_not_captured(monkeypatch):
    monkeypatch.setattr(Watcher, "call", None)
    sde, y0, _, times = model_with_path(type("WithMore", (GSDE,), {"readout": lambda self, z: z}))
    assert fastsde.explain(sde, y0, times, dt=0.1).fused


class Damped(GSDE):
    def f(self, t, z):
        return super().f(t, z) - z


class Quiet(GSDE):
    def g(self, t, z):
        return 0.1 * super().g(t, z)


class WithProduct(GSDE):
    def g_prod(self, t, z, v):
        return v * z


@pytest.mark.parametrize("kind", [Damped, Quiet, WithProduct])
def test_a_subclass_is_obeyed(kind):
    sde, y0, coeffs, _ = model_with_path(kind)
    assert_equals_torchsde(sde, y0, inputs=[coeffs], backend="cpu")


def test_forward_obeys_a_subclass_even_where_z_is_zero():
    plain, _, coeffs, times = model_with_path(GSDE)
    with torch.no_grad():
        plain.initial.weight[0] = plain.initial.bias[0] = 0
    same = type("Same", (GSDE,), {"f": lambda self, t, z: GSDE.f(self, t, z)})(3, 6).double()
    damped = Damped(3, 6).double()
    same.drift_layers, same.diffusion_layers, same.initial = (
        plain.drift_layers,
        plain.diffusion_layers,
        plain.initial,
    )
    damped.load_state_dict(plain.state_dict())
    assert_same_solve(
        lambda: same(coeffs, times, seed=1),
        lambda: plain(coeffs, times, seed=1),
        plain.parameters(),
    )
    assert not torch.allclose(damped(coeffs, times, seed=1), plain(coeffs, times, seed=1))


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class LastTwice(nn.ModuleList):
    def __iter__(self):
        return iter([*super().__iter__(), self[-1]])


class AlwaysTanh(GSDE):
    activation = property(lambda self: "tanh")


CHANGES = {
    "drift hook": lambda s: s.drift_layers[1].register_forward_hook(lambda m, x, out: 3 * out),
    "sigma hook": lambda s: s.diffusion_layers[0].register_forward_pre_hook(lambda m, x: 3 * x[0]),
    "backward hook": lambda s: s.drift_layers[1].register_full_backward_hook(
        lambda m, x, out: (3 * x[0],)
    ),
    "other layer": lambda s: s.drift_layers.__setitem__(1, Doubling(6, 6).double()),
    "more layers": lambda s: s.drift_layers.append(nn.Linear(6, 6, bias=False).double()),
    "parametrisation": lambda s: parametrizations.weight_norm(s.drift_layers[1]),
    "function on the instance": lambda s: setattr(s, "g", lambda t, z: z.cos()),
    "forward on a layer": lambda s: setattr(s.drift_layers[1], "forward", torch.sin),
    "another container": lambda s: setattr(s, "drift_layers", LastTwice(s.drift_layers)),
    "a plain list": lambda s: vars(s).update(drift_layers=[*s.drift_layers, torch.sin]),
    "a setting as a property": lambda s: setattr(s, "__class__", AlwaysTanh),
}


@pytest.mark.parametrize("change", named(CHANGES))
def test_a_changed_model_is_obeyed(change):
    sde, y0, coeffs, _ = model_with_path(GSDE)
    change(sde)
    assert_equals_torchsde(sde, y0, inputs=[coeffs])


@pytest.mark.parametrize(
    "patch",
    [
        (GSDE, "g", lambda self, t, z: z.cos()),
        (nn.Linear, "forward", lambda self, x: 2 * x @ self.weight.T),
    ],
)
def test_a_patched_class_is_obeyed(patch, monkeypatch):
    monkeypatch.setattr(*patch)
    sde, y0, coeffs, _ = model_with_path(GSDE)
    assert_equals_torchsde(sde, y0, inputs=[coeffs], backend="cpu")


def test_a_hook_sees_every_step_of_forward():
    sde, _, coeffs, times = model_with_path(GSDE)
    expected, seen = sde(coeffs, times, seed=1), []
    sde.drift_layers[0].register_forward_hook(lambda m, x, out: seen.append(out))
    with pytest.warns(fastsde.FallbackWarning, match=r"test_models.py:\d+ changes seen"):
        assert_matches(sde(coeffs, times, seed=1), expected)
    assert len(seen) >= len(times) - 1


def test_the_state_dict_holds_these_names_and_no_path():
    sde, *_ = model_with_path(GSDE)
    layers = [
        "initial",
        "drift_layers.0",
        "drift_layers.1",
        "diffusion_layers.0",
        "diffusion_layers.1",
    ]
    assert list(sde.state_dict()) == [
        f"{layer}.{part}" for layer in layers for part in ("weight", "bias")
    ]
    assert sde.drift_layers[0].weight.shape == (6, 2 + 6 + 3)


def test_training_follows_torchsdes_step_for_step():
    losses = []
    for library in (fastsde, torchsde):
        torch.manual_seed(0)
        sde, y0, _, times = model_with_path(GSDE)
        optimiser, bm = torch.optim.Adam(sde.parameters(), 0.02), brownian(y0)
        for _ in range(15):
            optimiser.zero_grad()
            losses.append(library.sdeint(sde, y0, times, bm, "euler", 0.2)[-1].square().mean())
            losses[-1].backward()
            optimiser.step()
    assert_matches(torch.stack(losses[:15]), torch.stack(losses[15:]))
    assert losses[14] < 0.5 * losses[0]
