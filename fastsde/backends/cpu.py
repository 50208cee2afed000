"""The `cpu` backend: the engine in csrc/cpu."""

import ctypes
import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fastsde._cpu as _cpu
from fastsde.backends import cpu_tiles
from fastsde.backends.encoding import encode
from fastsde.backends.interface import Job, Layout
from fastsde.cache import cached
from fastsde.errors import KernelUnavailableError
from fastsde.program.graph import Program
from fastsde.program.jump_step import JumpStep
from fastsde.program.plan import Plan, padded_width
from fastsde.torch_internals import native_symbol

_ALIGNMENT = 64
_FIRST_PROCESS = os.getpid()
# Among a Linux process's flags: it was forked, and has not started another program since.
_PF_FORKNOEXEC = 0x40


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

    def prepare(self, plan: Plan, batch: int, dtype: torch.dtype, device: torch.device) -> Layout:
        name = instruction_set()
        lanes = _cpu.vector_bytes[name] // dtype.itemsize
        return cpu_tiles.choose(plan, batch, lanes, torch.get_num_threads(), name)

    def forward(
        self, job: Job, states: Sequence[Tensor], finals: list[Tensor], trajectory: Tensor
    ) -> None:
        for final, state in zip(finals, states, strict=True):
            final.copy_(state)
        trajectory[0] = states[0]
        _run(job, job.plan.forward, None, finals, trajectory, {})

    def backward(
        self,
        job: Job,
        finals: Sequence[Tensor | None],
        trajectory: Tensor | None,
        earlier: list[Tensor],
        gradients: dict[int, Tensor],
    ) -> None:
        for state, final in zip(earlier, finals, strict=True):
            state.zero_() if final is None else state.copy_(final)
        for gradient in gradients.values():
            gradient.zero_()
        if trajectory is None:
            outputs = len(job.schedule.output_weights) + 1
            trajectory = torch.zeros_like(earlier[0]).expand(outputs, -1, -1)
        if job.memory.data_ptr() % _ALIGNMENT or not job.memory.is_contiguous():
            # A saved-tensor hook has moved it.
            job = job._replace(memory=job.memory.clone(memory_format=torch.contiguous_format))
        _run(job, job.plan.replay, job.plan.backward, earlier, trajectory, gradients)
        earlier[0] += trajectory[0]

    def prepare_jump(self, device: torch.device) -> None:
        pass

    def jump(self, step: JumpStep) -> None:
        _cpu.jump(instruction_set(), *_threads(), step.pack())


def for_device(device: torch.device) -> CpuBackend:
    if device.type != "cpu":
        raise KernelUnavailableError(f"the cpu backend cannot take tensors on {device}")
    return CpuBackend()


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


@cached(lambda code, program, *_: program.size)
def _code(program: Program, tape_widths: tuple[int, ...], alignment: int) -> Any:
    """`program`, encoded with each value on the tape moved to a multiple of `alignment`."""
    moved, old, new = {}, 0, 0
    for width in tape_widths:
        moved[old,] = (new,)
        old, new = old + width, new + padded_width([width], alignment)
    nodes = tuple(
        node._replace(detail=moved[(node.integers[0],)]) if node.op in ("save", "restore") else node
        for node in program.nodes
    )
    return _cpu.Code(*encode(Program(nodes, program.next_states), _cpu.opcodes, alignment))


def _run(
    job: Job,
    forward: Program | None,
    backward: Program | None,
    states: list[Tensor],
    trajectory: Tensor,
    gradients: dict[int, Tensor],
) -> None:
    plan, schedule, alignment = job.plan, job.schedule, job.layout.tile_columns
    # In the order that `solve` in csrc/cpu/engine.cpp reads them.
    numbers = [
        trajectory.element_size(),
        alignment > 1,
        cpu_tiles.rows_of_tile(job.layout, trajectory.shape[1]),
        plan.keeps_tape,
        padded_width(plan.tape_widths, alignment),
        job.segment,
        schedule.steps,
        schedule.first_step,
        schedule.output_starts.data_ptr(),
        schedule.output_weights.data_ptr(),
        schedule.seed.data_ptr(),
        job.memory.data_ptr(),
        job.memory.nbytes,
        *map(Tensor.data_ptr, states),
    ]
    for position, array in enumerate([trajectory, *job.arrays], -1):
        gradient = gradients[position].data_ptr() if position in gradients else 0
        strides = array.stride()
        numbers += (array.data_ptr(), gradient, len(strides), *array.shape, *strides)
    _cpu.solve(
        job.layout.variant[0],
        *_threads(),
        forward and _code(forward, plan.tape_widths, alignment),
        backward and _code(backward, plan.tape_widths, alignment),
        numbers,
    )
