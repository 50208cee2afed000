import pytest
import torch
import torchcde
import torchdiffeq

import fastsde
from tests.ode.fields import METHODS
from tests.support import assert_matches, assert_same_solve, random_path

each_model = pytest.mark.parametrize("kind", [fastsde.NeuralODE, fastsde.NeuralCDE])


def from_the_paper(model, coeffs, times, method):
    def network(x):
        first, second = model.drift_layers
        return second(first(x).relu()).tanh()

    def f(t, z):
        return network(torch.cat([torch.stack([t.sin(), t.cos()]).expand(len(z), 2), z], 1))

    X = torchcde.CubicSpline(coeffs, times)
    z0 = model.initial(X.evaluate(times[0]))
    is_cde = isinstance(model, fastsde.NeuralCDE)
    steps = {"first_step": 0.3, "step_t": times if is_cde else None}
    solver = {"method": method, "rtol": 1e-4, "atol": 1e-6}
    solver["options"] = steps if method == "dopri5" else {"step_size": 0.3}
    if is_cde:
        return torchcde.cdeint(
            X, lambda t, z: network(z).view(-1, 4, 3), z0, times, False, **solver
        )
    return torchdiffeq.odeint(f, z0, times, **solver).transpose(0, 1)


@each_model
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("is_hooked", [False, True])
def test_the_equations(kind, method, is_hooked):
    model, (coeffs, times) = kind(3, 4).double(), random_path(5, 6, 3)
    if is_hooked:
        model.drift_layers[0].register_forward_hook(lambda layer, inputs, result: 2 * result)
    assert_same_solve(
        lambda: model(coeffs, times, method=method, dt=0.3, backend="cpu"),
        lambda: from_the_paper(model, coeffs, times, method),
        [coeffs.requires_grad_(), *model.parameters()],
    )


@each_model
def test_they_are_sdes_without_noise(kind):
    model, (coeffs, _), times = (
        kind(3, 4).double(),
        random_path(5, 6, 3),
        torch.arange(6.0).double(),
    )
    z = model(coeffs, times)
    model.set_X(coeffs, times)
    assert_matches(fastsde.sdeint(model, z[:, 0], times, method="euler", dt=1).transpose(0, 1), z)
    assert "normal" not in str(fastsde.explain(model, z[:, 0], times, method="euler", dt=1))
    assert_matches(torch.compile(model, backend="aot_eager", fullgraph=True)(coeffs, times), z)
    assert model(coeffs[:0], times).shape == (0, 6, 4)
