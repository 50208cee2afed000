import math

import pytest
import torch
import torchdiffeq

import fastsde
from tests.ode.fields import FIXED, METHODS, Counting, Network, solver, state, times
from tests.support import assert_matches, assert_same_solve

unfused = pytest.mark.filterwarnings("ignore::fastsde.FallbackWarning")
each_method = pytest.mark.parametrize("method", METHODS)
both = pytest.mark.parametrize("odeint", [fastsde.odeint, fastsde.odeint_adjoint])


def compare(f, y0, t, odeint=fastsde.odeint, backend="cpu", inputs=(), **kwargs):
    parts = y0 if isinstance(y0, tuple) else [y0]
    assert_same_solve(
        lambda: odeint(f, y0, t, backend=backend, **kwargs),
        lambda: torchdiffeq.odeint(f, y0, t, **kwargs),
        [*parts, *inputs, *getattr(f, "parameters", list)()],
    )


@pytest.mark.parametrize("method", ["rk4", "dopri5"])
def test_every_backend_matches(target, method, memory):
    f, y0 = Network().to(target.device), state(4, 3).to(target.device)
    compare(f, y0, times(0, 0.1, 0.2).to(target.device), backend=target.backend, **solver(method))


@each_method
@both
@pytest.mark.parametrize("t", [times(), times().flip(0)], ids=["rising", "falling"])
def test_values_and_gradients(method, odeint, t):
    compare(Network(), state(4, 3), t, odeint, **solver(method))


@pytest.mark.parametrize("method", FIXED)
@pytest.mark.parametrize("t", [times(), times().flip(0), times(0, 0.2, 0.3, 0.6)])
@pytest.mark.parametrize(
    "options",
    [
        {"step_size": 0.1},
        {"step_size": 7},
        {"step_size": torch.tensor(0.25), "perturb": True},
        {"step_size": 0.13, "interp": "cubic"},
        {"grid_constructor": lambda f, y, t: torch.linspace(t[0], t[-1], 5, dtype=t.dtype)},
    ],
    ids=lambda options: "-".join(options),
)
def test_fixed_options(method, t, options):
    compare(Network(), state(4, 3), t, **solver(method, **options))


@pytest.mark.parametrize("t", [times(), times().flip(0)], ids=["rising", "falling"])
@pytest.mark.parametrize(
    "options",
    [
        {"step_t": times(0.7, 0.2, 5)},
        {"jump_t": times(0.2, 0.5), "step_t": times(0.3)},
        {"min_step": 0.4},
        {"max_step": 0.07},
        {"safety": 0.7, "ifactor": 2, "dfactor": 0.5, "first_step": 3},
        {"norm": lambda y: y[:, 0].abs().max()},
    ],
    ids=lambda options: "-".join(options),
)
def test_adaptive_options(t, options):
    f, y0 = Counting(), state(4, 3)
    compare(f, y0, t, **solver("dopri5", **options))
    assert_same_count(f, y0, t, **solver("dopri5", **options))


def assert_same_count(f, y0, t, odeint=fastsde.odeint, **kwargs):
    counts = []
    for solve in (odeint, odeint, torchdiffeq.odeint):
        f.nfe = 0
        solve(f, y0, t, **kwargs).sum().backward()
        counts.append(f.nfe)
    assert counts == counts[-1:] * 3


def test_defaults_take_the_same_steps():
    f, y0, t = Counting(), state(4, 3), torch.linspace(0, 5, 40, dtype=torch.float64)
    assert_same_count(f, y0, t)
    ours, theirs = fastsde.odeint(f, y0, t, backend="cpu"), torchdiffeq.odeint(f, y0, t)
    assert_matches(ours, theirs)
    # Theirs differentiates the choice of the first step too, which is as small as the error.
    assert_matches(*(torch.autograd.grad(y.sum(), y0)[0] for y in (ours, theirs)), tolerance=1e-6)
    with torch.no_grad():
        assert torch.equal(fastsde.odeint(f, y0, t), ours)


@each_method
@both
@unfused
@pytest.mark.parametrize("mixes_rows", [False, True])
def test_counters(method, odeint, mixes_rows):
    class Field(Counting):
        def forward(self, t, y):
            return super().forward(t, y - y.mean(0) if mixes_rows else y)

    assert_same_count(Field(), state(4, 3), times(), odeint, **solver(method))


@each_method
def test_the_first_solve_has_the_bits_of_later_ones(method):
    fastsde.cache.CACHE.clear()
    f, y0 = Counting(), state(4, 3)
    first, second = (fastsde.odeint(f, y0, times(), method=method) for _ in range(2))
    assert torch.equal(first, second)


@each_method
@unfused
@pytest.mark.parametrize("t", [times(0, 0.5, 1), times(1, 0.5, 0)], ids=["rising", "falling"])
def test_f_is_called_at_the_same_times_in_the_dtype_of_y(method, t):
    def calls(odeint):
        seen = []

        def f(t, y):
            seen.append(t.detach().clone())
            return -y

        kwargs = solver(method, **{"max_step": 0.05} if method == "dopri5" else {"perturb": True})
        odeint(f, torch.ones(2, 2), t, **kwargs)
        return torch.stack(seen)

    torch.testing.assert_close(calls(fastsde.odeint), calls(torchdiffeq.odeint), rtol=0, atol=0)


@pytest.mark.parametrize("method", ["rk4", "dopri5"])
@pytest.mark.parametrize("t", [times(0, 0.5, 1), times(1, 0.5, 0)], ids=["rising", "falling"])
def test_a_kernel_stays_on_the_same_side_of_a_jump(method, t, dtype):
    def f(t, y):
        return torch.where(t > 0.5, y, -y) + torch.where(t < 0.5, 1, 0 * y)

    y0 = torch.ones(2, 2, dtype=dtype, requires_grad=True)
    options = {"jump_t": t[1:2]} if method == "dopri5" else {"perturb": True}
    compare(f, y0, t, **solver(method, **options))


@each_method
@pytest.mark.parametrize("shape", [(3,), (1, 3), (3, 3), (4, 2, 3), (1, 4, 3), (1, 1, 3)])
def test_shapes(method, shape):
    compare(Network(), state(*shape), times(), **solver(method))


@pytest.mark.parametrize("shape", [(), (5000,)])
def test_a_scalar_and_a_long_vector(shape):
    compare(lambda t, y: t - y.sin(), state(*shape), times(), method="rk4")


@each_method
def test_a_vector_is_one_system(method):
    def lorenz(t, s):
        x, y, z = s
        return torch.stack([y - x, x * (2 - z) - y, x * y - z])

    compare(lorenz, state(3), times(), **solver(method))


@each_method
@both
@pytest.mark.parametrize("f", [lambda t, y: y.mean(0) - y, lambda t, y: torch.stack([y[1], -y[0]])])
def test_rows_that_interact_go_step_by_step(method, odeint, f):
    with pytest.warns(fastsde.FallbackWarning):
        compare(lambda t, y: f(t, y), state(2, 2), times(), odeint, "auto", **solver(method))


@each_method
@pytest.mark.parametrize("shapes", [((4, 3), (4, 1)), ((4, 3), (4,)), ((2, 3), ()), ((3,), (2, 2))])
def test_tuples(method, shapes):
    net = Network()

    def f(t, parts):
        return net(t, parts[0]), 30 * parts[1].cos()

    kwargs = solver(method) | {"rtol": (1e-3, 1e-6), "atol": (1e-8, 1e-7)}
    y0 = tuple(state(*shape) for shape in shapes)
    compare(f, y0, times(), inputs=list(net.parameters()), **kwargs)


def test_a_norm_gets_the_tuple_and_tolerances_may_be_tensors():
    def f(t, parts):
        return parts[1] * t, -parts[0].sin()

    y0 = (state(4, 3), state(4, 3))
    compare(f, y0, times(), **solver("dopri5", norm=lambda parts: parts[1][2, 1]))
    rtol = torch.tensor([1e-3, 1e-7, 1e-4], dtype=torch.float64)
    compare(Network(), y0[0], times(), **solver("dopri5") | {"rtol": rtol})


@each_method
@pytest.mark.parametrize("f", [lambda t, y: t.cos(), lambda t, y: torch.arange(3.0) + 1])
def test_a_slope_that_broadcasts(method, f):
    y0 = state(4, 3)
    expected = torchdiffeq.odeint(lambda t, y: f(t, y) + 0 * y, y0, times(), **solver(method))
    assert_matches(fastsde.odeint(f, y0, times(), backend="cpu", **solver(method)), expected)


@each_method
@unfused
@pytest.mark.parametrize("t", [times(), times().flip(0)], ids=["rising", "falling"])
@pytest.mark.parametrize("has_option", [False, True])
@both
def test_gradients_of_t(method, t, has_option, odeint):
    option = {"jump_t": times(0.6)} if method == "dopri5" else {"step_size": 0.07}
    t, kwargs = t.clone().requires_grad_(), solver(method, **option if has_option else {})
    if odeint is fastsde.odeint_adjoint and method != "dopri5" and not has_option:
        kwargs = solver(method, step_size=0.11)
    compare(Network(), state(4, 3), t, odeint, "auto", [t], **kwargs)


@each_method
@unfused
def test_callbacks(method):
    def events(odeint):
        f, seen = Network(), []
        f.load_state_dict(weights)
        for name in ("step", "accept_step", "reject_step")[: 3 if method == "dopri5" else 1]:
            setattr(f, f"callback_{name}", lambda t, y, dt: seen.extend([t, y.sum(), dt]))
        odeint(f, y0, times().flip(0), **solver(method))
        return torch.stack(seen)

    weights, y0 = Network().state_dict(), state(4, 3)
    assert_matches(events(fastsde.odeint), events(torchdiffeq.odeint))


@pytest.mark.parametrize(("method", "order"), list(zip(METHODS, (1, 2, 4, 5), strict=True)))
def test_order_of_convergence(method, order):
    def error(size):
        steps = {"min_step": size, "max_step": size} if method == "dopri5" else {"step_size": size}
        y0, t = torch.ones(1, dtype=torch.float64), times(0, 2)
        y = fastsde.odeint(
            lambda t, y: y * t.cos(), y0, t, method=method, options=steps, backend="cpu"
        )
        return abs(y[-1].item() - math.exp(math.sin(2)))

    assert math.log2(error(1 / 32) / error(1 / 64)) == pytest.approx(order, abs=0.2)


@each_method
def test_nothing_is_drawn(method):
    f, y0, before = Network(), state(4, 3), torch.get_rng_state()
    fastsde.odeint(f, y0, times(), method=method, backend="cpu")
    assert torch.equal(before, torch.get_rng_state())


@each_method
def test_float32_with_float64_times(method):
    f, y0 = Network().float(), torch.randn(4, 3, requires_grad=True)
    compare(f, y0, times(), **solver(method))


@each_method
@unfused
def test_complex_and_half_states(method):
    y0 = torch.randn(2, 3, dtype=torch.complex128, requires_grad=True)
    compare(lambda t, y: 1j * t * y, y0, times(), backend="auto", **solver(method))
    f, y0 = Network().bfloat16(), torch.randn(4, 3).bfloat16()
    ys = fastsde.odeint(f, y0, times(), method=method, rtol=1e-2, atol=1e-2)
    expected = torchdiffeq.odeint(f.float(), y0.float(), times(), method=method)
    assert_matches(ys, expected.bfloat16(), tolerance=5e-2)


@each_method
def test_second_derivatives(method):
    def curvature(odeint):
        loss = odeint(f, y0, times(), **solver(method)).square().sum()
        return torch.autograd.grad(loss, y0, create_graph=True)[0]

    f, y0 = Network(), state(4, 3)
    assert_same_solve(
        lambda: curvature(fastsde.odeint), lambda: curvature(torchdiffeq.odeint), [y0]
    )


@pytest.mark.parametrize("method", ["rk4", "dopri5"])
@unfused
def test_an_unfused_adjoint_saves_little(method):
    def saved(odeint):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.append(x.numel()) or x, lambda x: x
        ):
            odeint(f, y0, times(0, 2), **solver(method, **steps))
        return sum(sizes)

    class Field(Counting):
        def forward(self, t, y):
            return super().forward(t, y - y.mean(0))

    f, y0 = Field(), state(4, 3)
    steps = {"max_step": 0.1} if method == "dopri5" else {"step_size": 0.05}
    saved(fastsde.odeint_adjoint)
    assert saved(fastsde.odeint_adjoint) < saved(fastsde.odeint) / 10


@each_method
@unfused
def test_a_function_that_fills_one_buffer(method):
    def f(t, y):
        buffer[:] = t - y.sin()
        return buffer

    buffer, y0 = torch.empty(4, 3, dtype=torch.float64), state(4, 3).detach()
    expected = torchdiffeq.odeint(lambda t, y: t - y.sin(), y0, times(), method=method)
    assert_matches(fastsde.odeint(f, y0, times(), method=method), expected)


@pytest.mark.parametrize("method", ["midpoint", "dopri5"])
@pytest.mark.parametrize("t", [times(0, 1), times(1, 0)], ids=["rising", "falling"])
def test_python_may_read_t(method, t):
    def f(t, y):
        return net(t, y) * math.exp(t) if t < 0.5 else -y

    net, options = Network(), {} if method == "dopri5" else {"step_size": 0.05}
    inputs = list(net.parameters())
    compare(f, state(4, 3), t, backend="auto", inputs=inputs, **solver(method, **options))


@pytest.mark.parametrize("method", ["rk4", "dopri5"])
@both
def test_a_normalising_flow(method, odeint):
    class Flow(Network):
        def forward(self, t, parts):
            with torch.enable_grad():
                z = parts[0].requires_grad_()
                dz = super().forward(t, z)
                rows = (torch.autograd.grad(dz[:, i].sum(), z, create_graph=True) for i in range(3))
                return dz, -sum(row[:, i : i + 1] for i, (row,) in enumerate(rows))

    flow, y0, t = Flow(), (state(5, 3).detach(), state(5, 1).detach()), times(1, 0)
    assert_same_solve(
        lambda: odeint(flow, y0, t, backend="cpu", **solver(method)),
        lambda: torchdiffeq.odeint(flow, y0, t, **solver(method)),
        flow.parameters(),
    )


@pytest.mark.parametrize("method", ["rk4", "dopri5"])
@both
@unfused
def test_images_with_batch_norm(method, odeint):
    def results(odeint):
        torch.manual_seed(1)
        net = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 3, 1, 1), torch.nn.BatchNorm2d(2)).double()
        ys = odeint(lambda t, y: net(y).tanh(), state(3, 2, 4, 4), times(0, 0.1, 0.3), **kwargs)
        ys.square().sum().backward()
        return ys, net[0].weight.grad, net[1].running_mean, net[1].num_batches_tracked.double()

    kwargs = solver(method)
    for ours, theirs in zip(results(odeint), results(torchdiffeq.odeint), strict=True):
        assert_matches(ours, theirs)


@pytest.mark.parametrize("method", ["rk4", "dopri5"])
@unfused
def test_with_the_rest_of_pytorch(method):
    def solve(y, t, odeint=fastsde.odeint):
        return odeint(f, y, t, **solver(method))

    f, y0, t = Network().float(), torch.randn(4, 3), times().float()
    expected = solve(y0, t)
    with torch.inference_mode():
        assert_matches(solve(y0, t), expected)
    with torch.autocast("cpu"):
        assert torch.equal(solve(y0, t), expected)
    assert_matches(torch.compile(solve, backend="eager")(y0, t), expected)
    ours = torch.func.grad(lambda *inputs: solve(*inputs).sum(), (0, 1))(y0, t)
    inputs = y0.requires_grad_(), t.requires_grad_()
    theirs = torch.autograd.grad(solve(*inputs, torchdiffeq.odeint).sum(), inputs)
    for pair in zip(ours, theirs, strict=True):
        assert_matches(*pair)


def test_adjoint_params_alone_get_gradients():
    f, y0 = Network(), state(4, 3)
    first, second = f.net[0].weight, f.net[2].weight
    ys = fastsde.odeint_adjoint(f, y0, times(), method="rk4", adjoint_params=iter([first]))
    ys.sum().backward()
    expected = torchdiffeq.odeint(f, y0, times(), method="rk4").sum()
    assert_matches(first.grad, torch.autograd.grad(expected, first)[0])
    assert second.grad is None


def test_one_time_and_no_rows():
    y0 = state(4, 3)
    assert torch.equal(fastsde.odeint(Network(), y0, times(2)), y0[None])
    assert fastsde.odeint(Network(), y0[:0], times()).shape == (4, 0, 3)


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        ({"method": "dopri8"}, ValueError, "euler, midpoint, rk4, dopri5"),
        ({"event_fn": print}, ValueError, "event_fn"),
        ({"t": times(0, 1, 1)}, ValueError, "strictly increasing or decreasing"),
        ({"t": times(0, math.nan)}, ValueError, "finite"),
        ({"t": torch.arange(3)}, TypeError, "floating-point"),
        ({"y0": [state(3)]}, TypeError, "tuple"),
        ({"y0": torch.ones(3, dtype=torch.int64)}, TypeError, "floating point"),
        ({"func": lambda t, y: y[:, :2]}, ValueError, r"shape \(4, 2\)"),
        (solver("rk4", step_size=-1), ValueError, "step_size"),
        (solver("rk4", step_size=1e-12), ValueError, "limit"),
        (solver("rk4", interp="spline"), ValueError, "interp"),
        (solver("dopri5", max_num_steps=1), AssertionError, "max_num_steps"),
        ({"func": lambda t, y: y * math.nan}, AssertionError, "underflow in dt"),
        ({"func": lambda t, y: 1 + 9 * y * y}, AssertionError, "underflow in dt"),
        ({"y0": state(4, 3) * math.inf}, AssertionError, "non-finite"),
    ],
)
def test_errors(change, kind, words):
    with pytest.raises(kind, match=words):
        fastsde.odeint(**{"func": Network(), "y0": state(4, 3), "t": times(), **change})
