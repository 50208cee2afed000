"""The `cuda` backend: launches the kernels that `fastsde.kernels.cuda` writes for each plan."""

import functools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastsde.backends import tape_memory
from fastsde.backends.cuda_driver import Driver
from fastsde.backends.interface import Job, Layout, step_and_row_strides
from fastsde.cache import cached
from fastsde.errors import KernelUnavailableError
from fastsde.kernels.cuda import compiler, source
from fastsde.kernels.cuda.source import Source
from fastsde.kernels.cuda.team import MOST_THREADS, WARP, divide_up, round_up
from fastsde.program.jump_step import JumpStep
from fastsde.program.plan import Plan

# The start of task.cuh's Task. Its arrays follow, as 64-bit words.
_HEAD = "6Q3q5iI3if"
# Rows times steps that backward takes from a kept tape before it adds them up.
_SHEET_LINES = 512
# Backward has at least so many warps to add up gradients, even if fewer take steps.
_SUMMING_WARPS = 4
_FINISHING_THREADS = 64
# Bytes. The work space follows the tape budget down to this.
_LEAST_ROOM = 32 << 20
# Kernels hold the distance from one step to the next in 32 bits.
_LONGEST_STRIDE = (1 << 32) - 1


class _Kernels(NamedTuple):
    source: Source
    by_name: dict[str, Any]


class _Work(NamedTuple):
    """A backward pass's share of the Task. The sizes are in numbers, for one block."""

    scratch: Tensor
    stride: int
    sheet_offset: int
    tape_offset: int
    segment: int
    blocks: int
    # How many steps one launch takes.
    length: int


class CudaBackend:
    tape_budget = 256 << 20

    def __init__(self, driver: Driver) -> None:
        self.driver, self.card = driver, driver.card
        self._kernels = cached(_size)(self._build)
        self._loaded: dict[str, dict[str, Any]] = {}

    def write(self, plan: Plan, itemsize: int) -> Source:
        return source.write(plan, itemsize, self.card)

    def allocate(self, like: Tensor, numbers: int) -> Tensor:
        """Work space is new for each pass, so no two streams or graphs share it. torch hands it out
        again only to work that is queued later on this stream.
        """
        return like.new_empty(numbers)

    def prepare(self, plan: Plan, batch: int, dtype: torch.dtype, device: torch.device) -> Layout:
        widest = max(sum(plan.forward.state_widths), plan.tape_width * plan.keeps_tape)
        _check_stride(2 * batch * widest)
        return Layout(tile_columns=self._kernels_for(plan, dtype.itemsize).source.team.run)

    def forward(
        self, job: Job, states: Sequence[Tensor], finals: list[Tensor], trajectory: Tensor
    ) -> None:
        kernels, batch = self._kernels_for(job.plan, trajectory.element_size()), len(finals[0])
        rows, threads = self._block(kernels.source, batch)
        launcher = _Launcher(self, kernels, job, rows, [trajectory, *states, *finals])
        launcher.launch("forward", divide_up(batch, rows), threads)

    def backward(
        self,
        job: Job,
        finals: Sequence[Tensor | None],
        trajectory: Tensor | None,
        earlier: list[Tensor],
        gradients: dict[int, Tensor],
    ) -> None:
        kernels, steps = self._kernels_for(job.plan, earlier[0].element_size()), job.schedule.steps
        sums, memory = kernels.source.sums, job.memory
        assert sums is not None
        for array, target in sums.targets.items():
            # A kernel would write past a gradient that is broadcast where its node says it is not.
            rows = len(earlier[0]) if target.per_row else target.rows
            assert gradients[array].numel() % (rows * target.width) == 0
            assert target.per_row or len(gradients[array]) == steps or not target.per_step
        rows, threads = self._block(kernels.source, len(earlier[0]))
        if not kernels.source.team.fills_block:
            threads = max(threads, _SUMMING_WARPS * WARP)
        work = self._work(kernels.source, job, earlier[0], rows, threads)
        # A saved-tensor hook may have given it other strides, or another address.
        if not memory.is_contiguous() or memory.data_ptr() % 16:
            aligned = self.allocate(memory, memory.numel()).view(memory.shape)
            job = job._replace(memory=aligned.copy_(memory))
        launcher = _Launcher(
            self,
            kernels,
            job,
            rows,
            [trajectory, *finals, *earlier],
            [gradients[array] for array in sums.arrays],
            work,
        )
        for start in reversed(range(0, steps, work.length)):
            stop = min(start + work.length, steps)
            launcher.launch("backward", work.blocks, threads, start, stop)
            numbers = sums.fixed_numbers + (stop - start) * sums.numbers_per_step
            if numbers and work.blocks > 1:
                blocks = min(
                    divide_up(numbers, 4 * _FINISHING_THREADS), 16 * self.card.multiprocessors
                )
                launcher.launch("finish", blocks, _FINISHING_THREADS, start, stop)

    def prepare_jump(self, device: torch.device) -> None:
        self._jump_kernel(4)

    def jump(self, step: JumpStep) -> None:
        rows, positions, channels = step.next.shape
        blocks = divide_up(rows * divide_up(positions, 4) * channels, MOST_THREADS)
        if blocks:
            kernel = self._jump_kernel(step.next.element_size())
            self.driver.launch(kernel, blocks, MOST_THREADS, 0, step.pack())

    def _jump_kernel(self, itemsize: int) -> Any:
        return self._load(source.jump(itemsize), ["jump"])["jump"]

    def _kernels_for(self, plan: Plan, itemsize: int) -> _Kernels:
        kernels = self._kernels(plan, itemsize)
        if isinstance(kernels, str):
            raise KernelUnavailableError(kernels)
        return kernels

    def _build(self, plan: Plan, itemsize: int) -> _Kernels | str:
        """A refusal is remembered too: it may have taken seconds."""
        try:
            written = self.write(plan, itemsize)
            names = ["forward", "backward", "finish"] if plan.backward else ["forward"]
            return _Kernels(written, self._load(written.text, names))
        except KernelUnavailableError as error:
            return str(error)

    def _load(self, text: str, names: list[str]) -> dict[str, Any]:
        if text not in self._loaded:
            image = compiler.compiled(text, self.card.capability)
            try:
                self._loaded[text] = self.driver.load(image, names)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                raise KernelUnavailableError(f"the cuda kernel did not load ({error})") from error
        return self._loaded[text]

    def _block(self, written: Source, batch: int) -> tuple[int, int]:
        """Rows and threads: as few as give every multiprocessor one block."""
        team = written.team
        if team.fills_block:
            return team.all_rows, team.threads
        in_a_warp = WARP // team.lanes
        warps = divide_up(batch, team.rows * in_a_warp * self.card.multiprocessors)
        warps = min(warps, written.teams // in_a_warp)
        return warps * in_a_warp * team.rows, warps * WARP

    def _work(self, written: Source, job: Job, state: Tensor, rows: int, threads: int) -> _Work:
        sums, steps = written.sums, job.schedule.steps
        assert sums is not None
        room = max(tape_memory.budget(self.tape_budget), _LEAST_ROOM) // state.element_size()
        resident = max(1, min(4, (1 << 16) // (threads * min(255, written.registers))))
        blocks = min(divide_up(len(state), rows), resident * self.card.multiprocessors)
        segment = job.segment
        if job.plan.keeps_tape:
            lines = min(_SHEET_LINES, room // max(1, blocks * sums.sheet_width))
            segment = min(steps, max(1, lines // rows))
        sheet = segment * rows * sums.sheet_width
        tape = 0 if job.plan.keeps_tape else round_up(segment * rows * written.tape_width, 4)
        # Every block has its own sums for each step, so a very long solve takes several launches.
        length = steps
        if sums.numbers_per_step:
            length = segment * max(1, room // (blocks * segment * sums.numbers_per_step))
        first = sums.fixed_numbers + min(steps, length) * sums.numbers_per_step
        stride = first + sheet + tape
        scratch = self.allocate(state, blocks * stride)
        return _Work(scratch, stride, first, first + sheet, segment, blocks, length)


class _Launcher:
    """Packs the Task of one pass."""

    def __init__(
        self,
        backend: CudaBackend,
        kernels: _Kernels,
        job: Job,
        rows: int,
        states: list[Tensor | None],
        gradients: Sequence[Tensor] = (),
        work: _Work | None = None,
    ) -> None:
        """`states`: the trajectory, the states to read and those to write."""
        written, schedule, result = kernels.source, job.schedule, states[-1]
        assert result is not None
        self._driver, self._kernels = backend.driver, kernels.by_name
        teams = rows // written.team.all_rows
        numbers = written.weight_numbers + teams * written.slot_numbers
        self._shared_bytes = numbers * result.element_size()
        self._streamed = backend.allocate(result, written.streamed_numbers)
        tensors = (*schedule[:3], job.memory, self._streamed)
        self._head = [tensor.data_ptr() for tensor in tensors]
        self._head += [work.scratch.data_ptr(), *work[1:4]] if work else [0] * 4
        self._head += [len(result), rows, schedule.steps, len(schedule.output_weights)]
        self._head += [work.segment if work else job.segment, schedule.first_step % (1 << 32)]
        self._blocks = work.blocks if work else 0
        arrays: list[Tensor | None] = [*job.arrays, None][: written.arrays]
        self._words = [
            word
            for array in (*states, *arrays)
            for word in (
                (0, 0, 0) if array is None else (array.data_ptr(), *step_and_row_strides(array))
            )
        ]
        _check_stride(max(self._words[1::3]))
        for gradient in gradients:
            steps = len(gradient) if gradient.dim() == 3 else 1
            row = gradient.stride(0) if gradient.dim() == 2 else gradient.shape[-1]
            self._words += [gradient.data_ptr(), steps, row]
        self._words += [0, 0, 0] * (written.gradients - len(gradients))

    def launch(self, name: str, blocks: int, threads: int, start: int = 0, stop: int = 0) -> None:
        task = struct.pack(
            f"{_HEAD}{len(self._words)}q", *self._head, start, stop, self._blocks, 1, *self._words
        )
        shared_bytes = 0 if name == "finish" else self._shared_bytes
        self._driver.launch(self._kernels[name], blocks, threads, shared_bytes, task)


def _check_stride(numbers: int) -> None:
    if numbers > _LONGEST_STRIDE:
        raise KernelUnavailableError(
            f"the cuda backend takes steps that lie up to {_LONGEST_STRIDE:,} numbers apart, "
            f"and these need {numbers:,}. Solve fewer rows at once"
        )


def _size(kernels: _Kernels | str, plan: Plan, itemsize: int) -> int:
    return 3 * plan.forward.size


def for_device(device: torch.device) -> CudaBackend:
    if device.type != "cuda" or torch.version.hip:
        raise KernelUnavailableError(f"the cuda backend cannot take tensors on {device}")
    return _on_card(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _on_card(index: int) -> CudaBackend:
    compiler.version()
    try:
        return CudaBackend(Driver(index))
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise KernelUnavailableError(
            f"the cuda backend cannot run on cuda:{index} ({error})"
        ) from error
