"""A step program on one backend: its plan, its memory, and one call for each pass."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastsde.backends import tape_memory
from fastsde.backends.interface import Backend, Job, Layout, Schedule
from fastsde.program.graph import Program
from fastsde.program.plan import Plan, make_plan


class Request(NamedTuple):
    backend: str
    program: Program
    # The arrays that need a gradient; None if nothing does.
    wanted: tuple[int, ...] | None
    keep_tape: bool
    layout: Layout

    @property
    def plan(self) -> Plan:
        return make_plan(self.program, self.wanted, self.keep_tape)


def request_for(
    name: str,
    engine: Backend,
    program: Program,
    wanted: tuple[int, ...] | None,
    steps: int,
    batch: int,
    like: Tensor,
) -> Request:
    """Keeps the tape if it fits. Raises KernelUnavailableError if the backend cannot run this."""
    if wanted is not None:
        plan = make_plan(program, wanted, True)
        room = tape_memory.budget(engine.tape_budget) // like.element_size()
        if plan.tape_width * steps * batch <= room:
            layout = engine.prepare(plan, batch, like.dtype, like.device)
            # Padding counts too.
            if math.prod(layout.memory_shape(steps, batch, plan.tape_widths)) <= room:
                return Request(name, program, wanted, True, layout)
    layout = engine.prepare(make_plan(program, wanted, False), batch, like.dtype, like.device)
    return Request(name, program, wanted, False, layout)


class Loop:
    """A request at given sizes. All that follows from those is worked out here, once."""

    def __init__(
        self, request: Request, steps: int, batch: int, dtype: torch.dtype, segment: int = 0
    ) -> None:
        self.request, self.plan = request, request.plan
        self.steps, self.batch, self.dtype = steps, batch, dtype
        self.segment = segment or (steps if request.keep_tape else math.isqrt(int(steps) - 1) + 1)
        self.reached = tuple(array for array in request.wanted or () if array in self.plan.reached)
        # Not for a time program, which would take the one spare tape from the steps.
        self.recycles = request.keep_tape and steps > 1
        self.state_shapes = [(batch, width) for width in request.program.state_widths]
        self.memory_shape: tuple[int, ...] = (0,)
        shape = request.layout.memory_shape
        if self.plan.keeps_tape:
            self.memory_shape = shape(steps, batch, self.plan.tape_widths)
        elif self.plan.replay:
            segments = (steps + self.segment - 1) // self.segment
            self.memory_shape = shape(segments, batch, self.plan.replay.state_widths)

    def allocate(
        self, like: Tensor, schedule: Schedule, recycles: bool = False
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The trajectory, the memory for backward, and the final states."""
        return (
            like.new_empty((schedule.output_weights.shape[0] + 1, *self.state_shapes[0])),
            tape_memory.empty_like(like, self.memory_shape, recycles),
            [like.new_empty(shape) for shape in self.state_shapes],
        )

    def forward(
        self, engine: Backend, states: Sequence[Tensor], arrays: list[Tensor], schedule: Schedule
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        trajectory, memory, finals = self.allocate(states[0], schedule, self.recycles)
        if self.batch:
            job = Job(self.plan, self.request.layout, arrays, schedule, self.segment, memory)
            engine.forward(job, states, finals, trajectory)
        return trajectory, memory, finals

    def backward(
        self,
        engine: Backend,
        finals: Sequence[Tensor | None],
        trajectory: Tensor | None,
        arrays: list[Tensor],
        schedule: Schedule,
        memory: Tensor,
        gradients: dict[int, Tensor],
    ) -> list[Tensor]:
        """Fills `gradients`, whose keys are `self.reached`. Gives those of the first states."""
        earlier = [memory.new_empty(shape) for shape in self.state_shapes]
        if self.batch:
            job = Job(self.plan, self.request.layout, arrays, schedule, self.segment, memory)
            engine.backward(job, finals, trajectory, earlier, gradients)
        else:
            for gradient in gradients.values():
                gradient.zero_()
        return earlier
