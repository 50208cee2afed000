"""Run by torchrun: checks the example's gradients against one process's, then runs the example."""

import copy

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import fastsde
from examples import distributed
from fastsde.jump import JumpDiffusion
from tests.support import assert_matches

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
for kind in (distributed.BuiltIn, distributed.Captured):
    torch.manual_seed(rank)
    shared = DistributedDataParallel(kind())
    alone = copy.deepcopy(shared.module)
    # Twice, since DDP finds a parameter that got no gradient only at the next step.
    for step in range(2):
        distributed.shard_loss(shared, step, rank, ranks).backward()
        (
            sum(distributed.shard_loss(alone, step, r, ranks) for r in range(ranks)) / ranks
        ).backward()
    for ours, expected in zip(shared.parameters(), alone.parameters(), strict=True):
        assert expected.grad.any()
        assert_matches(ours.grad, expected.grad)

torch.manual_seed(0)
sde = fastsde.GSDE(1, 500, control=False)
for solve in (
    lambda: fastsde.sdeint(sde, torch.ones(2, 500), [0, 1], method="euler", dt=0.5)[-1],
    lambda: JumpDiffusion(lambda t, h: -h, noise="additive", sigma=1.0)(torch.ones(2, 5, 100)),
):
    rows = solve().detach().flatten(1)
    noises = [torch.empty(500) for _ in range(ranks)]
    dist.all_gather(noises, rows[0] - rows[1])
    assert torch.stack(noises).corrcoef()[0, 1].abs() < 0.25
distributed.train_both(rank, ranks)
dist.destroy_process_group()
