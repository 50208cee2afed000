"""The fused solve and its backward pass, as `torch.library` operators.

An operator's arguments must be plain data, so the program travels as JSON. That also makes
compiled graphs that are cached on disk independent of the process that made them. An eager solve
that nothing traces skips the dispatcher, which costs as much as a small kernel.
"""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastsde.backends import reference, registry, rereading, tape_memory
from fastsde.backends.interface import Job, Layout, Schedule
from fastsde.cache import cached
from fastsde.precision import without_autocast
from fastsde.program.graph import Node, Program
from fastsde.program.plan import Plan, make_plan
from fastsde.program.symbols import with_unit_stride
from fastsde.torch_internals import (
    below_autograd,
    count_dispatch_modes,
    is_jit_tracing,
    is_legacy_batched,
    is_wrapper,
)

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


def choose(
    backend: str,
    program: Program,
    states: Sequence[Tensor],
    arrays: Sequence[Tensor],
    steps: int,
    warn: registry.Warn,
) -> Request | None:
    """`backend` may be "auto". None stands for the `torch` backend."""
    return registry.first_available(
        backend,
        states[0].device,
        lambda name: make_request(name, program, states, arrays, steps),
        warn,
    )


def run(
    backend: str,
    program: Program,
    states: Sequence[Tensor],
    arrays: Sequence[Tensor],
    schedule: Schedule,
    warn: registry.Warn,
) -> tuple[Tensor, list[Tensor]]:
    """The trajectory of the first state, and the final value of each."""
    request = choose(backend, program, states, arrays, schedule.steps, warn)
    if request is None:
        return reference.solve(program, states, arrays, schedule)
    return solve(request, states, arrays, schedule)


def arguments(
    request: Request, states: Sequence[Tensor], arrays: Sequence[Tensor], schedule: Schedule
) -> tuple[Any, ...]:
    """The arguments of torch.ops.fastsde.solve."""
    return (_encode(request), list(states), list(arrays), *schedule, _segment(request, schedule))


def solve(
    request: Request, states: Sequence[Tensor], arrays: Sequence[Tensor], schedule: Schedule
) -> tuple[Tensor, list[Tensor]]:
    segment, arrays = _segment(request, schedule), list(map(with_unit_stride, arrays))
    is_direct = _is_untraced(states[0])
    if is_direct and request.wanted is None:
        trajectory, _, *finals = _forward(request, request.plan, states, arrays, schedule, segment)
    else:
        trajectory, _, *finals = _Solve.apply(
            (request, is_direct, len(states), schedule.first_step, segment),
            *schedule[:3],
            *states,
            *arrays,
        )
    return trajectory, finals


def _segment(request: Request, schedule: Schedule) -> int:
    return schedule.steps if request.keep_tape else math.isqrt(int(schedule.steps) - 1) + 1


def _is_untraced(tensor: Tensor) -> bool:
    has_mode = count_dispatch_modes() or is_jit_tracing()
    return type(tensor) in (Tensor, torch.nn.Parameter) and not (
        has_mode or torch.compiler.is_compiling()
    )


@cached(lambda text, request: len(text))
def _encode(request: Request) -> str:
    return json.dumps(request)


@cached(lambda request, text: request.program.size)
def _decode(text: str) -> Request:
    def frozen(item: Any) -> Any:
        return tuple(map(frozen, item)) if isinstance(item, list) else item

    backend, (nodes, next_states), wanted, keep_tape, layout = frozen(json.loads(text))
    program = Program(tuple(Node(*node) for node in nodes), next_states)
    return Request(backend, program, wanted, keep_tape, Layout(*layout))


def _as_operator(function: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
    def implementation(
        text: str, states: list[Tensor], arrays: list[Tensor], *rest: Any
    ) -> list[Tensor]:
        request, arrays = _decode(text), list(map(with_unit_stride, arrays))
        return function(request, request.plan, states, arrays, Schedule(*rest[:4]), *rest[4:])

    return implementation


def _allocate(
    request: Request,
    plan: Plan,
    states: Sequence[Tensor],
    arrays: Sequence[Tensor],
    schedule: Schedule,
    segment: int,
    new_tape: Callable[[Tensor, Any], Tensor] = Tensor.new_empty,
) -> list[Tensor]:
    y0, shape = states[0], request.layout.memory_shape
    if plan.backward is None:
        memory = y0.new_empty(0)
    elif plan.keeps_tape:
        memory = new_tape(y0, shape(schedule.steps, y0.shape[0], plan.tape_widths))
    else:
        segments = (schedule.steps + segment - 1) // segment
        memory = y0.new_empty(shape(segments, y0.shape[0], plan.forward.state_widths))
    trajectory = y0.new_empty(schedule.output_weights.shape[0] + 1, *y0.shape)
    return [trajectory, memory, *(state.new_empty(state.shape) for state in states)]


def _allocate_gradients(
    request: Request, plan: Plan, states: Sequence[Tensor], arrays: Sequence[Tensor], *rest: Any
) -> list[Tensor]:
    wanted = [arrays[array] for array in request.wanted or ()]
    return [tensor.new_empty(tensor.shape) for tensor in (*states, *wanted)]


def _job(
    request: Request,
    plan: Plan,
    arrays: Sequence[Tensor],
    schedule: Schedule,
    segment: int,
    memory: Tensor,
) -> Job:
    starts, weights, seed, first_step = schedule
    schedule = Schedule(starts.contiguous(), weights.contiguous(), seed, first_step)
    return Job(plan, request.layout, list(arrays), schedule, segment, memory)


def _forward(
    request: Request,
    plan: Plan,
    states: Sequence[Tensor],
    arrays: Sequence[Tensor],
    schedule: Schedule,
    segment: int,
) -> list[Tensor]:
    results = _allocate(request, plan, states, arrays, schedule, segment, tape_memory.empty_like)
    trajectory, memory, *finals = results
    if trajectory.numel():
        backend = registry.load(request.backend, trajectory.device)
        job = _job(request, plan, arrays, schedule, segment, memory)
        backend.forward(job, list(map(with_unit_stride, states)), finals, trajectory)
    return results


def _backward(
    request: Request,
    plan: Plan,
    states: Sequence[Tensor],
    arrays: Sequence[Tensor],
    schedule: Schedule,
    segment: int,
    trajectory: Tensor,
    memory: Tensor,
) -> list[Tensor]:
    trajectory = with_unit_stride(trajectory)
    results = _allocate_gradients(request, plan, states, arrays)
    gradients = dict(zip(request.wanted or (), results[len(states) :], strict=True))
    for array in list(gradients):
        if array not in plan.reached or not trajectory.numel():
            gradients.pop(array).zero_()
    if trajectory.numel():
        job = _job(request, plan, arrays, schedule, segment, memory)
        registry.load(request.backend, trajectory.device).backward(
            job, list(map(with_unit_stride, states)), trajectory, results[: len(states)], gradients
        )
    return results


def _with_autograd(
    request: Request,
    plan: Plan,
    states: list[Tensor],
    arrays: list[Tensor],
    schedule: Schedule,
    segment: int,
) -> list[Tensor]:
    facts = (request, False, len(states), schedule.first_step, segment)
    return list(_Solve.apply(facts, *schedule[:3], *states, *arrays))


class _Solve(torch.autograd.Function):
    """By hand, since register_autograd's flattening of lists costs as much as a small solve."""

    @staticmethod
    def forward(ctx: Any, facts: tuple[Any, ...], *tensors: Tensor) -> tuple[Tensor, ...]:
        request, is_direct, count, first_step, segment = ctx.facts = facts
        states, arrays = tensors[3 : 3 + count], tensors[3 + count :]
        schedule, plan = Schedule(tensors[0], tensors[1], tensors[2], first_step), request.plan
        ctx.plan = plan
        ctx.guards, saved = rereading.guard(plan, arrays) if is_direct else ([], [])
        if is_direct:
            outputs = _forward(request, plan, states, arrays, schedule, segment)
        else:
            with below_autograd():
                outputs = torch.ops.fastsde.solve.default(
                    _encode(request), states, arrays, *schedule, segment
                )
        ctx.shape = outputs[0].shape
        ctx.save_for_backward(outputs[1], *tensors, *saved)
        ctx.mark_non_differentiable(outputs[1])
        # Otherwise autograd would fill a cotangent the size of the tape with zeros.
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        request, is_direct, count, first_step, segment = ctx.facts
        if request.wanted is None:
            raise RuntimeError("This solve was planned without a backward pass.")
        memory, starts, weights, seed, *inputs = ctx.saved_tensors
        schedule = Schedule(starts, weights, seed, first_step)
        end = len(inputs) - len(ctx.guards)
        states, arrays = inputs[:count], inputs[count:end]
        trajectory = states[0].new_zeros(ctx.shape) if cotangents[0] is None else cotangents[0]
        finals = [
            torch.zeros_like(s) if c is None else c
            for s, c in zip(states, cotangents[2:], strict=True)
        ]
        as_they_were = rereading.as_they_were(arrays, ctx.guards, inputs[end:])
        results: Sequence[Tensor | None]
        with without_autocast(trajectory):
            if torch.is_grad_enabled():
                # The earlier values, with the history of the arrays themselves.
                arrays = [
                    a if a is b else b + (a - a.detach()).nan_to_num(0) if a.requires_grad else b
                    for a, b in zip(arrays, as_they_were, strict=True)
                ]
                results = _differentiable_gradients(
                    request, states, arrays, schedule, [trajectory, *finals]
                )
            elif is_direct and _is_untraced(trajectory) and not _is_batched(trajectory):
                # A saved-tensor hook may have given them other strides.
                as_they_were = list(map(with_unit_stride, as_they_were))
                results = _backward(
                    request, ctx.plan, finals, as_they_were, schedule, segment, trajectory, memory
                )
            else:
                results = torch.ops.fastsde.solve_backward.default(
                    _encode(request), finals, as_they_were, *schedule, segment, trajectory, memory
                )
        found = zip(request.wanted, results[count:], strict=True)
        # None, not zeros, as from autograd: an optimiser's weight decay tells them apart.
        by_array = {array: gradient for array, gradient in found if array in ctx.plan.reached}
        return (*[None] * 4, *results[:count], *map(by_array.get, range(len(arrays))))


def _is_batched(tensor: Tensor) -> bool:
    """As under jacobian(vectorize=True), where the dispatcher gives a clear error."""
    return is_legacy_batched(tensor) or is_wrapper(tensor)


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


_library.impl("solve", _as_operator(_forward), "CompositeExplicitAutograd")
_library.impl("solve_backward", _as_operator(_backward), "CompositeExplicitAutograd")
torch.library.register_fake("fastsde::solve", _as_operator(_allocate))
torch.library.register_fake("fastsde::solve_backward", _as_operator(_allocate_gradients))
_library.impl("solve", _as_operator(_with_autograd), "Autograd")
