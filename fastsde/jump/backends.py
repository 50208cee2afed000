"""Launches the jump-diffusion kernel of each fused backend."""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastsde.backends import registry
from fastsde.backends.registry import Warn, first_available

# A `JumpStep` of csrc/shared/jump.h, which explains the fields.
_JUMP_STEP = struct.Struct("4P7q7d")


class Coefficients(NamedTuple):
    additive: float
    multiplicative: float
    by_drift: float
    probability: float
    size: float
    dt_change: float
    dt: float

    @property
    def diffuses(self) -> bool:
        return bool(self.additive or self.multiplicative or self.by_drift)

    @property
    def scales_state(self) -> bool:
        return bool(self.multiplicative or self.size)


class Launch(NamedTuple):
    # Contiguous (rows, positions, channels). Backward leaves out a state with no elements.
    state: Tensor
    drift: Tensor
    next: Tensor
    seed: Tensor
    backward: bool
    step: int
    per_sample: bool
    coefficients: Coefficients

    def pack(self) -> bytes:
        return _JUMP_STEP.pack(
            *(tensor.data_ptr() if tensor.numel() else 0 for tensor in self[:4]),
            self.next.element_size(),
            self.backward,
            *self.next.shape,
            self.step,
            self.per_sample,
            *self.coefficients,
        )


def choose(backend: str, device: torch.device, warn: Warn) -> str:
    """The backend that takes single steps on `device`."""

    def attempt(name: str) -> str:
        engine: Any = registry.load(name, device)
        if name == "triton" and not engine.interpret:
            from fastsde.kernels import jump

            jump.check_loads(device)
        return name

    return first_available(backend, device, attempt, warn) or "torch"


def run(backend: str, launch: Launch) -> None:
    if launch.next.numel():
        _RUNNERS[backend](registry.load(backend, launch.next.device), launch)


def _on_cpu(backend: Any, launch: Launch) -> None:
    from fastsde.backends.cpu import _cpu, instruction_set

    for fresh in launch[:2] if launch.backward else [launch.next]:
        _cpu.prefer_huge_pages(fresh.data_ptr(), fresh.nbytes)
    _cpu.jump(launch.pack(), instruction_set(), torch.get_num_threads())


def _on_cuda(backend: Any, launch: Launch) -> None:
    with backend.current_stream() as stream:
        backend.engine.jump(launch.pack(), backend.index, stream)


def _on_triton(backend: Any, launch: Launch) -> None:
    from fastsde.kernels import jump

    jump.run(launch, backend.interpret)


_RUNNERS: dict[str, Callable[[Any, Launch], None]] = {
    "cpu": _on_cpu,
    "cuda": _on_cuda,
    "triton": _on_triton,
}
