"""How threads share out a plan's rows and columns. team.cuh is the other half."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from fastsde.program.graph import Program

WARP = 32
MOST_THREADS = 256
# Up to this many multiply-adds in each lane, and this many columns, a warp takes a row alone.
_NARROW_PRODUCTS, _NARROW_COLUMNS = 320, 256
# The registers that one value may take in a team of several rows.
_WIDEST_SHARE = 64


class Card(NamedTuple):
    capability: int
    multiprocessors: int
    # The most that one block may use.
    shared_bytes: int


# Stands in where there is no card.
H100 = Card(90, 132, 227 << 10)


def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return H100
    card: Any = torch.cuda.get_device_properties(device)  # Its stub lacks the opt-in limit.
    capability = 10 * card.major + card.minor
    return Card(capability, card.multi_processor_count, card.shared_memory_per_block_optin)


class Team(NamedTuple):
    """The threads that hold the columns of the same rows."""

    lanes: int
    # Of each thread.
    rows: int = 1
    # Then a lane is four threads, with two columns of two rows each.
    tensor_cores: bool = False

    @property
    def run(self) -> int:
        return 2 if self.tensor_cores else 1

    @property
    def threads(self) -> int:
        return self.lanes * (4 if self.tensor_cores else 1)

    @property
    def all_rows(self) -> int:
        return self.rows * (4 if self.tensor_cores else 1)

    @property
    def fills_block(self) -> bool:
        """If not, a block has as many teams as its launch gives it."""
        return self.tensor_cores or self.lanes > WARP

    def runs(self, width: int) -> int:
        return divide_up(width, self.lanes * self.run)

    def share(self, width: int) -> int:
        """How many numbers of a value a thread holds."""
        return self.rows * (self.run * self.runs(width) if width > 1 else 1)

    def slot_numbers(self, width: int) -> int:
        if self.tensor_cores:
            return self.all_rows * (round_up(width, 32) + 16) + 32
        return self.rows * round_up(width, 4)

    def weight_share(self, outputs: int, inputs: int) -> int:
        """How many numbers of a matrix a thread would hold."""
        return self.runs(outputs) * self.run * round_up(inputs, self._depth) // self._spread

    def weight_numbers(self, outputs: int, inputs: int) -> int:
        return round_up(outputs, 16 if self.tensor_cores else 1) * round_up(inputs, self._depth)

    @property
    def _depth(self) -> int:
        return 16 if self.tensor_cores else 4

    @property
    def _spread(self) -> int:
        """Over how many threads an output's weights are spread."""
        return self.threads // self.lanes


def candidates(programs: Sequence[Program], itemsize: int, card: Card) -> Iterator[Team]:
    """Best first. The batch has no say, so it changes no bit of a row and costs no compilation."""
    widest = max(node.width for program in programs for node in program.nodes)
    layers = [
        {
            (n.arrays, n.width, program.nodes[n.args[0]].width)
            for n in program.nodes
            if n.op == "matmul"
        }
        for program in programs
    ]
    outputs = max((width for layer in layers for _, width, _ in layer), default=0)
    products = max(sum(divide_up(o, WARP) * i for _, o, i in layer) for layer in layers)
    if products > _NARROW_PRODUCTS and outputs > WARP:
        team = Team(8 * min(divide_up(outputs, 16), MOST_THREADS // WARP), 2, True)
        if itemsize == 4 and card.capability >= 80 and team.share(widest) <= _WIDEST_SHARE:
            yield team
        team = Team(_lanes(outputs), 4)
        if team.share(widest) * itemsize // 4 <= _WIDEST_SHARE:
            yield team
        yield Team(_lanes(max(outputs, widest // 8)))
    elif widest <= _NARROW_COLUMNS:
        yield Team(min(WARP, _lanes(widest)))
    else:
        yield Team(_lanes(divide_up(widest, 8)))


def _lanes(columns: int) -> int:
    return min(MOST_THREADS, max(4, 1 << (columns - 1).bit_length()))


def divide_up(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return divide_up(a, b) * b
