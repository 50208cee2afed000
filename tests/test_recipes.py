"""A repeated solve follows a recipe, and must notice everything that a fresh trace would."""

import pytest
import torch
from torch import nn

import fastsde
from fastsde import GSDE, NeuralSDE
from fastsde.solver import fused
from tests.sdes import named
from tests.support import assert_same_solve, model_with_path, random_path


def tie_weights(sde, times):
    sde.drift_layers[2].weight = sde.drift_layers[1].weight


def new_path(sde, times):
    sde.set_X(random_path(5, 6, 3)[0], times)


CHANGES = {
    "nothing": lambda sde, times: None,
    "weights": lambda sde, times: [p.data.normal_() for p in sde.parameters()],
    "new layer": lambda sde, times: sde.drift_layers.__setitem__(1, nn.Linear(6, 6).double()),
    "no bias": lambda sde, times: sde.drift_layers.__setitem__(
        1, nn.Linear(6, 6, bias=False).double()
    ),
    "tied weights": tie_weights,
    "activation": lambda sde, times: setattr(sde, "activation", "tanh"),
    "path": new_path,
    "times in place": lambda sde, times: times.numpy().__imul__(0.5),
}


@pytest.mark.parametrize("change", named(CHANGES))
@pytest.mark.parametrize(("kind", "options"), [(GSDE, {}), (NeuralSDE, {"diffusion": "constant"})])
@pytest.mark.parametrize("through_forward", [False, True])
def test_a_change_after_a_recipe_is_made(kind, options, change, through_forward, monkeypatch):
    sde, y0, coeffs, times = model_with_path(kind, num_layers=2, **options)

    def solve():
        if through_forward:
            return sde(coeffs, times, seed=1)
        return fastsde.sdeint(sde, y0, [0.0, 1.0], dt=0.2, seed=1)

    def traced_afresh():
        with monkeypatch.context() as patch:
            patch.setattr(fused.recipes, "trace_or_follow", lambda key, inputs, trace: trace())
            return solve()

    with torch.no_grad():
        solve(), solve()
    change(sde, times)
    for _ in range(3):
        assert_same_solve(solve, traced_afresh, [coeffs, *sde.parameters()])


def test_a_third_solve_is_not_traced_and_inference_mode_leaves_nothing_behind(monkeypatch):
    sde, y0, _, times = model_with_path(GSDE)
    with torch.inference_mode():
        for _ in range(2):
            fastsde.sdeint(sde, y0, times, dt=0.2)
    for _ in range(2):
        fastsde.sdeint(sde, y0, times, dt=0.2)
    monkeypatch.setattr(fused.Tracing, "trace", None)
    fastsde.sdeint(sde, y0, times, dt=0.2).sum().backward()
    assert sde.drift_layers[0].weight.grad.any()
