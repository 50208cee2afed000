"""Trains a GSDE classifier on BasicMotions, with half of the observations dropped.

The data are smartwatch recordings of four activities, from the UEA archive (Bagnall et al., 2018).
"""

import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
import torchsde
from sktime.datasets import load_basic_motions
from torch import Tensor, nn
from tqdm import trange

import fastsde

POINTS, WIDTH, EPOCHS = 100, 32, 200
# About [0, 1], where these models train best, in steps that float32 adds up exactly.
DT = 2.0**-7
TIMES = torch.arange(POINTS) * DT


def load() -> list[tuple[Tensor, Tensor]]:
    """Spline coefficients and labels, for training and for testing."""
    splits = [load_basic_motions(split, return_type="numpy3D") for split in ("train", "test")]
    series = [torch.tensor(x, dtype=torch.float32).transpose(1, 2) for x, _ in splits]
    series = [x.masked_fill(torch.rand(x.shape) < 0.5, torch.nan) for x in series]
    mean = series[0].nanmean((0, 1))
    scale = (series[0] - mean).square().nanmean((0, 1)).sqrt()
    classes = np.unique(splits[0][1])
    data = []
    for x, (_, labels) in zip(series, splits, strict=True):
        path = torch.cat([TIMES.expand(len(x), -1)[..., None], (x - mean) / scale], -1)
        coeffs = fastsde.hermite_cubic_coefficients_with_backward_differences(path, TIMES)
        data.append((coeffs, torch.tensor(classes.searchsorted(labels))))
    return data


class Classifier(nn.Module):
    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.sde = fastsde.GSDE(channels, WIDTH, num_layers=2)
        self.head = nn.Sequential(
            nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Dropout(0.1), nn.Linear(WIDTH, classes)
        )
        # z(0) ignores the first reading: a geometric SDE could only rescale its noise.
        nn.init.zeros_(self.sde.initial.weight).requires_grad_(False)
        nn.init.ones_(self.sde.initial.bias)

    def forward(self, coeffs: Tensor) -> Tensor:
        return self.head(self.sde(coeffs, TIMES)[:, -1])


def seconds_per_step(
    solve: Callable[..., Tensor], sde: fastsde.GSDE, coeffs: Tensor, rounds: int
) -> float:
    """An Euler solve and its backward pass, which both libraries can run."""
    sde.set_X(coeffs, TIMES)
    z0, ts = torch.ones(len(coeffs), WIDTH), TIMES[[0, -1]]
    seconds = []
    for _ in range(rounds):
        start = time.perf_counter()
        # Told the step size, torchsde's Brownian motion is at its fastest.
        bm = (
            torchsde.BrownianInterval(ts[0], ts[1], z0.shape, dt=DT)
            if solve is torchsde.sdeint
            else None
        )
        solve(sde, z0, ts, bm, "euler", DT)[-1].square().mean().backward()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def main(seed: int = 0) -> float:
    torch.manual_seed(seed)
    (coeffs, labels), (test_coeffs, test_labels) = load()
    model = Classifier(coeffs.shape[-1] // 4, int(labels.max()) + 1)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, EPOCHS)

    start = time.perf_counter()
    for _ in (progress := trange(EPOCHS, desc="Training", unit="epoch")):
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(model(coeffs), labels)
        loss.backward()
        optimiser.step()
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    print(f"Trained for {EPOCHS} epochs in {time.perf_counter() - start:.1f} s.")

    model.eval()
    with torch.no_grad():
        votes = torch.stack([model(test_coeffs).softmax(-1) for _ in range(10)]).mean(0)
    accuracy = (votes.argmax(-1) == test_labels).float().mean().item()
    print(f"Test accuracy, with half of the observations dropped: {accuracy:.3f}")

    ours = seconds_per_step(fastsde.sdeint, model.sde, coeffs, rounds=50)
    theirs = seconds_per_step(torchsde.sdeint, model.sde, coeffs, rounds=5)
    print(f"One training step: {1000 * ours:.1f} ms, against torchsde's {1000 * theirs:.0f} ms.")
    print(f"Speed-up over torchsde: {theirs / ours:.0f} times")
    return accuracy


if __name__ == "__main__":
    main()
