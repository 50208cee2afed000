"""The fused jump-diffusion update against PyTorch's, and whole networks against their depth.

pytest-benchmark prints these rows. To have them as ratios:

    pytest bench/test_jump.py --benchmark-only --full --benchmark-json build/jump.json
    python -m bench.test_jump build/jump.json
"""

import functools
import itertools
import json
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from bench.tables import Results, figure, markdown
from fastsde.brownian.seeding import random_seed
from fastsde.jump import ImageClassifier, JumpDiffusion
from fastsde.jump.step import JumpSettings
from fastsde.jump.update import update

TURNS = range(3)
SHAPE = (128, 64, 16, 16)
DT, SIGMA, RATE, SCALE = 0.1, 0.5, 1.0, 0.5
UPDATES = {
    "multiplicative noise, signed jumps": ("multiplicative", "signed"),
    "the same, channels last": ("multiplicative", "signed"),
    "additive noise": ("additive", None),
    "multiplicative noise": ("multiplicative", None),
    "dropout noise": ("dropout", None),
    "signed jumps": (None, "signed"),
    "dropout jumps": (None, "dropout"),
    "random depth": (None, "depth"),
}
# Compiling takes a quarter of a minute for each update.
UPDATE_RUNS = [
    (name, turn, contender)
    for name, turn, contender in itertools.product(UPDATES, TURNS, ("fastsde", "loop", "compiled"))
    if contender != "compiled" or name in ("multiplicative noise, signed jumps", "additive noise")
]
NOISY = {"noise": "multiplicative", "sigma": SIGMA, "jump_rate": RATE, "jump_scale": SCALE}


def in_pytorch(h, f, noise, jump, dt=DT):
    """The fewest passes: one draw for S and N, and factors built in place, out of autograd."""
    p, spread = RATE * dt, SIGMA * dt**0.5

    def fresh():
        """Flat, since normal_ is several times slower on memory that is not in row-major order."""
        return h.new_empty(h.numel())

    def shaped(flat):
        return flat.as_strided(h.shape, h.stride())

    if noise == "additive":
        return torch.add(h, f, alpha=dt).add_(shaped(fresh().normal_()), alpha=spread)
    if noise == "dropout":
        return torch.addcmul(h, f, shaped(fresh().normal_(dt, spread)))
    if jump == "dropout":
        return torch.addcmul(h, f, shaped(fresh().uniform_().ge_(p).mul_(dt / (1 - p))))
    if jump == "depth":
        return torch.addcmul(h, f, torch.rand(len(h), 1, 1, 1).ge_(p).mul_(dt / (1 - p)))
    if jump:
        # Beyond +-1 with probability p, so truncation leaves S N.
        signs = fresh().uniform_(-1 / (1 - p), 1 / (1 - p)).trunc_()
    if not noise:
        factor = signs.mul_(SCALE).add_(1)
    else:
        factor = fresh().normal_(1, spread)
        factor = factor.add_(signs, alpha=SCALE) if jump else factor
    return (h * shaped(factor)).add_(f, alpha=dt)


def for_the_compiler(h, f, noise, jump):
    """As one expression, which torch.compile fuses."""
    p = RATE * DT
    drift, rest = f, h
    if noise:
        g = {"additive": 1, "multiplicative": h, "dropout": f}[noise]
        rest = rest + SIGMA * DT**0.5 * g * torch.randn_like(h)
    if jump:
        uniform = torch.rand(len(h), 1, 1, 1) if jump == "depth" else torch.rand_like(h)
    if jump == "signed":
        rest = rest + SCALE * h * (uniform < p) * torch.where(uniform < p / 2, -1, 1)
    elif jump:
        drift = f * (uniform >= p) / (1 - p)
    return rest + drift * DT


def fused(h, f, noise, jump):
    settings = JumpSettings(DT, noise, SIGMA, jump, RATE, SCALE).checked()
    return update(settings, "cpu", h, f, random_seed(h.device), 0)


@pytest.mark.parametrize(("name", "turn", "contender"), UPDATE_RUNS)
def test_update(measure, name, turn, contender):
    layout = torch.channels_last if "channels last" in name else torch.contiguous_format
    h, f, cotangent = (torch.randn(SHAPE).contiguous(memory_format=layout) for _ in range(3))
    inputs = h.requires_grad_(), f.requires_grad_()
    if contender == "compiled":
        # With its own random numbers, it is two to three times slower.
        step = torch.compile(for_the_compiler, options={"fallback_random": True})
    else:
        step = fused if contender == "fastsde" else in_pytorch

    def work():
        torch.autograd.grad(step(*inputs, *UPDATES[name]), inputs, cotangent)

    measure(work, "jump update", name, contender, seconds=0.3)


@functools.cache
def network_pass(mode, steps, column):
    options = NOISY if column == "noisy" else {}
    model = ImageClassifier.preset("cifar10", dt=1 / steps, **options)
    images = torch.randn(16, 3, 32, 32)

    def work():
        with torch.set_grad_enabled(mode == "training"):
            loss = model(images).square().mean()
        if mode == "training":
            torch.autograd.grad(loss, list(model.parameters()))

    return work


# They differ by less than the machine drifts, so all alternate call by call.
@pytest.mark.parametrize("column", ["noise-free", "noisy"])
@pytest.mark.parametrize("steps", [5, 10, 20, 40])
@pytest.mark.parametrize("turn", range(9))
@pytest.mark.parametrize("mode", ["forward", "training"])
def test_depth(measure, mode, steps, turn, column):
    work = network_pass(mode, steps, column)
    measure(work, f"jump depth, {mode}", str(steps), column, seconds=0, rounds=1)


@pytest.mark.parametrize("contender", ["fastsde", "loop"])
@pytest.mark.parametrize("turn", TURNS)
@pytest.mark.parametrize(("batch", "width", "steps"), [(32, 32, 10), (32, 32, 100), (1024, 64, 10)])
def test_mlp_drift(measure, batch, width, steps, turn, contender):
    layers = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))
    block = JumpDiffusion(lambda t, h: layers(h), 1 / steps, **NOISY)
    start = torch.randn(batch, width)

    def loop(h):
        for _ in range(steps):
            h = in_pytorch(h, layers(h), "multiplicative", "signed", 1 / steps)
        return h

    def work():
        final = (block if contender == "fastsde" else loop)(start)
        torch.autograd.grad(final.square().mean(), list(layers.parameters()))

    measure(work, "jump mlp", f"{batch} x {width}, {steps} steps", contender, seconds=0.3)


def report(path):
    runs = json.loads(path.read_text())["benchmarks"]
    results = Results({"median": run["stats"]["median"], **run["extra_info"]} for run in runs)
    for table in ("jump update", "jump mlp"):
        print(results._ratios(table), end="\n\n")
    for mode in ("forward", "training"):
        rows = []
        for steps, row in results.rows(f"jump depth, {mode}", "noisy").items():
            plain, noisy = (1000 * row[column]["median"] for column in ("noise-free", "noisy"))
            rows.append([steps, figure(plain), figure(noisy), figure(noisy / plain)])
        header = [f"Steps, {mode}", "Noise-free, ms", "With noise and jumps, ms", "Ratio"]
        print(markdown(header, rows), end="\n\n")


if __name__ == "__main__":
    report(Path(sys.argv[1]))
