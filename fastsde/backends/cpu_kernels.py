"""A wiring on the CPU engine, by addresses alone.

Making a tensor costs as much as a step of a small model, so none is made for a weight's blocks or
for the time program's tables. Those tables and both tapes lie in the one tensor `memory`.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastsde.backends import tape_memory
from fastsde.backends.cpu_jobs import ALIGNMENT, NOTHING, Described, Jobs, aligned, described
from fastsde.backends.interface import Schedule
from fastsde.backends.loops import Loop
from fastsde.backends.node import Kernels
from fastsde.program.wiring import Wiring, new_gradient


class CpuKernels(Kernels):
    def __init__(self, wiring: Wiring, engine: Any, loop: Loop, time_loop: Loop | None) -> None:
        super().__init__(wiring, engine, loop, time_loop)
        self._threads = engine.threads
        size = self._itemsize = loop.dtype.itemsize
        self._jobs = Jobs(
            loop.plan, loop.request.layout, loop.batch, loop.steps, loop.segment, size
        )
        self._tape_bytes = math.prod(loop.memory_shape) * size
        sizes, widths = [self._tape_bytes], []
        if time_loop:
            self._time_jobs = Jobs(time_loop.plan, time_loop.request.layout, loop.steps, 1, 1, size)
            widths = [width for _, width in time_loop.state_shapes]
            sizes += [loop.steps * width * size for width in widths]
            sizes.append(math.prod(time_loop.memory_shape) * size)
        ends = list(itertools.accumulate(-(-size // ALIGNMENT) * ALIGNMENT for size in sizes))
        self._length = ends[-1] // size
        self._time_tape = (ends[-2], sizes[-1]) if time_loop else (0, 0)
        # Their gradients lie as they do, in memory of their own: (offset, description less address)
        self._first_table, self._tables_length = ends[0], (self._time_tape[0] - ends[0]) // size
        self._tables = [
            (start - ends[0], (3, loop.steps, 1, width, width, width, 1))
            for start, width in zip(ends, widths, strict=False)
        ]
        # For each slot with a gradient: the input in whose gradient it lies, and the bytes before.
        self._places = {
            slot: (whole, column * size)
            for slot, (whole, column, _) in wiring.blocks.items()
            if slot in self.reached
        } | {slot: (slot, 0) for slot in self.reached if slot < wiring.inputs}
        self._wanted = sorted({whole for whole, _ in self._places.values()})
        self._partly = {w for slot, (w, *_) in wiring.blocks.items() if slot not in self.reached}

    def _values(
        self, inputs: Sequence[Tensor], fixed: Sequence[Tensor], tables: int, alive: list[Tensor]
    ) -> list[Described]:
        """`tables` is the address of the first."""
        wiring = self.wiring
        values = described((*inputs, *fixed[: wiring.time_start]), alive)
        values += [NOTHING] * (len(fixed) - wiring.time_start)
        for whole, column, width in wiring.blocks.values():
            address, rank, rows, *rest = values[whole]
            if column + width > rest[rank - 2]:
                raise ValueError("An array has fewer columns than the program reads.")
            address += column * self._itemsize
            values.append(
                (address, 2, rows, width, rest[1], 1)
                if rank == 2
                else (address, 3, rest[0], rows, width, rest[3], rest[2], 1)
            )
        for offset, sizes in self._tables:
            values.append((tables + offset, *sizes))
        return values

    def forward(
        self,
        states: Sequence[Tensor],
        inputs: Sequence[Tensor],
        fixed: Sequence[Tensor],
        schedule: Schedule,
    ) -> tuple[tuple[Tensor, Tensor, list[Tensor]], list[Tensor]]:
        wiring, like, shapes, threads = (
            self.wiring,
            states[0],
            self.loop.state_shapes,
            self._threads(),
        )
        starts, weights, seed, first_step = schedule
        memory = tape_memory.empty_like(like, (self._length,), self.loop.recycles)
        trajectory = like.new_empty((weights.shape[0] + 1, *shapes[0]))
        finals = [like.new_empty(shape) for shape in shapes]
        alive: list[Tensor] = []
        address, seed_address = memory.data_ptr(), seed.data_ptr()
        values = self._values(inputs, fixed, address + self._first_table, alive)
        if self.time_loop:
            self._time_jobs.run(
                threads,
                (0, 0, 0, seed_address),
                (address + self._time_tape[0], self._time_tape[1]),
                NOTHING,
                [(NOTHING, table[0]) for table in values[wiring.first_table :]],
                map(values.__getitem__, wiring.time_arrays),
            )
        whole, *firsts = described((trajectory, *states), alive)
        self._jobs.run(
            threads,
            (first_step, starts.data_ptr(), weights.data_ptr(), seed_address),
            (address, self._tape_bytes),
            whole,
            zip(firsts, map(Tensor.data_ptr, finals), strict=True),
            map(values.__getitem__, wiring.arrays),
        )
        return (trajectory, memory, finals), []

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
        wiring, loop, time_loop, threads = self.wiring, self.loop, self.time_loop, self._threads()
        starts, weights, seed, first_step = schedule
        alive = [aligned(memory)]
        address, seed_address = alive[0].data_ptr(), seed.data_ptr()
        values = self._values(inputs, fixed, address + self._first_table, alive)

        gradients: list[Any] = [None] * wiring.inputs
        for whole in self._wanted:
            new = torch.zeros_like if whole in self._partly else torch.empty_like
            gradients[whole] = new_gradient(inputs[whole], new)
        # For each slot with a gradient: its address, and the length of the rows that it lies in.
        places = {
            slot: (gradients[whole].data_ptr() + offset, values[whole][1 + values[whole][1]])
            for slot, (whole, offset) in self._places.items()
        }
        tables = []
        if time_loop and time_loop.plan.backward:
            alive.append(room := memory.new_empty(self._tables_length))
            for slot, (offset, rest) in enumerate(self._tables, wiring.first_table):
                start, width = room.data_ptr() + offset, rest[3]
                places[slot] = (start, width)
                tables.append(((start, 2, 0, 0, width) if slot in self.reached else NOTHING, start))

        earlier = [memory.new_empty(shape) for shape in loop.state_shapes]
        whole_trajectory, *lasts = described((trajectory, *finals), alive)
        self._jobs.run(
            threads,
            (first_step, starts.data_ptr(), weights.data_ptr(), seed_address),
            (address, self._tape_bytes),
            whole_trajectory,
            zip(lasts, map(Tensor.data_ptr, earlier), strict=True),
            map(values.__getitem__, wiring.arrays),
            [n for array in loop.reached for n in (array, *places[wiring.arrays[array]])],
        )
        if time_loop and time_loop.reached:
            slots = wiring.time_arrays
            self._time_jobs.run(
                threads,
                (0, 0, 0, seed_address),
                (address + self._time_tape[0], self._time_tape[1]),
                NOTHING,
                tables,
                map(values.__getitem__, slots),
                [n for array in time_loop.reached for n in (array, *places[slots[array]])],
            )
        return [*earlier, *gradients]
