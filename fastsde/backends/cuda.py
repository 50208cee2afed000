"""The `cuda` backend: the engine in csrc/cuda."""

import contextlib
import functools
import importlib
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from fastsde.backends.cuda_blocks import Block, Card, choose_block, rows_to_fill
from fastsde.backends.cuda_lowering import ARRAY, PACK_BYTES, Slot, round_up
from fastsde.backends.interface import Layout, step_and_row_strides
from fastsde.backends.segments import Launch, SegmentedBackend
from fastsde.cache import cached
from fastsde.errors import KernelUnavailableError
from fastsde.program.graph import Program
from fastsde.program.jump_step import JumpStep
from fastsde.program.plan import Plan


class _Kernel(NamedTuple):
    """All of a launch that does not depend on its tensors."""

    block: Block
    task: Any
    # The tables and then the commands. The image starts with the latter.
    description: bytes
    image_offset: int


class CudaBackend(SegmentedBackend):
    def __init__(self, engine: Any, index: int) -> None:
        self.engine = engine
        self.index = index
        try:
            with self.current_stream():
                self.card = Card(*engine.open_card(index))
        except RuntimeError as error:
            raise KernelUnavailableError(
                f"the cuda backend cannot run on cuda:{index} ({error}). It needs a driver as new "
                "as the nvcc that built it, and a build for this card: see CUDAARCHS in docs/gpu.md"
            ) from error
        self._check = cached(lambda _, plan, itemsize: plan.forward.size)(self._check_fits)
        self._kernel = cached(lambda kernel, program, *_: program.size)(self._make_kernel)

    @contextlib.contextmanager
    def current_stream(self) -> Iterator[int]:
        """Selects the device for a while, and gives the handle of torch's stream there."""
        with torch.cuda.device(self.index):
            yield torch.cuda.current_stream().cuda_stream

    def prepare(self, plan: Plan, batch: int, dtype: torch.dtype, device: torch.device) -> Layout:
        # One row to a block serves any batch, so the choice of more can wait for the launch.
        self._check(plan, dtype.itemsize)
        return Layout()

    def launch(self, launch: Launch) -> None:
        schedule, state = launch.schedule, launch.states[0]
        batch, itemsize = state.shape[0], state.element_size()
        checkpoints, rows = launch.checkpoints is not None, rows_to_fill(self.card, batch)
        kernel = self._kernel(launch.program, itemsize, checkpoints, rows)
        lowered = kernel.block.lowered
        arrays = b"".join([_describe(launch, slot) for slot in lowered.slots])
        # Made anew each time, so that no two streams or graphs share it. torch hands it out again
        # only to work that is queued later on this stream.
        space = state.new_empty(kernel.image_offset + lowered.boundaries[-1], dtype=torch.uint8)
        with self.current_stream() as stream:
            self.engine.run(
                task=kernel.task,
                description=kernel.description + arrays,
                tables=space.data_ptr(),
                image=space.data_ptr() + kernel.image_offset,
                element_size=itemsize,
                shared_bytes=kernel.block.shared_bytes,
                batch=batch,
                start=launch.start,
                stop=launch.stop,
                reverse=launch.reverse,
                segment=launch.segment,
                first_step=schedule.first_step,
                output_starts=schedule.output_starts.data_ptr(),
                output_weights=schedule.output_weights.data_ptr(),
                seed=schedule.seed.data_ptr(),
                device=self.index,
                stream=stream,
            )

    def prepare_jump(self, device: torch.device) -> None:
        pass

    def jump(self, step: JumpStep) -> None:
        with self.current_stream() as stream:
            self.engine.jump(step.pack(), self.index, stream)

    def choose_block(self, program: Program, itemsize: int, checkpoints: bool, rows: int) -> Block:
        return choose_block(program, itemsize, checkpoints, self.card, rows)

    def _check_fits(self, plan: Plan, itemsize: int) -> None:
        forward, *others = self.kernel_programs(plan)
        self.choose_block(forward, itemsize, plan.replay is not None, 1)
        for program in others:
            self.choose_block(program, itemsize, False, 1)

    def _make_kernel(
        self, program: Program, itemsize: int, checkpoints: bool, rows: int
    ) -> _Kernel:
        block = self.choose_block(program, itemsize, checkpoints, rows)
        lowered, opcodes = block.lowered, self.engine.opcodes
        commands = [command.pack(opcodes) for command in lowered.commands]
        task = self.engine.Task(
            arrays_offset=lowered.arrays_offset,
            resident_bytes=block.resident_bytes,
            weight_count=len(lowered.weights),
            loop=len(lowered.prologue),
            epilogue=len(lowered.prologue) + len(lowered.loop),
            feed=len(commands) - len(lowered.feed),
            command_count=len(commands),
            register_columns=lowered.register_columns,
            inbox_columns=lowered.inbox_columns,
            lanes=block.lanes,
            groups=block.groups,
            rows_per_thread=block.rows_per_thread,
            feeder_warps=block.feeder_warps,
        )
        tables = struct.pack(f"{len(lowered.tables)}i", *lowered.tables)
        tables = tables.ljust(round_up(len(tables), PACK_BYTES), b"\0")
        return _Kernel(block, task, b"".join([tables, *commands]), len(tables))


def for_device(device: torch.device) -> CudaBackend:
    if device.type != "cuda":
        raise KernelUnavailableError(f"the cuda backend cannot take tensors on {device}")
    return _on_card(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _on_card(index: int) -> CudaBackend:
    try:
        engine = importlib.import_module("fastsde._cuda")
    except ImportError as error:
        raise KernelUnavailableError(
            f"the cuda backend was not built ({error}). Reinstall fastsde with nvcc on PATH"
        ) from error
    return CudaBackend(engine, index)


def _describe(launch: Launch, slot: Slot) -> bytes:
    """An `Array` of csrc/shared/program.h."""
    tensor = getattr(launch, slot.field)
    if slot.position is not None:
        tensor = tensor[slot.position]
    address = tensor.data_ptr()
    step_stride, row_stride = step_and_row_strides(tensor)
    if slot.field in ("saved", "restored"):
        # The kernel indexes everything by step, and a tape starts at the launch's first.
        address -= launch.start * step_stride * tensor.element_size()
    return ARRAY.pack(address, step_stride * slot.per_step, row_stride * slot.per_row)
