"""Writes one loop of a plan as a device function. Node i becomes the value `v{i}`."""

import itertools
import textwrap
from collections.abc import Mapping
from typing import Literal

from fastsde.program.graph import Node
from fastsde.program.plan import Plan

from .order import Round
from .placement import Placement, Weight, is_summed_in_loop, weight_of
from .team import Team, round_up
from .text import flag, function, indented, number

Role = Literal["forward", "replay", "backward"]

_SIGNATURES = {
    "forward": "Tape tape",
    "replay": "int start, int stop, Tape checkpoints, Tape tape",
    "backward": "int start, int stop, Tape tape, Tape sheet",
}
# Each takes four registers.
_SHARED_DRAWS = 3


class LoopWriter:
    """A method for each structural operation gives its expression, or its statement."""

    def __init__(
        self,
        role: Role,
        plan: Plan,
        team: Team,
        placement: Placement,
        sheet: Mapping[int, int],
        streamed_start: int,
    ) -> None:
        """`sheet` has the first column of each node that a gradient is made of."""
        self.role, self.plan, self.team, self.placement = role, plan, team, placement
        self.sheet, self.program = sheet, placement.order.program
        self.nodes, self.streamed_start = self.program.nodes, streamed_start
        self.is_reversed = role == "backward"
        self.first = "stop - 1" if self.is_reversed else "start"
        # The plan numbers the tape's columns without padding.
        starts = itertools.accumulate(plan.tape_widths, initial=0)
        self.tape_columns = dict(zip(starts, self._padded_starts(plan.tape_widths), strict=True))
        self.tables: list[str] = []
        self.before: list[str] = []
        self.top: list[str] = []
        self.body: list[str] = []
        self.after: list[str] = []
        self.shared_draws = 0

    def source(self) -> str:
        self._states()
        rounds = [item for item in self.placement.order.items if isinstance(item, Round)]
        for item in self.placement.order.items:
            if isinstance(item, Round):
                if len(rounds) == 1:
                    self.body.append("team.sync();  // The last step's readers leave the slots.")
                self._round(item)
            elif self.nodes[item].op != "state":
                self._node(item)
        moves = [(s, source) for s, source in enumerate(self.program.next_states) if s != source]
        self.body += [f"const auto next{state} = v{source};" for state, source in moves]
        self.body += [f"v{state} = next{state};" for state, _ in moves]
        if self.is_reversed:
            loop, ahead = "step = stop - 1; step >= start; --step", "max(step - 1, start)"
        else:
            loop, ahead = "step = start; step < stop; ++step", "min(step + 1, stop - 1)"
        lines = [
            *["constexpr int start = 0;", "const int stop = task.steps;"]
            * (self.role == "forward"),
            *self._weights(),
            *self.before,
            "#pragma unroll 1",
            f"for (int {loop}) {{",
            *indented(
                [f"const int following = {ahead};"] * bool(self.placement.ahead)
                + self.top
                + self.body
            ),
            "}",
            *self.after,
        ]
        signature = f"const Task& task, const Team& team, {_SIGNATURES[self.role]}"
        return "\n\n".join([*self.tables, function(f"{self.role}_steps({signature})", lines)])

    def streaming(self) -> list[str]:
        """The statements that lay out the streamed weights, once for a launch."""
        return [
            f"{self._streamed(weight)}.fill(task.arrays[{weight.array}]);"
            for weight in self.placement.streamed
        ]

    def _padded_starts(self, widths: tuple[int, ...]) -> list[int]:
        return list(itertools.accumulate((round_up(w, self.team.run) for w in widths), initial=0))

    def _streamed(self, weight: Weight) -> str:
        offset = self.streamed_start + self.placement.streamed[weight]
        return f"Stored<{_sizes(weight)}>(task.streamed + {offset // 4})"

    def _weights(self) -> list[str]:
        placement, lines = self.placement, []
        for weight, offset in placement.shared.items():
            lines.append(f"const Stored<{_sizes(weight)}> {weight.name}(shared + {offset // 4});")
            lines.append(f"{weight.name}.fill(task.arrays[{weight.array}]);")
        lines += [f"const auto {w.name} = {self._streamed(w)};" for w in placement.streamed]
        lines += ["__syncthreads();"] * bool(lines)
        lines.append("if (team.is_idle) return;")
        return lines + [
            f"const Held<{_sizes(weight)}> {weight.name}(team, task.arrays[{weight.array}]);"
            for weight in placement.held
        ]

    def _states(self) -> None:
        widths = self.program.state_widths
        states = list(zip(range(len(widths)), widths, self._padded_starts(widths), strict=False))
        for state, width, column in states:
            if self.role == "replay":
                value = f"checkpoints.restore<{width}>(start / task.segment, {column})"
            elif self.role == "forward":
                value = f"Table<{width}>(team, task.states[{state}]).load()"
            else:
                array = f"stop == task.steps ? task.states[{state}] : task.results[{state}]"
                value = f"load_cotangent<{width}>(team, {array})"
            self.before.append(f"auto v{state} = {value};")
        if self.role == "forward":
            self.before.append(f"Emitter<{widths[0]}> outputs(task, team, v0);")
        if self.role == "forward" and self.plan.replay:
            self.before.append("int checkpoints = 0;")
            self.body += [
                "if (step == checkpoints * task.segment) {",
                *indented(f"tape.save(checkpoints, {c}, v{s});" for s, _, c in states),
                "    ++checkpoints;",
                "}",
            ]
        if self.role == "backward":
            self.before.append(f"Collector<{widths[0]}> outputs(task, team, stop);")
            self.body.append("outputs.collect(step);")
            self.after += [
                "if (start == 0 && task.trajectory.data)",
                f"    v0 = map<{widths[0]}>(op::add(), v0, outputs.trajectory.load());",
                "team.sync();  // All have read what is overwritten here.",
            ]
        if self.role != "replay":
            self.after += [
                f"Table<{w}>(team, task.results[{s}]).store(0, v{s});" for s, w, _ in states
            ]
        for state, _, _ in states:
            self._to_sheet(state)

    def _round(self, round_: Round) -> None:
        # A value may be published in several rounds.
        name = f"slot{round_.nodes[0]}_{{}}".format
        for source, offset in round_.offsets.items():
            self.body.append(f"const auto {name(source)} = publish(team, {offset}, v{source});")
        self.body.append("team.sync();")
        for position in round_.nodes:
            node = self.nodes[position]
            self._define(position, getattr(self, f"_{node.op}")(position, node, name(node.args[0])))

    def _node(self, position: int) -> None:
        node = self.nodes[position]
        if node.op.endswith("_gradient"):
            if is_summed_in_loop(node):
                self._running_sum(position, node)
        elif not node.width:
            self.body.append(getattr(self, f"_{node.op}")(node))
        elif position in self.placement.ahead:
            self._fetch_ahead(position, node)
        elif node.op in ("load", "lookup", "restore"):
            knot = f"load_index(task.arrays[{node.arrays[0]}].data, step)" if node.arrays else ""
            self._define(position, self._fetch(node, "step", knot) + _summed(node))
        elif write := getattr(self, f"_{node.op}", None):
            self._define(position, write(position, node))
        else:
            args = "".join(f", v{arg}" for arg in node.args)
            self._define(position, f"map<{node.width}>(op::{node.op}(){args})")

    def _define(self, position: int, expression: str) -> None:
        lines = self.before if position in self.placement.kept else self.body
        lines.append(f"const auto v{position} = {expression};")
        self._to_sheet(position)

    def _to_sheet(self, position: int) -> None:
        if position in self.sheet:
            self.body.append(f"sheet.save(step, {self.sheet[position]}, v{position});")

    def _running_sum(self, position: int, node: Node) -> None:
        total, width = f"sum{position}", self.nodes[node.args[0]].width
        self.before.append(f"auto {total} = constant<{width}>(0);")
        self.body.append(f"{total} = map<{width}>(op::add(), {total}, v{node.args[0]});")
        self.after.append(f"sheet.save(start, {self.sheet[position]}, {total});")

    def _fetch(self, node: Node, step: str, knot: str) -> str:
        if node.op == "restore":
            return f"tape.restore<{node.width}>({step}, {self.tape_columns[node.integers[0]]})"
        if node.op == "lookup":
            tables = [self._table(node.arrays[1], 1, False)]
            tables += [self._table(array, node.width, True) for array in node.arrays[2:]]
            return f"look_up<{node.width}>({step}, {knot}, {', '.join(tables)})"
        per_step, per_row = node.integers
        return f"{self._table(node.arrays[0], node.width, per_row)}.load({step * per_step})"

    def _table(self, array: int, width: int, per_row: int) -> str:
        name = f"array{array}_{width}{'r' * per_row}"
        self._once(f"const Table<{width}, {flag(per_row)}> {name}(team, task.arrays[{array}]);")
        return name

    def _once(self, line: str) -> None:
        self.before += [line] * (line not in self.before)

    def _fetch_ahead(self, position: int, node: Node) -> None:
        ahead, knot = f"ahead{position}", f"knot{position}"

        def knot_at(step: str) -> str:
            return f"load_index(task.arrays[{node.arrays[0]}].data, {step})" if node.arrays else ""

        first = self._fetch(node, self.first, knot_at(self.first))
        self.before.append(f"auto {ahead} = {first};")
        value = ahead + _summed(node) if node.op == "lookup" else f"arrived(task, {ahead})"
        self.top.append(f"const auto v{position} = {value};")
        self.top.append(f"{ahead} = {self._fetch(node, 'following', knot)};")
        if node.op == "lookup":
            # Its knot must be known by then, so that comes two steps early.
            second, third = (
                ("max(stop - 2, start)", "max(step - 2, start)")
                if self.is_reversed
                else ("min(start + 1, stop - 1)", "min(step + 2, stop - 1)")
            )
            self.before.append(f"int {knot} = {knot_at(second)};")
            self.top.append(f"{knot} = {knot_at(third)};")
        self._to_sheet(position)

    def _constant(self, position: int, node: Node) -> str:
        return f"constant<{node.width}>({number(node.number)})"

    def _normal(self, position: int, node: Node) -> str:
        self._once("const uint64 seed = __ldg(task.seed);")
        kind = f"{node.width}, {flag(node.op == 'normal')}"
        counter = f"team, seed, task.first_step + step, {node.integers[0]}"
        has_one_number = self.team.share(node.width) == 1 < node.width
        if not has_one_number or self.shared_draws == _SHARED_DRAWS:
            return f"draw<{kind}>({counter})"
        self.shared_draws += 1
        direction, taken = (-1, "stop - 1 - step") if self.is_reversed else (1, "step - start")
        self.before.append(f"Draws<{kind}, {direction}> draws{position};")
        return f"draws{position}.next({counter}, {taken})"

    _uniform = _normal

    def _take(self, position: int, node: Node) -> str:
        per_step, per_row, length = node.integers
        table = self._table(node.arrays[0], 1, per_row)
        return f"take<{length}>({table}, {'step' if per_step else 0}, v{node.args[0]})"

    def _collect(self, position: int, node: Node) -> str:
        return f"map<{node.width}>(op::add(), v{node.args[0]}, outputs.sides[{node.integers[0]}])"

    def _emit(self, node: Node) -> str:
        self.top.append("outputs.look_ahead(step);")
        return f"outputs.emit(v{node.args[0]}, v{node.args[1]});"

    def _save(self, node: Node) -> str:
        return f"tape.save(step, {self.tape_columns[node.integers[0]]}, v{node.args[0]});"

    def _matmul(self, position: int, node: Node, slot: str) -> str:
        return f"matmul(team, {slot}, {weight_of(self.placement.order, node).name})"

    def _row_matmul(self, position: int, node: Node, slot: str) -> str:
        matrices = self._table(node.arrays[0], 1, True)
        return f"row_matmul<{node.width}, {flag(node.integers[0])}>(team, {slot}, {matrices})"

    def _regroup(self, position: int, node: Node, slot: str) -> str:
        name, count = f"{self.role}_sources{position}", max(1, *map(len, node.sources))
        rows = ", ".join(
            f"{{{', '.join(str(group[k] if k < len(group) else -1) for group in node.sources)}}}"
            for k in range(count)
        )
        table = f"__device__ const int {name}[{count}][{node.width}] = {{{rows}}};"
        self.tables.append(textwrap.fill(table, 100, subsequent_indent="    "))
        return f"regroup(team, {slot}, {name})"


def _sizes(weight: Weight) -> str:
    return f"{weight.outputs}, {weight.inputs}, {flag(weight.transposed)}"


def _summed(node: Node) -> str:
    return ".sum()" if node.op == "lookup" else ""
