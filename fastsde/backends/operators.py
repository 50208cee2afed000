"""The fused solve and its backward pass, as `torch.library` operators.

An operator's arguments must be plain data, so the program travels as JSON. That also makes
compiled graphs that are cached on disk independent of the process that made them.
"""

import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastsde.backends import reference, registry, tape_memory
from fastsde.backends.interface import Job, Layout, Schedule
from fastsde.precision import without_autocast
from fastsde.program.graph import Node, Program
from fastsde.program.plan import Plan, make_plan
from fastsde.program.symbols import with_unit_stride

_COMMON = (
    "str request, Tensor[] states, Tensor[] arrays, Tensor output_starts, Tensor output_weights, "
    "Tensor seed, SymInt first_step, SymInt segment"
)
_library = torch.library.Library("fastsde", "DEF")
# -> trajectory, memory, *final states
_library.define(f"solve({_COMMON}) -> Tensor[]")
# `states` and `trajectory` are cotangents. -> the gradients of the states, then of wanted arrays
_library.define(f"solve_backward({_COMMON}, Tensor trajectory, Tensor memory) -> Tensor[]")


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


def make_request(
    backend: str, program: Program, states: Sequence[Tensor], arrays: Sequence[Tensor], steps: int
) -> Request:
    """Raises KernelUnavailableError if the backend cannot run this solve."""
    y0 = states[0]
    engine = registry.load(backend, y0.device)
    wanted = None
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*states, *arrays)):
        wanted = tuple(position for position, array in enumerate(arrays) if array.requires_grad)
        plan, batch = make_plan(program, wanted, True), y0.shape[0]
        room = tape_memory.budget(engine.tape_budget) // y0.element_size()
        if plan.tape_width * steps * batch <= room:
            layout = engine.prepare(plan, batch, y0.dtype, y0.device)
            # Padding counts too.
            if math.prod(layout.memory_shape(steps, batch, plan.tape_widths)) <= room:
                return Request(backend, program, wanted, True, layout)
    layout = engine.prepare(make_plan(program, wanted, False), y0.shape[0], y0.dtype, y0.device)
    return Request(backend, program, wanted, False, layout)


def arguments(
    request: Request, states: Sequence[Tensor], arrays: Sequence[Tensor], schedule: Schedule
) -> tuple[Any, ...]:
    """The arguments of torch.ops.fastsde.solve."""
    segment = schedule.steps if request.keep_tape else math.isqrt(int(schedule.steps) - 1) + 1
    return (_encode(request), list(states), list(arrays), *schedule, segment)


def solve(
    request: Request, states: Sequence[Tensor], arrays: Sequence[Tensor], schedule: Schedule
) -> tuple[Tensor, list[Tensor]]:
    trajectory, _, *finals = _with_autograd(*arguments(request, states, arrays, schedule))
    return trajectory, finals


_encode = functools.lru_cache(maxsize=512)(json.dumps)


@functools.lru_cache(maxsize=512)
def _decode(text: str) -> tuple[Request, Plan]:
    def frozen(item: Any) -> Any:
        return tuple(map(frozen, item)) if isinstance(item, list) else item

    backend, (nodes, next_states), wanted, keep_tape, layout = frozen(json.loads(text))
    program = Program(tuple(Node(*node) for node in nodes), next_states)
    request = Request(backend, program, wanted, keep_tape, Layout(*layout))
    return request, request.plan


def _allocate(
    text: str,
    states: list[Tensor],
    arrays: list[Tensor],
    *rest: Any,
    new_tape: Callable[[Tensor, Any], Tensor] = Tensor.new_empty,
) -> list[Tensor]:
    request, plan = _decode(text)
    schedule, segment = Schedule(*rest[:4]), rest[4]
    y0 = states[0]
    shape = request.layout.memory_shape
    if plan.backward is None:
        memory = y0.new_empty(0)
    elif plan.keeps_tape:
        memory = new_tape(y0, shape(schedule.steps, y0.shape[0], plan.tape_widths))
    else:
        segments = (schedule.steps + segment - 1) // segment
        memory = y0.new_empty(shape(segments, y0.shape[0], plan.forward.state_widths))
    trajectory = y0.new_empty(schedule.output_weights.shape[0] + 1, *y0.shape)
    return [trajectory, memory, *map(_contiguous_copy, states)]


def _allocate_gradients(
    text: str, states: list[Tensor], arrays: list[Tensor], *rest: Any
) -> list[Tensor]:
    zeros = (
        arrays[array].new_zeros(arrays[array].shape) for array in _decode(text)[0].wanted or ()
    )
    return [*map(_contiguous_copy, states), *zeros]


def _contiguous_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _job(text: str, arrays: list[Tensor], rest: Sequence[Any], memory: Tensor) -> Job:
    request, plan = _decode(text)
    starts, weights, seed, first_step, segment = rest[:5]
    schedule = Schedule(starts.contiguous(), weights.contiguous(), seed, first_step)
    return Job(plan, request.layout, list(map(with_unit_stride, arrays)), schedule, segment, memory)


def _forward(text: str, states: list[Tensor], arrays: list[Tensor], *rest: Any) -> list[Tensor]:
    results = _allocate(text, states, arrays, *rest, new_tape=tape_memory.empty_like)
    trajectory, memory, *finals = results
    trajectory[0] = states[0]
    if trajectory.numel():
        backend = registry.load(_decode(text)[0].backend, trajectory.device)
        backend.forward(_job(text, arrays, rest, memory), finals, trajectory)
    return results


def _backward(text: str, states: list[Tensor], arrays: list[Tensor], *rest: Any) -> list[Tensor]:
    request, _ = _decode(text)
    trajectory, memory = with_unit_stride(rest[-2]), rest[-1]
    results = _allocate_gradients(text, states, arrays)
    if trajectory.numel():
        gradients = dict(zip(request.wanted or (), results[len(states) :], strict=True))
        backend = registry.load(request.backend, trajectory.device)
        backend.backward(
            _job(text, arrays, rest, memory), results[: len(states)], trajectory, gradients
        )
        results[0] += trajectory[0]
    return results


def _with_autograd(
    text: str, states: list[Tensor], arrays: list[Tensor], *rest: Any
) -> list[Tensor]:
    return list(_Solve.apply(text, len(states), *rest, *states, *arrays))


class _Solve(torch.autograd.Function):
    """By hand, since register_autograd's flattening of lists costs as much as a small solve."""

    @staticmethod
    def forward(ctx: Any, text: str, count: int, *inputs: Any) -> tuple[Tensor, ...]:
        rest, tensors = inputs[:5], inputs[5:]
        with torch._C._AutoDispatchBelowAutograd():
            outputs = torch.ops.fastsde.solve.default(text, tensors[:count], tensors[count:], *rest)
        ctx.text, ctx.count, ctx.numbers, ctx.shape = text, count, rest[3:], outputs[0].shape
        ctx.save_for_backward(outputs[1], *rest[:3], *tensors)
        ctx.mark_non_differentiable(outputs[1])
        # Otherwise autograd would fill a cotangent the size of the tape with zeros.
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        request, plan = _decode(ctx.text)
        if request.wanted is None:
            raise RuntimeError("This solve was planned without a backward pass.")
        memory, starts, weights, seed, *inputs = ctx.saved_tensors
        first_step, segment = ctx.numbers
        schedule = Schedule(starts, weights, seed, first_step)
        states, arrays = inputs[: ctx.count], inputs[ctx.count :]
        trajectory = states[0].new_zeros(ctx.shape) if cotangents[0] is None else cotangents[0]
        finals = [
            torch.zeros_like(s) if c is None else c
            for s, c in zip(states, cotangents[2:], strict=True)
        ]

        with without_autocast(trajectory):
            if torch.is_grad_enabled():
                results = _differentiable_gradients(
                    request, states, arrays, schedule, [trajectory, *finals]
                )
            else:
                results = torch.ops.fastsde.solve_backward.default(
                    ctx.text, finals, arrays, *schedule, segment, trajectory, memory
                )
        found = zip(request.wanted, results[ctx.count :], strict=True)
        # None, not zeros, as from autograd: an optimiser's weight decay tells them apart.
        by_array = {array: gradient for array, gradient in found if array in plan.reached}
        return (*[None] * 7, *results[: ctx.count], *map(by_array.get, range(len(arrays))))


def _differentiable_gradients(
    request: Request,
    states: list[Tensor],
    arrays: list[Tensor],
    schedule: Schedule,
    cotangents: list[Tensor],
) -> list[Tensor | None]:
    """For create_graph=True: solves again in plain PyTorch, whose backward has a derivative."""
    # Fresh views, or an input that another was computed from would get its gradient twice.
    states = [s.view_as(s) if s.requires_grad else s.detach().requires_grad_() for s in states]
    arrays = [array.view_as(array) for array in arrays]
    trajectory, finals = reference.solve(request.program, states, arrays, schedule)
    pairs = [
        (o, c) for o, c in zip([trajectory, *finals], cotangents, strict=True) if o.requires_grad
    ]
    inputs = [*states, *(arrays[array] for array in request.wanted or ())]
    outputs, seeds = zip(*pairs, strict=True)
    return list(torch.autograd.grad(outputs, inputs, seeds, create_graph=True, allow_unused=True))


_library.impl("solve", _forward, "CompositeExplicitAutograd")
_library.impl("solve_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("fastsde::solve", _allocate)
torch.library.register_fake("fastsde::solve_backward", _allocate_gradients)
_library.impl("solve", _with_autograd, "Autograd")
