"""Where the programs of a solve find their arrays."""

import inspect
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from fastsde.program.graph import Node, Program
from fastsde.program.prologue import Name, Writer, as_one_call
from fastsde.program.symbols import column_blocks, with_unit_stride
from fastsde.program.time_program import TimeProgram

_column_blocks, _as_array = inspect.unwrap(column_blocks), as_one_call(with_unit_stride)


class Wiring:
    """Arrays are slots in one list of values, which holds, in order:

    - the inputs, which autograd follows;
    - the fixed tensors, which are our own and depend on the grid alone. With a time program they
      end with its schedule's two tables and its first states;
    - the blocks of columns of each input in `splits`;
    - the time program's results, each a table of (steps, 1, width).

    Only a fixed tensor is ever two arrays, so no gradients have to be added up.
    """

    def __init__(
        self,
        program: Program,
        arrays: Sequence[int],
        inputs: int,
        fixed: int = 0,
        splits: Sequence[tuple[int, tuple[int, ...]]] = (),
        time_program: Program | None = None,
        time_arrays: Sequence[int] = (),
    ) -> None:
        self.program, self.arrays, self.inputs = program, arrays, inputs
        self.time_program, self.time_arrays = time_program, time_arrays
        self.time_start = fixed - (2 + len(time_program.next_states) if time_program else 0)
        # (the input, its blocks' widths, their slots)
        self._splits: list[tuple[int, tuple[int, ...], range]] = []
        # A block's slot -> the input, the block's first column, and its width.
        self.blocks: dict[int, tuple[int, int, int]] = {}
        self._input_behind = {slot: slot for slot in range(inputs)}
        self.first_table = inputs + fixed
        for whole, widths in splits:
            slots = range(self.first_table, self.first_table + len(widths))
            self._splits.append((whole, widths, slots))
            columns = itertools.accumulate(widths, initial=0)
            self.blocks |= {
                s: (whole, c, w) for s, c, w in zip(slots, columns, widths, strict=False)
            }
            self._input_behind.update(dict.fromkeys(slots, whole))
            self.first_table = slots.stop

    def values(self, inputs: Sequence[Tensor], fixed: Sequence[Tensor]) -> list[Tensor]:
        """All but the time program's results."""
        values = [*map(with_unit_stride, inputs), *fixed]
        for whole, widths, _ in self._splits:
            values += _column_blocks(values[whole], widths)
        return values

    def inputs_behind(self, slots: Collection[int]) -> list[int]:
        return sorted({self._input_behind[slot] for slot in slots if slot in self._input_behind})

    def wanted(self, needs_gradient: Sequence[bool] | None) -> tuple[Any, Any]:
        """From the inputs that need a gradient, the arrays that do: the step's, then time's."""
        if needs_gradient is None:
            return None, None
        slots = {slot for slot, whole in self._input_behind.items() if needs_gradient[whole]}
        of_time = tuple(array for array, slot in enumerate(self.time_arrays) if slot in slots)
        if self.time_program:
            active: set[int] = set()
            for position, node in enumerate(self.time_program.nodes):
                if node.op != "detach" and ({*node.args} & active or {*node.arrays} & {*of_time}):
                    active.add(position)
            results = enumerate(self.time_program.next_states, self.first_table)
            slots.update(slot for slot, position in results if position in active)
        return tuple(a for a, slot in enumerate(self.arrays) if slot in slots), of_time or None

    def time_program_for(self, reached: Collection[int]) -> Program:
        """With the results detached whose arrays are not `reached`, since None is not zeros."""
        assert self.time_program
        nodes, results = list(self.time_program.nodes), list(self.time_program.next_states)
        for table, position in enumerate(self.time_program.next_states):
            if self.arrays.index(self.first_table + table) not in reached:
                results[table] = len(nodes)
                nodes.append(Node("detach", nodes[position].width, (position,)))
        return Program(tuple(nodes), tuple(results))

    def new_gradients(self, values: Sequence[Tensor], reached: Collection[int]) -> list[Any]:
        """Room for the gradient of each slot in `reached`. Blocks lie in that of their input."""
        gradients: list[Any] = [None] * len(values)
        for whole, widths, slots in self._splits:
            unreached = [slot for slot in slots if slot not in reached]
            if len(unreached) < len(slots):
                gradients[whole] = new_gradient(values[whole])
                gradients[slots.start : slots.stop] = gradients[whole].split_with_sizes(widths, 1)
                for slot in unreached:
                    gradients[slot].zero_()
        for slot in reached:
            if gradients[slot] is None:
                gradients[slot] = new_gradient(values[slot])
        return gradients


def new_gradient(tensor: Tensor, new: Callable[..., Tensor] = torch.empty_like) -> Tensor:
    """Contiguous. The keyword that says so costs more than asking whether it is needed."""
    if tensor.is_contiguous():
        return new(tensor)
    return new(tensor, memory_format=torch.contiguous_format)


def wire(
    writer: Writer, program: Program, arrays: Sequence[Tensor], time: TimeProgram | None
) -> tuple[Wiring, list[Name | None]]:
    """Also what a prologue must give for it: the inputs, then the fixed tensors.

    To be called under the writer. An array that it does not know is an input, named None.
    """
    results = time.results if time else []
    tensors = [a for i, a in enumerate(arrays) if i not in results] + (time.arrays if time else [])
    names = [
        writer.name_of(_as_array(tensor) if writer.is_early(writer.name_of(tensor)) else tensor)
        for tensor in tensors
    ]
    # The first block's name -> the whole's, and the blocks' widths.
    splits: dict[Name, tuple[Name, tuple[int, ...]]] = {}
    for name in names:
        call = writer.late_call(name)
        if name and call and call.function is _column_blocks:
            beside, whole = writer.results_beside(name), writer.value(call.args[0])
            # Only a weight's gradient may lie within a larger one.
            fits = whole.dim() == 2 or not whole.requires_grad
            if fits and all(names.count(block) <= 1 for block in beside):
                splits[beside[0]] = call.args[0], tuple(map(int, call.args[1]))
    blocks = [block for first in splits for block in writer.results_beside(first)]
    is_input = [not (writer.is_early(name) or name in blocks) for name in names]
    inputs = [*itertools.compress(names, is_input), *(whole for whole, _ in splits.values())]
    fixed = [*filter(writer.is_early, names), *map(writer.name_of, time.start if time else ())]
    others, own = [*fixed, *blocks], itertools.count()
    slots = iter(
        [
            next(own) if is_own else len(inputs) + others.index(name)
            for name, is_own in zip(names, is_input, strict=True)
        ]
    )
    first_table = len(inputs) + len(others)
    wiring = Wiring(
        program,
        [
            first_table + results.index(i) if i in results else next(slots)
            for i in range(len(arrays))
        ],
        len(inputs),
        len(fixed),
        [(next(own), widths) for _, widths in splits.values()],
        time.program if time else None,
        list(slots),
    )
    return wiring, [*inputs, *fixed]
