import pytest
import torch
import torchcde
import torchdiffeq

import fastsde
from fastsde.cache import CACHE
from fastsde.kernels import cpu
from tests.ode.fields import METHODS, Matrix, Network, solver, state, times
from tests.support import assert_same_solve

SPLINES = {
    "cubic": (fastsde.hermite_cubic_coefficients_with_backward_differences, torchcde.CubicSpline),
    "linear": (fastsde.linear_interpolation_coeffs, torchcde.LinearInterpolation),
}


def compare(func, batch=(5,), kind="cubic", t=None, ours="cpu", device="cpu", **kwargs):
    """Gradients are checked for the data too, and so for the coefficients."""
    x, z0 = state(*batch, 4, 3).to(device), state(*batch, 4).to(device)
    (coeffs, spline), knots = SPLINES[kind], times().to(device)

    def solve(cdeint, **more):
        X = spline(coeffs(x, knots), knots)
        return cdeint(X, func, z0, knots if t is None else t, **kwargs | more)

    assert_same_solve(
        lambda: solve(fastsde.cdeint, backend=ours),
        lambda: solve(torchcde.cdeint, adjoint=False),
        [x, z0, *func.to(device).parameters()],
    )


def test_every_backend_matches(target):
    compare(Matrix(), ours=target.backend, device=target.device, method="midpoint")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", SPLINES)
@pytest.mark.parametrize("t", [None, times(1.2, 0.35, 0.2)], ids=["knots", "falling"])
def test_values_and_gradients(method, kind, t):
    options = {"jump_t": times()} if method == "dopri5" else {}
    compare(Matrix(), kind=kind, t=t, **solver(method, **options))


@pytest.mark.parametrize("batch", [(), (1,), (3,), (4,), (2, 3)])
def test_batch_shapes(batch):
    compare(Matrix(), batch, method="rk4", options={"step_size": 0.25}, adjoint=False)


def test_prod_takes_the_place_of_the_matrix():
    class Field(Network):
        forward = None

        def prod(self, t, z, dXdt):
            return self.net(z) * dXdt.sum(-1, keepdim=True)

    compare(Field(4), method="rk4")


@pytest.mark.parametrize("method", ["midpoint", "reversible_heun"])
@pytest.mark.filterwarnings("error::fastsde.FallbackWarning")
def test_torchsde_backend(method):
    compare(Matrix(), ours="torchsde", backend="torchsde", method=method, dt=0.1)


def test_tuples():
    class Pair:
        def derivative(self, t):
            return X.derivative(t), t.cos() * X.derivative(t)[:, :2]

    def func(t, z):
        return first(t, z[0]), second(t, z[1] + z[0][:, :2])

    X = torchcde.CubicSpline(torchcde.natural_cubic_coeffs(state(5, 4, 3).detach()))
    first, second, z0 = Matrix(), Matrix(2, 2), (state(5, 4), state(5, 2))
    given = (Pair(), func, z0, times(), False)
    assert_same_solve(
        lambda: fastsde.cdeint(*given, "cpu", **solver("dopri5")),
        lambda: torchcde.cdeint(*given, **solver("dopri5")),
        [*z0, *first.parameters(), *second.parameters()],
    )


@pytest.mark.parametrize("method", METHODS)
def test_the_count_of_calls_under_the_default_tolerances(method):
    X = torchcde.CubicSpline(torchcde.natural_cubic_coeffs(state(5, 4, 3).detach()))
    func, z0, counts = Matrix(), state(5, 4), []
    for cdeint in (fastsde.cdeint, fastsde.cdeint, torchcde.cdeint):
        func.nfe = 0
        cdeint(X, func, z0, X.grid_points, method=method)
        counts.append(func.nfe)
    assert counts == counts[-1:] * 3


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        ({"X": torch.ones(3)}, ValueError, "derivative"),
        ({"func": Matrix(4, 2)}, ValueError, r"func returned shape \(5, 4, 2\).*\(5, 4, 3\)"),
        ({"z0": state(6, 4)}, ValueError, r"X.derivative returned shape \(5, 3\)"),
        ({"z0": (state(5, 4),), "func": lambda t, z: z}, ValueError, "1 parts"),
        ({"backend": "jax"}, ValueError, "torchsde"),
        ({"method": "bosh3"}, ValueError, "rk4"),
        ({"dt": 0.1}, TypeError, "'dt'"),
    ],
)
def test_errors(change, kind, words):
    X = torchcde.CubicSpline(torch.zeros(5, 3, 12, dtype=torch.float64))
    with pytest.raises(kind, match=words):
        fastsde.cdeint(**{"X": X, "func": Matrix(), "z0": state(5, 4), "t": times(), **change})


def test_patch_sends_here_what_we_have_and_the_rest_on(monkeypatch):
    def is_ours(result):
        nodes = [result.grad_fn]
        for node in nodes:
            nodes += [each for each, _ in node.next_functions if each and each not in nodes]
        return any("_Solve" in node.name() for node in nodes)

    originals = (torchdiffeq.odeint, torchdiffeq.odeint_adjoint, torchcde.cdeint)
    monkeypatch.setitem(globals(), "odeint", torchdiffeq.odeint_adjoint)
    X = torchcde.CubicSpline(torch.randn(5, 3, 12, dtype=torch.float64))
    ode, cde = (Network(), state(4, 3), times()), (X, Matrix(), state(5, 4), times())
    with fastsde.patch():
        for solve in (torchdiffeq.odeint, torchdiffeq.odeint_adjoint, globals()["odeint"]):
            assert is_ours(solve(*ode, method="rk4"))
            assert not is_ours(solve(*ode, method="heun2"))
        assert is_ours(torchcde.cdeint(*cde))
        assert is_ours(torchcde.cdeint(*cde, backend="torchsde", method="heun", dt=0.1))
        assert not is_ours(torchcde.cdeint(*cde, method="heun2"))
        when, _ = torchdiffeq.odeint(lambda t, y: y, torch.ones(1), times(0, 1), event_fn=_at_two)
        assert when.item() == pytest.approx(0.693147, abs=1e-4)
    assert (torchdiffeq.odeint, torchdiffeq.odeint_adjoint, torchcde.cdeint) == originals
    assert globals()["odeint"] is originals[1]


def _at_two(t, y):
    return y - 2


def test_many_rows_take_the_product_in_one_pass(cpu_target, monkeypatch):
    def spy(program):
        fused = gather(program)
        products.extend(n for n in fused.nodes if n.op == "regroup" and len(n.args) == 2)
        return fused

    gather, products = cpu._gather_products, []
    monkeypatch.setattr(cpu, "_gather_products", spy)
    CACHE.clear()
    compare(Matrix(), (80,), method="euler")
    # Forward sums the matrix's columns, and backward fills a matrix and sums its rows.
    assert {node.width for node in products} >= {4, 12, 3}
