"""Functions, look-ups and attention in a user's drift: fused, and equal to torchsde's."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fastsde
from fastsde.program.composites import COMPOSITES
from fastsde.program.functions import ELEMENTWISE
from fastsde.solver import fused
from tests.sdes import SIZE, Custom, assert_equals_torchsde, initial_state, named
from tests.support import assert_matches, assert_same_solve, run_program


def cell(y, count):
    return (y.sigmoid() * count).long()


def rows(y):
    return torch.arange(len(y))


def local_volatility(s, t, y):
    """Bilinear in t and y."""
    i = torch.searchsorted(s.knots, t).clamp(1, 4)
    j = torch.bucketize(y, s.edges).clamp(1, 8)
    share = (y - s.edges[j - 1]) / (s.edges[j] - s.edges[j - 1])
    earlier, later = (
        torch.lerp(s.surface[k, j - 1], s.surface[k][j], share.clamp(0, 1)) for k in (i - 1, i)
    )
    return torch.lerp(earlier, later, (t - s.knots[i - 1]) * 4)


def attend(s, y, **options):
    q, k, v = s.tokens(y).view(-1, 3, 2, 3, 2).unbind(1)
    if options.get("enable_gqa"):
        k, v = k[:, :1], v[:, 1:]
    return F.scaled_dot_product_attention(q, k, v, **options).flatten(1)[:, 3:7]


def encode(s, y, layer):
    return layer(s.tokens(y)[:, :12].view(-1, 3, 4)).sum(1)


def in_place(y):
    x = 3 * y
    x %= 1.3
    x.floor_().atan_()
    return x * y


BLIND = torch.tensor([[True, False, True], [False] * 3, [True] * 3])
FUSED = {
    "rounding": lambda s, t, y: y * (y.floor() + y.ceil() - y.round() + y.trunc() + y.frac()),
    "decimals": lambda s, t, y: y * (y.round(decimals=1) + torch.round(30 * y, decimals=-1) / 30),
    "remainders": lambda s, t, y: (
        y % 0.7 + 2 % (y * y + 0.3).detach() + y.fmod(s.vector) + y % s.vector
    ),
    "quotients": lambda s, t, y: y * (y.detach() // 0.3 + y.div(0.7, rounding_mode="trunc")) / 9,
    "in place": lambda s, t, y: in_place(y),
    "angles": lambda s, t, y: y.arctan() + torch.atan2(y, s.vector) + (y.tanh() / 2).acos(),
    "areas": lambda s, t, y: y.asinh() + (y.sin() / 2).arctanh() + (2 + y * y).acosh(),
    "logit": lambda s, t, y: torch.logit(y, 0.1) + torch.special.logit(y.sigmoid()) / 9,
    "normal law": lambda s, t, y: torch.special.ndtr(y) + y.erfc(),
    "gamma": lambda s, t, y: (y.sin() + 2).lgamma() + torch.special.psi(2 + y * y),
    "logaddexp": lambda s, t, y: torch.logaddexp(y, s.vector * t) - torch.hypot(y, s.vector),
    "hard": lambda s, t, y: F.hardswish(3 * y) / 3 + F.hardsigmoid(3 * y).detach(),
    "shrinking": lambda s, t, y: F.softshrink(y, 0.3) - F.hardshrink(y) + F.threshold(y, 0.1, 0.2),
    "prod": lambda s, t, y: y.tanh()[:, :3].prod(1, True) + y.relu().tanh().prod(-1)[:, None] - y,
    "max": lambda s, t, y: y.max(1, keepdim=True).values - torch.min(y, dim=-1)[0][:, None] - y,
    "tied max": lambda s, t, y: (y.sign() + (y - y.detach())).max(1, True)[0] - y,
    "argmax": lambda s, t, y: s.matrix[y.argmax(1)] * y.gather(1, y.min(1, True).indices).sin(),
    "any": lambda s, t, y: y * (y > 0.5).any(1, True) - y * ((y < 1).all(-1, True) ^ (y > 0)),
    "group norm": lambda s, t, y: s.groups(s.tokens(y).view(-1, 4, 9)).sin().mean(2),
    "flat group norm": lambda s, t, y: F.group_norm(s.wide(F.pad(y, (0, 1))), 2)[:, 4:8],
    "local volatility": local_volatility,
    "right side": lambda s, t, y: s.surface[2][torch.searchsorted(s.edges[1:], y, side="right")],
    "on the edges": lambda s, t, y: (
        y * torch.bucketize(y.round(), s.edges, right=True)
        - y * torch.bucketize(y.round(), s.edges, out_int32=True)
    ),
    "moving edges": lambda s, t, y: y * torch.bucketize(y, s.edges + t) / 9,
    "own edges": lambda s, t, y: y * torch.searchsorted(s.context[0].exp().cumsum(1), y) / 9,
    "edges of y": lambda s, t, y: y * torch.searchsorted(y.abs().cumsum(1), y * y) / 9,
    "counting": lambda s, t, y: s.vector[(y[..., None] > s.edges[3:6]).sum(-1)],
    "periodic": lambda s, t, y: s.vector[(y * 3).floor().long() % 4] * y,
    "from the end": lambda s, t, y: s.surface[-1 - cell(y, 5), 2 * cell(-y, 4)],
    "slices": lambda s, t, y: s.surface[cell(y[:, 0], 5), 1::2] + s.matrix[:, cell(y[:, 1], 4)].T,
    "apart": lambda s, t, y: (
        s.cube[cell(y, 2), :, cell(y, 5)].sum(2) + s.cube[1, ..., None, cell(y, 5)].sum((0, 1))
    ),
    "own table": lambda s, t, y: s.context[0][rows(y)[:, None], cell(y, 4)],
    "own column": lambda s, t, y: y[rows(y), cell(y[:, 0], 4)][:, None].sin() - y,
    "gather": lambda s, t, y: s.context[1].gather(1, cell(y, 4)) + s.surface.gather(0, cell(y, 5)),
    "gather at t": lambda s, t, y: s.context[(3 * t).long()].gather(-1, cell(y, 4)),
    "along": lambda s, t, y: s.surface[:1].take_along_dim(cell(y, 9), 1) + s.cube.take(cell(y, 30)),
    "select": lambda s, t, y: s.matrix.index_select(0, cell(y[:, 0], 4)),
    "embedding": lambda s, t, y: F.embedding(cell(y[:, 0], 4), s.matrix, padding_idx=1),
    "one hot": lambda s, t, y: F.one_hot(y.argmin(1), 4).to(y.dtype) @ s.matrix,
    "regimes": lambda s, t, y: (s.regimes[cell(y[:, 0], 3)] @ y[..., None])[..., 0],
    "under vmap": lambda s, t, y: torch.vmap(lambda x: s.vector[cell(x, 4)] * x)(y),
    "attention": lambda s, t, y: attend(s, y),
    "causal": lambda s, t, y: attend(s, y, is_causal=True, scale=0.9),
    "masked": lambda s, t, y: attend(s, y, attn_mask=BLIND),
    "biased": lambda s, t, y: attend(s, y, attn_mask=s.matrix[:3, :3] * t),
    "grouped": lambda s, t, y: attend(s, y, enable_gqa=True),
    "transformer": lambda s, t, y: encode(s, y, s.encoder),
    "attention's weights": lambda s, t, y: encode(
        s,
        y,
        lambda x: s.encoder.self_attn(x, x.sin(), x, attn_mask=BLIND.T.roll(1, 0).tril(-1))[1] @ x,
    ),
}
REFUSED = {
    "other rows": lambda s, t, y: y[cell(y[:, 0], 4)],
    "rows reversed": lambda s, t, y: y[rows(y).flip(0), cell(y[:, 0], 4)][:, None] - y,
    "columns of other rows": lambda s, t, y: y[:, cell(y[:, 0], 4)],
    "gather of rows": lambda s, t, y: y.gather(0, cell(y, 4)),
    "search among rows": lambda s, t, y: y * torch.bucketize(y, y[:, 0].abs().cumsum(0)),
    "max of rows": lambda s, t, y: y - y.max(0).values,
    "argmax of all": lambda s, t, y: y * y.argmax(),
    "product of rows": lambda s, t, y: y - y.tanh().prod(0),
    "bits": lambda s, t, y: y * (cell(y, 8) & 2),
    "mask": lambda s, t, y: y * s.matrix[y > 0].sum(),
    "attention among rows": lambda s, t, y: F.scaled_dot_product_attention(*[y[None]] * 3)[0],
}


def with_tables(drift, batch=SIZE, **options):
    sde = Custom(drift, batch=batch, **options)
    sde.edges = torch.linspace(-2, 2, 9).double()
    sde.surface, sde.cube, sde.regimes = (
        nn.Parameter(torch.randn(shape) / 2) for shape in ((5, 9), (2, 3, 5), (3, SIZE, SIZE))
    )
    sde.tokens, sde.groups = nn.Linear(SIZE, 36), nn.GroupNorm(2, 4)
    sde.encoder = nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0, batch_first=True)
    nn.init.normal_(sde.groups.weight)
    return sde.double()


@pytest.mark.parametrize("batch", [1, SIZE, 7])
@pytest.mark.parametrize("drift", named(FUSED))
def test_fused(drift, batch):
    assert_equals_torchsde(with_tables(drift, batch), initial_state(batch), backend="cpu")


@pytest.mark.parametrize("drift", named(REFUSED))
def test_what_a_kernel_would_get_wrong_is_refused(drift):
    assert assert_equals_torchsde(with_tables(drift))


def test_a_table_on_every_backend_and_under_milstein(target):
    sde = with_tables(FUSED["periodic"], diffusion=local_volatility).to(target.device)
    sde.edges = sde.edges.to(target.device)
    y0 = initial_state(device=target.device)
    assert_equals_torchsde(sde, y0, backend=target.backend, method="milstein")


def test_another_table_is_read_whatever_its_length():
    sde = with_tables(lambda s, t, y: y * s.edges[torch.bucketize(y, s.edges[1:])])
    for length in (2, 9, 30, 9):
        sde.edges = torch.randn(length).double().sort().values.requires_grad_()
        assert_equals_torchsde(sde, inputs=[sde.edges], backend="cpu")


def test_an_index_out_of_range_gives_nan_in_its_row():
    sde = with_tables(
        lambda s, t, y: 0 * s.surface[0, y.long()] + 1, diffusion=lambda s, t, y: 0 * y
    )
    y0 = torch.tensor([[0.0] * 4, [6.0] * 4]).double()
    solve = lambda y: fastsde.sdeint(sde, y, [0, 4], None, "euler", 1, backend="cpu")  # noqa: E731
    solve(0 * y0)  # The first solve's own calls of f would raise.
    assert solve(y0)[-1].isnan().all(1).tolist() == [False, True]


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("hardswish", F.hardswish),
        ("hardsigmoid", F.hardsigmoid),
        ("hardshrink", F.hardshrink),
        ("softshrink", F.softshrink),
        ("frac", torch.frac),
        ("logit", torch.logit),
    ],
)
def test_kinks(name, function):
    y0 = torch.tensor([[-3, -0.5, 0, 0.5, 1, 3, 1.5, -4, 4, math.inf]]).requires_grad_()
    assert_same_solve(
        lambda: run_program("cpu", lambda tracer, y: ELEMENTWISE[name](y), [y0])[1],
        lambda: function(y0),
        [y0],
    )


@pytest.mark.parametrize("name", COMPOSITES)
def test_a_composite_is_fused_under_pytorchs_name(name):
    function = getattr(torch, name, None) or getattr(torch.special, name)
    arity = COMPOSITES[name].definition.__code__.co_argcount

    def drift(s, t, y):
        return function(*[y.sigmoid(), y.exp()][:arity]).nan_to_num(0)

    with torch.no_grad():
        y0, sde = initial_state(), Custom(drift, lambda s, t, y: torch.zeros_like(y))
        step = fastsde.sdeint(sde, y0, [0, 1], None, "euler", 1, backend="cpu")[1] - y0
        assert_matches(step, drift(sde, 0, y0))


ROW_PRODUCTS = {
    "columns": lambda w, y: torch.einsum("bji,bj->bi", w, y),
    "rows": lambda w, y: (w @ y[..., None])[..., 0],
    "by hand": lambda w, y: (w * y[:, None]).sum(-1),
    "by hand, kept": lambda w, y: (y[..., None] * w).sum(1, keepdim=True)[:, 0],
    "transposed": lambda w, y: torch.bmm(y[:, None], w.mT)[:, 0],
    "two trials": lambda w, y: (y.view(len(y), 2, 12) @ w[:, :12]).view(len(y), 2, 24).sum(1),
    "low rank": lambda w, y: torch.einsum("bir,bjr,bj->bi", w[..., :12], w[..., 12:], y),
}


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("product", named(ROW_PRODUCTS))
def test_a_matrix_for_each_row_is_read_in_place(product, backend):
    sde, y0 = Custom(lambda s, t, y: product(s.own, y.tanh())), initial_state(5, 24)
    sde.own = nn.Parameter(torch.randn(5, 24, 24).double() / 5)
    assert "row_matmul" in str(fastsde.explain(sde, y0, [0, 1], method="euler", dt=0.5))
    assert_equals_torchsde(sde, y0, backend=backend)


SUMS = {
    "shared matrix": lambda w, y: (w[0] * y[:, None]).sum(2),
    "one matrix for all": lambda w, y: (w[:1] * y[..., None]).sum(1),
    "over the other axis": lambda w, y: (w * y[:, None]).sum(1),
    "over both": lambda w, y: (w * y[:, None]).sum((1, 2))[:, None].sin() - y,
    "many trials": lambda w, y: (y.view(len(y), 12, 2) @ w[0, :2, :3] @ w[1, :3, :2]).flatten(1),
}


@pytest.mark.parametrize("product", named(SUMS))
@pytest.mark.parametrize("batch", [5, 24])
def test_sums_of_products(product, batch):
    sde, y0 = Custom(lambda s, t, y: product(s.own, y.tanh())), initial_state(batch, 24)
    sde.own = nn.Parameter(torch.randn(batch, 24, 24).double() / 5)
    assert_equals_torchsde(sde, y0, backend="cpu")


def test_a_step_too_large_to_keep_is_left_unfused():
    sde = Custom(lambda s, t, y: (y.view(len(y), -1, SIZE) @ s.matrix).flatten(1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fused, "_MAX_PROGRAM_BYTES", 50_000)
        small, large = (
            fastsde.explain(sde, initial_state(3, width), [0, 1], method="euler", dt=0.25)
            for width in (8, 256)
        )
    assert small.fused
    assert "would not pay" in str(large)
