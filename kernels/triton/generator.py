"""Writes the Triton kernel of one program: a block takes a tile of rows through all the steps.

Node i becomes the tile `v{i}`, of shape (rows, padded width). Padding may hold anything: whatever
crosses columns leaves it out, and nothing crosses rows.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from fastsde.program.graph import Node, Program

from . import regroup
from .pointwise import EXPRESSIONS
from .tiling import Tiling, Weight, padded, streamed_inputs, weight_of

_IMPORTS = """\
import triton.language as tl

from fastsde.kernels.triton.noise import normal, uniform
from fastsde.kernels.triton.pointwise import divide, exp, expm1, fmod, log1p, poisson_count
from fastsde.kernels.triton.pointwise import power, sigmoid, sqrt, tanh
from fastsde.kernels.triton.products import load_weight, product, row_product, streamed_product
from fastsde.kernels.triton.regroup import pick, row_sum, sum_at_once, sum_in_turn, sum_neighbours
"""
_READS = ("load", "lookup", "restore")
# Registers of each thread that may wait for memory from the top of a step.
_EARLY_READ_REGISTERS = 32


class Precision(NamedTuple):
    bits: int
    # Of `tl.dot`: "ieee" or "tf32".
    products: str = "ieee"


class Source(NamedTuple):
    """A module that defines the function `name`."""

    name: str
    text: str
    # Name -> Triton's type, in order. No value is a constant, so none can cause a recompile.
    parameters: dict[str, str]
    weights: tuple[Weight, ...]
    tiling: Tiling


def generate(program: Program, precision: Precision, tiling: Tiling) -> Source:
    return _Writer(program, precision, tiling).source()


class _Writer:
    """A method for each operation returns its expression, or writes its lines to the loop."""

    def __init__(self, program: Program, precision: Precision, tiling: Tiling) -> None:
        self.program = program
        self.precision = precision
        self.tiling = tiling
        self.dtype = f"tl.float{precision.bits}"
        self.parameters = dict.fromkeys(("batch", "first", "direction", "steps"), "i64")
        self.weights: dict[Weight, None] = {}
        self.hoisted: dict[str, str] = {}
        self.before = [
            f"rows = tl.program_id(0).to(tl.int64) * {tiling.rows}"
            f" + tl.arange(0, {tiling.rows})[:, None]"
        ]
        self.loop = ["step = first.to(tl.int64) + direction * count"]

    def source(self) -> Source:
        nodes, next_states = self.program
        ops = {node.op for node in nodes}
        states = range(len(next_states))
        for state in states:
            self.before.append(f"v{state} = tl.load({self.state_place(state)}, 0.0)")
        if ops & {"emit", "collect"}:
            starts = self.pointer("output_starts", "i64")
            self.loop.append(f"first_output = tl.load({starts} + step)")
            self.loop.append(f"last_output = tl.load({starts} + step + 1)")
        if "emit" in ops:
            self.write_checkpoint()
        invariant = self.program.invariant_nodes()
        early = self.early_reads(invariant)
        for position in sorted(range(len(states), len(nodes)), key=lambda p: p not in early):
            self.write_node(position, self.before if position in invariant else self.loop)
        results = (self.widened(new, nodes[state].width) for state, new in enumerate(next_states))
        self.loop.append(f"{', '.join(f'v{state}' for state in states)} = {', '.join(results)}")
        after = [
            "# Several warps may read one number of a state, and all must have done so by now.",
            "tl.debug_barrier()",
            *(f"tl.store({self.state_place(state, f'v{state}')})" for state in states),
        ]

        name = "forward" if "emit" in ops else "backward" if "collect" in ops else "replay"
        body = [*self.before, "for count in range(steps):", *_indented(self.loop), *after]
        lines = [
            f"def sde_{name}(",
            *_indented([f"{parameter}," for parameter in self.parameters]),
            "):",
            f"    # {self.tiling.rows} rows and {self.tiling.warps} warps to a block.",
            *_indented(body),
        ]
        text = "\n".join([_IMPORTS, "", *lines, ""])
        return Source(f"sde_{name}", text, self.parameters, tuple(self.weights), self.tiling)

    def early_reads(self, invariant: set[int]) -> set[int]:
        """Reads that start a step together, so that their latencies overlap."""
        early = set()
        room = _EARLY_READ_REGISTERS
        for position, node in enumerate(self.program.nodes):
            if node.op in _READS and position not in invariant:
                numbers = math.ceil(self.tiling.rows * padded(node.width) / 32 / self.tiling.warps)
                room -= numbers * self.precision.bits // 32
                if room >= 0:
                    early.add(position)
        return early

    def write_node(self, position: int, lines: list[str]) -> None:
        node = self.program.nodes[position]
        args = [f"v{arg}" for arg in node.args]
        if node.op in EXPRESSIONS:
            lines.append(f"v{position} = {EXPRESSIONS[node.op].format(*args)}")
        elif node.op == "collect":
            self.collect(node, f"v{position}", *args)
        elif expression := _STRUCTURES[node.op](self, node, *args):
            lines.append(f"v{position} = {expression}")

    def write_checkpoint(self) -> None:
        widths = self.program.state_widths
        segment, first = self.integer("segment"), self.integer("first_checkpoint")
        self.before.append(f"next_checkpoint = {first}.to(tl.int64)")
        row = f"{self.pointer('checkpoints')} + (step // {segment} * batch + rows) * {sum(widths)}"
        stores = [
            f"tl.store({self.place(f'checkpoint + {sum(widths[:state])}', width, f'v{state}')})"
            for state, width in enumerate(widths)
        ]
        self.loop.append("if step == next_checkpoint:")
        self.loop += _indented([f"checkpoint = {row}", *stores, f"next_checkpoint += {segment}"])

    def constant(self, node: Node) -> str:
        text = repr(node.number)
        if text == "-0.0":  # `tl.full` would drop the sign.
            return f"tl.full({self.shape(node.width)}, 0.0, {self.dtype}) * -1.0"
        number = text if math.isfinite(float(text)) else f'float("{text}")'
        return f"tl.full({self.shape(node.width)}, {number}, {self.dtype})"

    def load(self, node: Node) -> str:
        per_step, per_row = map(bool, node.integers)
        row = self.array_row(node.arrays[0], "step" if per_step else None, per_row)
        if per_row:
            return f"tl.load({self.place(row, node.width)}, 0.0)"
        if node.width > 1:
            columns = self.columns(node.width)
            row = f"{row} + {columns}, {columns} < {node.width}, 0.0"
        return f"tl.broadcast_to(tl.load({row}), {self.shape(node.width)})"

    def lookup(self, node: Node) -> str:
        index, basis, *data = node.arrays
        self.loop.append(f"knot = tl.load({self.pointer(f'array{index}', 'i64')} + step)")
        factors = f"{self.pointer(f'array{basis}')} + step * {self.integer(f'array{basis}_step')}"
        terms = [
            f"tl.load({factors} + {term})"
            f" * tl.load({self.place(self.array_row(array, 'knot', True), node.width)}, 0.0)"
            for term, array in enumerate(data)
        ]
        return "\n".join(["(", "    " + "\n    + ".join(terms), ")"])

    def take(self, node: Node, index: str) -> str:
        per_step, per_row, length = node.integers
        row = self.array_row(node.arrays[0], "step" if per_step else None, bool(per_row))
        self.loop.append(
            f"found = {self.inside(node.width)} & ({index} >= 0) & ({index} < {length})"
        )
        return f'tl.load({row} + tl.where(found, {index}, 0.0).to(tl.int32), found, float("nan"))'

    def row_matmul(self, node: Node, x: str) -> str:
        inputs = self.program.nodes[node.args[0]].width
        by_input, by_output = (node.width, 1) if node.detail[0] else (1, inputs)
        row = self.array_row(node.arrays[0], None, True)
        firsts = f"{row} + {self.columns(node.width)} * {by_output}"
        return f"row_product({x}, {firsts}, {self.inside(node.width)}, {inputs}, {by_input})"

    def draw(self, node: Node) -> str:
        seed = self.hoist(f"tl.load({self.pointer('seed', 'i64')})", "key")
        counter = f"{self.integer('noise_start')} + step, {node.detail[0]}"
        return f"{node.op}({seed}, {counter}, rows, {self.columns(node.width)}, {self.dtype})"

    def matmul(self, node: Node, x: str) -> str:
        weight = weight_of(self.program, node)
        self.weights[weight] = None
        pointer, sizes = self.pointer(weight.name), f"{weight.inputs}, {weight.outputs}"
        width = padded(weight.outputs)
        # A vector's product is no `tl.dot`.
        precision = '"ieee"' if weight.is_vector else f'"{self.precision.products}"'
        if weight not in self.tiling.resident:
            height = streamed_inputs(weight, self.precision.bits // 8)
            return f"streamed_product({x}, {pointer}, {sizes}, {height}, {width}, {precision})"
        block = self.hoist(
            f"load_weight({pointer}, 0, {sizes}, {padded(weight.inputs)}, {width}, {precision})",
            f"{pointer}_block",
        )
        return f"product({x}, {block}, {weight.inputs}, {precision})"

    def regroup(self, node: Node, x: str) -> str:
        width = self.program.nodes[node.args[0]].width
        return regroup.expression(x, width, node.sources, self.columns(node.width), self.hoist)

    def emit(self, node: Node, before: str, after: str) -> None:
        width = self.program.nodes[0].width
        blend = f"{self.output_weight(0)} * {before} + {self.output_weight(1)} * {after}"
        self.for_each_output(
            f"blend = {blend}", f"tl.store({self.place(self.output_row(), width, 'blend')})"
        )

    def collect(self, node: Node, name: str, x: str) -> None:
        cotangent = f"tl.load({self.place(self.output_row(), node.width)}, 0.0)"
        self.loop.append(f"{name} = {x}")
        self.for_each_output(f"{name} += {self.output_weight(node.integers[0])} * {cotangent}")

    def save(self, node: Node, x: str) -> None:
        width = self.program.nodes[node.args[0]].width
        self.loop.append(f"tl.store({self.place(self.tape_row('saved', node), width, x)})")

    def restore(self, node: Node) -> str:
        return f"tl.load({self.place(self.tape_row('restored', node), node.width)}, 0.0)"

    def for_each_output(self, *lines: str) -> None:
        self.loop += ["for output in range(first_output, last_output):", *_indented(list(lines))]

    def output_weight(self, side: int) -> str:
        return f"tl.load({self.pointer('output_weights')} + 2 * output + {side})"

    def output_row(self) -> str:
        step, row = self.integer("trajectory_step"), self.integer("trajectory_row")
        return f"{self.pointer('trajectory')} + (output + 1) * {step}.to(tl.int64) + rows * {row}"

    def tape_row(self, tape: str, node: Node) -> str:
        row = f"((step - {self.integer('tape_start')}) * batch + rows)"
        return f"{self.pointer(tape)} + {row} * {self.integer(f'{tape}_width')} + {node.detail[0]}"

    def array_row(self, array: int, step: str | None, per_row: bool) -> str:
        name = self.pointer(f"array{array}")
        steps = f" + {step} * {self.integer(f'{name}_step')}" if step else ""
        rows = f" + rows * {self.integer(f'{name}_row')}" if per_row else ""
        return f"{name}{steps}{rows}"

    def state_place(self, state: int, *value: str) -> str:
        width = self.program.nodes[state].width
        return self.place(f"{self.pointer(f'state{state}')} + rows * {width}", width, *value)

    def place(self, row: str, width: int, *value: str) -> str:
        """The arguments of a load or, with a value, of a store: pointers first and mask last."""
        return ", ".join([f"{row} + {self.columns(width)}", *value, self.inside(width)])

    def inside(self, width: int) -> str:
        return self.hoist(f"(rows < batch) & ({self.columns(width)} < {width})", f"inside{width}")

    def columns(self, width: int) -> str:
        return self.hoist(f"tl.arange(0, {padded(width)})[None, :]", f"columns{padded(width)}")

    def shape(self, width: int) -> str:
        return f"({self.tiling.rows}, {padded(width)})"

    def widened(self, position: int, width: int) -> str:
        if self.program.nodes[position].width == width:
            return f"v{position}"
        return f"tl.broadcast_to(v{position}, {self.shape(width)})"

    def hoist(self, expression: str, name: str | None = None) -> str:
        if expression not in self.hoisted:
            self.hoisted[expression] = name or f"pattern{len(self.hoisted)}"
            self.before.append(f"{self.hoisted[expression]} = {expression}")
        return self.hoisted[expression]

    def pointer(self, name: str, element: str | None = None) -> str:
        self.parameters[name] = f"*{element or f'fp{self.precision.bits}'}"
        return name

    def integer(self, name: str) -> str:
        self.parameters[name] = "i64"
        return name


_STRUCTURES: dict[str, Callable[..., str | None]] = {
    "constant": _Writer.constant,
    "load": _Writer.load,
    "lookup": _Writer.lookup,
    "take": _Writer.take,
    "row_matmul": _Writer.row_matmul,
    "normal": _Writer.draw,
    "uniform": _Writer.draw,
    "matmul": _Writer.matmul,
    "regroup": _Writer.regroup,
    "emit": _Writer.emit,
    "save": _Writer.save,
    "restore": _Writer.restore,
}


def _indented(statements: list[str]) -> list[str]:
    return [f"    {line}" for statement in statements for line in statement.split("\n")]
