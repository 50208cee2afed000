"""Random draws inside f and g: their laws, and that backward and a second solve see the same."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions
from torch.nn import functional as F

import fastsde
from fastsde.program.draws import DRAWS
from fastsde.program.rows import Rows
from tests.sdes import Custom, initial_state, named
from tests.support import assert_same_solve, brownian, run_program

ROWS = 5000
# Name -> a drift that draws, and the law of its draws where y is 0.25.
LAWS = {
    "rand_like": (lambda y: torch.rand_like(y), stats.uniform()),
    "randn_like": (lambda y: torch.randn_like(y), stats.norm()),
    "rand": (lambda y: torch.rand(len(y), 4).to(y), stats.uniform()),
    "randn": (lambda y: torch.randn((4, len(y)), dtype=y.dtype, device=y.device).T, stats.norm()),
    "normal": (lambda y: torch.normal(y, 2 * y), stats.norm(0.25, 0.5)),
    "normal of a size": (lambda y: torch.normal(1.0, 0.3, y.shape).to(y), stats.norm(1, 0.3)),
    "normal_": (lambda y: torch.empty_like(y).normal_(std=3), stats.norm(0, 3)),
    "uniform_": (lambda y: y.clone().uniform_(-1, 2), stats.uniform(-1, 3)),
    "exponential_": (lambda y: y.new_empty(y.shape).exponential_(2), stats.expon(0, 0.5)),
    "log_normal_": (lambda y: torch.empty_like(y).log_normal_(0, 0.4), stats.lognorm(0.4)),
    "bernoulli": (lambda y: torch.bernoulli(y), stats.bernoulli(0.25)),
    "bernoulli of p": (lambda y: y.bernoulli(0.6), stats.bernoulli(0.6)),
    "bernoulli_": (lambda y: torch.zeros_like(y).bernoulli_(y), stats.bernoulli(0.25)),
    "randint": (lambda y: torch.randint(-1, 4, y.shape).to(y), stats.randint(-1, 4)),
    "randint_like": (lambda y: torch.randint_like(y, 3), stats.randint(0, 3)),
    "rare poisson": (lambda y: torch.poisson(torch.full_like(y, 0.03)), stats.poisson(0.03)),
    "poisson": (lambda y: torch.poisson(40 * y), stats.poisson(10)),
    "frequent poisson": (lambda y: torch.poisson(4000 * y), stats.poisson(1000)),
    "distribution": (
        lambda y: distributions.Normal(y, 2.0, validate_args=False).rsample(),
        stats.norm(0.25, 2),
    ),
}


def no_noise(s, t, y):
    return torch.zeros_like(y)


def solve(sde, y0, steps=2, backend="cpu", method="euler", **options):
    ts = torch.arange(steps + 1, dtype=y0.dtype)
    return fastsde.sdeint(sde, y0, ts, method=method, dt=1, backend=backend, **options)


@pytest.mark.parametrize("case", named(LAWS))
def test_the_law_holds_and_every_draw_is_new(case):
    draw, law = case
    sde = Custom(lambda s, t, y: draw(0 * y + 0.25), no_noise)
    draws = solve(sde, torch.zeros(ROWS, 4).double()).diff(dim=0).numpy().round(9)
    points = law.ppf(np.linspace(0.02, 0.98, 25))
    found = (draws.ravel() <= points[:, None]).mean(1)
    assert np.abs(found - law.cdf(points)).max() < 2 / np.sqrt(draws.size)
    columns = np.concatenate([*draws, draws[0][::-1]], 1)
    assert np.abs(np.corrcoef(columns.T) - np.eye(12)).max() < 4.5 / np.sqrt(ROWS)


@pytest.mark.parametrize("rate", [1e-6, 0.1, 3.0, 63.9, 64.0, 500.0, 1e5])
def test_a_poisson_draw_is_the_quantile_of_its_normal(target, dtype, rate):
    """A draw on either side of where each count gives way to the next."""
    law = stats.poisson(rate)
    counts = np.unique(law.ppf(np.linspace(1e-3, 1 - 1e-3, 40)))
    beyond = law.sf(counts)
    slack = (1e-6 if dtype == torch.float64 else 2e-6) * min(rate, 1)
    normals = torch.tensor(stats.norm.isf([beyond + slack, beyond - slack])).to(
        target.device, dtype
    )

    def step(tracer, w):
        given = Rows(w * 0 + rate, (2, w.width), 0)
        return DRAWS["poisson"](lambda op: Rows(w, given.shape, 0), given).symbol

    found = run_program(target.backend, step, [normals])[1].cpu().numpy()
    np.testing.assert_array_equal(found, [counts, counts + 1])


def merton(s, t, y):
    jumps = torch.poisson(s.vector.exp().expand_as(y)) * torch.randn_like(y)
    return 0.1 * (s.layer(y) + y.sin() * jumps * torch.bernoulli(y.sigmoid()))


def test_backward_draws_the_same_on_every_backend(target, memory):
    sde = Custom(merton, lambda s, t, y: 0.1 * y * torch.rand_like(y)).to(target.device)
    y0 = initial_state(device=target.device)
    assert_same_solve(
        lambda: solve(sde, y0, 4, target.backend, seed=1),
        lambda: solve(sde, y0, 4, "torch", seed=1),
        [y0, *sde.parameters()],
    )


@pytest.mark.parametrize("has_bm", [False, True])
@pytest.mark.parametrize("drift", [merton, lambda s, t, y: torch.randn_like(y)])
def test_torchs_seed_repeats_the_draws_and_nothing_else_does(drift, has_bm):
    sde, y0 = Custom(drift, no_noise), initial_state()
    bm = brownian(y0, t1=2.0) if has_bm else None
    torch.manual_seed(3)
    first, second = solve(sde, y0, bm=bm), solve(sde, y0, bm=bm)
    torch.manual_seed(3)
    assert torch.equal(solve(sde, y0, bm=bm), first)
    assert not torch.equal(first, second)


def test_each_call_in_a_step_draws_anew():
    sde = Custom(lambda s, t, y: torch.randn_like(y), no_noise)
    sde.sde_type = "stratonovich"
    mean_of_two = solve(sde, torch.zeros(ROWS, 4).double(), 1, method="heun")[1]
    assert mean_of_two.var().item() == pytest.approx(0.5, abs=0.03)


def test_attention_drops_weights():
    def drift(s, t, y):
        x = 0 * y.view(-1, 4, 1)
        return F.scaled_dot_product_attention(x, x, x + 1, dropout_p=0.5).flatten(1)

    kept = solve(Custom(drift, no_noise), torch.zeros(ROWS, 4).double()).diff(dim=0) * 2
    assert (kept.mean().item(), kept.var().item()) == pytest.approx((2, 1), abs=0.05)


GENERATOR = torch.Generator()
STEPPED = {
    "shared by rows": lambda s, t, y: y * torch.randn(1, 1),
    "as long as the batch": lambda s, t, y: y * torch.randn(4),
    "own generator": lambda s, t, y: y * torch.randn(4, 4, generator=GENERATOR),
    "into a buffer": lambda s, t, y: y * torch.randn(4, 4, out=s.buffer),
    "over a buffer": lambda s, t, y: y * s.buffer.normal_(),
    "initialiser": lambda s, t, y: y * torch.nn.init.normal_(torch.empty_like(y)),
    "under vmap": lambda s, t, y: torch.vmap(lambda x: x * torch.randn(4), randomness="same")(y),
    "many integers": lambda s, t, y: torch.randint_like(y, 10**6),
}


@pytest.mark.parametrize("drift", named(STEPPED))
def test_draws_that_a_kernel_cannot_make_are_refused(drift):
    sde = Custom(drift)
    sde.buffer = torch.zeros(4, 4)
    with pytest.raises(fastsde.NotFusableError):
        solve(sde, initial_state())
