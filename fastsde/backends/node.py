"""The one autograd node of a solve: weights split into blocks, the time program, then the steps."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastsde.backends import reference, rereading
from fastsde.backends.interface import Backend, Schedule
from fastsde.backends.loops import Loop, request_for
from fastsde.device_tables import is_capturing
from fastsde.errors import KernelUnavailableError
from fastsde.precision import without_autocast
from fastsde.program.symbols import with_unit_stride
from fastsde.program.wiring import Wiring
from fastsde.torch_internals import apply_function, is_untraced, never_compiled


def bind(
    wiring: Wiring,
    name: str,
    engine: Backend,
    needs_gradient: Sequence[bool] | None,
    steps: int,
    like: Tensor,
) -> "Kernels | None":
    """`needs_gradient` is for each input, or None if there will be no backward pass.

    Raises KernelUnavailableError if the backend cannot run the steps. None if it can run those,
    but not the time program.
    """
    wanted, time_wanted = wiring.wanted(needs_gradient)
    request = request_for(name, engine, wiring.program, wanted, steps, like.shape[0], like)
    loop, time_loop = Loop(request, steps, like.shape[0], like.dtype), None
    if wiring.time_program:
        program = wiring.time_program_for(loop.reached) if time_wanted else wiring.time_program
        try:
            request = request_for(name, engine, program, time_wanted, 1, steps, like)
        except KernelUnavailableError:
            return None
        time_loop = Loop(request, 1, steps, like.dtype)
    kind: type[Kernels] = getattr(engine, "kernels", Kernels) if loop.batch else Kernels
    return kind(wiring, engine, loop, time_loop)


class Kernels:
    """A wiring, ready to run on one backend at one batch size and number of steps.

    A backend may name a subclass as its `kernels`, to run the passes in a quicker way of its own.
    """

    def __init__(
        self,
        wiring: Wiring,
        engine: Backend,
        loop: Loop,
        time_loop: Loop | None = None,
        is_direct: bool = True,
    ) -> None:
        """`is_direct` is False where the loop is run by operators, for a tracer to see."""
        self.wiring, self.engine, self.is_direct = wiring, engine, is_direct
        self.loop, self.time_loop = loop, time_loop
        # The values that get a gradient, and the inputs that backward reads again.
        self.reached, reread = set[int](), set[int]()
        for each, slots in ((loop, wiring.arrays), (time_loop, wiring.time_arrays)):
            if each and each.plan.backward:
                self.reached.update(slots[array] for array in each.reached)
                reread.update(slots[array] for array in rereading.read_again(each.plan))
        self.reread = wiring.inputs_behind(reread) if is_direct else []

    def __call__(
        self,
        states: Sequence[Tensor],
        inputs: Sequence[Tensor],
        fixed: Sequence[Tensor],
        schedule: Schedule,
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The trajectory of the first state, the memory for backward, and the final states."""
        if self.loop.request.wanted is None:
            return self.forward(states, inputs, fixed, schedule)[0]
        apply = _apply_directly if self.is_direct else _Solve.apply
        trajectory, memory, *finals = apply((self, fixed, schedule), *states, *inputs)
        return trajectory, memory, finals

    def forward(
        self,
        states: Sequence[Tensor],
        inputs: Sequence[Tensor],
        fixed: Sequence[Tensor],
        schedule: Schedule,
    ) -> tuple[tuple[Tensor, Tensor, list[Tensor]], list[Tensor]]:
        """The loop's results; and the time program's, followed by its memory."""
        wiring, by_time = self.wiring, []
        values = wiring.values(inputs, fixed)
        if self.time_loop:
            zeros, once = _start_of_time(wiring, fixed, schedule)
            arrays = [values[slot] for slot in wiring.time_arrays]
            _, memory, tables = self.time_loop.forward(self.engine, zeros, arrays, once)
            by_time = [table.unsqueeze(1) for table in tables]
            values += by_time
            by_time.append(memory)
        arrays = [values[slot] for slot in wiring.arrays]
        states = list(map(with_unit_stride, states))
        return self.loop.forward(self.engine, states, arrays, schedule), by_time

    def backward(
        self,
        trajectory: Tensor | None,
        finals: Sequence[Tensor | None],
        inputs: Sequence[Tensor],
        fixed: Sequence[Tensor],
        schedule: Schedule,
        memory: Tensor,
        by_time: Sequence[Tensor],
    ) -> list[Tensor | None]:
        """The gradients of the states and then of the inputs."""
        wiring, loop, time_loop = self.wiring, self.loop, self.time_loop
        values = wiring.values(inputs, fixed)
        # A saved-tensor hook may have given them other strides.
        values += map(with_unit_stride, by_time[:-1])
        gradients = wiring.new_gradients(values, self.reached)
        slots = wiring.arrays
        earlier = loop.backward(
            self.engine,
            [c if c is None else with_unit_stride(c) for c in finals],
            None if trajectory is None else with_unit_stride(trajectory),
            [values[slot] for slot in slots],
            schedule,
            memory,
            {array: gradients[slots[array]] for array in loop.reached},
        )
        if time_loop and time_loop.reached:
            slots = wiring.time_arrays
            time_loop.backward(
                self.engine,
                [g if g is None else g.squeeze(1) for g in gradients[wiring.first_table :]],
                None,
                [values[slot] for slot in slots],
                _start_of_time(wiring, fixed, schedule)[1],
                by_time[-1],
                {array: gradients[slots[array]] for array in time_loop.reached},
            )
        return [*earlier, *gradients[: wiring.inputs]]

    def in_pytorch(
        self,
        states: Sequence[Tensor],
        inputs: Sequence[Tensor],
        fixed: Sequence[Tensor],
        schedule: Schedule,
    ) -> list[Tensor]:
        """The trajectory and the final states, by operations that autograd can follow."""
        wiring = self.wiring
        values = wiring.values(inputs, fixed)
        if wiring.time_program:
            zeros, once = _start_of_time(wiring, fixed, schedule)
            arrays = [values[slot] for slot in wiring.time_arrays]
            tables = reference.solve(wiring.time_program, zeros, arrays, once)[1]
            values += [table.unsqueeze(1) for table in tables]
        arrays = [values[slot] for slot in wiring.arrays]
        trajectory, finals = reference.solve(wiring.program, states, arrays, schedule)
        return [trajectory, *finals]


def _start_of_time(
    wiring: Wiring, fixed: Sequence[Tensor], schedule: Schedule
) -> tuple[list[Tensor], Schedule]:
    starts, weights, *zeros = fixed[wiring.time_start :]
    return zeros, Schedule(starts, weights, schedule.seed, 0)


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, facts: tuple[Any, ...], *tensors: Tensor) -> tuple[Tensor, ...]:
        kernels, fixed, schedule = ctx.facts = facts
        count = len(tensors) - kernels.wiring.inputs
        inputs = tensors[count:]
        ctx.guard, copies = rereading.guard(inputs, kernels.reread)
        (trajectory, memory, finals), by_time = kernels.forward(
            tensors[:count], inputs, fixed, schedule
        )
        ctx.final = finals[0].detach()
        ctx.ends = count, len(tensors), len(tensors) + len(copies)
        ctx.save_for_backward(*tensors, *copies, *by_time, memory)
        ctx.mark_non_differentiable(memory)
        # Otherwise autograd would fill a cotangent the size of the tape with zeros.
        ctx.set_materialize_grads(False)
        return trajectory, memory, *finals

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_backward(ctx, cotangents[0], cotangents[2:])


_apply_directly = apply_function(_Solve)


@never_compiled
def _backward(
    ctx: Any, trajectory: Tensor | None, finals: Sequence[Tensor | None]
) -> Sequence[Tensor | None]:
    kernels, fixed, schedule = ctx.facts
    saved, (count, end, copies_end) = ctx.saved_tensors, ctx.ends
    inputs = rereading.as_they_were(saved[count:end], ctx.guard, saved[end:copies_end])
    is_plain = not torch.is_grad_enabled()
    for cotangent in (trajectory, *finals) if kernels.is_direct else ():
        is_plain = is_plain and (cotangent is None or is_untraced(cotangent))
    if is_plain:
        by_time = saved[copies_end:-1]
        return kernels.backward(trajectory, finals, inputs, fixed, schedule, saved[-1], by_time)
    with without_autocast(saved[0]):
        return _differentiable_gradients(ctx, saved[:end], inputs, [trajectory, *finals])


def _differentiable_gradients(
    ctx: Any, given: Sequence[Tensor], inputs: Sequence[Tensor], cotangents: list[Tensor | None]
) -> list[Tensor | None]:
    """Solves again in plain PyTorch, whose backward can be differentiated, mapped or traced."""
    kernels, fixed, schedule = ctx.facts
    count, has_graph = ctx.ends[0], torch.is_grad_enabled()
    if kernels.is_direct and not is_capturing(given[0].device):
        # This reads every tensor again, and not only those that were guarded.
        with torch.no_grad():
            (_, _, finals), _ = kernels.forward(given[:count], inputs, fixed, schedule)
        rereading.check_repeated(finals[0], ctx.final)
    with torch.enable_grad():
        # Fresh views, or an input that another was computed from would get its gradient twice.
        # Those that were copied have the earlier values, and the history of the inputs themselves.
        leaves = [
            a.view_as(a) if a is b else b + (a - a.detach()).nan_to_num(0) if a.requires_grad else b
            for a, b in zip(given, [*given[:count], *inputs], strict=True)
        ]
        outputs = kernels.in_pytorch(leaves[:count], leaves[count:], fixed, schedule)
    pairs = zip(outputs, cotangents, strict=True)
    seeds = {output: c for output, c in pairs if c is not None and output.requires_grad}
    if not seeds:
        return [None] * len(leaves)
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    found = iter(
        torch.autograd.grad(
            list(seeds), wanted, list(seeds.values()), create_graph=has_graph, allow_unused=True
        )
    )
    return [next(found) if leaf.requires_grad else None for leaf in leaves]
