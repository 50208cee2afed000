"""Encoded programs as the commands of csrc/cuda/task.h, with their barriers worked out."""

import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fastsde.backends.encoding import NOWHERE, ON_TAPE, Code, encode
from fastsde.cache import cached
from fastsde.program.graph import Node, Program
from fastsde.program.operations import POINTWISE, STRUCTURAL

PACK_BYTES = 16
ARRAY = struct.Struct("3q")
_COMMAND = struct.Struct("12i")
_INSTRUCTION_INTEGERS = 11
# Noise is written four columns at a time.
_ALIGNMENT = 4

# `encode` is told that the inbox is its tape, so the real tapes' operations go by other names.
_RENAMED = {"save": "store", "restore": "fetch"}
_OPERATIONS = (*POINTWISE, *STRUCTURAL, "emit", "collect", *_RENAMED.values())
SOURCES = ("load", "lookup", "normal", "uniform", "restore", "collect")


class Slot(NamedTuple):
    """An entry in the kernel's table of arrays."""

    # The field of `Launch` that holds the tensor, and its position if that field is a list.
    field: str
    position: int | None = None
    per_step: bool = True
    per_row: bool = True


class Command(NamedTuple):
    op: str
    width: int
    result: int = NOWHERE
    args: tuple[int, ...] = ()
    broadcast: int = 0
    array: int = 0
    detail: tuple[int, ...] = ()
    barrier: bool = False

    def pack(self, opcodes: Sequence[str]) -> bytes:
        args, detail = (*self.args, *[NOWHERE] * 3)[:3], (*self.detail, 0, 0, 0)[:3]
        head = (opcodes.index(self.op), self.barrier, self.width, self.result)
        return _COMMAND.pack(*head, *args, self.broadcast, self.array, *detail)


class Weight(NamedTuple):
    array: int
    transposed: int
    inputs: int
    outputs: int
    offset: int = 0


class Lowered(NamedTuple):
    """See `Task` in task.h."""

    prologue: list[Command]
    loop: list[Command]
    epilogue: list[Command]
    feed: list[Command]
    slots: list[Slot]
    weights: list[Weight]
    tables: list[int]
    register_columns: int
    inbox_columns: int
    arrays_offset: int
    # Offsets in the image: where each weight starts, and then where the last one ends.
    boundaries: list[int]

    @property
    def commands(self) -> list[Command]:
        return [*self.prologue, *self.loop, *self.epilogue, *self.feed]

    @property
    def row_columns(self) -> int:
        return self.register_columns + 2 * self.inbox_columns


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@cached(lambda lowered, program, *_: program.size)
def lower(program: Program, itemsize: int, fed: bool, checkpoints: bool) -> Lowered:
    """If `fed`, feeders run the sources a step ahead, which takes more shared memory."""
    workers, feeders, inbox_columns = _split(program, fed)
    code = encode(workers, _OPERATIONS, _ALIGNMENT)
    translator = _Translator(code.register_columns)
    body = translator.commands(code)
    feed = translator.commands(encode(feeders, _OPERATIONS, _ALIGNMENT))

    prologue, loop = body[: code.invariant_count], body[code.invariant_count :]
    epilogue, column = [], 0
    for state in range(len(program.next_states)):
        place, width, source = code.states[3 * state : 3 * state + 3]
        slot = translator.slot(Slot("states", state))
        prologue.append(Command("load", width, place, array=slot))
        epilogue.append(Command("save", width, args=(place,), array=slot))
        if checkpoints:
            slot = translator.slot(Slot("checkpoints"))
            loop.insert(0, Command("save", width, args=(place,), array=slot, detail=(column, 1)))
        if source != place:
            loop.append(Command("detach", width, place, (translator.place(source),)))
        column += width

    arrays_offset = _COMMAND.size * sum(map(len, (prologue, loop, epilogue, feed)))
    boundaries = [round_up(arrays_offset + ARRAY.size * len(translator.slots), PACK_BYTES)]
    for weight in translator.weights:
        size = round_up(weight.inputs * itemsize, PACK_BYTES) * weight.outputs
        boundaries.append(boundaries[-1] + size)
    loop = [
        c._replace(detail=(c.detail[0], boundaries[c.array], c.detail[2]), array=0)
        if c.op == "matmul"
        else c
        for c in loop
    ]
    weights = [w._replace(offset=boundaries[i]) for i, w in enumerate(translator.weights)]
    # The weights' descriptions come first in the tables.
    head = [integer for weight in weights for integer in weight]
    loop = [c._replace(detail=(c.detail[0] + len(head),)) if c.op == "regroup" else c for c in loop]
    return Lowered(
        prologue,
        place_barriers(loop),
        epilogue,
        feed,
        translator.slots,
        weights,
        head + translator.tables,
        code.register_columns,
        inbox_columns,
        arrays_offset,
        boundaries,
    )


def place_barriers(loop: Iterable[Command]) -> list[Command]:
    """Marks each command that could otherwise race with an earlier one of the same step.

    A register keeps its width when it is reused, so each of its columns always belongs to the same
    thread. Two accesses race only if one writes, and one reaches into other threads' columns.
    """
    commands = []
    # Register -> (writes, reaches across) of each access since the last barrier.
    seen: dict[int, set[tuple[bool, bool]]] = {}
    for command in loop:
        accesses = [(command.result, True, command.op in ("normal", "uniform"))]
        gathers = command.op in ("matmul", "regroup")
        for i, arg in enumerate(command.args):
            accesses.append((arg, False, (gathers and i == 0) or bool(command.broadcast >> i & 1)))
        accesses = [access for access in accesses if access[0] != NOWHERE]
        barrier = any(
            (writes or wrote) and (across or was_across)
            for place, writes, across in accesses
            for wrote, was_across in seen.get(place, ())
        )
        if barrier:
            seen.clear()
        for place, writes, across in accesses:
            seen.setdefault(place, set()).add((writes, across))
        commands.append(command._replace(barrier=barrier))
    return commands


def _split(program: Program, fed: bool) -> tuple[Program, Program, int]:
    """The workers' program, the feeders', and the width of the inbox between them."""
    workers: list[Node] = []
    feeders: list[Node] = []
    moved: list[int] = []
    invariant = program.invariant_nodes()
    columns = 0
    for position, original in enumerate(program.nodes):
        args = tuple(moved[arg] for arg in original.args)
        node = original._replace(op=_RENAMED.get(original.op, original.op), args=args)
        if fed and original.op in SOURCES and position not in invariant:
            feeders.append(node._replace(args=()))
            feeders.append(Node("save", 0, (len(feeders) - 1,), detail=(columns,)))
            workers.append(Node("restore", node.width, detail=(columns,)))
            columns += round_up(node.width, _ALIGNMENT)
            if original.op == "collect":
                workers.append(Node("add", node.width, (args[0], len(workers) - 1)))
        else:
            workers.append(node)
        moved.append(len(workers) - 1)
    next_states = tuple(moved[position] for position in program.next_states)
    return Program(tuple(workers), next_states), Program(tuple(feeders), ()), columns


class _Translator:
    """Turns instructions into commands, and gathers the tables that those refer to."""

    def __init__(self, register_columns: int) -> None:
        self.register_columns = register_columns
        self.slots: list[Slot] = []
        self.weights: list[Weight] = []
        self.tables: list[int] = []
        self._regroupings: dict[tuple[int, ...], int] = {}

    def place(self, place: int) -> int:
        return place - ON_TAPE + self.register_columns if place >= ON_TAPE else place

    def slot(self, slot: Slot) -> int:
        return _intern(self.slots, slot)

    def commands(self, code: Code) -> list[Command]:
        flat, size = code.instructions, _INSTRUCTION_INTEGERS
        rows = [flat[start : start + size] for start in range(0, len(flat), size)]
        ends = [*(row[-1] for row in rows), len(code.details)][1:]
        return [
            self._command(row, code.details[row[-1] : end])
            for row, end in zip(rows, ends, strict=True)
        ]

    def _command(self, instruction: list[int], details: list[int]) -> Command:
        opcode, width, result, *operands, array_count, _ = instruction
        op, args, arg_widths = _OPERATIONS[opcode], operands[:3], operands[3:]
        arrays, detail = details[:array_count], tuple(details[array_count:])
        places = tuple(map(self.place, args))
        command = Command(op, width or arg_widths[0], self.place(result), places, detail=detail)
        if op in POINTWISE:
            narrow = (i for i, arg_width in enumerate(arg_widths) if arg_width == 1 < width)
            return command._replace(broadcast=sum(1 << i for i in narrow))
        if op == "load":
            slot = self.slot(Slot("arrays", arrays[0], *map(bool, detail)))
            return command._replace(array=slot, detail=())
        if op == "fetch":
            return command._replace(op="load", array=self.slot(Slot("restored")))
        if op == "store":
            return command._replace(op="save", array=self.slot(Slot("saved")))
        if op in ("emit", "collect"):
            return command._replace(array=self.slot(Slot("trajectory")))
        if op == "lookup":
            self.slots += [Slot("arrays", array) for array in arrays]
            return command._replace(array=len(self.slots) - array_count, detail=(array_count - 2,))
        if op == "matmul":
            # `array` numbers the weight until its offset is known.
            weight = Weight(self.slot(Slot("arrays", arrays[0])), detail[0], arg_widths[0], width)
            number = _intern(self.weights, weight)
            return command._replace(array=number, detail=(weight.inputs, 0, detail[1]))
        if op == "regroup":
            if detail not in self._regroupings:
                self._regroupings[detail] = len(self.tables)
                self.tables += detail
            return command._replace(detail=(self._regroupings[detail],))
        return command


def _intern(items: list, item: object) -> int:
    if item not in items:
        items.append(item)
    return items.index(item)
