"""The `cpu` backend: the engine in csrc/cpu."""

import ctypes
import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

import fastsde._cpu as _cpu
from fastsde.backends import cpu_tiles
from fastsde.backends.cpu_jobs import Jobs, aligned, described
from fastsde.backends.cpu_kernels import CpuKernels
from fastsde.backends.interface import Job, Layout
from fastsde.cache import cached
from fastsde.errors import KernelUnavailableError
from fastsde.program.jump_step import JumpStep
from fastsde.program.plan import Plan
from fastsde.torch_internals import native_symbol

_FIRST_PROCESS = os.getpid()
# Among a Linux process's flags: it was forked, and has not started another program since.
_PF_FORKNOEXEC = 0x40

_jobs = cached(lambda jobs, plan, *_: plan.forward.size)(Jobs)


def instruction_sets() -> list[str]:
    """Those that this processor can run, best first."""
    return list(_cpu.vector_bytes)


def instruction_set() -> str:
    available = instruction_sets()
    name = os.environ.get("FASTSDE_ISA") or available[0]
    if name not in available:
        raise ValueError(f"FASTSDE_ISA is {name!r}, but this processor can run only {available}.")
    return name


class CpuBackend:
    tape_budget = 64 << 20
    kernels = CpuKernels

    def __init__(self, instruction_set: str, threads: int) -> None:
        self._instruction_set, self._count = instruction_set, threads
        self.threads = _threads

    def prepare(self, plan: Plan, batch: int, dtype: torch.dtype, device: torch.device) -> Layout:
        lanes = _cpu.vector_bytes[self._instruction_set] // dtype.itemsize
        return cpu_tiles.choose(plan, batch, lanes, self._count, self._instruction_set)

    def forward(
        self, job: Job, states: Sequence[Tensor], finals: list[Tensor], trajectory: Tensor
    ) -> None:
        _run(job, states, finals, trajectory, None)

    def backward(
        self,
        job: Job,
        finals: Sequence[Tensor | None],
        trajectory: Tensor | None,
        earlier: list[Tensor],
        gradients: dict[int, Tensor],
    ) -> None:
        places = [n for array, g in gradients.items() for n in (array, g.data_ptr(), g.stride(0))]
        _run(job._replace(memory=aligned(job.memory)), finals, earlier, trajectory, places)

    def prepare_jump(self, device: torch.device) -> None:
        pass

    def jump(self, step: JumpStep) -> None:
        _cpu.jump(instruction_set(), *_threads(), step.pack())


def for_device(device: torch.device) -> CpuBackend:
    if device.type != "cpu":
        raise KernelUnavailableError(f"the cpu backend cannot take tensors on {device}")
    return _backend(_cpu.chosen_set(), torch.get_num_threads())


@functools.cache
def _backend(chosen_set: str | None, threads: int) -> CpuBackend:
    """One for each setting that layouts depend on."""
    return CpuBackend(instruction_set(), threads)


def spin(rounds: int) -> float:
    """Keeps every thread at the processor's peak for a while, and returns the flops done."""
    return float(_cpu.spin(instruction_sets()[0], *_threads(), rounds))


def _threads() -> tuple[int, int]:
    return torch.get_num_threads(), _openmp(os.getpid())


@functools.lru_cache(maxsize=1)
def _openmp(process: int) -> int:
    """Where torch's OpenMP runtime starts work on its threads, or 0 if the engine needs its own.

    After a fork, GNU's runtime waits for ever on threads that only the parent has.
    """
    if process != _FIRST_PROCESS or _was_forked():
        return 0
    entry = native_symbol("GOMP_parallel")
    return 0 if entry is None else ctypes.cast(entry, ctypes.c_void_p).value or 0


def _was_forked() -> bool:
    """Even before this module was imported. Elsewhere torch has LLVM's runtime, which recovers."""
    status = Path("/proc/self/stat")
    if sys.platform != "linux" or not status.exists():
        return False
    return bool(int(status.read_bytes().rpartition(b")")[2].split()[6]) & _PF_FORKNOEXEC)


def _run(
    job: Job,
    first: Sequence[Tensor | None],
    last: list[Tensor],
    trajectory: Tensor | None,
    gradients: list[int] | None,
) -> None:
    plan, layout, arrays, (starts, weights, seed, first_step), segment, memory = job
    alive: list[Tensor] = []
    whole, *states = described((trajectory, *first), alive)
    _jobs(plan, layout, last[0].shape[0], starts.shape[0] - 1, segment, memory.itemsize).run(
        _threads(),
        (first_step, starts.data_ptr(), weights.data_ptr(), seed.data_ptr()),
        (memory.data_ptr(), memory.nbytes),
        whole,
        zip(states, map(Tensor.data_ptr, last), strict=True),
        described(arrays, alive),
        gradients,
    )
