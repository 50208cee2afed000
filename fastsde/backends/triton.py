"""The `triton` backend: kernels that `fastsde.kernels` writes for each program."""

import contextlib
import functools
from typing import Any

import numpy as np
import torch
import triton

from fastsde.backends.interface import Layout, step_and_row_strides
from fastsde.backends.segments import Launch, SegmentedBackend
from fastsde.errors import KernelUnavailableError
from fastsde.kernels.triton import build, jump
from fastsde.kernels.triton.generator import Precision, Source
from fastsde.precision import allows_tf32
from fastsde.program.graph import Program
from fastsde.program.jump_step import JumpStep
from fastsde.program.plan import Plan, make_plan


class TritonBackend(SegmentedBackend):
    def __init__(self, interpret: bool) -> None:
        self.interpret = interpret

    def prepare(self, plan: Plan, batch: int, dtype: torch.dtype, device: torch.device) -> Layout:
        precision = _precision(dtype, device)
        if refusal := _refusal(plan, precision, None if self.interpret else device):
            raise KernelUnavailableError(refusal)
        return Layout(variant=precision.products)

    def launch(self, launch: Launch) -> None:
        state = launch.states[0]
        device = None if self.interpret else state.device
        precision = Precision(8 * state.element_size(), launch.layout.variant)
        source, run = _kernel(launch.program, precision, device)
        with contextlib.nullcontext() if device is None else torch.cuda.device(device):
            run(-(-len(state) // source.tiling.rows), _arguments(source, launch))

    def prepare_jump(self, device: torch.device) -> None:
        if not self.interpret:
            jump.check_loads(device)

    def jump(self, step: JumpStep) -> None:
        jump.run(step, self.interpret)


def for_device(device: torch.device) -> TritonBackend:
    interpret = triton.knobs.runtime.interpret
    if device.type == "cpu" and not interpret:
        raise KernelUnavailableError(
            "the triton backend takes CPU tensors only with TRITON_INTERPRET=1"
        )
    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and torch.version.hip):
        raise KernelUnavailableError(
            f"the triton backend needs an NVIDIA GPU, which {device} is not"
        )
    if interpret and triton.__version__.startswith("3.6.") and _numpy_version() >= (2, 4):
        raise KernelUnavailableError(
            "triton 3.6's interpreter cannot run loops with NumPy 2.4 or later; install triton 3.8"
        )
    return TritonBackend(interpret)


def source(
    program: Program,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    wanted: tuple[int, ...] | None = None,
    keep_tape: bool = True,
) -> str:
    """The kernels of a step program as Python, written for an A100 unless `device` is a GPU.

    `wanted` and `keep_tape` are `make_plan`'s: by default there is only the forward kernel.
    """
    device = torch.device(device)
    card = _architecture(device) if device.type == "cuda" else build.A100
    return "\n\n".join(
        build.write(loop, _precision(dtype, device), card.shared_memory).text
        for loop in SegmentedBackend.kernel_programs(make_plan(program, wanted, keep_tape))
    )


def _numpy_version() -> tuple[int, ...]:
    return tuple(map(int, np.__version__.split(".")[:2]))


def _precision(dtype: torch.dtype, device: torch.device) -> Precision:
    tf32 = dtype == torch.float32 and allows_tf32(device)
    return Precision(8 * dtype.itemsize, "tf32" if tf32 else "ieee")


def _architecture(device: torch.device) -> build.Architecture:
    card: Any = torch.cuda.get_device_properties(device)  # Its stub lacks the opt-in limit.
    return build.Architecture(10 * card.major + card.minor, card.shared_memory_per_block_optin)


@functools.lru_cache(maxsize=512)
def _refusal(plan: Plan, precision: Precision, device: torch.device | None) -> str | None:
    """Builds the plan's kernels. A failure is remembered too: it may have taken seconds."""
    try:
        for program in SegmentedBackend.kernel_programs(plan):
            _kernel(program, precision, device)
    except KernelUnavailableError as error:
        return str(error)
    return None


# Never evicted: that could unload a kernel which a CUDA graph still launches.
@functools.cache
def _kernel(program: Program, precision: Precision, device: torch.device | None) -> build.Kernel:
    """With no device, for the interpreter."""
    if device is None:
        return build.interpreted(program, precision)
    with torch.cuda.device(device):
        return build.compiled(_architecture(device), program, precision)


def _arguments(source: Source, launch: Launch) -> list[Any]:
    schedule, state = launch.schedule, launch.states[0]
    values: dict[str, Any] = {
        "batch": len(state),
        "first": launch.stop - 1 if launch.reverse else launch.start,
        "direction": -1 if launch.reverse else 1,
        "steps": launch.stop - launch.start,
        "tape_start": launch.start,
        "noise_start": schedule.first_step,
        "seed": schedule.seed,
        "output_starts": schedule.output_starts,
        "output_weights": schedule.output_weights,
        "segment": launch.segment,
        # Without checkpoints: a step that never comes, and a pointer that is never followed.
        "first_checkpoint": -1,
        "checkpoints": state,
    }
    if launch.checkpoints is not None:
        values["first_checkpoint"] = launch.start + -launch.start % launch.segment
        values["checkpoints"] = launch.checkpoints
    for name, tape in (("saved", launch.saved), ("restored", launch.restored)):
        if tape is not None:
            values[name], values[f"{name}_width"] = tape, tape.shape[2]
    values.update((f"state{position}", tensor) for position, tensor in enumerate(launch.states))
    arrays = {f"array{position}": array for position, array in enumerate(launch.arrays)}
    for name, array in {"trajectory": launch.trajectory, **arrays}.items():
        if name in source.parameters:
            values[name] = array
            values[f"{name}_step"], values[f"{name}_row"] = step_and_row_strides(array)
    for weight in source.weights:
        # Neighbouring threads take neighbouring outputs, so those must be neighbours in memory.
        matrix = launch.arrays[weight.array]
        values[weight.name] = (matrix if weight.transposed else matrix.T).contiguous()
    return [values[name] for name in source.parameters]
