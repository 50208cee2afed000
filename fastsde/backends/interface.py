"""What a fused backend is given, and what it must do with it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fastsde.program.jump_step import JumpStep
from fastsde.program.plan import Plan, padded_width


class Schedule(NamedTuple):
    """The steps of a solve, and the outputs that fall inside each."""

    # int64 (steps + 1,): step s yields the outputs output_starts[s] <= o < output_starts[s + 1].
    output_starts: Tensor
    # (outputs, 2): the weights of the states before and after that step.
    output_weights: Tensor
    # int64 (1,), on the device, so that a CUDA graph can draw a new one on each replay.
    seed: Tensor
    # The noise counter of step 0. Not zero when a solve is run in pieces.
    first_step: int

    @property
    def steps(self) -> int:
        return self.output_starts.shape[0] - 1


class Layout(NamedTuple):
    """A backend's choices for one solve. Backward gets the same as forward."""

    # Rows of `Job.memory` are padded to a multiple of this.
    tile_rows: int = 1
    # Anything else, as JSON can hold it.
    variant: Any = None
    # In `Job.memory`, the columns of each value are padded to a multiple of this.
    tile_columns: int = 1

    def memory_shape(self, frames: int, batch: int, widths: Sequence[int]) -> tuple[int, int, int]:
        rows = (batch + self.tile_rows - 1) // self.tile_rows * self.tile_rows
        return frames, rows, padded_width(widths, self.tile_columns)


class Job(NamedTuple):
    plan: Plan
    layout: Layout
    arrays: list[Tensor]
    schedule: Schedule
    # Steps between checkpoints; all the steps if the plan keeps its tape.
    segment: int
    # What forward leaves for backward: (steps, rows, tape width) if the plan keeps its tape, else
    # (segments, rows, all states' widths). Empty if there is no backward pass.
    memory: Tensor


class Backend(Protocol):
    """Tensors have unit stride along columns, and there is at least one row and one step."""

    # The largest tape, in bytes, that is kept rather than recomputed, unless the user sets one.
    tape_budget: int

    def prepare(self, plan: Plan, batch: int, dtype: torch.dtype, device: torch.device) -> Layout:
        """Raises KernelUnavailableError unless every loop of the plan can run."""

    def forward(
        self, job: Job, states: Sequence[Tensor], finals: list[Tensor], trajectory: Tensor
    ) -> None:
        """Only reads `states`. Fills the contiguous `finals`, `trajectory` and job.memory."""

    def backward(
        self,
        job: Job,
        finals: Sequence[Tensor | None],
        trajectory: Tensor | None,
        earlier: list[Tensor],
        gradients: dict[int, Tensor],
    ) -> None:
        """From the cotangents of forward's results, where None is zero, to those of its inputs.

        It overwrites `earlier` and `gradients`, which may hold anything. They are contiguous,
        except that a weight's gradient has any row stride. The keys of `gradients` are the wanted
        arrays that are in plan.reached.
        """

    def prepare_jump(self, device: torch.device) -> None:
        """Raises KernelUnavailableError unless `jump` can run."""

    def jump(self, step: JumpStep) -> None:
        """Fills step.next, or in a backward pass step.state and step.drift."""


def step_and_row_strides(array: Tensor) -> tuple[int, int]:
    """In elements, and zero along a dimension that is shared."""
    shape, strides = (1, 1, *array.shape), (0, 0, *array.stride())
    return (0 if shape[-3] == 1 else strides[-3], 0 if shape[-2] == 1 else strides[-2])
