import pytest
import torch
import torchcde
import torchdiffeq

import fastsde
from tests.ode.fields import FIXED, Matrix, Network, state
from tests.support import assert_matches, assert_same_solve

# (batch, points). The last row ends early.
KNOTS = torch.tensor(
    [[0, 0.3, 0.5, 1.1], [0.2, 0.25, 0.9, 1], [-1, 0, 0.1, 0.2], [0.1, 0.7, 0.8, 0.8]],
    dtype=torch.float64,
).repeat(2, 1)[1:]
build = fastsde.hermite_cubic_coefficients_with_backward_differences


def row_by_row(solve):
    """solve(row, its distinct times) is (points, ...). A row that has ended keeps its state."""
    rows = [solve(i, t.unique()) for i, t in enumerate(KNOTS)]
    return torch.stack([torch.cat([z, z[-1:].expand(4 - len(z), -1)]) for z in rows])


@pytest.mark.parametrize("method", FIXED)
@pytest.mark.parametrize("options", [{}, {"step_size": 0.15}], ids=["knots", "step_size"])
@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_cdeint_solves_each_row_as_if_alone(method, options, backend):
    x, z0, func = state(7, 4, 3), state(7, 4), Matrix()
    solver = {"method": method, "options": options}

    def alone(i, t):
        X = torchcde.CubicSpline(build(x, KNOTS)[i, : len(t) - 1], t)
        return torchcde.cdeint(X, func, z0[i], t, adjoint=False, **solver)

    def together():
        X = fastsde.CubicSpline(build(x, KNOTS), KNOTS)
        return fastsde.cdeint(X, func, z0, KNOTS.T, backend=backend, **solver)

    assert_same_solve(together, lambda: row_by_row(alone), [x, z0, *func.parameters()])


@pytest.mark.parametrize("reads_time", [False, True])
@pytest.mark.filterwarnings("ignore::fastsde.FallbackWarning")
def test_odeint_solves_each_row_as_if_alone(reads_time):
    def f(t, y):
        return net(t, y) * (float(t) if reads_time else t)

    net, y0, backend = Network(), state(7, 3), "auto" if reads_time else "cpu"
    assert_same_solve(
        lambda: fastsde.odeint(f, y0, KNOTS.T, method="rk4", backend=backend).transpose(0, 1),
        lambda: row_by_row(lambda i, t: torchdiffeq.odeint(f, y0[i], t, method="rk4")),
        [y0, *net.parameters()],
    )


@pytest.mark.parametrize("kind", [fastsde.NeuralODE, fastsde.NeuralCDE])
def test_the_models_solve_each_row_as_if_alone(kind):
    model, coeffs = kind(3, 4).double(), build(state(7, 4, 3).detach(), KNOTS).requires_grad_()
    assert_same_solve(
        lambda: model(coeffs, KNOTS, method="rk4", backend="cpu"),
        lambda: row_by_row(lambda i, t: model(coeffs[[i], : len(t) - 1], t, method="rk4")[0]),
        [coeffs, *model.parameters()],
    )


def test_our_spline_is_torchcdes_on_shared_knots():
    coeffs, func, z0 = build(state(5, 4, 3).detach()), Matrix(), state(5, 4)
    ours, theirs = fastsde.CubicSpline(coeffs), torchcde.CubicSpline(coeffs)
    for t in (-1, 0, 1, 1.7, 3, 4):
        assert_matches(ours.evaluate(t), theirs.evaluate(t))
        assert_matches(ours.derivative(t), theirs.derivative(t))
    assert_matches(
        fastsde.cdeint(ours, func, z0, ours.interval, backend="cpu"),
        torchcde.cdeint(theirs, func, z0, theirs.interval),
        tolerance=1e-6,
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"method": "dopri5"}, "all rows share"),
        ({"options": {"interp": "cubic"}}, "all rows share"),
        ({"t": KNOTS}, r"\(points, batch\)"),
        ({"t": KNOTS.T.flip(0)}, "row 0"),
    ],
)
def test_errors(change, words):
    with pytest.raises(ValueError, match=words):
        fastsde.odeint(Network(), state(7, 3), **{"t": KNOTS.T, "method": "rk4", **change})
