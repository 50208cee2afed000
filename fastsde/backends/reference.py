"""The `torch` backend: a step program in plain PyTorch operations, differentiated by autograd.

It shares neither the derivative table nor the plan with the fused backends, which makes it a
check on both.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastsde.backends.interface import Schedule
from fastsde.program import operations, philox
from fastsde.program.graph import Node, Program
from fastsde.program.regrouping import regrouper

# Noise is drawn for many steps at once: Philox takes a hundred operations whatever their size.
_NUMBERS_PER_DRAW = 1 << 18

Advance = Callable[[int, tuple[Tensor, ...]], Sequence[Tensor]]


def solve(
    program: Program, states: Sequence[Tensor], arrays: Sequence[Tensor], schedule: Schedule
) -> tuple[Tensor, list[Tensor]]:
    """The trajectory of the first state, and the final value of each."""
    body = program.nodes[len(states) :]
    functions = [_interpret(program, node, arrays, schedule, states[0]) for node in body]

    def advance(step: int, current: tuple[Tensor, ...]) -> list[Tensor]:
        values = list(current)
        for node, function in zip(body, functions, strict=True):
            values.append(function(step, *(values[arg] for arg in node.args)))
        return [values[p].expand_as(s) for p, s in zip(program.next_states, states, strict=True)]

    return run_steps(advance, states, schedule)


def run_steps(
    advance: Advance, states: Sequence[Tensor], schedule: Schedule
) -> tuple[Tensor, list[Tensor]]:
    """The loop around any step function, with outputs interpolated as the schedule says."""
    starts = schedule.output_starts.tolist()
    weights = schedule.output_weights.tolist()
    outputs = [states[0]]
    for step in range(schedule.steps):
        before = states[0]
        states = advance(step, tuple(states))
        for old, new in weights[starts[step] : starts[step + 1]]:
            outputs.append(torch.add(states[0] if new == 1 else new * states[0], before, alpha=old))
    return torch.stack(outputs), list(states)


def in_batches(draw: Callable[[range], Tensor], steps: int, size: int) -> Callable[[int], Tensor]:
    """step -> its slice of `draw(some steps)`, which is called for many steps of `size` at once."""
    length = max(1, _NUMBERS_PER_DRAW // max(1, size))
    held: dict[int, Tensor] = {}

    def get(step: int) -> Tensor:
        start = step - step % length
        if start not in held:
            held.clear()
            held[start] = draw(range(start, min(start + length, steps)))
        return held[start][step - start]

    return get


def _interpret(
    program: Program, node: Node, arrays: Sequence[Tensor], schedule: Schedule, like: Tensor
) -> Callable[..., Tensor]:
    """(step, *arguments) -> the node's value."""
    inputs = [arrays[array] for array in node.arrays]
    if node.op == "constant":
        constant = like.new_full((node.width,), node.number)
        return lambda step: constant
    if node.op == "load":
        return _by_step(inputs[0], node.integers[0])
    if node.op == "take":
        tables = _by_step(inputs[0], node.integers[0])
        return lambda step, index: _take(tables(step), index)
    if node.op == "row_matmul":
        matrices = _by_step(inputs[0], False)(0)
        if node.detail[0]:
            matrices = matrices.unflatten(-1, (-1, node.width))
            return lambda step, x: (x[..., None, :] @ matrices)[..., 0, :]
        matrices = matrices.unflatten(-1, (node.width, -1))
        return lambda step, x: (matrices @ x[..., None])[..., 0]
    if node.op == "lookup":
        knots, basis, data = inputs[0].tolist(), inputs[1], [term.unbind() for term in inputs[2:]]
        return lambda step: torch.stack(
            [basis[step, 0, j] * term[knots[step]] for j, term in enumerate(data)]
        ).sum(0)
    if node.op in ("normal", "uniform"):

        def draw(steps: range) -> Tensor:
            counters = range(steps.start + schedule.first_step, steps.stop + schedule.first_step)
            return philox.draw(
                node.op,
                schedule.seed,
                node.integers[0],
                counters,
                len(like),
                node.width,
                like.dtype,
            )

        return in_batches(draw, schedule.steps, len(like) * node.width)
    if node.op == "matmul":
        weight = inputs[0] if node.detail[0] else inputs[0].T
        return lambda step, x: x @ weight
    if node.op == "regroup":
        regroup = regrouper(node.sources, program.nodes[node.args[0]].width, like.device)
        return lambda step, x: regroup(x)
    function = operations.POINTWISE[node.op].reference
    return lambda step, *args: function(*args)


def _by_step(table: Tensor, per_step: int) -> Callable[[int], Tensor]:
    if per_step:
        # Unbound once: each indexing would cost a gradient of the whole table.
        return table.unbind().__getitem__
    shared = table[0] if table.dim() == 3 else table
    # The user's code may have saved a copy, and so be free to refill it before backward.
    shared = shared.clone() if torch.is_grad_enabled() else shared
    return lambda step: shared


def _take(table: Tensor, index: Tensor) -> Tensor:
    is_inside = (index >= 0) & (index < table.shape[-1])
    columns = index.where(is_inside, 0).long()
    if table.numel() == table.shape[-1]:
        taken = table.flatten()[columns]
    else:
        taken = table.gather(-1, columns.expand(len(table), -1))
    return taken.where(is_inside, torch.nan)
