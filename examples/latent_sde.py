"""Fits a latent SDE (Li et al., 2020) to noisy oscillations, and draws new ones from its prior.

This is a torchsde program. Only the lines with `fastsde.patch()` know of fastsde.
"""

import argparse
import statistics
import time

import torch
import torchsde
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence

import fastsde

POINTS, BATCH, LATENT, CONTEXT, WIDTH = 65, 64, 4, 16, 32
DT = 2.0**-5
TIMES = torch.arange(POINTS) * 2 * DT
READING_ERROR = 0.1


def oscillations(count: int) -> Tensor:
    """Positions of a damped spring that is pushed at random: (time, count, 1)."""
    position, velocity = 1.5 + 0.2 * torch.randn(count, 1), torch.zeros(count, 1)
    positions = [position]
    for step in TIMES.diff():
        push = 1.2 * step.sqrt() * torch.randn(count, 1)
        velocity = velocity - (9 * position + 0.6 * velocity) * step + push
        position = position + velocity * step
        positions.append(position)
    return Normal(torch.stack(positions), READING_ERROR).sample()


def network(inputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, WIDTH),
        nn.SiLU(),
        nn.Linear(WIDTH, WIDTH),
        nn.SiLU(),
        nn.Linear(WIDTH, LATENT),
    )


class LatentSDE(nn.Module):
    """h is the prior's drift. The posterior's, f, also sees a summary of the readings to come."""

    noise_type, sde_type = "diagonal", "ito"

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.GRU(1, CONTEXT)
        self.posterior_start = nn.Linear(CONTEXT, 2 * LATENT)
        self.prior_start = nn.Parameter(torch.zeros(2 * LATENT))
        self.prior_drift, self.correction = network(LATENT), network(LATENT + CONTEXT)
        self.noise_gain = nn.Parameter(torch.zeros(LATENT))
        self.noise_bias = nn.Parameter(torch.zeros(LATENT))
        self.decoder = nn.Linear(LATENT, 1)

    def f(self, t: Tensor, z: Tensor) -> Tensor:
        ahead = self.context[torch.searchsorted(TIMES, t, right=True).clamp(max=POINTS - 1)]
        return self.h(t, z) + self.correction(torch.cat([z, ahead], 1))

    def h(self, t: Tensor, z: Tensor) -> Tensor:
        return self.prior_drift(z)

    def g(self, t: Tensor, z: Tensor) -> Tensor:
        return torch.sigmoid(self.noise_gain * z + self.noise_bias)

    def forward(self, readings: Tensor) -> tuple[Tensor, Tensor]:
        """Paths of the posterior, decoded, and their divergence from the prior."""
        self.context = self.encoder(readings.flip(0))[0].flip(0)
        start = normal(self.posterior_start(self.context[0]))
        z, log_ratio = torchsde.sdeint(
            self, start.rsample(), TIMES, method="euler", dt=DT, logqp=True
        )
        at_start = kl_divergence(start, normal(self.prior_start)).sum(1)
        return self.decoder(z), at_start + log_ratio.sum(0)

    def sample(self, count: int) -> Tensor:
        z0 = normal(self.prior_start).sample((count,))
        z = torchsde.sdeint(self, z0, TIMES, method="euler", dt=DT, names={"drift": "h"})
        return Normal(self.decoder(z), READING_ERROR).sample()


def normal(parameters: Tensor) -> Normal:
    mean, log_deviation = parameters.chunk(2, -1)
    return Normal(mean, log_deviation.exp())


def train(model: LatentSDE, data: Tensor, steps: int) -> float:
    """Returns the median seconds of a step."""
    optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    seconds = []
    for step in range(1, steps + 1):
        began = time.perf_counter()
        readings = data[:, torch.randint(data.shape[1], (BATCH,))]
        fitted, divergence = model(readings)
        likelihood = Normal(fitted, READING_ERROR).log_prob(readings).sum((0, 2))
        loss = (divergence - likelihood).mean()
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 100)
        optimiser.step()
        schedule.step()
        seconds.append(time.perf_counter() - began)
        if step % 200 == 0:
            print(f"step {step}: evidence lower bound {-loss.item():.1f}", flush=True)
    return statistics.median(seconds)


@torch.no_grad()
def draw(model: LatentSDE, readings: Tensor) -> Figure:
    figure = Figure(figsize=(9, 2.6), layout="constrained")
    data, prior, posterior = figure.subplots(1, 3, sharey=True)
    for axes, paths in ((data, readings), (prior, model.sample(readings.shape[1]))):
        axes.fill_between(TIMES, *paths[..., 0].quantile(torch.tensor([0.05, 0.95]), 1), alpha=0.2)
        axes.plot(TIMES, paths[:, :5, 0], "C0", linewidth=0.7)
    posterior.plot(TIMES, model(readings[:, [0] * 10])[0][..., 0], "C0", linewidth=0.5)
    posterior.plot(TIMES, readings[:, 0, 0], "k.", markersize=3)
    data.set(title="Held-out data", xlabel="t", ylabel="position")
    prior.set(title="Drawn from the prior", xlabel="t")
    posterior.set(title="The posterior of one series", xlabel="t")
    return figure


def main(steps: int, picture: str) -> None:
    torch.manual_seed(0)
    data, model = oscillations(2048), LatentSDE()
    with fastsde.patch():
        ours = train(model, data, steps)
        draw(model, oscillations(1024)).savefig(picture)
    theirs = train(LatentSDE(), data, min(steps, 20))
    print(f"A training step: fastsde {1000 * ours:.0f} ms, torchsde {1000 * theirs:.0f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--picture", default="latent-sde.png")
    main(**vars(parser.parse_args()))
