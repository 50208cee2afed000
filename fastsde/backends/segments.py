"""The forward and backward passes of a GPU backend, in terms of one kind of kernel launch.

Kernels never sum across rows. The backward kernel writes each step's cotangents to a second
tape, and PyTorch reduces a whole segment of them at once: no atomics, and no accumulators to spill.
"""

import abc
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastsde.backends.interface import Job, Layout, Schedule
from fastsde.cache import cached
from fastsde.program.graph import Node, Program, prune
from fastsde.program.plan import Plan


class Launch(NamedTuple):
    """One persistent kernel: every row, through the steps start <= step < stop.

    The program holds no `*_gradient` node. Arrays, the schedule and `trajectory` are indexed by
    step, noise by schedule.first_step + step, and both tapes by step - start.
    """

    program: Program
    layout: Layout
    arrays: list[Tensor]
    schedule: Schedule
    start: int
    stop: int
    # From stop - 1 down to start.
    reverse: bool
    # Contiguous (batch, width) each: read before the first step, overwritten after the last.
    states: list[Tensor]
    # (1 + outputs, batch, width), any step and row strides: for `emit` and `collect`.
    trajectory: Tensor
    # Contiguous (steps, batch, columns): what `save` writes, and what `restore` reads.
    saved: Tensor | None = None
    restored: Tensor | None = None
    # Contiguous (segments, batch, all states' widths): before each step with step % segment == 0,
    # the states are written side by side to checkpoints[step // segment].
    checkpoints: Tensor | None = None
    segment: int = 1


class _Columns(NamedTuple):
    on_forward_tape: bool
    start: int
    width: int


class _Deferred(NamedTuple):
    program: Program
    width: int
    sums: tuple[tuple[Node, tuple[_Columns, ...]], ...]


class SegmentedBackend(abc.ABC):
    """A subclass supplies `launch` and the rest of `Backend`. It leaves Layout.tile_rows at 1."""

    # Larger than the CPU's: every segment costs several launches from Python.
    tape_budget = 256 << 20

    @abc.abstractmethod
    def launch(self, launch: Launch) -> None: ...

    @staticmethod
    def kernel_programs(plan: Plan) -> list[Program]:
        """The programs that `launch` will be given for this plan."""
        return [_defer_sums(program).program for program in plan.programs]

    def forward(
        self, job: Job, states: Sequence[Tensor], finals: list[Tensor], trajectory: Tensor
    ) -> None:
        for final, state in zip(finals, states, strict=True):
            final.copy_(state)
        trajectory[0] = states[0]
        plan = job.plan
        launch = Launch(
            plan.forward,
            job.layout,
            job.arrays,
            job.schedule,
            0,
            job.schedule.steps,
            False,
            finals,
            trajectory,
        )
        if plan.keeps_tape:
            launch = launch._replace(saved=job.memory)
        elif plan.replay:
            launch = launch._replace(checkpoints=job.memory, segment=job.segment)
        self.launch(launch)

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
        plan, batch = job.plan, len(earlier[0])
        assert plan.backward is not None
        deferred = _defer_sums(plan.backward)
        cotangents = job.memory.new_empty(job.segment, batch, deferred.width)
        if plan.replay:
            tape = job.memory.new_empty(job.segment, batch, plan.tape_width)
        else:
            # A saved-tensor hook may have given it other strides.
            tape = job.memory.contiguous()
        for start in reversed(range(0, job.schedule.steps, job.segment)):
            stop = min(start + job.segment, job.schedule.steps)
            launch = Launch(
                deferred.program,
                job.layout,
                job.arrays,
                job.schedule,
                start,
                stop,
                True,
                earlier,
                trajectory,
            )
            if plan.replay:
                checkpoint = job.memory[start // job.segment].split(plan.replay.state_widths, 1)
                copies = [
                    state.clone(memory_format=torch.contiguous_format) for state in checkpoint
                ]
                self.launch(
                    launch._replace(program=plan.replay, reverse=False, states=copies, saved=tape)
                )
            self.launch(launch._replace(saved=cotangents, restored=tape))
            for node, places in deferred.sums:
                values = [
                    (tape if place.on_forward_tape else cotangents)[: stop - start].narrow(
                        2, place.start, place.width
                    )
                    for place in places
                ]
                _add_gradient(node, values, slice(start, stop), job.arrays, gradients)
        earlier[0] += trajectory[0]


@cached(lambda deferred, program: program.size)
def _defer_sums(program: Program) -> _Deferred:
    """Turns each `*_gradient` node into saves of its arguments."""
    nodes: list[Node] = []
    moved: dict[int, int] = {}
    places: dict[int, _Columns] = {}
    sums = []
    width = 0
    for position, node in enumerate(program.nodes):
        if not node.op.endswith("_gradient"):
            moved[position] = len(nodes)
            nodes.append(node._replace(args=tuple(moved[arg] for arg in node.args)))
            if node.op == "restore":
                places[position] = _Columns(True, node.integers[0], node.width)
            continue
        for arg in node.args:
            if arg not in places:
                places[arg] = _Columns(False, width, program.nodes[arg].width)
                nodes.append(Node("save", 0, (moved[arg],), detail=(width,)))
                width += places[arg].width
        sums.append((node, tuple(places[arg] for arg in node.args)))
    return _Deferred(
        prune(nodes, [moved[state] for state in program.next_states]), width, tuple(sums)
    )


def _add_gradient(
    node: Node,
    values: list[Tensor],
    steps: slice,
    arrays: list[Tensor],
    gradients: dict[int, Tensor],
) -> None:
    if node.op == "weight_gradient":
        left, right = (value.flatten(0, 1) for value in values)
        gradients[node.arrays[0]].addmm_(left.T, right)
    elif node.op == "row_matmul_gradient":
        gradient = gradients[node.arrays[0]]
        gradient += torch.einsum("sri,srj->rij", *values).reshape(gradient.shape)
    elif node.op == "take_gradient":
        gradient, (per_step, per_row, length) = gradients[node.arrays[0]], node.integers
        (cotangent, index), device = values, gradient.device
        is_inside = (index >= 0) & (index < length)
        target = gradient[steps] if per_step else gradient
        places = (
            torch.arange(len(index) if per_step else 1, device=device)[:, None, None],
            torch.arange(index.shape[1] if per_row else 1, device=device)[:, None],
            index.where(is_inside, 0).long(),
        )
        target.view(len(places[0]), -1, length).index_put_(
            places, cotangent.where(is_inside, 0), accumulate=True
        )
    elif node.op == "load_gradient":
        gradient = gradients[node.arrays[0]]
        target = gradient[steps] if node.detail[0] else gradient
        target += values[0].sum_to_size(target.shape)
    else:
        index, basis = (arrays[array][steps] for array in node.arrays[:2])
        for term, array in enumerate(node.arrays[2:]):
            if array in gradients:
                # On a GPU this sorts the indices, where index_add_ would use atomics.
                gradients[array].index_put_(
                    (index,), values[0] * basis[..., term, None], accumulate=True
                )
