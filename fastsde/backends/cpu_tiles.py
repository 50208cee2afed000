"""Chooses how the CPU engine cuts a batch into tiles. csrc/cpu/tile.h describes the two kinds."""

from typing import NamedTuple

from fastsde.backends.interface import Layout
from fastsde.cache import cached
from fastsde.program.graph import Node, Program
from fastsde.program.plan import Plan

# Noise comes in groups of four columns, which must fit a vector.
_FEWEST_LANES = 4
# With fewer rows, a thread waits for the weights as long as it would with more.
_FEWEST_ROWS = 4
# With more, a tile's values leave the cache. With fewer, each weight is fetched more often.
_MOST_ROWS = 48
# A small step costs more in decoding than in arithmetic, unless its tile has many vectors of rows:
# up to so many, while all its values together have so many vectors.
_MOST_DEPTH, _MOST_VECTORS = 16, 4096
# For each thread, so that the padding of a last tile counts for little.
_FEWEST_TILES = 4
# kPendingRows in csrc/cpu/kernel.h.
_MOST_ROWS_OF_A_WEIGHT_GRADIENT = 64

# Rough cycles for one vector of each kind of work.
_POINTWISE, _DRAW, _TRANSPOSITION = 3, 30, 7


class _Costs(NamedTuple):
    """Of one step: for a row with columns in the lanes, and for a vector of rows."""

    row: int
    vector: int


def choose(plan: Plan, batch: int, lanes: int, threads: int, instruction_set: str) -> Layout:
    """The variant is the instruction set and the thread count that the tiles are cut for."""
    costs = _costs(plan, lanes)
    if lanes < _FEWEST_LANES or _divide_up(batch, lanes) * costs.vector < batch * costs.row:
        # Two vectors of rows use each weight twice, which pays unless it leaves threads idle.
        depth = 2 if batch > lanes * threads else 1
        while batch >= 2 * depth * lanes * threads * _FEWEST_TILES and depth < _deepest(
            plan, lanes
        ):
            depth *= 2
        return Layout(depth * lanes, (instruction_set, threads))
    return Layout(1, (instruction_set, threads), lanes)


def rows_of_tile(layout: Layout, batch: int) -> int:
    if layout.tile_columns == 1:
        return layout.tile_rows
    threads: int = layout.variant[1]
    tiles = threads * _divide_up(batch, threads * _MOST_ROWS)
    return max(_divide_up(batch, tiles), _FEWEST_ROWS)


def _deepest(plan: Plan, lanes: int) -> int:
    columns = max(sum(node.width for node in program.nodes) for program in plan.programs)
    depth = min(_MOST_DEPTH, 1 << (_MOST_VECTORS // columns).bit_length() >> 1)
    if plan.backward and any(node.op == "weight_gradient" for node in plan.backward.nodes):
        return min(depth, _MOST_ROWS_OF_A_WEIGHT_GRADIENT // lanes)
    return depth


@cached(lambda costs, plan, lanes: plan.forward.size)
def _costs(plan: Plan, lanes: int) -> _Costs:
    each = [_cost(node, program, lanes) for program in plan.programs for node in program.nodes]
    return _Costs(*map(sum, zip(*each, strict=True)))


def _cost(node: Node, program: Program, lanes: int) -> _Costs:
    widths = [program.nodes[arg].width for arg in node.args]
    width = node.width or widths[0]
    vectors = _divide_up(width, lanes)
    if node.op in ("state", "constant", "restore") or (node.op == "load" and not node.detail[0]):
        return _Costs(0, 0)
    if node.op == "matmul":
        return _Costs(widths[0] * vectors, widths[0] * width)
    if node.op.startswith("row_matmul"):
        # Beyond moving its rows, this is the same work on either kind of tile, as is `take`.
        return _Costs(0, _TRANSPOSITION * (width + widths[-1]))
    if node.op.startswith("take"):
        return _Costs(0, 0)
    if node.op == "regroup":
        terms = sum(map(len, node.sources))
        return _Costs(2 * terms + vectors, terms + 2 * width)
    if node.op in ("normal", "uniform"):
        return _Costs(_DRAW * vectors, _DRAW * 4 * _divide_up(width, 4))
    if node.op.endswith("_gradient") or node.op == "lookup":
        moved = sum(_divide_up(each, lanes) for each in widths or [width])
        return _Costs(0, _TRANSPOSITION * moved * lanes)
    return _Costs(_POINTWISE * vectors, _POINTWISE * width)


def _divide_up(total: int, size: int) -> int:
    return -(-total // size)
