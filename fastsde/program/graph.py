"""Programs, and the graph they are built in."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self, cast

from fastsde.program.operations import POINTWISE, Sources

# An operation's own settings: flags, a stream, a column, a number as text, or for `regroup` the
# sources of each column. `operations` lists them.
Detail = tuple[int, ...] | tuple[str] | Sources


class Node(NamedTuple):
    """One operation of the table in `operations`. `args` are positions of earlier nodes."""

    op: str
    width: int
    args: tuple[int, ...] = ()
    arrays: tuple[int, ...] = ()
    detail: Detail = ()

    @property
    def integers(self) -> tuple[int, ...]:
        return cast(tuple[int, ...], self.detail)

    @property
    def number(self) -> float:
        return float(cast(str, self.detail[0]))

    @property
    def sources(self) -> Sources:
        return cast(Sources, self.detail)


class _Loop(NamedTuple):
    nodes: tuple[Node, ...]
    next_states: tuple[int, ...]


class Program(_Loop):
    """The body of a loop. The first nodes are the states; `next_states` replace them."""

    @functools.cached_property
    def _hash(self) -> int:
        return super().__hash__()

    def __hash__(self) -> int:
        """Remembered: each solve looks its programs up in several caches."""
        return self._hash

    @functools.cached_property
    def size(self) -> int:
        """Roughly, in bytes."""
        return sum(
            300 + 8 * len(node.detail) + 90 * sum(map(bool, node.detail)) for node in self.nodes
        )

    @property
    def state_widths(self) -> tuple[int, ...]:
        return tuple(node.width for node in self.nodes[: len(self.next_states)])

    def invariant_nodes(self) -> set[int]:
        """The nodes whose value is the same at every step."""
        return {
            position
            for position, node in enumerate(self.nodes)
            if node.op == "constant" or (node.op == "load" and not node.detail[0])
        }

    def __str__(self) -> str:
        lines = []
        for position, node in enumerate(self.nodes):
            inputs = [f"v{arg}" for arg in node.args] + [f"array{a}" for a in node.arrays]
            if node.op in ("constant", "normal", "uniform"):
                inputs.append(str(node.detail[0]))
            lines.append(f"v{position}[{node.width}] = {node.op}({', '.join(inputs)})")
        lines.extend(f"v{state} <- v{source}" for state, source in enumerate(self.next_states))
        return "\n".join(lines)


class Arithmetic:
    """Python's operators in terms of `apply`."""

    def apply(self, op: str, *args: Any) -> Self:
        raise NotImplementedError

    def __add__(self, other: Any) -> Self:
        return self.apply("add", self, other)

    def __radd__(self, other: Any) -> Self:
        return self.apply("add", other, self)

    def __sub__(self, other: Any) -> Self:
        return self.apply("sub", self, other)

    def __rsub__(self, other: Any) -> Self:
        return self.apply("sub", other, self)

    def __mul__(self, other: Any) -> Self:
        return self.apply("mul", self, other)

    def __rmul__(self, other: Any) -> Self:
        return self.apply("mul", other, self)

    def __truediv__(self, other: Any) -> Self:
        return self.apply("div", self, other)

    def __rtruediv__(self, other: Any) -> Self:
        return self.apply("div", other, self)

    def __lt__(self, other: Any) -> Self:
        return self.apply("less", self, other)

    def __le__(self, other: Any) -> Self:
        return self.apply("less_equal", self, other)

    def __gt__(self, other: Any) -> Self:
        return self.apply("less", other, self)

    def __ge__(self, other: Any) -> Self:
        return self.apply("less_equal", other, self)

    def __neg__(self) -> Self:
        return self.apply("neg", self)

    def __bool__(self) -> bool:
        raise TypeError("A symbolic value is neither true nor false.")

    def unary(self, op: str) -> Self:
        return self.apply(op, self)

    def equals(self, other: Any) -> Self:
        return self.apply("equal", self, other)

    def choose(self, if_true: Any, if_false: Any) -> Self:
        return self.apply("where", self, if_true, if_false)


class Value(Arithmetic):
    """A node of a graph under construction."""

    def __init__(self, graph: Graph, position: int) -> None:
        self.graph = graph
        self.position = position
        self.width = graph.nodes[position].width

    def apply(self, op: str, *args: Value | float) -> Value:
        # A kernel would read an operand that is not there.
        if len(args) != POINTWISE[op].arity:
            raise TypeError(f"{op} takes {POINTWISE[op].arity} operands, not {len(args)}.")
        values = [arg if isinstance(arg, Value) else self.graph.constant(arg) for arg in args]
        width = max(value.width for value in values)
        if any(value.width not in (1, width) for value in values):
            raise ValueError(f"{op} cannot combine widths {[value.width for value in values]}.")
        return self.graph.add(op, width, values)

    def regroup(self, sources: Sources) -> Value:
        return self.graph.add("regroup", len(sources), [self], detail=sources)


class Graph:
    """Nodes in the order they were made. An equal node is made only once."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self.nodes = list(nodes)
        self._positions = {node: position for position, node in enumerate(self.nodes)}

    def state(self, width: int) -> Value:
        self.nodes.append(Node("state", width))
        return self[len(self.nodes) - 1]

    def constant(self, number: float, width: int = 1) -> Value:
        # As text, because NaN != NaN and -0.0 == 0.0 would confuse every cache of programs.
        return self.add("constant", width, detail=(repr(float(number)),))

    def add(
        self,
        op: str,
        width: int,
        args: Sequence[Value] = (),
        arrays: tuple[int, ...] = (),
        detail: Detail = (),
    ) -> Value:
        node = Node(op, width, tuple(arg.position for arg in args), arrays, detail)
        end = len(self.nodes)
        position = self._positions.setdefault(node, end) if width else end
        if position == end:
            self.nodes.append(node)
        return Value(self, position)

    def __getitem__(self, position: int) -> Value:
        return Value(self, position)

    def finish(self, next_states: Sequence[Value]) -> Program:
        return prune(self.nodes, [value.position for value in next_states])


def prune(nodes: Sequence[Node], next_states: Sequence[int]) -> Program:
    """The program of those nodes that a state or an effect needs."""
    needed = {*range(len(next_states)), *next_states}
    for position in reversed(range(len(nodes))):
        if position in needed or not nodes[position].width:
            needed.add(position)
            needed.update(nodes[position].args)
    moved = {old: new for new, old in enumerate(sorted(needed))}
    kept = (nodes[old] for old in moved)
    return Program(
        tuple(
            Node(n.op, n.width, tuple(moved[a] for a in n.args), n.arrays, n.detail) for n in kept
        ),
        tuple(moved[position] for position in next_states),
    )
