"""The gradients of arrays: the sheet that backward writes, and the code that adds it up."""

from typing import NamedTuple

from fastsde.program.graph import Node, Program

from .placement import is_summed_in_loop
from .team import divide_up, round_up
from .text import flag, function


class _Target(NamedTuple):
    """An array's gradient, as (steps, rows, width)."""

    per_step: bool
    per_row: bool
    width: int
    # Of a weight.
    rows: int = 1


class Sums:
    def __init__(self, program: Program, reached: frozenset[int]) -> None:
        self._nodes = nodes = program.nodes
        self._effects = {p: n for p, n in enumerate(nodes) if n.op.endswith("_gradient")}
        # A node -> its first column on the sheet. An effect stands for its own running sum.
        self.columns: dict[int, int] = {}
        self.sheet_width = 0
        self.targets: dict[int, _Target] = {}
        for position, node in self._effects.items():
            for arg in node.args:
                key = position if is_summed_in_loop(node) else arg
                if key not in self.columns:
                    self.columns[key] = self.sheet_width
                    self.sheet_width += round_up(nodes[arg].width, 4)
            arrays = node.arrays[2:] if node.op == "lookup_gradient" else node.arrays
            self.targets |= {array: self._target(node) for array in arrays if array in reached}
        # The order of `task.gradients`.
        self.arrays = sorted(self.targets)
        # Within a block's sums: those with no axis of steps, then the others step by step.
        self._offsets: dict[int, int] = {}
        sizes = [0, 0]
        for array, target in self.targets.items():
            if not target.per_row:
                self._offsets[array] = sizes[target.per_step]
                sizes[target.per_step] += target.rows * round_up(target.width, 4)
        self.fixed_numbers, self.numbers_per_step = sizes

    @property
    def fixed_totals(self) -> int:
        return sum(not self.targets[array].per_step for array in self._offsets)

    def _target(self, node: Node) -> _Target:
        widths = [self._nodes[arg].width for arg in node.args]
        if node.op == "weight_gradient":
            return _Target(False, False, widths[1], widths[0])
        if node.op == "row_matmul_gradient":
            return _Target(False, True, widths[0] * widths[1])
        if node.op == "lookup_gradient":
            return _Target(True, True, widths[0])
        per_step, per_row, *length = node.integers
        return _Target(bool(per_step), bool(per_row), length[0] if length else widths[0])

    def source(self) -> str:
        shared = sorted(self._offsets, key=lambda array: self.targets[array].per_step)
        totals = [
            f"{{{self.arrays.index(array)}, {self._offsets[array]}, {self.targets[array].width}}}"
            for array in shared
        ]
        tables = [f"__device__ const Total totals[] = {{{', '.join(totals) or '{}'}}};"]
        lines = []
        if products := self._products():
            rows = "".join(f"    {{{', '.join(map(str, row))}}},\n" for row in products)
            tables.append(f"__device__ const OuterProduct products[] = {{\n{rows}}};")
            lines.append("add_products(sheet, products, sums);")
        writers: dict[int, str] = {}
        for position, node in self._effects.items():
            # Another kind of sum shares out the same gradient otherwise among threads.
            if writers.setdefault(node.arrays[-1], node.op) != node.op:
                lines.append("__syncthreads();")
                writers[node.arrays[-1]] = ""
            lines += self._additions(position, node)
        clearing = [
            f"clear_rows<{target.width}>(task, team, {self.arrays.index(array)});"
            for array, target in self.targets.items()
            if target.per_row
        ]
        return "\n\n".join(
            [
                *tables,
                function("clear_gradients(const Task& task, const Team& team)", clearing),
                function(
                    "add_gradients(const Task& task, const Team& team, int start, Sheet sheet, "
                    "T* sums)",
                    lines,
                ),
            ]
        )

    def _products(self) -> list[tuple[int, ...]]:
        products: list[tuple[int, ...]] = []
        turns: dict[int, int] = {}
        tiles = 0
        for node in self._effects.values():
            if node.op == "weight_gradient":
                (array,), (left, right) = node.arrays, (self.columns[arg] for arg in node.args)
                rows, width = self.targets[array].rows, self.targets[array].width
                if array not in turns:
                    turns[array] = tiles
                    tiles += divide_up(rows, 32) * divide_up(width, 32)
                products.append((left, rows, right, width, self._offsets[array], turns[array]))
        return products

    def _additions(self, position: int, node: Node) -> list[str]:
        if node.op == "weight_gradient":
            return []
        widths = [self._nodes[arg].width for arg in node.args]
        keys = [position] if is_summed_in_loop(node) else node.args
        columns = ", ".join(str(self.columns[key]) for key in keys)
        if node.op == "lookup_gradient":
            knots, basis, *data = node.arrays
            return [
                f"add_to_knots<{widths[0]}>(sheet, {columns}, start, task.arrays[{knots}], "
                f"task.arrays[{basis}], {term}, {self._own_rows(array, '0')});"
                for term, array in enumerate(data)
                if array in self.targets
            ]
        (array,) = node.arrays
        target = self.targets[array]
        if target.per_row:
            place = self._own_rows(array, "start" if target.per_step else "0")
        else:
            first = " + kFixedSums + int64(start - task.start) * kSumsPerStep" * target.per_step
            place = f"Array{{sums + {self._offsets[array]}{first}, kSumsPerStep, 0}}"
        if node.op == "row_matmul_gradient":
            return [f"add_row_products<{widths[0]}, {widths[1]}>(sheet, {columns}, {place});"]
        if node.op == "take_gradient":
            sizes = f"{widths[0]}, {target.width}, {flag(target.per_step)}"
            return [f"add_taken<{sizes}>(sheet, {columns}, {place});"]
        steps = "sheet.steps" if target.per_step else "1"
        adder = "add_lines" if target.per_row else "add_rows"
        return [f"{adder}<{widths[0]}>(sheet, {steps}, {columns}, {place});"]

    def _own_rows(self, array: int, first_step: str) -> str:
        width, gradient = self.targets[array].width, self.arrays.index(array)
        return f"own_rows<{width}>(task, team, {gradient}, {first_step})"
