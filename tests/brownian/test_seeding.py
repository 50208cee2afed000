"""Which runs share their noise: a checkpoint's two do, and vmap's members and ranks do not."""

import functools

import numpy as np
import pytest
import torch
import torchsde
from torch.utils.checkpoint import checkpoint

import fastsde
from fastsde.jump import JumpDiffusion
from tests.brownian.test_objects import Growth
from tests.support import assert_matches

Y0 = torch.ones(3, 2, dtype=torch.float64)
MOTIONS = {
    "ours": lambda: fastsde.brownian_interval_like(Y0),
    "tol": lambda: fastsde.brownian_interval_like(Y0, tol=1e-3),
    "tree": lambda: fastsde.BrownianTree(0.0, 0 * Y0),
    "path": lambda: fastsde.BrownianPath(0.0, 0 * Y0),
    "torchsde": lambda: torchsde.BrownianInterval(size=Y0.shape, dtype=Y0.dtype),
}


class HomeMadeCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, y):
        ctx.function, ctx.y = function, y
        return function(y)

    @staticmethod
    def backward(ctx, cotangent):
        with torch.enable_grad():
            ctx.function(y := ctx.y.detach().requires_grad_()).backward(cotangent)
        return None, y.grad


usual, reentrant = (functools.partial(checkpoint, use_reentrant=flag) for flag in (False, True))
CHECKPOINTS = {
    "usual": usual,
    "reentrant": reentrant,
    "home-made": HomeMadeCheckpoint.apply,
    "nested": lambda function, y: usual(lambda x: usual(function, x).sin().asin(), y),
    "mixed": lambda function, y: reentrant(lambda x: usual(function, x), y),
}


@pytest.mark.parametrize("make", MOTIONS.values(), ids=MOTIONS)
@pytest.mark.parametrize("run", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_a_checkpoint_changes_neither_the_path_nor_its_gradients(run, make):
    def block(y):
        for _ in range(2):
            y = fastsde.sdeint(sde, y, [0, 1], make(), "euler", 0.25)[-1].tanh()
        return y

    results = []
    for call in (lambda function, y: function(y), run):
        np.random.seed(0)
        sde, y0 = Growth(), Y0.clone().requires_grad_()
        y = call(block, call(block, y0))
        for _ in range(2):
            y.square().sum().backward(retain_graph=True)
        results.append([y, y0.grad, sde.rate.grad])
    for actual, expected in zip(*results, strict=True):
        assert_matches(actual, expected)


def solved(y, **options):
    return fastsde.sdeint(Growth(), y, [0, 1], method="euler", dt=0.5, backend="torch", **options)


def count_distinct(members):
    return len(members.flatten(1).unique(dim=0))


@pytest.mark.parametrize(
    "solve",
    [
        lambda y: solved(y, seed=3),
        torch.func.grad(lambda y: solved(y, seed=3).sum()),
        JumpDiffusion(lambda t, h: -h, 0.5, "additive", 1.0, backend="torch", seed=3),
    ],
    ids=["sdeint", "gradient", "jump"],
)
def test_a_seed_follows_vmaps_randomness(solve):
    members = Y0.expand(5, -1, -1)
    different = torch.vmap(solve, randomness="different")
    assert count_distinct(result := different(members)) == 5
    assert torch.equal(torch.vmap(solve, randomness="different", chunk_size=2)(members), result)
    for randomness, count in (("different", 15), ("same", 5)):
        nested = torch.vmap(different, randomness=randomness)(members.expand(3, -1, -1, -1))
        assert count_distinct(nested.flatten(0, 1)) == count
    for randomness in ("same", "error"):
        assert_matches(torch.vmap(solve, randomness=randomness)(members)[3], solve(Y0))


@pytest.mark.parametrize(("randomness", "count"), [("different", 4), ("same", 1)])
def test_a_brownian_motion_made_under_vmap_follows_its_randomness(randomness, count):
    solve = torch.vmap(lambda y: solved(y, bm=MOTIONS["ours"]()), randomness=randomness)
    assert count_distinct(solve(Y0.expand(4, -1, -1))) == count


def test_a_checkpoint_whose_first_run_was_not_seen_is_an_error():
    class Checkpoint(torch.autograd.Function):
        @staticmethod
        def forward(x):
            return x.clone()

        @staticmethod
        def setup_context(ctx, inputs, output):
            pass

        @staticmethod
        def backward(ctx, cotangent):
            return cotangent * fastsde.BrownianInterval(0.0, 1.0, (1, 1))(0.0, 1.0)

    with pytest.raises(RuntimeError, match="Make it outside the checkpoint"):
        Checkpoint.apply(torch.ones(1, 1, requires_grad=True)).sum().backward()
