"""How a program and a batch are laid out over a card's blocks, threads and shared memory."""

from typing import NamedTuple

from fastsde.backends.cuda_lowering import SOURCES, Lowered, lower
from fastsde.cache import cached
from fastsde.errors import KernelUnavailableError
from fastsde.program.graph import Program

WARP = 32
# Together they make kMaxThreads.
MAX_WORKERS = 256
MAX_FEEDER_WARPS = 8
MAX_ROWS_PER_THREAD = 4
# Offsets into the packed weights are 32-bit.
_MAX_IMAGE_BYTES = 2**31 - 1


class Card(NamedTuple):
    multiprocessors: int
    # The most shared memory that one block may have.
    shared_bytes: int


class Block(NamedTuple):
    lowered: Lowered
    # `groups` groups of `lanes` threads each own `rows_per_thread` rows.
    lanes: int
    groups: int
    rows_per_thread: int
    # This much of the image is copied to shared memory. Later weights are streamed.
    resident_bytes: int
    register_bytes: int

    @property
    def shared_bytes(self) -> int:
        return self.resident_bytes + self.register_bytes

    @property
    def feeder_warps(self) -> int:
        return min(MAX_FEEDER_WARPS, len(self.lowered.feed))


def rows_to_fill(card: Card, batch: int) -> int:
    """The fewest rows to a block, as a power of two, with which all blocks run at once."""
    return 1 << ((batch - 1) // card.multiprocessors).bit_length()


@cached(lambda block, program, *_: program.size)
def choose_block(
    program: Program, itemsize: int, checkpoints: bool, card: Card, rows: int
) -> Block:
    """Up to `rows` rows. If memory is short, it gives up resident weights, rows, then feeders."""
    widest = max(node.width for node in program.nodes if node.op not in SOURCES)
    lanes = min(MAX_WORKERS, max(WARP, 1 << (widest - 1).bit_length()))
    for fed in (True, False):
        lowered = lower(program, itemsize, fed, checkpoints)
        row_bytes = lowered.row_columns * itemsize
        room = (card.shared_bytes - lowered.boundaries[0]) // row_bytes
        if room >= 1:
            break
    else:
        raise KernelUnavailableError(
            f"the cuda backend needs {lowered.boundaries[0] + row_bytes:,} bytes of shared memory "
            f"for one row of this SDE, and this card has {card.shared_bytes:,}"
        )
    if lowered.boundaries[-1] > _MAX_IMAGE_BYTES:
        raise KernelUnavailableError(
            f"the cuda backend takes up to 2 GB of weights, not {lowered.boundaries[-1]:,} bytes"
        )
    max_groups = MAX_WORKERS // lanes
    rows = min(rows, max_groups * MAX_ROWS_PER_THREAD, 1 << (room.bit_length() - 1))
    groups = min(rows, max_groups)
    spare = card.shared_bytes - rows * row_bytes
    resident_bytes = max(end for end in lowered.boundaries if end <= spare)
    return Block(lowered, lanes, groups, rows // groups, resident_bytes, rows * row_bytes)
