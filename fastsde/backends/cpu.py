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

    def __init__(self, instruction_set: str, threads: int) -> None:
        self._instruction_set, self._threads = instruction_set, threads

    def prepare(self, plan: Plan, batch: int, dtype: torch.dtype, device: torch.device) -> Layout:
        lanes = _cpu.vector_bytes[self._instruction_set] // dtype.itemsize
        return cpu_tiles.choose(plan, batch, lanes, self._threads, self._instruction_set)

    def forward(
        self, job: Job, states: Sequence[Tensor], finals: list[Tensor], trajectory: Tensor
    ) -> None:
        _run(job, False, states, finals, trajectory, {})

    def backward(
        self,
        job: Job,
        finals: Sequence[Tensor | None],
        trajectory: Tensor | None,
        earlier: list[Tensor],
        gradients: dict[int, Tensor],
    ) -> None:
        if job.memory.data_ptr() % _ALIGNMENT or not job.memory.is_contiguous():
            # A saved-tensor hook has moved it.
            job = job._replace(memory=job.memory.clone(memory_format=torch.contiguous_format))
        _run(job, True, finals, earlier, trajectory, gradients)

    def prepare_jump(self, device: torch.device) -> None:
        pass

    def jump(self, step: JumpStep) -> None:
        _cpu.jump(instruction_set(), *_threads(), step.pack())


def for_device(device: torch.device) -> CpuBackend:
    if device.type != "cpu":
        raise KernelUnavailableError(f"the cpu backend cannot take tensors on {device}")
    return _backend(os.environ.get("FASTSDE_ISA"), torch.get_num_threads())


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


@cached(lambda passes, plan, *_: plan.forward.size)
def _passes(plan: Plan, layout: Layout, batch: int) -> tuple[Any, Any, list[int]]:
    """The codes of the forward and of the backward pass, and the numbers that start every job."""
    alignment = layout.tile_columns
    forward, replay, backward = (
        program and _code(program, plan.tape_widths, alignment) for program in plan[:3]
    )
    tiles = [alignment > 1, cpu_tiles.rows_of_tile(layout, batch)]
    tape = [plan.keeps_tape, padded_width(plan.tape_widths, alignment)]
    return (forward, None), (replay, backward), [batch, *tiles, *tape]


def _run(
    job: Job,
    is_backward: bool,
    first: Sequence[Tensor | None],
    last: list[Tensor],
    trajectory: Tensor | None,
    gradients: dict[int, Tensor],
) -> None:
    plan, layout, arrays, (starts, weights, seed, first_step), segment, memory = job
    passes = _passes(plan, layout, last[0].shape[0])
    # In the order that `solve` in csrc/cpu/engine.cpp reads them.
    numbers = [
        memory.itemsize,
        *passes[2],
        segment,
        starts.shape[0] - 1,
        first_step,
        starts.data_ptr(),
        weights.data_ptr(),
        seed.data_ptr(),
        memory.data_ptr(),
        memory.nbytes,
    ]
    numbers += (
        (0, 0, 0) if trajectory is None else (trajectory.data_ptr(), *trajectory.stride()[:2])
    )
    for source, target in zip(first, last, strict=True):
        numbers += (0, 0) if source is None else (source.data_ptr(), source.stride()[0])
        numbers.append(target.data_ptr())
    numbers.append(len(gradients))
    for position, gradient in gradients.items():
        numbers += (position, gradient.data_ptr(), gradient.stride()[0])
    for array in arrays:
        strides = array.stride()
        numbers += (array.data_ptr(), len(strides), *array.shape, *strides)
    _cpu.solve(layout.variant[0], *_threads(), *passes[is_backward], numbers)
