"""Writes a program's composite operations out in primitives, which are all that a kernel knows."""

from collections.abc import Sequence

from fastsde.program.composites import COMPOSITES
from fastsde.program.graph import Detail, Graph, Program, Value


class _Expanding(Graph):
    def add(
        self,
        op: str,
        width: int,
        args: Sequence[Value] = (),
        arrays: tuple[int, ...] = (),
        detail: Detail = (),
    ) -> Value:
        if op in COMPOSITES:
            result: Value = COMPOSITES[op].definition(*args)
            return result
        return super().add(op, width, args, arrays, detail)


def expanded(program: Program) -> Program:
    if not any(node.op in COMPOSITES for node in program.nodes):
        return program
    graph = _Expanding()
    values: list[Value] = []
    for node in program.nodes:
        args = [values[arg] for arg in node.args]
        if node.op in COMPOSITES:
            node = graph.nodes[graph.add(node.op, node.width, args).position]
        else:
            node = node._replace(args=tuple(arg.position for arg in args))
        # Never merged with an equal node: each may have a place of its own on the tape.
        graph.nodes.append(node)
        values.append(graph[len(graph.nodes) - 1])
    return graph.finish([values[position] for position in program.next_states])
