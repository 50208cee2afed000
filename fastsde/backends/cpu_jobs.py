"""The CPU engine's jobs: lists of integers, in the order that csrc/cpu/engine.cpp reads them."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

import fastsde._cpu as _cpu
from fastsde.backends import cpu_tiles
from fastsde.backends.interface import Layout
from fastsde.cache import cached
from fastsde.kernels.cpu import encode
from fastsde.program.graph import Program
from fastsde.program.plan import Plan, padded_width

# A tensor, as the engine takes it: its address, its rank, its shape and its strides.
Described = tuple[int, ...]

ALIGNMENT = 64
# A state or cotangent of zeros, or a trajectory that is not wanted.
NOTHING = (0,) * 8


class Jobs:
    """Those of one plan at given sizes. What does not change between them is laid out once."""

    def __init__(
        self, plan: Plan, layout: Layout, batch: int, steps: int, segment: int, itemsize: int
    ) -> None:
        alignment, self._instruction_set = layout.tile_columns, layout.variant[0]
        forward, replay, backward = (
            program and _code(program, plan.tape_widths, alignment) for program in plan[:3]
        )
        self._codes = (forward, None), (replay, backward)
        tiles = (alignment > 1, cpu_tiles.rows_of_tile(layout, batch))
        tape = (plan.keeps_tape, padded_width(plan.tape_widths, alignment))
        self._start = (itemsize, batch, *tiles, *tape, segment, steps)

    def run(
        self,
        threads: tuple[int, int],
        schedule: Sequence[int],
        memory: tuple[int, int],
        trajectory: Described,
        states: Iterable[tuple[Described, int]],
        arrays: Iterable[Described],
        gradients: Sequence[int] | None = None,
    ) -> None:
        """Runs the forward pass, or with `gradients` the backward pass.

        `schedule` is the first step and the addresses of its tensors, and `memory` an address and
        a size in bytes. Each state comes with the address of its result. For each gradient, there
        are its array, its address and its row stride.
        """
        numbers = [*self._start, *schedule, *memory, trajectory[0], *trajectory[5:7]]
        for state, result in states:
            numbers += (state[0], state[4], result)
        numbers += (len(gradients) // 3, *gradients) if gradients else (0,)
        for array in arrays:
            numbers += array
        _cpu.solve(self._instruction_set, *threads, *self._codes[gradients is not None], numbers)


def described(tensors: Iterable[Tensor | None], alive: list[Tensor]) -> list[Described]:
    """One that lacks unit stride along its columns is copied, and the copy added to `alive`."""
    result: list[Described] = []
    for tensor in tensors:
        if tensor is None:
            result.append(NOTHING)
            continue
        shape, strides = tensor.shape, tensor.stride()
        if strides[-1] != 1 and shape[-1] != 1:
            alive.append(tensor := tensor.contiguous())
            strides = tensor.stride()
        result.append((tensor.data_ptr(), len(strides), *shape, *strides))
    return result


def aligned(memory: Tensor) -> Tensor:
    """A saved-tensor hook may have moved it."""
    is_aligned = not memory.data_ptr() % ALIGNMENT and memory.is_contiguous()
    return memory if is_aligned else memory.new_empty(memory.shape).copy_(memory)


@cached(lambda code, program, *_: program.size)
def _code(program: Program, tape_widths: tuple[int, ...], alignment: int) -> Any:
    """`program`, encoded with each value on the tape moved to a multiple of `alignment`."""
    moved, old, new = {}, 0, 0
    for width in tape_widths:
        moved[old,] = (new,)
        old, new = old + width, new + padded_width([width], alignment)
    nodes = tuple(
        node._replace(detail=moved[(node.integers[0],)]) if node.op in ("save", "restore") else node
        for node in program.nodes
    )
    return _cpu.Code(*encode(Program(nodes, program.next_states), _cpu.opcodes, alignment))
