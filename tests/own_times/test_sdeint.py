"""`ts` of shape (points, batch), against a solve of each row on its own times."""

import math

import pytest
import torch
import torchcde
import torchsde
from torch import nn

import fastsde
from fastsde.own_times import grid
from tests.capture.test_traps import ClipGradient
from tests.own_times.rows import by_shared_grids, by_torchsde, motion, ragged_times
from tests.support import assert_matches, assert_same_solve

BATCH, WIDTH = 5, 3
ITO = ["euler", "milstein", "srk", "geometric"]
METHODS = [*ITO, "midpoint", "heun", "euler_heun", "reversible_heun"]


class Timed(nn.Module):
    """Networks of t, and a context for each row that is indexed by t."""

    def __init__(self, method="euler", noise_type="diagonal", batch=BATCH):
        super().__init__()
        self.sde_type = "ito" if method in ITO else "stratonovich"
        self.noise_type, self.channels = (
            noise_type,
            {"diagonal": WIDTH, "scalar": 1}.get(noise_type, 2),
        )
        self.drift = nn.Linear(2 * WIDTH + 1, WIDTH)
        self.sigma = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, WIDTH))
        self.context = nn.Parameter(torch.randn(4, batch, WIDTH))
        self.register_buffer("knots", torch.tensor([0.2, 0.4, 0.7]))
        self.double()

    def f(self, t, y):
        context = self.context[torch.bucketize(t, self.knots)]
        return self.drift(torch.cat([t.expand(len(y), 1), y, context], 1)).tanh() * y.cos()

    def g(self, t, y):
        sigma = self.sigma(torch.stack([t.sin(), t.cos()]))
        g = sigma.expand_as(y) if self.noise_type == "additive" else sigma * y.sin()
        if self.noise_type == "diagonal":
            return g
        return torch.stack([g, g * t][: self.channels], 2)

    def h(self, t, y):
        return -y * t


class Drift(nn.Module):
    noise_type, sde_type = "diagonal", "ito"

    def __init__(self, f, sigma=0.3):
        super().__init__()
        self.function, self.sigma = f, sigma
        self.rate = nn.Parameter(torch.randn(WIDTH, dtype=torch.float64))
        self.layer = nn.Linear(WIDTH, WIDTH).double()
        self.register_buffer("own", torch.randn(BATCH, WIDTH, dtype=torch.float64))
        self.knots = torch.linspace(0, 2, 6, dtype=torch.float64)
        self.series = torch.randn(BATCH, 6, WIDTH, dtype=torch.float64)
        self.spline = torchcde.CubicSpline(
            torchcde.natural_cubic_coeffs(self.series, self.knots), self.knots
        )

    def f(self, t, y):
        return self.function(self, t, y) * self.rate

    def g(self, t, y):
        return torch.full_like(y, self.sigma)


def state(batch=BATCH, dtype=torch.float64, device="cpu"):
    return (torch.rand(batch, WIDTH, dtype=dtype) + 0.5).to(device).requires_grad_()


def assert_as_rows(sde, y0, ts, backend="cpu", solve=fastsde.sdeint, **options):
    options = {"method": "euler", "dt": 0.125, "seed": 3, **options}
    assert_same_solve(
        lambda: solve(sde, y0, ts, backend=backend, **options),
        lambda: by_shared_grids(sde, y0, ts, **options),
        [y0, *sde.parameters()],
    )


@pytest.mark.parametrize("method", METHODS)
def test_every_method_on_every_backend(target, method):
    sde = Timed(method).to(target.device)
    ts = ragged_times().to(target.device)
    assert_as_rows(sde, state(device=target.device), ts, target.backend, method=method, dt=0.25)


def test_float32_and_a_replayed_tape(target, memory):
    sde, y0 = Timed().to(target.device, torch.float32), state(BATCH, torch.float32, target.device)
    assert_as_rows(sde, y0, ragged_times(dtype=torch.float32).to(y0.device), target.backend)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize(
    ("method", "noise_type"),
    [
        ("srk", "diagonal"),
        ("srk", "additive"),
        ("milstein", "scalar"),
        ("reversible_heun", "general"),
    ],
)
def test_a_bm_gives_torchsdes_rows(backend, method, noise_type):
    sde, y0, ts = Timed(method, noise_type), state(), ragged_times()
    options = {"method": method, "dt": 0.2, "bm": motion(y0, sde.channels)}
    assert_same_solve(
        lambda: fastsde.sdeint(sde, y0, ts, backend=backend, **options),
        lambda: by_torchsde(sde, y0, ts, **options),
        [y0, *sde.parameters()],
    )


FUSED = {
    "full_like": lambda m, t, y: torch.full_like(y, 1.0) * t - y,
    "repeat": lambda m, t, y: m.layer(torch.cat([t.repeat(len(y), 1), y[:, 1:]], 1)),
    "ones": lambda m, t, y: m.layer(torch.ones(len(y), WIDTH, dtype=y.dtype) * t) - y,
    "where": lambda m, t, y: torch.where(t < 0.5, y, -y),
    "network": lambda m, t, y: m.layer(m.layer((t * m.rate).sin())).softmax(0) * y,
    "scalar network": lambda m, t, y: m.layer(t.expand(WIDTH)).sum() * y,
    "no rule": lambda m, t, y: torch.special.i0(t * m.rate) * y,
    "own data": lambda m, t, y: m.own * t.exp() - y,
    "spline": lambda m, t, y: m.layer(m.spline.evaluate(t)) - y * m.spline.derivative(t),
    "shared table": lambda m, t, y: m.series[0][torch.bucketize(t, m.knots)] - y,
}


@pytest.mark.parametrize("name", FUSED)
def test_uses_of_t_fuse(name):
    assert_as_rows(Drift(FUSED[name]), state(), ragged_times())


def dosed(y, rows, t):
    doses = torch.zeros_like(y)
    doses[rows] = t
    return doses


UNFUSED = {
    "mapped": lambda m, t, y: torch.special.i0(y * t),
    "python": lambda m, t, y: math.sin(t) * y if t < 0.5 else -y,
    "own data": lambda m, t, y: m.series[:, int(t * 2)] - y,
    "sliced data": lambda m, t, y: m.own[: len(y)] * float(t) - y,
    # At t = 0, none of these shows that it treats rows apart.
    "sliced data, mapped": lambda m, t, y: torch.special.i0(y + m.own[: len(y)] * t),
    "data of a later branch": lambda m, t, y: m.own - y if t > 0.3 else -y,
    "sliced in a later branch": lambda m, t, y: m.own[: len(y)] - y if t > 0.3 else -y,
    "a loop over rows": lambda m, t, y: torch.stack(
        [float(t) * m.own[i] - y[i] for i in range(len(y))]
    ),
    "a list": lambda m, t, y: y.new_tensor([[i * float(t)] for i in range(len(y))]) - y,
    "an array": lambda m, t, y: torch.from_numpy(m.own.numpy()[: len(y)] * float(t)) - y,
    "half of the rows": lambda m, t, y: dosed(y, slice(len(y) // 2), t) - y,
    "the first row": lambda m, t, y: dosed(y, 0, t) - y,
    "rows that are found": lambda m, t, y: m.own[(y[:, 0] > -9).nonzero()[:, 0]] * t - y,
    "a count of rows": lambda m, t, y: torch.ones_like(y).cumsum(0) * float(t) - y,
    "weights that start alike": lambda m, t, y: m.offsets[: len(y)] - y * math.cos(t),
}


@pytest.mark.parametrize("solve", [fastsde.sdeint, fastsde.sdeint_adjoint])
@pytest.mark.parametrize("name", UNFUSED)
def test_what_cannot_be_fused_is_right(name, solve):
    sde, ts = Drift(UNFUSED[name]), ragged_times()
    sde.offsets, ts[0, 0] = nn.Parameter(torch.zeros_like(sde.own)), 0
    with pytest.warns(fastsde.FallbackWarning):
        assert_as_rows(sde, state(), ts, "auto", solve, dt=0.25)


@pytest.mark.parametrize(
    "drift",
    [
        lambda m, t, y: m.layer(torch.cat([t.expand(len(y), 1), y[:, 1:]], 1)) * math.cos(t),
        lambda m, t, y: ClipGradient.apply(y.reshape(-1)).view_as(y) + torch.ones(len(y), 1),
        lambda m, t, y: (
            dosed(y, (slice(None), 0), t) * t.repeat_interleave(len(y))[:, None].i0() * float(t)
        ),
        lambda m, t, y: y + m.rate.repeat(y.shape[0], 1) if t > 0.3 else -y,
    ],
)
def test_a_function_without_data_for_each_row_is_spared_whole_batches(drift):
    def noting(m, t, y):
        sizes.append(len(y))
        return drift(m, t, y)

    sizes = []
    with pytest.warns(fastsde.FallbackWarning):
        fastsde.sdeint(Drift(noting), state(), ragged_times(), method="euler", dt=1 / 32)
    assert sizes.count(BATCH) < 8 < sizes.count(1)


@pytest.mark.parametrize("method", ["milstein", "srk", "reversible_heun"])
def test_other_methods_unfused(method):
    class Reading(Timed):
        def f(self, t, y):
            return super().f(t, y) * math.cos(t)

    with pytest.warns(fastsde.FallbackWarning, match="hands t to Python"):
        assert_as_rows(Reading(method), state(), ragged_times(), "auto", method=method, dt=0.5)


def test_a_function_that_mixes_rows_sees_each_alone():
    sde, y0, ts = Drift(lambda m, t, y: y.sum(0) * t - y, 0.0), state(), ragged_times()
    with pytest.warns(fastsde.FallbackWarning, match="mixes batch rows"):
        found = fastsde.sdeint(sde, y0, ts, method="euler", dt=0.125)
    alone = [by_torchsde(sde, y0[[i]], ts[:, [i]], method="euler", dt=0.125) for i in range(BATCH)]
    assert_matches(found, torch.cat(alone, 1))


@pytest.mark.parametrize("solve", [fastsde.sdeint, fastsde.sdeint_adjoint])
def test_a_long_solve_is_cut(monkeypatch, solve):
    monkeypatch.setattr(grid, "_MAX_HELD", 3 * BATCH * WIDTH)
    ts = ragged_times() + 0.01
    assert_as_rows(
        Timed("reversible_heun"), state(), ts, solve=solve, method="reversible_heun", dt=0.1
    )


@pytest.mark.parametrize("batch", [1, WIDTH, 37])
def test_other_batch_sizes(batch):
    sde, y0, ts = Timed(batch=batch), state(batch), ragged_times(batch)
    ts[-1, 0] = ts[-2, 0]
    found = fastsde.sdeint(sde, y0, ts, method="srk", dt=0.125, seed=1, backend="cpu")
    assert_matches(found, by_shared_grids(sde, y0, ts, method="srk", dt=0.125, seed=1))


def test_each_row_has_the_variance_of_its_own_steps():
    ts = torch.tensor([[0.0, 1.0], [0.1, 2.6]], dtype=torch.float64).repeat(1, 10_000)
    y0 = torch.zeros(20_000, WIDTH, dtype=torch.float64)
    final = fastsde.sdeint(Drift(lambda m, t, y: 0 * y, 1.0), y0, ts, method="euler", dt=0.25)[-1]
    assert [final[row::2].var().item() for row in (0, 1)] == pytest.approx([0.1, 1.6], rel=0.04)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_row_that_ends_at_a_singularity_stays_clear_of_it(backend):
    sde, y0 = Drift(lambda m, t, y: y.sqrt() / (t - 1), 0.0), state(2)
    sde.rate.data.fill_(5.0)
    ts = torch.tensor([[0.5, -400.0], [1.0, -398.0]], dtype=torch.float64)
    found = fastsde.sdeint(sde, y0, ts, method="euler", dt=0.5, backend=backend)
    assert (found[-1, 0] < 0).all()
    assert all(x.isfinite().all() for x in torch.autograd.grad(found.sum(), [y0, sde.rate]))


def test_rows_with_no_steps_and_no_rows():
    sde, y0 = Drift(FUSED["where"]), state()
    assert torch.equal(
        fastsde.sdeint(sde, y0, torch.rand(BATCH).expand(3, -1)), y0.expand(3, -1, -1)
    )
    assert fastsde.sdeint(sde, y0[:0], torch.empty(3, 0)).shape == (3, 0, WIDTH)


def test_times_wider_than_the_state_keep_their_digits():
    sde, y0 = Drift(lambda m, t, y: (t - 1e9).float().sin() - y).float(), state(dtype=torch.float32)
    assert_as_rows(sde, y0, ragged_times() + 1e9, method="srk")


def test_logqp():
    sde, y0, ts = Timed(), state(), ragged_times()[:3, [0, 1, 3, 4, 0]]
    options = {"method": "euler", "dt": 0.125, "logqp": True, "seed": 1}
    found = fastsde.sdeint(sde, y0, ts, backend="cpu", **options)
    for row in range(BATCH):
        for a, b in zip(found, fastsde.sdeint(sde, y0, ts[:, row], **options), strict=True):
            assert_matches(a[:, row], b[:, row])


def test_extra_state_is_each_rows_last_and_carries_on():
    sde, y0, ts = Timed("heun", "general"), state(), ragged_times()
    options = {"method": "reversible_heun", "dt": 0.125, "extra": True, "bm": motion(y0, 2)}
    ys, extra = fastsde.sdeint(sde, y0, ts, backend="cpu", **options)
    later = torch.stack([ts[-1], ts[-1] + 0.3])
    found, _ = fastsde.sdeint(sde, ys[-1], later, extra_solver_state=extra, **options)
    for row in (0, 1):
        ys, extra = torchsde.sdeint(sde, y0, ts[:, row].unique(), **options)
        ys, _ = torchsde.sdeint(sde, ys[-1], later[:, row], extra_solver_state=extra, **options)
        assert_matches(found[:, row], ys[:, row])


def test_explain():
    found = fastsde.explain(Timed(), state(), ragged_times(), method="euler", dt=0.125)
    assert found.fused
    assert "each row on its own times" in str(found)
    unfused = fastsde.explain(Drift(UNFUSED["python"]), state(), ragged_times(), dt=0.125)
    assert "hands t to Python" in unfused.reason


def test_a_network_of_t_is_not_held_for_every_step_and_row():
    found = fastsde.explain(Drift(FUSED["network"]), state(), ragged_times(), dt=0.125)
    tables = [line for line in str(found).splitlines() if "for each step" in line]
    assert tables
    assert all(f", {BATCH}, 1)" in line for line in tables)


@pytest.mark.parametrize(
    ("value", "message"),
    [(0.0, "not decrease, but in row 3"), (math.nan, "row 3 has nan"), (math.inf, "row 3 has inf")],
)
def test_bad_times_name_their_row(value, message):
    ts = ragged_times()
    ts[2, 3] = value
    with pytest.raises(ValueError, match=message):
        fastsde.sdeint(Timed(), state(), ts)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda ts: ts[:4].T, {}, r"Pass ts\.T"),
        (lambda ts: ts[..., None], {}, r"or \(points, 5\)"),
        (lambda ts: ts.requires_grad_(), {}, "must not require a gradient"),
        (lambda ts: ts, {"adaptive": True}, "adaptive=True needs times that all rows share"),
        (lambda ts: ts, {"dt": 1e-9}, "the limit is"),
        (lambda ts: ts.float() * 100 + 1e7, {"dt": 0.1}, "In row 0: Time cannot advance"),
    ],
)
def test_refusals(change, options, message):
    with pytest.raises(ValueError, match=message):
        fastsde.sdeint(Timed(), state(), change(ragged_times()), **options)


def potential(m, t, y):
    y = y if y.requires_grad else y.requires_grad_()
    return -torch.autograd.grad((m.layer(y) * t).sin().sum(), y, create_graph=True)[0]


def test_the_gradient_of_a_potential():
    assert_as_rows(Drift(potential), state(), ragged_times())
    sde, y0, ts, options = (
        Drift(potential),
        state().detach(),
        ragged_times(),
        {"dt": 0.125, "seed": 1},
    )
    found = fastsde.sdeint(sde, y0.clone(), ts, method="euler", backend="cpu", **options)
    assert_matches(found, by_shared_grids(sde, y0, ts, method="euler", **options))


def test_state_that_changes_in_a_later_step_is_stepped_from_the_start():
    def drift(m, t, y):
        m.seen.append(None)
        return t * y

    sde = Drift(drift)
    sde.seen = []
    with pytest.warns(fastsde.FallbackWarning, match="changes"):
        assert_as_rows(sde, state(), ragged_times(), "auto", dt=0.25)


@pytest.mark.filterwarnings("ignore::fastsde.FallbackWarning")
def test_second_derivatives_and_torch_func():
    sde, y0, ts = Drift(FUSED["spline"]), state(), ragged_times()

    def loss(solve, y):
        return solve(sde, y, ts, method="euler", dt=0.25, seed=1).square().sum()

    def slope(solve):
        return torch.autograd.grad(loss(solve, y0), y0, create_graph=True)[0]

    assert_same_solve(lambda: slope(fastsde.sdeint), lambda: slope(by_shared_grids), [y0, sde.rate])
    assert_matches(torch.func.grad(lambda y: loss(fastsde.sdeint, y))(y0), slope(fastsde.sdeint))


@pytest.mark.parametrize("dtype", [torch.int64, torch.float16])
def test_times_of_other_dtypes(dtype):
    sde, y0 = Drift(FUSED["where"]).float(), state(2, torch.float32)
    ts, options = torch.tensor([[0, 1], [2, 4]]), {"method": "euler", "dt": 0.5, "seed": 1}
    found = fastsde.sdeint(sde, y0, ts.to(dtype), **options)
    assert_matches(found, by_shared_grids(sde, y0, ts.float(), **options))


def test_a_later_solve_may_have_other_knots_and_refilled_times():
    sde, y0, ts = Drift(FUSED["spline"]), state(), ragged_times()
    for points in (6, 9, 4):
        knots = torch.linspace(0, 2, points, dtype=torch.float64)
        series = torch.randn(BATCH, points, WIDTH, dtype=torch.float64)
        sde.spline = torchcde.CubicSpline(fastsde.natural_cubic_coeffs(series, knots), knots)
        ts.numpy()[:] *= 0.9
        assert_as_rows(sde, y0, ts)
