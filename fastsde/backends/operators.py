"""Running a step program on given arrays, and the `torch.library` operators that tracers see.

An operator's arguments must be plain data, so the program travels as JSON. That also makes
compiled graphs that are cached on disk independent of the process that made them. A solve that
nothing traces skips the dispatcher, which costs as much as a small kernel.
"""

import functools
import json
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastsde.backends import reference
from fastsde.backends.choosing import registry
from fastsde.backends.interface import Backend, Layout, Schedule
from fastsde.backends.loops import Loop, Request, request_for
from fastsde.backends.node import Kernels
from fastsde.cache import cached
from fastsde.errors import FallbackWarning
from fastsde.program.graph import Node, Program
from fastsde.program.symbols import with_unit_stride
from fastsde.program.wiring import Wiring
from fastsde.torch_internals import below_autograd, is_untraced

_COMMON = (
    "str request, Tensor[] states, Tensor[] arrays, Tensor output_starts, Tensor output_weights, "
    "Tensor seed, SymInt first_step"
)
_library = torch.library.Library("fastsde", "DEF")
# -> trajectory, memory, *final states
_library.define(f"solve({_COMMON}, SymInt segment) -> Tensor[]")
# `states` and `trajectory` are cotangents. -> the gradients of the states, then of reached arrays
_library.define(
    f"solve_backward({_COMMON}, SymInt segment, Tensor trajectory, Tensor memory) -> Tensor[]"
)
# For torch.export: it is planned when it runs, so for any batch and machine. -> trajectory, *finals
_library.define(f"solve_anywhere({_COMMON}) -> Tensor[]")


def make_request(
    backend: str, program: Program, states: Sequence[Tensor], arrays: Sequence[Tensor], steps: int
) -> Request:
    """Raises KernelUnavailableError if the backend cannot run this solve."""
    y0, wanted = states[0], None
    engine = registry.load(backend, y0.device)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*states, *arrays)):
        wanted = tuple(position for position, array in enumerate(arrays) if array.requires_grad)
    return request_for(backend, engine, program, wanted, steps, y0.shape[0], y0)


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
    if torch.compiler.is_exporting():
        text = _encode(Request(backend, program, None, False, Layout()))
        trajectory, *finals = torch.ops.fastsde.solve_anywhere(text, states, arrays, *schedule)
        return trajectory, finals
    request = choose(backend, program, states, arrays, schedule.steps, warn)
    if request is None:
        return reference.solve(program, states, arrays, schedule)
    return solve(request, states, arrays, schedule)


def arguments(
    request: Request, states: Sequence[Tensor], arrays: Sequence[Tensor], schedule: Schedule
) -> tuple[Any, ...]:
    """The arguments of torch.ops.fastsde.solve."""
    segment = Loop(request, schedule.steps, states[0].shape[0], states[0].dtype).segment
    return (_encode(request), list(states), list(arrays), *schedule, segment)


def solve(
    request: Request, states: Sequence[Tensor], arrays: Sequence[Tensor], schedule: Schedule
) -> tuple[Tensor, list[Tensor]]:
    kind = Loop if is_untraced(states[0]) else _TracedLoop
    loop = kind(request, schedule.steps, states[0].shape[0], states[0].dtype)
    trajectory, _, finals = _in_node(loop, states, arrays, schedule)
    return trajectory, finals


def _in_node(
    loop: Loop, states: Sequence[Tensor], arrays: Sequence[Tensor], schedule: Schedule
) -> tuple[Tensor, Tensor, list[Tensor]]:
    request, is_direct = loop.request, type(loop) is Loop
    wiring = Wiring(request.program, range(len(arrays)), len(arrays))
    engine = registry.load(request.backend, states[0].device)
    kernels = Kernels(wiring, engine, loop, is_direct=is_direct)
    return kernels(states, arrays, (), _contiguous(schedule))


class _TracedLoop(Loop):
    def forward(
        self, engine: Backend, states: Sequence[Tensor], arrays: list[Tensor], schedule: Schedule
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        self._trajectory_shape = (schedule.output_weights.shape[0] + 1, *states[0].shape)
        with below_autograd():
            trajectory, memory, *finals = torch.ops.fastsde.solve.default(
                _encode(self.request), states, arrays, *schedule, self.segment
            )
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
        *finals, trajectory = (
            memory.new_zeros(shape) if cotangent is None else cotangent
            for cotangent, shape in zip(
                [*finals, trajectory], [*self.state_shapes, self._trajectory_shape], strict=True
            )
        )
        results: list[Tensor] = torch.ops.fastsde.solve_backward.default(
            _encode(self.request), finals, arrays, *schedule, self.segment, trajectory, memory
        )
        for array, gradient in zip(self.reached, results[len(finals) :], strict=True):
            gradients[array].copy_(gradient)
        return results[: len(finals)]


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


def _contiguous(schedule: Schedule) -> Schedule:
    starts, weights, seed, first_step = schedule
    return Schedule(starts.contiguous(), weights.contiguous(), seed, first_step)


def _forward(
    is_fake: bool, text: str, states: list[Tensor], arrays: list[Tensor], *rest: Any
) -> list[Tensor]:
    request, schedule, y0 = _decode(text), Schedule(*rest[:4]), states[0]
    loop = Loop(request, schedule.steps, y0.shape[0], y0.dtype, rest[4])
    if is_fake:
        trajectory, memory, finals = loop.allocate(y0, schedule)
    else:
        states, arrays = ([*map(with_unit_stride, tensors)] for tensors in (states, arrays))
        engine = registry.load(request.backend, y0.device)
        trajectory, memory, finals = loop.forward(engine, states, arrays, _contiguous(schedule))
    return [trajectory, memory, *finals]


def _backward(
    is_fake: bool, text: str, finals: list[Tensor], arrays: list[Tensor], *rest: Any
) -> list[Tensor]:
    request, schedule, (segment, trajectory, memory) = _decode(text), Schedule(*rest[:4]), rest[4:]
    loop = Loop(request, schedule.steps, finals[0].shape[0], memory.dtype, segment)
    gradients = {array: arrays[array].new_empty(arrays[array].shape) for array in loop.reached}
    if is_fake:
        return [*(final.new_empty(final.shape) for final in finals), *gradients.values()]
    earlier = loop.backward(
        registry.load(request.backend, memory.device),
        [*map(with_unit_stride, finals)],
        with_unit_stride(trajectory),
        [*map(with_unit_stride, arrays)],
        _contiguous(schedule),
        memory,
        gradients,
    )
    return [*earlier, *gradients.values()]


def _with_autograd(
    text: str, states: list[Tensor], arrays: list[Tensor], *rest: Any
) -> list[Tensor]:
    schedule = Schedule(*rest[:4])
    loop = _TracedLoop(_decode(text), schedule.steps, states[0].shape[0], states[0].dtype, rest[4])
    trajectory, memory, finals = _in_node(loop, states, arrays, schedule)
    return [trajectory, memory, *finals]


def _anywhere(text: str, states: list[Tensor], arrays: list[Tensor], *rest: Any) -> list[Tensor]:
    if torch.compiler.is_exporting():
        with below_autograd():
            results: list[Tensor] = torch.ops.fastsde.solve_anywhere(text, states, arrays, *rest)
        return results
    backend, program, *_ = _decode(text)
    warn = functools.partial(warnings.warn, category=FallbackWarning)
    trajectory, finals = run(backend, program, states, arrays, Schedule(*rest), warn)
    return [trajectory, *finals]


def _anywhere_fake(
    text: str, states: list[Tensor], arrays: list[Tensor], *rest: Any
) -> list[Tensor]:
    trajectory = states[0].new_empty(rest[1].shape[0] + 1, *states[0].shape)
    return [trajectory, *(state.new_empty(state.shape) for state in states)]


for _name, _function in (("solve", _forward), ("solve_backward", _backward)):
    _library.impl(_name, functools.partial(_function, False), "CompositeExplicitAutograd")
    torch.library.register_fake(f"fastsde::{_name}", functools.partial(_function, True))
_library.impl("solve", _with_autograd, "Autograd")
for _key in ("Autograd", "CompositeExplicitAutograd"):
    _library.impl("solve_anywhere", _anywhere, _key)
torch.library.register_fake("fastsde::solve_anywhere", _anywhere_fake)
