"""How many rows and warps a block takes, and which weights it keeps on chip."""

from typing import NamedTuple

from fastsde.errors import KernelUnavailableError
from fastsde.program.graph import Node, Program

MAX_WIDTH = 1024
# The shortest inner dimension of `tl.dot`.
_MIN_DOT = 16
# The largest block of a weight that one `tl.dot` takes. Its code is unrolled in full.
_MAX_RESIDENT_ELEMENTS = 128 * 128
_STREAMED_BYTES = 16 << 10
# Shared memory left for streamed blocks and for moving tiles between threads.
_SCRATCH_BYTES = 32 << 10


class Weight(NamedTuple):
    """An array as one product uses it. Used both ways round, it is two weights."""

    array: int
    transposed: bool
    inputs: int
    outputs: int

    @property
    def name(self) -> str:
        return f"weight{self.array}{'_transposed' * self.transposed}"

    @property
    def is_vector(self) -> bool:
        return 1 in (self.inputs, self.outputs)


class Tiling(NamedTuple):
    rows: int
    warps: int
    # Loaded once, before the first step. The others are streamed at every step.
    resident: frozenset[Weight]


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def padded(width: int) -> int:
    """The columns of a value's tile. Width 1 is kept, so that it broadcasts."""
    return 1 if width == 1 else max(_MIN_DOT, power_of_two(width))


def weight_of(program: Program, node: Node) -> Weight:
    return Weight(
        node.arrays[0], bool(node.detail[0]), program.nodes[node.args[0]].width, node.width
    )


def streamed_inputs(weight: Weight, itemsize: int) -> int:
    """How many inputs of a streamed weight are read at a time."""
    fitting = _STREAMED_BYTES // (padded(weight.outputs) * itemsize)
    return max(_MIN_DOT, min(fitting, 64, padded(weight.inputs)))


def choose(program: Program, itemsize: int, shared_memory: int) -> Tiling:
    """Independent of the batch, so that one kernel serves every batch size."""
    widest = max(node.width for node in program.nodes)
    if widest > MAX_WIDTH:
        raise KernelUnavailableError(
            f"the triton backend takes up to {MAX_WIDTH} channels, but this SDE has a value "
            f"with {widest}"
        )
    # Steps run one after another, so a thread should have little to do in each: one number up to
    # width 32, and beyond that two rows, which use each weight that it reads twice. With four,
    # Triton lays products out unlike loads, and every change of layout costs barriers.
    layers = [node.width for node in program.nodes if node.op in ("state", "matmul", "row_matmul")]
    columns = max(32, padded(max(layers)), padded(widest) // 4)
    rows = 4 if columns == 32 else min(8, MAX_WIDTH // columns)
    warps = min(16, columns // 8)

    resident = set()
    room = shared_memory - _SCRATCH_BYTES
    weights = {weight_of(program, node) for node in program.nodes if node.op == "matmul"}
    for weight in sorted(weights, key=lambda weight: (_elements(weight), weight)):
        size = _elements(weight) * itemsize
        if weight.is_vector:
            resident.add(weight)
        elif _elements(weight) <= _MAX_RESIDENT_ELEMENTS and size <= room:
            resident.add(weight)
            room -= size
    return Tiling(rows, warps, frozenset(resident))


def _elements(weight: Weight) -> int:
    return padded(weight.inputs) * padded(weight.outputs)
