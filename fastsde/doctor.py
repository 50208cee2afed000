"""`fastsde doctor`: what is installed, and whether each backend is right on this machine."""

import importlib.metadata
import platform

import torch
import torchcde
from torch import Tensor

from fastsde.backends import registry
from fastsde.errors import KernelUnavailableError
from fastsde.jump import JumpDiffusion
from fastsde.models import GSDE

# The numerical contract: the largest error, relative to the largest entry.
TOLERANCE = {torch.float32: 2e-4, torch.float64: 1e-9}

_PACKAGES = ("fastsde", "torch", "triton", "torchsde", "torchcde", "numpy")


def run() -> int:
    """Prints the report. Returns 1 if a backend is wrong or fails, or if none can run."""
    for name, value in describe_machine().items():
        print(f"{name:<16} {value}")
    print("\nLargest error in values and gradients, relative to the torch backend:")
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    outcomes = []
    for backend in registry.FUSED:
        for device in [torch.device("cpu")] if backend == "cpu" or not gpus else gpus:
            outcome, detail = check(backend, device)
            print(f"{f'{backend} on {device}':<16} {outcome}: {detail}", flush=True)
            outcomes.append(outcome)
    return int("FAILED" in outcomes or "ok" not in outcomes)


def describe_machine() -> dict[str, str]:
    facts = {"python": f"{platform.python_version()} on {platform.system()} {platform.machine()}"}
    for package in _PACKAGES:
        try:
            facts[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            facts[package] = "not installed"
    facts["instruction set"] = _instruction_set()
    facts["threads"] = str(torch.get_num_threads())
    facts["backends found"] = ", ".join([*filter(registry.is_installed, registry.FUSED), "torch"])
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        facts[f"cuda:{index}"] = f"{card.name}, sm_{card.major}{card.minor}"
    if not torch.cuda.device_count():
        facts["gpu"] = "none found" if torch.version.cuda else "none: this torch has no CUDA"
    return facts


def check(backend: str, device: torch.device) -> tuple[str, str]:
    """One of "ok", "unavailable" and "FAILED", and the errors or the reason."""
    try:
        errors = {dtype: _largest_error(backend, device, dtype) for dtype in TOLERANCE}
    except KernelUnavailableError as error:
        return "unavailable", str(error)
    except Exception as error:
        return "FAILED", f"{type(error).__name__}: {error}"
    right = all(error <= TOLERANCE[dtype] for dtype, error in errors.items())
    return "ok" if right else "FAILED", ", ".join(
        f"{error:.1e} in {str(dtype).removeprefix('torch.')} (limit {TOLERANCE[dtype]:.0e})"
        for dtype, error in errors.items()
    )


def _instruction_set() -> str:
    try:
        from fastsde.backends import cpu

        return f"{cpu.instruction_set()} (of {', '.join(cpu.instruction_sets())})"
    except (ImportError, ValueError) as error:
        return f"unknown: {error}"


def _largest_error(backend: str, device: torch.device, dtype: torch.dtype) -> float:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        # Odd sizes, and a smooth activation: rounding can put a ReLU on either side of its kink.
        model = GSDE(3, 37, num_layers=2, activation="tanh").to(device, dtype)
        times = torch.linspace(0, 1, 6, dtype=dtype)
        coeffs = torchcde.natural_cubic_coeffs(torch.randn(19, 6, 3, dtype=dtype), times)
        cotangent = torch.randn(19, 6, 37, dtype=dtype).to(device)
    coeffs = coeffs.to(device).requires_grad_()

    def solve(name: str) -> list[Tensor]:
        z = model(coeffs, times.to(device), backend=name, seed=1)
        # The jump-diffusion step has kernels of its own.
        jumps = JumpDiffusion(
            lambda t, h: h.sin(), 1, "multiplicative", 0.3, 0.5, 0.3, backend=name, seed=1
        )
        z = torch.cat([jumps(z[:2]), z[2:]])
        return [z.detach(), *torch.autograd.grad(z, [coeffs, *model.parameters()], cotangent)]

    pairs = zip(solve(backend), solve("torch"), strict=True)
    # A tensor's max keeps a NaN, where Python's may drop it.
    return torch.stack([(a - b).abs().max() / b.abs().max() for a, b in pairs]).max().item()
