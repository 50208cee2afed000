"""What a loop keeps in registers, and where its weights live."""

from collections import Counter
from typing import NamedTuple

from fastsde.program.graph import Node

from .order import Order
from .team import Team

_REGISTERS = 255
# Addresses, counters, and a product's sums and inputs.
_OVERHEAD = {False: 44, True: 56}
# For what is fetched a step before its use, and for what is the same at every step.
_AHEAD_REGISTERS = _KEPT_REGISTERS = 48


class Weight(NamedTuple):
    array: int
    outputs: int
    inputs: int
    transposed: bool

    @property
    def name(self) -> str:
        return f"weight{self.array}{'t' * self.transposed}"


class Placement(NamedTuple):
    order: Order
    # Nodes that are read once, before the loop, and those that are read a step early.
    kept: frozenset[int]
    ahead: frozenset[int]
    held: tuple[Weight, ...]
    # Weight -> its offset in numbers: in shared memory, or among the streamed weights.
    shared: dict[Weight, int]
    streamed: dict[Weight, int]
    shared_numbers: int
    streamed_numbers: int
    # An estimate, for one thread. Those beyond the hardware's are in local memory.
    registers: int


def weight_of(order: Order, node: Node) -> Weight:
    inputs = order.program.nodes[node.args[0]].width
    return Weight(node.arrays[0], node.width, inputs, bool(node.detail[0]))


def is_summed_in_loop(node: Node) -> bool:
    """The gradient of a table with no axis of steps gathers in registers."""
    return node.op == "load_gradient" and not node.detail[0]


def place(order: Order, team: Team, itemsize: int, shared_numbers: int) -> Placement:
    nodes, words = order.program.nodes, itemsize // 4
    kept, ahead = set[int](), set[int]()
    kept_registers = ahead_registers = 0
    invariant = order.program.invariant_nodes()
    for position in order.positions:
        node = nodes[position]
        size = words * _fetched_numbers(node, team)
        if position in invariant:
            if kept_registers + size <= _KEPT_REGISTERS:
                kept.add(position)
                kept_registers += size
        elif size and ahead_registers + size <= _AHEAD_REGISTERS:
            ahead.add(position)
            ahead_registers += size
    sums = sum(team.share(nodes[node.args[0]].width) for node in nodes if is_summed_in_loop(node))
    registers = _OVERHEAD[team.tensor_cores] + kept_registers + ahead_registers
    cursors = {
        array: team.rows if node.op == "lookup" else 1
        for position, node in enumerate(nodes)
        if node.op != "matmul" and node.width and position not in kept
        for array in node.arrays
    }
    registers += 2 * sum(cursors.values())
    registers += words * (sums + _most_alive(order, team, kept, ahead))

    uses = Counter(weight_of(order, node) for node in nodes if node.op == "matmul")
    held: list[Weight] = []
    shared: dict[Weight, int] = {}
    streamed: dict[Weight, int] = {}
    shared_end = streamed_end = 0
    for weight in sorted(uses, key=lambda w: (-uses[w], -w.outputs * w.inputs)):
        share = words * team.weight_share(weight.outputs, weight.inputs)
        numbers = team.weight_numbers(weight.outputs, weight.inputs)
        if registers + share <= _REGISTERS and team.runs(weight.outputs) <= 16:
            held.append(weight)
            registers += share
        elif shared_end + numbers <= shared_numbers:
            shared[weight], shared_end = shared_end, shared_end + numbers
        else:
            streamed[weight], streamed_end = streamed_end, streamed_end + numbers
    return Placement(
        order,
        frozenset(kept),
        frozenset(ahead),
        tuple(held),
        shared,
        streamed,
        shared_end,
        streamed_end,
        registers,
    )


def _fetched_numbers(node: Node, team: Team) -> int:
    if node.op == "load":
        return team.share(node.width) // (1 if node.integers[1] else team.rows)
    if node.op == "lookup":
        return (team.share(node.width) + 1) * (len(node.arrays) - 2)
    return team.share(node.width) if node.op == "restore" else 0


def _most_alive(order: Order, team: Team, kept: set[int], ahead: set[int]) -> int:
    program, positions = order.program, order.positions
    nodes = program.nodes
    last_use = {arg: time for time, p in enumerate(positions) for arg in nodes[p].args}
    last_use.update(dict.fromkeys(program.next_states, len(positions) - 1))
    changes = [0] * (len(positions) + 1)
    for time, position in enumerate(positions):
        if position in last_use and position not in kept:
            share = team.share(nodes[position].width)
            changes[0 if position in ahead else time] += share
            changes[max(time, last_use[position]) + 1] -= share
    most = alive = 0
    for change in changes:
        alive += change
        most = max(most, alive)
    return most
