"""Programs as the flat instructions of csrc/shared/program.h, with registers allocated."""

import collections
import struct
from collections.abc import Collection, Sequence
from typing import NamedTuple

from fastsde.program.graph import Node, Program, prune
from fastsde.program.operations import POINTWISE

NOWHERE = -1
ON_TAPE = 1 << 30
NO_EPILOGUE, RELU, RELU_SLOPE = range(3)


class Code(NamedTuple):
    """The fields of `Code` in program.h, each struct flattened to its integers."""

    instructions: list[int]
    details: list[int]
    states: list[int]
    invariant_count: int
    register_columns: int


def encode(program: Program, opcodes: Sequence[str], alignment: int = 1) -> Code:
    """`opcodes` lists the engine's operations in order.

    Registers start at multiples of `alignment`, and are reused only for values of the same width.

    Taped values are computed into and read from the tape itself, so only states are ever copied
    there, and no `restore` is left to run.
    """
    program = _copy_swapped_states(program)
    program = _fuse(_gather_products(program) if alignment == 1 else program)
    nodes, state_count = program.nodes, len(program.next_states)
    invariant = program.invariant_nodes()
    order = sorted(range(len(nodes)), key=lambda p: (p >= state_count, p not in invariant))
    on_tape, implied = _tape_places(program)
    registers, columns = _allocate_registers(program, order, on_tape.keys(), alignment)
    places = on_tape | registers

    instructions: list[int] = []
    details: list[int] = []
    for position in order[state_count:]:
        if position in implied:
            continue
        node = nodes[position]
        args = _argument_slots(node)
        instructions += [opcodes.index(node.op), node.width, places.get(position, NOWHERE)]
        instructions += [places.get(arg, NOWHERE) for arg in args]
        instructions += [0 if arg == NOWHERE else nodes[arg].width for arg in args]
        instructions += [len(node.arrays), len(details)]
        details += [*node.arrays, *_detail(node)]
    states = [
        n
        for s, source in enumerate(program.next_states)
        for n in (places[s], nodes[s].width, places[source])
    ]
    return Code(instructions, details, states, len(invariant), columns)


def _tape_places(program: Program) -> tuple[dict[int, int], set[int]]:
    """The places of the values that live on the tape, and the nodes that this makes needless."""
    places, implied = {}, set()
    for position, node in enumerate(program.nodes):
        if node.op == "restore" or (node.op == "save" and node.args[0] >= len(program.next_states)):
            places[node.args[0] if node.args else position] = ON_TAPE + node.integers[0]
            implied.add(position)
    return places, implied


def _allocate_registers(
    program: Program, order: list[int], on_tape: Collection[int], alignment: int
) -> tuple[dict[int, int], int]:
    """The places of the other values, and how many columns they take."""
    nodes = program.nodes
    last_use = {arg: position for position in order for arg in nodes[position].args}
    states = range(len(program.next_states))
    pinned = {*states, *program.invariant_nodes(), *program.next_states, *on_tape}
    places: dict[int, int] = {}
    free: dict[int, list[int]] = collections.defaultdict(list)
    columns = 0
    for position in order:
        node = nodes[position]
        dying = [a for a in dict.fromkeys(node.args) if last_use[a] == position and a not in pinned]
        reusable = [arg for arg in dying if arg not in _read_across_columns(node)]
        for arg in reusable:
            free[nodes[arg].width].append(places[arg])
        if node.width and position not in on_tape:
            if free[node.width]:
                places[position] = free[node.width].pop()
            else:
                places[position] = columns
                columns += -(-node.width // alignment) * alignment
        for arg in dying:
            if arg not in reusable:
                free[nodes[arg].width].append(places[arg])
    return places, columns


def _read_across_columns(node: Node) -> tuple[int, ...]:
    """The arguments whose registers the result must not share."""
    if node.op in POINTWISE or node.op == "collect":
        return ()
    return node.args if node.op == "regroup" else node.args[:1]


def _argument_slots(node: Node) -> list[int]:
    args = list(node.args)
    if node.op == "matmul" and not node.integers[1]:
        args.insert(1, NOWHERE)
    return (args + [NOWHERE] * 3)[:3]


def _detail(node: Node) -> list[int]:
    if node.op == "constant":
        return list(struct.unpack("2i", struct.pack("d", node.number)))
    if node.op == "regroup":
        starts = [0]
        for group in node.sources:
            starts.append(starts[-1] + len(group))
        return starts + [source for group in node.sources for source in group]
    if node.op == "matmul":
        return [int(node.integers[0]), node.integers[2]]
    return [int(item) for item in node.integers]


def _copy_swapped_states(program: Program) -> Program:
    """Engines update states one after another, so none may be another's source."""
    nodes, next_states = list(program.nodes), list(program.next_states)
    for state, source in enumerate(next_states):
        if source < len(next_states) and source != state:
            next_states[state] = len(nodes)
            nodes.append(Node("detach", nodes[source].width, (source,)))
    return Program(tuple(nodes), tuple(next_states))


def _gather_products(program: Program) -> Program:
    """With rows in the lanes, a product reads picked columns in place and sums them as it goes.

    So a matrix times a vector is one pass. It is a `regroup` of two arguments, whose sources
    alternate between them.
    """
    nodes = list(program.nodes)
    uses = collections.Counter([*program.next_states, *(a for node in nodes for a in node.args)])

    def columns(position: int, width: int) -> tuple[int, list[int]]:
        node = nodes[position]
        if node.op == "regroup" and len(node.args) == 1 and set(map(len, node.sources)) == {1}:
            return node.args[0], [source for (source,) in node.sources] * (width // node.width)
        return position, list(range(node.width)) * (width // node.width)

    for position, node in enumerate(nodes):
        inner = program.nodes[node.args[0]] if node.op == "regroup" else node
        if inner.op != "mul" or (inner is not node and uses[node.args[0]] > 1):
            continue
        (a, left), (b, right) = (columns(arg, inner.width) for arg in inner.args)
        if inner is not node or (a, b) != node.args:
            groups = node.sources if inner is not node else [(i,) for i in range(node.width)]
            pairs = tuple(tuple(s for i in group for s in (left[i], right[i])) for group in groups)
            nodes[position] = Node("regroup", node.width, (a, b), detail=pairs)
    return prune(nodes, program.next_states)


def _fuse(program: Program) -> Program:
    """Folds sums and ReLUs into the product before them, where nothing else reads that product.

    A matmul's detail becomes (transposed, has an addend, epilogue).
    """
    nodes = [
        n._replace(detail=(*n.integers, False, NO_EPILOGUE)) if n.op == "matmul" else n
        for n in program.nodes
    ]
    uses = collections.Counter(
        [*program.next_states, *(arg for node in nodes for arg in node.args)]
    )
    for position, node in enumerate(nodes):
        for slot, arg in enumerate(node.args):
            inner, others = nodes[arg], node.args[:slot] + node.args[slot + 1 :]
            if uses[arg] != 1 or inner.width != node.width:
                continue
            fused = None
            if inner.op == "mul" and node.op == "add":
                fused = Node("multiply_add", node.width, inner.args + others)
            elif inner.op == "matmul" and all(nodes[other].width == node.width for other in others):
                fused = _extend_product(inner, node.op, slot, others)
            if fused is not None:
                nodes[position] = fused
                break
    return prune(nodes, program.next_states)


def _extend_product(product: Node, op: str, slot: int, others: tuple[int, ...]) -> Node | None:
    transposed, has_addend, epilogue = product.integers
    if epilogue != NO_EPILOGUE:
        return None
    if op == "add" and not has_addend:
        has_addend = True
    elif op == "relu":
        epilogue = RELU
    elif op == "relu_slope" and slot == 1:
        epilogue = RELU_SLOPE
    else:
        return None
    return product._replace(args=product.args + others, detail=(transposed, has_addend, epilogue))
