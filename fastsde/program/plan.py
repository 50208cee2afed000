"""From a step program to the loops that a fused backend runs."""

from collections.abc import Iterable
from typing import NamedTuple

from fastsde.cache import cached
from fastsde.program.derivatives import pull_back
from fastsde.program.expansion import expanded
from fastsde.program.graph import Graph, Program, Value
from fastsde.program.operations import POINTWISE

_READS = ("constant", "load")
_DRAWS = ("normal", "uniform")
_CHEAP = ("add", "sub", "mul", "neg", "less", "less_equal", "equal", "where")
# Not "add": an engine fuses it with a product, and a repeat might round otherwise than forward.
_REBUILT = ("sub", "mul", "neg", "abs", "relu", "less", "less_equal", "equal", "where", "regroup")
_LONGEST_CHAIN = 8
# A layer with so few inputs costs little to repeat, with its bias and activation.
_NARROW = 8
_LONGEST_ACTIVATION = 4


class Plan(NamedTuple):
    """The loops of one solve.

    With `backward` alone, `forward` writes the whole tape. With `replay` too, `forward` leaves
    checkpoints, and `replay` writes one segment's tape at a time. `backward` runs from the last
    step to the first; its states are the cotangents of the forward states.
    """

    forward: Program
    replay: Program | None = None
    backward: Program | None = None
    # Of the values on the tape, in order.
    tape_widths: tuple[int, ...] = ()
    # The arrays that `backward` adds a gradient to.
    reached: frozenset[int] = frozenset()

    @property
    def tape_width(self) -> int:
        return sum(self.tape_widths)

    @property
    def programs(self) -> list[Program]:
        return [program for program in (self.forward, self.replay, self.backward) if program]

    @property
    def keeps_tape(self) -> bool:
        return self.backward is not None and self.replay is None


def padded_width(widths: Iterable[int], multiple: int) -> int:
    return multiple * sum([-(-width // multiple) for width in widths])


@cached(lambda plan, *_: sum(program.size for program in plan.programs))
def make_plan(step: Program, wanted: tuple[int, ...] | None, keep_tape: bool) -> Plan:
    """`wanted` lists the arrays that need a gradient. None means no backward pass at all."""
    if wanted is None:
        return Plan(_forward(step, {}, emit=True))
    # Noise never outlives a segment: a kept tape leaves it out, and backward draws it again.
    backward, tape = _backward(step, wanted, redraw=keep_tape)
    tape_widths = tuple(step.nodes[position].width for position in tape)
    sums = [node for node in backward.nodes if node.op.endswith("_gradient")]
    reached = frozenset(array for node in sums for array in node.arrays)
    if keep_tape:
        return Plan(_forward(step, tape, emit=True), None, backward, tape_widths, reached)
    replay = _forward(step, tape, emit=False)
    return Plan(_forward(step, {}, emit=True), replay, backward, tape_widths, reached)


def _forward(step: Program, tape: dict[int, int], emit: bool) -> Program:
    graph = Graph()
    values: list[Value] = []
    for position, node in enumerate(step.nodes):
        args = [values[arg] for arg in node.args]
        if node.op == "state":
            values.append(graph.state(node.width))
        else:
            values.append(graph.add(node.op, node.width, args, node.arrays, node.detail))
        # States come first, so their saves wait for the last of them.
        if position + 1 >= len(step.next_states):
            for saved in range(position + 1) if node.op == "state" else [position]:
                if saved in tape:
                    graph.add("save", 0, [values[saved]], detail=(tape[saved],))
    if emit:
        graph.add("emit", 0, [values[0], values[step.next_states[0]]])
    return expanded(graph.finish([values[position] for position in step.next_states]))


def _backward(
    step: Program, wanted: tuple[int, ...], redraw: bool
) -> tuple[Program, dict[int, int]]:
    """The backward loop, and the tape column of each forward node that it reads."""
    joint = Graph(step.nodes)
    carried = [joint.state(width) for width in step.state_widths]
    seeds = [_collect(carried[0], side=1), *carried[1:]]
    outputs = [joint[position] for position in step.next_states]
    found = pull_back(joint, zip(outputs, seeds, strict=True), range(len(carried)), wanted)
    earlier = [
        found[state] if state in found else joint.constant(0, width)
        for state, width in enumerate(step.state_widths)
    ]
    earlier[0] = _collect(earlier[0], side=0)

    needed = {value.position for value in earlier}
    for position in reversed(range(len(step.nodes), len(joint.nodes))):
        if position in needed or not joint.nodes[position].width:
            needed.update((position, *joint.nodes[position].args))
    taped = _worth_taping(step, {p for p in needed if p < len(step.nodes)}, redraw)

    graph = Graph()
    copies = {value.position: graph.state(value.width) for value in carried}
    tape: dict[int, int] = {}

    def copy(position: int) -> Value:
        if position not in copies:
            node = joint.nodes[position]
            if position in taped:
                tape[position] = sum(step.nodes[saved].width for saved in tape)
                copies[position] = graph.add("restore", node.width, detail=(tape[position],))
            else:
                args = [copy(arg) for arg in node.args]
                copies[position] = graph.add(node.op, node.width, args, node.arrays, node.detail)
        return copies[position]

    for position in sorted(needed):
        if position >= len(step.nodes):
            copy(position)
    return expanded(graph.finish([copy(value.position) for value in earlier])), tape


def _collect(cotangent: Value, side: int) -> Value:
    return cotangent.graph.add("collect", cotangent.width, [cotangent], detail=(side,))


def _worth_taping(step: Program, read: set[int], redraw: bool) -> set[int]:
    """The nodes to keep, so that backward has those it `read`s at little cost in work or tape."""
    free = _cheaper_to_repeat(step, redraw)
    taped = read - free
    if not any(arg < len(step.next_states) for node in step.nodes for arg in node.args):
        return taped  # With no state it takes one step, so its tape is small anyway.
    # How many repeated operations follow from each node, one after another.
    chain = dict.fromkeys(range(len(step.nodes)), 0)
    for position in reversed(range(len(step.nodes))):
        node = step.nodes[position]
        if position not in taped or chain[position] >= _LONGEST_CHAIN:
            continue
        sources = _narrow_sources(step, position, free)
        if sources is None and node.op in _REBUILT:
            sources = set(node.args)
        if sources is None:
            continue
        missing = sources - taped - free
        if sum(step.nodes[source].width for source in missing) < node.width:
            taped.remove(position)
            taped.update(missing)
            for source in sources:
                chain[source] = max(chain[source], chain[position] + 1)
    return taped


def _narrow_sources(
    step: Program, position: int, free: set[int], depth: int = 0
) -> set[int] | None:
    """The inputs of a layer that widens a few columns, if the node is that or its activation."""
    node = step.nodes[position]
    if node.op == "matmul":
        is_narrow = step.nodes[node.args[0]].width <= min(_NARROW, node.width // _NARROW)
        return set(node.args) if is_narrow else None
    if node.op not in POINTWISE or depth == _LONGEST_ACTIVATION:
        return None
    sources: set[int] = set()
    for arg in set(node.args) - free:
        found = _narrow_sources(step, arg, free, depth + 1)
        if found is None:
            return None
        sources |= found
    return sources or None


def _cheaper_to_repeat(step: Program, redraw: bool) -> set[int]:
    leaves = _READS + _DRAWS if redraw else _READS
    repeated: set[int] = set()
    for position, node in enumerate(step.nodes):
        # A lookup's arrays are its index, its basis and a term or more.
        is_leaf = node.op in leaves or (node.op == "lookup" and len(node.arrays) == 3)
        if is_leaf or (node.op in _CHEAP and repeated.issuperset(node.args)):
            repeated.add(position)
    return repeated
