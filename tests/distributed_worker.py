"""Run by torchrun: checks the example's gradients against one process's, then runs the example."""

import copy

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from examples import distributed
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
distributed.train_both(rank, ranks)
dist.destroy_process_group()
