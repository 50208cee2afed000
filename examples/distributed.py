"""Data-parallel training of a built-in model, and of one written as for torchsde.

    torchrun --nproc-per-node 2 examples/distributed.py

On several machines, run it on each with --nnodes and --rdzv-endpoint. Each rank draws its own noise
by default. Here `seed` is given, to make runs repeat, and so it must differ by rank.
"""

import torch
import torch.distributed as dist
import torchcde
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import fastsde

TIMES = torch.linspace(0, 1, 21)


class BuiltIn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.sde = fastsde.GSDE(2, 16)
        self.head = nn.Linear(16, 1)

    def forward(self, coeffs: Tensor, seed: int) -> Tensor:
        return self.head(self.sde(coeffs, TIMES, seed=seed)[:, -1])


class Captured(nn.Module):
    noise_type, sde_type = "diagonal", "ito"

    def __init__(self) -> None:
        super().__init__()
        self.drift = nn.Sequential(nn.Linear(16 + 2, 32), nn.Tanh(), nn.Linear(32, 16))
        self.sigma = nn.Parameter(torch.full((16,), 0.1))
        self.head = nn.Linear(16, 1)

    def f(self, t: Tensor, y: Tensor) -> Tensor:
        return self.drift(torch.cat([y, self.path.evaluate(t)], dim=1))

    def g(self, t: Tensor, y: Tensor) -> Tensor:
        return self.sigma.expand_as(y)

    def forward(self, coeffs: Tensor, seed: int) -> Tensor:
        self.path = torchcde.CubicSpline(coeffs, TIMES)
        y0 = coeffs.new_zeros(len(coeffs), 16)
        return self.head(fastsde.sdeint(self, y0, [0, 1], method="euler", dt=0.05, seed=seed)[-1])


def shard_loss(model: nn.Module, step: int, rank: int, ranks: int) -> Tensor:
    """Predict the mean of a random walk's first channel, on this rank's share of a batch."""
    walks = 0.3 * torch.randn(
        128, len(TIMES), 2, generator=torch.Generator().manual_seed(step)
    ).cumsum(1)
    mine = walks.chunk(ranks)[rank]
    coeffs = torchcde.hermite_cubic_coefficients_with_backward_differences(mine, TIMES)
    return nn.functional.mse_loss(model(coeffs, seed=step * ranks + rank), mine[..., :1].mean(1))


def train_both(rank: int, ranks: int) -> None:
    for kind in (BuiltIn, Captured):
        model = DistributedDataParallel(kind())
        optimiser = torch.optim.Adam(model.parameters(), 0.01)
        losses = []
        for step in range(100):
            optimiser.zero_grad()
            loss = shard_loss(model, step, rank, ranks)
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        if rank == 0:
            print(f"{kind.__name__}: loss {losses[0]:.3f} -> {losses[-1]:.3f}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train_both(dist.get_rank(), dist.get_world_size())
    dist.destroy_process_group()
