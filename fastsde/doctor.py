"""`fastsde doctor`: what is installed, and whether each backend is right on this machine."""

import contextlib
import functools
import importlib.metadata
import platform
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torchcde
import torchsde
from torch import Tensor, nn

from fastsde import GSDE, sdeint
from fastsde.backends.choosing import first_use, registry, trials
from fastsde.backends.choosing.trials import Pairs, SolveTrial
from fastsde.errors import KernelUnavailableError
from fastsde.jump import JumpDiffusion

_PACKAGES = ("fastsde", "torch", "triton", "cuda-bindings", "torchsde", "torchcde", "numpy")
# Between the bias of products whose factors are rounded, and of those whose factors are truncated.
_TF32_BIAS = 3e-4

# (backend, device) -> an error and its limit
Check = Callable[[str, torch.device], tuple[float, float]]


def run() -> int:
    """Prints the report. Returns 1 if a backend is wrong or fails, or if none can run."""
    for name, value in describe_machine().items():
        print(f"{name:<16} {value}")
    print("\nLargest error in values and gradients, relative to plain PyTorch:")
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    outcomes = []
    # Triton last, since compiling takes it a while.
    for backend in sorted(registry.FUSED):
        for device in [torch.device("cpu")] if backend == "cpu" or not gpus else gpus:
            for outcome, detail in examine(backend, device):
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


def examine(backend: str, device: torch.device) -> Iterator[tuple[str, str]]:
    """For each check, one of "ok", "unavailable" and "FAILED", and the error or the reason."""
    try:
        registry.load(backend, device)
    except KernelUnavailableError as absence:
        yield "unavailable", str(absence)
        return
    except Exception as failure:
        yield "FAILED", f"{type(failure).__name__}: {failure}"
        return
    for name, check in _checks(device).items():
        try:
            error, limit = check(backend, device)
        except Exception as failure:
            yield "FAILED", f"{type(failure).__name__}: {failure} ({name})"
        else:
            yield "ok" if error <= limit else "FAILED", f"{error:.1e} (limit {limit:.0e}), {name}"


def _instruction_set() -> str:
    try:
        from fastsde.backends import cpu

        return f"{cpu.instruction_set()} (of {', '.join(cpu.instruction_sets())})"
    except (ImportError, ValueError) as error:
        return f"unknown: {error}"


def _checks(device: torch.device) -> dict[str, Check]:
    single = torch.float32
    checks = {
        "built-in model and jump block in float32": _error_of(_built_in, single),
        "built-in model and jump block in float64": _error_of(_built_in, torch.float64),
        "captured module": _error_of(_captured, single),
        "streamed weights": _error_in(SolveTrial(single, 5, hidden=300, keep_tape=True)),
        "recomputed segments": _error_in(SolveTrial(single, 5, hidden=37, keep_tape=False)),
    }
    if device.type == "cuda":
        checks["TF32"], checks["bias of TF32"] = _tf32_error, _tf32_bias
        for number, trial in enumerate(first_use.TRIALS, 1):
            checks[f"trial {number} of the first use"] = _error_in(trial)
    return checks


def _error_of(
    results: Callable[[str, torch.device, torch.dtype], Pairs], dtype: torch.dtype
) -> Check:
    def check(backend: str, device: torch.device) -> tuple[float, float]:
        pairs = results(backend, device, dtype)
        return trials.largest_error(pairs), trials.tolerance(dtype, device)

    return check


def _error_in(trial: SolveTrial | trials.JumpTrial) -> Check:
    return _error_of(lambda backend, device, dtype: trial.run(backend, device), trial.dtype)


def _in_tf32(backend: str, device: torch.device) -> Pairs:
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        return SolveTrial(torch.float32, 32, hidden=37, keep_tape=True).run(backend, device)
    finally:
        matmul.fp32_precision = before


def _tf32_error(backend: str, device: torch.device) -> tuple[float, float]:
    return trials.largest_error(_in_tf32(backend, device)), trials.TF32_TOLERANCE


def _tf32_bias(backend: str, device: torch.device) -> tuple[float, float]:
    """By what share the results are too large or small, on average."""
    pairs = _in_tf32(backend, device)
    slopes = [(found.to(right) * right).sum() / right.square().sum() for found, right in pairs]
    return (torch.stack(slopes).mean() - 1).abs().item(), _TF32_BIAS


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def _built_in(backend: str, device: torch.device, dtype: torch.dtype) -> Pairs:
    with _seeded():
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

    return list(zip(solve(backend), solve("torch"), strict=True))


class _UsersSDE(nn.Module):
    noise_type, sde_type = "diagonal", "ito"

    def __init__(self) -> None:
        super().__init__()
        self.drift = nn.Sequential(nn.Linear(8, 19), nn.Softplus(), nn.Linear(19, 7))
        self.scale = nn.Parameter(torch.rand(7))

    def f(self, t: Tensor, y: Tensor) -> Any:
        return self.drift(torch.cat([t.expand(len(y), 1), y], 1))

    def g(self, t: Tensor, y: Tensor) -> Tensor:
        return self.scale * t.cos() * y.sigmoid()


def _captured(backend: str, device: torch.device, dtype: torch.dtype) -> Pairs:
    """Against torchsde, with its Brownian motion."""
    with _seeded():
        sde, y0 = _UsersSDE().to(device, dtype), torch.randn(5, 7).to(device, dtype)
    ts = y0.new_tensor([0, 0.3, 1])
    bm = torchsde.BrownianInterval(0, 1, y0.shape, dtype, device, entropy=0)

    def solve(solver: Callable[..., Any]) -> list[Tensor]:
        ys = solver(sde, y0.requires_grad_(), ts, bm, "milstein", 0.25)
        return [ys.detach(), *torch.autograd.grad(ys.square().sum(), [y0, *sde.parameters()])]

    found = solve(functools.partial(sdeint, backend=backend))
    return list(zip(found, solve(torchsde.sdeint), strict=True))
