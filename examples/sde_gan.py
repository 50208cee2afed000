"""Trains an SDE-GAN (Kidger et al., 2021) on paths of a particle that falls into one of two wells.

This is a torchsde and torchcde program. Only the lines with `fastsde.patch()` know of fastsde.
"""

import argparse
import statistics
import time

import torch
import torchcde
import torchsde
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import fastsde

POINTS, BATCH, STATE, NOISE, WIDTH = 33, 128, 8, 2, 32
DT = 2.0**-4
TIMES = torch.arange(POINTS) * DT


def double_well(count: int) -> Tensor:
    """Paths of dx = 3 (x - x^3) dt + 0.5 dW from near 0: (count, time, 1)."""
    positions = [0.1 * torch.randn(count, 1)]
    for _ in TIMES[1:]:
        x = positions[-1]
        positions.append(x + 3 * (x - x**3) * DT + 0.5 * DT**0.5 * torch.randn_like(x))
    return torch.stack(positions, 1)


def field(outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(STATE, WIDTH), nn.SiLU(), nn.Linear(WIDTH, outputs), nn.Tanh())


class Generator(nn.Module):
    noise_type, sde_type = "general", "stratonovich"

    def __init__(self) -> None:
        super().__init__()
        self.start, self.readout = nn.Linear(NOISE, STATE), nn.Linear(STATE, 1)
        self.drift, self.diffusion = field(STATE), field(STATE * NOISE)

    def f(self, t: Tensor, y: Tensor) -> Tensor:
        return 2 * self.drift(y)

    def g(self, t: Tensor, y: Tensor) -> Tensor:
        return self.diffusion(y).view(-1, STATE, NOISE)

    def forward(self, count: int) -> Tensor:
        y0 = self.start(torch.randn(count, NOISE))
        ys = torchsde.sdeint(self, y0, TIMES, method="reversible_heun", dt=DT)
        return self.readout(ys).transpose(0, 1)


class Discriminator(nn.Module):
    """A neural CDE that is driven by time and the path. A high score means real."""

    def __init__(self) -> None:
        super().__init__()
        self.start, self.readout = nn.Linear(2, STATE), nn.Linear(STATE, 1)
        self.response = field(STATE * 2)

    def vector_field(self, t: Tensor, h: Tensor) -> Tensor:
        return self.response(h).view(-1, STATE, 2)

    def forward(self, paths: Tensor) -> Tensor:
        timed = torch.cat([TIMES[:, None].expand_as(paths), paths], 2)
        control = torchcde.LinearInterpolation(timed, TIMES)
        options = {"adjoint": False, "backend": "torchsde", "method": "reversible_heun", "dt": DT}
        h0 = self.start(timed[:, 0])
        h = torchcde.cdeint(control, self.vector_field, h0, control.interval, **options)
        return self.readout(h[:, -1])


def train(data: Tensor, steps: int) -> tuple[nn.Module, float]:
    """Returns the generator, averaged over its last steps, and the median seconds of a step."""
    generator, discriminator = Generator(), Discriminator()
    average = AveragedModel(generator, multi_avg_fn=get_ema_multi_avg_fn(0.995))
    generating = torch.optim.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.99))
    judging = torch.optim.Adam(discriminator.parameters(), lr=5e-3, betas=(0.5, 0.99))
    seconds = []
    for step in range(1, steps + 1):
        began = time.perf_counter()
        real, fake = data[torch.randint(len(data), (BATCH,))], generator(BATCH)
        real_score, fake_score = discriminator(torch.cat([real, fake.detach()])).chunk(2)
        loss = softplus(-real_score).mean() + softplus(fake_score).mean()
        judging.zero_grad()
        loss.backward()
        judging.step()

        generating.zero_grad()
        softplus(-discriminator(fake)).mean().backward()
        generating.step()
        average.update_parameters(generator)
        seconds.append(time.perf_counter() - began)
        if step % 200 == 0:
            with torch.no_grad():
                gap = distance(data, average(len(data)))
            print(f"step {step}: distance to the data {gap:.3f}", flush=True)
    return average, statistics.median(seconds)


def distance(real: Tensor, fake: Tensor) -> float:
    """The Wasserstein distance between the positions at one time, averaged over times."""
    return (real.sort(0).values - fake.sort(0).values).abs().mean().item()


@torch.no_grad()
def draw(generator: nn.Module, real: Tensor) -> Figure:
    figure = Figure(figsize=(9, 2.6), layout="constrained")
    *panels, ends = figure.subplots(1, 3, sharey=True)
    samples = {"Held-out data": real, "Generated": generator(len(real))}
    for axes, colour, (name, paths) in zip(panels, ("C0", "C1"), samples.items(), strict=True):
        axes.plot(TIMES, paths[:20, :, 0].T, colour, linewidth=0.7)
        axes.set(title=name, xlabel="t")
        ends.hist(paths[:, -1, 0], 50, density=True, orientation="horizontal", histtype="step")
    panels[0].set(ylabel="position")
    ends.set(title="Where the paths end", xlabel="density")
    return figure


def main(steps: int, picture: str) -> None:
    torch.manual_seed(0)
    data = double_well(4096)
    with fastsde.patch():
        generator, ours = train(data, steps)
        draw(generator, double_well(4096)).savefig(picture)
    _, theirs = train(data, min(steps, 20))
    print(f"A training step: fastsde {1000 * ours:.0f} ms, torchsde {1000 * theirs:.0f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1400)
    parser.add_argument("--picture", default="sde-gan.png")
    main(**vars(parser.parse_args()))
