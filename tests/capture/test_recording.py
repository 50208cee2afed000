"""Code that must fuse, and give torchsde's values and gradients."""

import math
import types

import pytest
import torch
import torch.nn.functional as F
import torchcde
from torch import nn

import fastsde
from fastsde.program.functions import ELEMENTWISE
from fastsde.solver import fused
from tests.sdes import SIZE, Custom, assert_equals_torchsde, initial_state, named
from tests.support import assert_matches, random_path, run_program, values_and_gradients


def with_time(t, y):
    return torch.cat([torch.full_like(y[:, :1], t), y], 1)


def in_place(s, t, y):
    h = F.relu(s.layer(y), inplace=True) + 1
    h *= s.vector
    h += t
    h.clamp_(-1, 2)
    return nn.SiLU(inplace=True)(h)


def assignment(s, t, y):
    out = torch.zeros_like(y)
    out[:, 0] = y[:, 1] * t
    out[..., 1:3] = y[:, 2:].sin()
    out[:, -1] = 0.5
    return out


def constant_written_after_use(s, t, y):
    scale = torch.ones(SIZE, dtype=y.dtype)
    first = y + scale
    scale.mul_(3)
    return (first + scale).sin()


def time_features_assigned(s, t, y):
    features = y.new_zeros(SIZE)
    features[1] = t.sin()
    return s.layer(features) * y


def updates_in_place(s, t, y):
    out = y.sin() + 0
    out[:, 0] += y[:, 1] * t
    out[:, 2:].mul_(2)
    out[out < 0] = 0
    return out


def lorenz(s, t, y):
    a, b, c, d = y.unbind(-1)
    return torch.stack([b - a, a * (1 - c) - b, a * b - c, -d], dim=1).tanh()


DRIFTS = {
    "linear": lambda s, t, y: s.layer(s.layer(y).relu()),
    "linear of linear": lambda s, t, y: s.layer(s.layer(y) + 0) + s.layer(s.layer(y)),
    "matmul": lambda s, t, y: (
        y @ s.matrix + torch.mm(y, s.matrix.T) * (y @ s.vector)[:, None].tanh()
    ),
    "weight algebra": lambda s, t, y: F.linear(
        y, s.matrix @ s.matrix.T - torch.eye(SIZE), s.vector.exp()
    ).sin(),
    "weights vary with t": lambda s, t, y: (
        y @ (s.matrix * t.cos()) + F.linear(y, s.matrix * t, s.vector * t)
    ),
    "linear on three axes": lambda s, t, y: s.layer(s.wide(with_time(t, y)).view(-1, 3, SIZE)).mean(
        1
    ),
    "matvec": lambda s, t, y: torch.bmm(
        s.wide(with_time(t, y)).view(-1, SIZE, 3), y[:, :3, None].tanh()
    ).squeeze(-1),
    "shared matrix times columns": lambda s, t, y: (s.matrix @ y.unsqueeze(-1))[..., 0],
    "einsum": lambda s, t, y: torch.einsum(
        "bij,bi->bj", y[:, None].sin() * y[:, :, None], y.tanh()
    ),
    "einsum with weights": lambda s, t, y: torch.einsum("ij,bj->bi", s.matrix, y),
    "broadcast by column": lambda s, t, y: y.sin() * s.vector,
    "broadcast by row": lambda s, t, y: y.sin() * s.context[0, :, :1] + s.context[1],
    "row sums": lambda s, t, y: y / (1 + y.pow(2).sum(-1, keepdim=True)) - y.mean(dim=1)[:, None],
    "slices": lambda s, t, y: (
        torch.cat([y[:, 2:], -y[..., :2]], -1) + y.flip(1) + y.roll(1, 1) + y[:, [0, 0, 3, 1]]
    ),
    "split": lambda s, t, y: torch.cat(
        [part.sin() * (i + 1) for i, part in enumerate(y.split(1, dim=1))], 1
    ),
    "chunk": lambda s, t, y: torch.cat(y.chunk(2, 1)[::-1], 1),
    "diagonal": lambda s, t, y: (
        (torch.diag_embed(y) + s.matrix).tril().transpose(1, 2).sum(2).sin()
    ),
    "unbind and stack": lorenz,
    "layer norm": lambda s, t, y: (
        s.norm(s.layer(y)) + F.layer_norm(y.view(-1, 2, 2), (2,)).flatten(1)
    ),
    "dropout in eval": lambda s, t, y: F.dropout(y, 0.5, training=False),
    "guarded division": lambda s, t, y: (
        y.sin() / torch.where(y.abs().detach() > 0.5, y, torch.full_like(y, 0.5) * y.sign())
    ),
    "masks": lambda s, t, y: (
        y.masked_fill((y > 0) & ~(y > 1), 0.3) * (y < 0.5).to(y) + y.where(y > 0, -y)
    ),
    "max of two": lambda s, t, y: torch.max(y, s.vector) - torch.min(y, y.flip(1)),
    "reflected operators": lambda s, t, y: (1 - y) * 2 ** y.tanh() + 1 / (2 + y.sin()),
    "detach": lambda s, t, y: y.detach().sin() * y + y.data.cos() * s.vector.detach(),
    "in place": in_place,
    "assignment": assignment,
    "updates in place": updates_in_place,
    "in place by a truthy flag": lambda s, t, y: nn.ReLU(1)(s.layer(y)),
    "where by keyword": lambda s, t, y: (
        y.where(y > 0, other=0.1 * y) + torch.where(condition=y > 1, input=y, other=-y)
    ),
    "Python flags in masks": lambda s, t, y: y * ((y > 0) & True) + (+y) * (False | (y > 1)),
    "circular padding": lambda s, t, y: F.pad(y[:, 1:3], (1, 1), mode="circular", value=0),
    "einsum as a layer": lambda s, t, y: torch.einsum(
        "bij,kil->bkjl", y.view(-1, 2, 2), s.matrix.view(4, 2, 2)
    ).sum((2, 3)),
    "knots of another dtype": lambda s, t, y: (
        s.context[(torch.tensor([0, 0.3, 0.6, 0.9]) <= t).sum()] - y
    ),
    "constant written after use": constant_written_after_use,
    "constant": lambda s, t, y: s.vector.repeat(len(y), 1),
    "identity": lambda s, t, y: y,
    "python reads a constant": lambda s, t, y: y * s.knots[1].item() if s.knots[0] == 0 else y,
    "t by arithmetic": lambda s, t, y: y * torch.sin(2 * math.pi * t) / (1 + t) ** 2,
    "t by full_like": lambda s, t, y: s.wide(with_time(t, y))[:, ::3],
    "t by full": lambda s, t, y: (
        y * torch.full((len(y), 1), t, dtype=y.dtype) + y.new_full((SIZE,), t)
    ),
    "t by item into a fill": lambda s, t, y: y * torch.full_like(y, fill_value=t.sin().item()),
    "t by float into a fill": lambda s, t, y: y * torch.full((len(y), 1), float(t), dtype=y.dtype),
    "t by float into a pad": lambda s, t, y: F.pad(
        y[:, 1:], (1, 0), value=float(t * s.vector[0].detach())
    ),
    "t by pad": lambda s, t, y: s.wide(F.pad(y, (1, 0), value=t))[:, :SIZE],
    "t by ones": lambda s, t, y: (
        y * (t * torch.ones(len(y), 1).to(y)).cos() + t.repeat(len(y), SIZE)
    ),
    "t by tensor": lambda s, t, y: y * torch.tensor([t, t.sin(), 1.0, 0.0], dtype=y.dtype),
    "t by assignment": time_features_assigned,
    "t through any function": lambda s, t, y: y * torch.softmax(s.vector * t.atan(), 0).cumsum(0),
    "t for each row": lambda s, t, y: y * torch.softmax(s.context[0] * t, 0),
    "context": lambda s, t, y: s.layer(
        y * s.context[min(torch.searchsorted(s.knots, t, right=True), 3)]
    ),
    "context from the end": lambda s, t, y: y * s.context[-1 - (4 * t).long(), :, :1],
    "shared table": lambda s, t, y: y * s.context[(4 * t).long(), 0],
    "branch on t": lambda s, t, y: s.layer(y) if t < 0.4 else y.sin() / t,
    "nested branches": lambda s, t, y: (
        -y if t > 0.7 else (y * s.vector if t > 0.2 and t != 0.5 else y.cos())
    ),
    "list indexed by t": lambda s, t, y: [s.layer, s.norm, torch.sin][int(2 * t)](y),
}


@pytest.mark.parametrize("batch", [SIZE, 1, 3])
@pytest.mark.parametrize("drift", named(DRIFTS))
def test_fuses(drift, batch):
    assert_equals_torchsde(Custom(drift, batch=batch), initial_state(batch), backend="cpu")


@pytest.mark.parametrize("method", ["milstein", "srk"])
@pytest.mark.parametrize(
    "name", ["layer norm", "matvec", "context", "nested branches", "constant", "in place"]
)
def test_fuses_as_a_diffusion(name, method):
    sde = Custom(DRIFTS["linear"], lambda s, t, y: 0.2 * DRIFTS[name](s, t, y))
    assert_equals_torchsde(sde, method=method, backend="cpu")


@pytest.mark.parametrize("name", ["layer norm", "matvec", "context", "assignment", "branch on t"])
def test_fuses_on_every_backend(target, name):
    sde = Custom(DRIFTS[name]).to(target.device)
    assert_equals_torchsde(sde, initial_state(device=target.device), backend=target.backend, dt=0.3)


UNARY = """abs neg sign sqrt rsqrt reciprocal square exp expm1 log log1p sin cos erf tanh sigmoid
    relu relu6 leaky_relu elu selu silu mish gelu softplus softsign logsigmoid hardtanh
    nan_to_num""".split()  # noqa: SIM905
FUNCTIONS = {
    **{name: getattr(torch, name, None) or getattr(F, name) for name in UNARY},
    "gelu by tanh": lambda x: F.gelu(x, approximate="tanh"),
    "sharp softplus": lambda x: F.softplus(x, 3, 5),
    "scaled elu": lambda x: F.elu(x, 0.5),
    "clamp": lambda x: torch.clamp(x, -1, 1),
    "clamp to a varying bound": lambda x: torch.clamp(x, min=2 * x - 1),
    "clamp below": lambda x: torch.clamp(x, min=0),
    **{f"power {p}": lambda x, p=p: torch.pow(x, p) for p in (0, 0.5, 1, 3, -2, 1.5)},
}


@pytest.mark.parametrize("function", named(FUNCTIONS))
def test_elementwise_functions_at_their_kinks_and_extremes(function, dtype):
    points = [-200, -25, -6, -1, -0.3, 0, 0.3, 1, 2, 6, 25, 200, math.nan]
    for point in points:
        x = torch.tensor([[point]], dtype=dtype, requires_grad=True)
        final = run_program("cpu", lambda tracer, y: function(y), [x])[1]
        for actual, expected in zip(
            values_and_gradients(final, [x]), values_and_gradients(function(x), [x]), strict=True
        ):
            if not math.isnan(point) or actual is final:
                torch.testing.assert_close(
                    actual, expected, equal_nan=True, msg=lambda m, p=point: f"at {p}: {m}"
                )


def test_every_named_function_is_one_of_torchs():
    reflected = {"rdiv", "rpow", "rmod", "rfloordiv", "log_sigmoid"}
    homes = (torch, torch.special, F)
    assert all(
        any(hasattr(home, name) for home in homes) for name in ELEMENTWISE.keys() - reflected
    )


@pytest.mark.parametrize("use", ["evaluate", "derivative"])
@pytest.mark.parametrize("kind", ["cubic", "linear"])
def test_splines_are_evaluated_in_the_kernel(kind, use):
    coeffs, times = random_path(SIZE, 5, SIZE)
    coeffs = (coeffs if kind == "cubic" else torch.randn(SIZE, 5, SIZE).double()).requires_grad_()
    spline = {"cubic": torchcde.CubicSpline, "linear": torchcde.LinearInterpolation}[kind]
    sde = Custom(lambda s, t, y: s.layer(getattr(spline(coeffs, times), use)(t)) * y.cos())
    assert_equals_torchsde(sde, inputs=[coeffs], backend="cpu")
    report = str(fastsde.explain(sde, initial_state(), [0.0, 1.0], method="euler", dt=0.1))
    assert report.count("lookup(") == 1 + ((kind, use) == ("linear", "evaluate"))
    assert "for each step, for each row" not in report


def test_what_all_rows_share_stays_one_row():
    sde = Custom(
        DRIFTS["identity"], lambda s, t, y: s.layer(torch.full_like(y, t).sin()).relu().repeat(1, 1)
    )
    report = str(fastsde.explain(sde, initial_state(50), [0.0, 1.0], method="euler", dt=0.125))
    assert "(8, 1, 4): for each step" in report
    assert "matmul" not in report


def test_consecutive_linear_layers_are_folded():
    sde = Custom(lambda s, t, y: s.layer(s.layer(y)))
    assert (
        str(fastsde.explain(sde, initial_state(), [0.0, 1.0], method="euler")).count("matmul(") == 1
    )


def test_nothing_goes_stale_between_solves():
    sde = Custom(lambda s, t, y: s.scale * s.layer(y) * s.extra)
    for scale in (1.0, -2.0):
        sde.scale, sde.extra = scale, initial_state()
        sde.layer = nn.Linear(SIZE, SIZE).double()
        assert_equals_torchsde(sde, inputs=[sde.extra], backend="cpu")


def test_an_sde_that_is_no_module_and_has_only_f_and_g():
    weight = initial_state()
    sde = types.SimpleNamespace(
        noise_type="diagonal", sde_type="ito", f_and_g=lambda t, y: (y @ weight, y.cos())
    )
    assert_equals_torchsde(sde, inputs=[weight], backend="cpu")


def test_times_wider_than_the_state():
    sde = Custom(lambda s, t, y: y * (t.expand(len(y), 1) * 1e7).sin().float()).float()
    y0, ts = initial_state(dtype=torch.float32), torch.tensor([0.0, 1.0], dtype=torch.float64)

    def solve(backend):
        return fastsde.sdeint(sde, y0, ts, method="euler", dt=0.1, seed=0, backend=backend)

    expected = solve("cpu")
    sde.diffusion = lambda s, t, y: 0.3 * y.sin() + 0 * y.mean(0)
    assert_matches(expected, solve("torch"))


def test_dropout_is_drawn_in_the_kernel():
    sde = Custom(
        lambda s, t, y: F.dropout(torch.ones_like(y), 0.25), lambda s, t, y: torch.zeros_like(y)
    )
    ys = fastsde.sdeint(
        sde,
        torch.zeros(20_000, SIZE).double(),
        [0.0, 1.0, 2.0],
        method="euler",
        dt=1.0,
        backend="cpu",
    )
    masks = ys.diff(dim=0) * 0.75
    assert masks.round(decimals=9).unique().tolist() == [0, 1]
    assert masks.mean().item() == pytest.approx(0.75, abs=0.01)
    assert torch.corrcoef(masks.flatten(1))[0, 1].abs() < 0.03


@pytest.mark.parametrize("method", ["euler", "milstein"])
def test_dropout_has_the_gradient_of_its_own_mask(memory, method):
    sde = Custom(
        lambda s, t, y: F.dropout(s.layer(y), 0.3), lambda s, t, y: F.dropout(y.sin(), 0.5)
    )
    assert torch.autograd.gradcheck(
        lambda y0: fastsde.sdeint(
            sde, y0, [0.0, 1.0], method=method, dt=0.3, seed=1, backend="cpu"
        ),
        initial_state(),
        fast_mode=True,
    )


def test_a_shared_matrix_is_a_layer_however_it_is_spelt():
    for name in ("einsum with weights", "shared matrix times columns"):
        assert "matmul(" in str(fastsde.explain(Custom(DRIFTS[name]), initial_state(), [0, 1]))


def test_a_difference_of_large_neighbours_keeps_its_digits():
    stored = 1000 + torch.randn(5, SIZE, SIZE) / 100

    def slope(s, t, y):
        i = (3 * t).long().clamp(0, 3)
        return (stored[i + 1] - stored[i]) / 0.003

    sde = Custom(slope, lambda s, t, y: 0 * y).float()
    assert_equals_torchsde(sde, initial_state(dtype=torch.float32), backend="cpu")


def test_a_denormal_guard_still_guards():
    sde = Custom(lambda s, t, y: torch.log(y.relu() + 1e-38) / 100).float()
    assert (
        fastsde.sdeint(sde, -torch.ones(SIZE, SIZE), [0, 1], method="euler", dt=0.5)
        .isfinite()
        .all()
    )


def test_a_parameter_that_is_only_compared_gets_no_gradient():
    sde = Custom(lambda s, t, y: y * (y > s.vector))
    fastsde.sdeint(sde, initial_state(), [0, 1], dt=0.5).sum().backward()
    assert sde.vector.grad is None


def test_large_intermediates_are_computed_in_chunks(monkeypatch):
    monkeypatch.setattr(fused, "_MAX_TABLE_NUMBERS", 200)

    def smoothed(s, t, y):
        return (torch.softmax(-50 * (s.knots - t) ** 2, 0)[:, None, None] * s.context).sum(0) - y

    assert_equals_torchsde(Custom(smoothed), backend="cpu")
