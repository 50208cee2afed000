"""The `cpu` backend: the engine in csrc/cpu."""

import functools
import os
from typing import Any

import torch
from torch import Tensor

import fastsde._cpu as _cpu
from fastsde.backends.encoding import encode
from fastsde.backends.interface import Job, JumpStep, Layout
from fastsde.errors import KernelUnavailableError
from fastsde.program.graph import Program
from fastsde.program.plan import Plan

_ALIGNMENT = 64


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
        # Two vectors of rows use each weight twice, which pays unless it leaves threads idle.
        vectors = 2 if batch > lanes * torch.get_num_threads() else 1
        return Layout(vectors * lanes, name)

    def forward(self, job: Job, states: list[Tensor], trajectory: Tensor) -> None:
        for fresh in (job.memory, trajectory):
            _cpu.prefer_huge_pages(fresh.data_ptr(), fresh.nbytes)
        _run(job, job.plan.forward, None, states, trajectory, {})

    def backward(
        self, job: Job, states: list[Tensor], trajectory: Tensor, gradients: dict[int, Tensor]
    ) -> None:
        if job.memory.data_ptr() % _ALIGNMENT or not job.memory.is_contiguous():
            # A saved-tensor hook has moved it.
            job = job._replace(memory=job.memory.clone(memory_format=torch.contiguous_format))
        _run(job, job.plan.replay, job.plan.backward, states, trajectory, gradients)

    def prepare_jump(self, device: torch.device) -> None:
        pass

    def jump(self, step: JumpStep) -> None:
        for fresh in (step.state, step.drift) if step.backward else (step.next,):
            _cpu.prefer_huge_pages(fresh.data_ptr(), fresh.nbytes)
        _cpu.jump(step.pack(), instruction_set(), torch.get_num_threads())


def for_device(device: torch.device) -> CpuBackend:
    if device.type != "cpu":
        raise KernelUnavailableError(f"the cpu backend cannot take tensors on {device}")
    return CpuBackend()


@functools.lru_cache(maxsize=1024)
def _code(program: Program | None) -> Any:
    return program and _cpu.Code(*encode(program, _cpu.opcodes))


def _describe(array: Tensor, gradient: Tensor | None = None) -> tuple[Any, ...]:
    return (
        array.data_ptr(),
        array.shape,
        array.stride(),
        0 if gradient is None else gradient.data_ptr(),
    )


def _run(
    job: Job,
    forward: Program | None,
    backward: Program | None,
    states: list[Tensor],
    trajectory: Tensor,
    gradients: dict[int, Tensor],
) -> None:
    schedule = job.schedule
    _cpu.run(
        instruction_set=job.layout.variant,
        element_size=trajectory.element_size(),
        threads=torch.get_num_threads(),
        forward=_code(forward),
        backward=_code(backward),
        arrays=[_describe(array, gradients.get(i)) for i, array in enumerate(job.arrays)],
        states=[state.data_ptr() for state in states],
        trajectory=_describe(trajectory),
        memory=job.memory.data_ptr() if job.memory.numel() else 0,
        keeps_tape=job.plan.keeps_tape,
        tape_width=job.plan.tape_width,
        segment=job.segment,
        tile_rows=job.layout.tile_rows,
        steps=schedule.steps,
        first_step=schedule.first_step,
        output_starts=schedule.output_starts.data_ptr(),
        output_weights=schedule.output_weights.data_ptr(),
        seed=schedule.seed.data_ptr(),
        allocate=lambda size: trajectory.new_empty(size, dtype=torch.uint8),
    )
