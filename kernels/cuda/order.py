"""The order of a step's nodes, in which those that cross columns share barriers."""

from typing import NamedTuple

from fastsde.program.graph import Graph, Program, Value
from fastsde.program.operations import Sources

from .team import Team

EXCHANGES = ("matmul", "row_matmul", "regroup")
# A longer sum of columns is made in stages, so that many threads take part.
_LONGEST_SUM = 16
# How far ahead a round looks for company, and how many registers its results may take.
_REACH, _ROUND_SHARE = 48, 16


class Round(NamedTuple):
    """Values are published, the team meets once, and these nodes read them."""

    nodes: tuple[int, ...]
    # Published node -> where in the team's slots.
    offsets: dict[int, int]


class Order(NamedTuple):
    program: Program
    # A node's position, or a round.
    items: list[int | Round]
    slot_numbers: int

    @property
    def positions(self) -> list[int]:
        return [
            p for item in self.items for p in (item.nodes if isinstance(item, Round) else [item])
        ]


def order_of(program: Program, team: Team) -> Order:
    program = _with_short_sums(program)
    items = _in_rounds(program, team)
    rounds = [item for item in items if isinstance(item, Round)]
    # Rounds alternate between two buffers, so one barrier also frees the buffer of the one before.
    # The last of an odd number is followed by the first, and so has a third.
    paired = len(rounds) // 2 * 2
    start = 0
    for sharing in (rounds[:paired:2], rounds[1::2], rounds[paired:]):
        end = start
        for round_ in sharing:
            offset = start
            for source in dict.fromkeys(program.nodes[node].args[0] for node in round_.nodes):
                round_.offsets[source] = offset
                offset += team.slot_numbers(program.nodes[source].width)
            end = max(end, offset)
        start = end
    return Order(program, items, start)


def _in_rounds(program: Program, team: Team) -> list[int | Round]:
    nodes, items = program.nodes, list[int | Round]()
    done: set[int] = set()

    def share(position: int) -> int:
        node = nodes[position]
        return team.share(node.width) + team.share(nodes[node.args[0]].width) // 2

    for position, node in enumerate(nodes):
        if position in done:
            continue
        if node.op not in EXCHANGES:
            items.append(position)
            done.add(position)
            continue
        members, room = [position], _ROUND_SHARE - share(position)
        # For each later node that needs no other exchange first: the nodes that it does need.
        needs: dict[int, set[int]] = {}
        for later in range(position + 1, min(position + _REACH, len(nodes))):
            missing = set(nodes[later].args) - done
            if later in done or not missing <= needs.keys():
                continue
            first = missing.union(*(needs[arg] for arg in missing))
            if nodes[later].op not in EXCHANGES:
                needs[later] = first
            elif share(later) <= room:
                room -= share(later)
                members.append(later)
                items += sorted(first - done)
                done |= first
        items.append(Round(tuple(members), {}))
        done.update(members)
    return items


def _with_short_sums(program: Program) -> Program:
    graph, values = Graph(), list[Value]()
    for node in program.nodes:
        args = [values[arg] for arg in node.args]
        if node.op == "state":
            values.append(graph.state(node.width))
        elif node.op == "regroup":
            values.append(_in_stages(args[0], node.sources))
        else:
            values.append(graph.add(node.op, node.width, args, node.arrays, node.detail))
    return graph.finish([values[position] for position in program.next_states])


def _in_stages(x: Value, sources: Sources) -> Value:
    if max(map(len, sources)) <= _LONGEST_SUM:
        return x.regroup(sources)
    parts: list[tuple[int, ...]] = []
    rest = []
    for group in sources:
        # Strided, so that neighbouring threads read neighbouring columns.
        count = -(-len(group) // _LONGEST_SUM)
        rest.append(tuple(range(len(parts), len(parts) + count)))
        parts += [group[first::count] for first in range(count)]
    return _in_stages(x.regroup(tuple(parts)), tuple(rest))
