"""A plan as one CUDA file, with what a launch must know about it."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from fastsde.errors import KernelUnavailableError
from fastsde.program.jump_step import JUMP_STREAM
from fastsde.program.plan import Plan, padded_width
from fastsde.program.symbols import BROWNIAN_STREAM

from .loop import LoopWriter, Role
from .order import Order, order_of
from .placement import Placement, place
from .sums import Sums
from .team import MOST_THREADS, WARP, Card, Team, candidates, round_up
from .text import constants, function, header, prelude

# A kernel's arguments may take 32,764 bytes.
MOST_ARRAYS = 650
# For each thread, in words. The driver reserves what spills for every thread that the card holds.
_MOST_REGISTERS = 2048

_LIBRARY = ["team", "task", "math", "memory", "exchange", "tensor_cores", "products"]
_LIBRARY += ["philox", "noise", "outputs"]
_PREFACE = """\
// One step program's kernels, written by fastsde. The steps themselves are at the end.
// Compile with -std=c++17 --fmad=false: a product is fused only where fma() says so, which lets the
// backward pass repeat a step to the bit."""


class Source(NamedTuple):
    text: str
    team: Team
    # The most that a block may have.
    teams: int
    # In numbers. Shared memory holds the weights, and then each team's slots.
    weight_numbers: int
    slot_numbers: int
    streamed_numbers: int
    tape_width: int
    # An estimate, for one thread.
    registers: int
    # The lengths of the Task's lists, which C++ wants to be at least 1.
    arrays: int
    gradients: int
    sums: Sums | None


def write(plan: Plan, itemsize: int, card: Card, team: Team | None = None) -> Source:
    """Raises KernelUnavailableError if the plan does not fit the card."""
    roles: list[Role] = ["forward", "replay", "backward"]
    programs = {role: program for role in roles if (program := getattr(plan, role))}
    nodes = [node for program in programs.values() for node in program.nodes]
    arrays = 1 + max((array for node in nodes for array in node.arrays), default=0)
    if arrays + len(plan.forward.next_states) * 2 > MOST_ARRAYS:
        raise KernelUnavailableError(
            f"the cuda kernel would read {arrays:,} tensors, and the limit is {MOST_ARRAYS}"
        )
    room = card.shared_bytes // itemsize
    for choice in [team] if team else candidates(plan.programs, itemsize, card):
        orders = {role: order_of(program, choice) for role, program in programs.items()}
        if (slots := _slot_numbers(orders)) <= room:
            team = choice
            break
    else:
        raise KernelUnavailableError(
            f"the cuda kernel needs {slots * itemsize:,} bytes of shared memory for one row, "
            f"but this card has {card.shared_bytes:,}"
        )
    teams = _most_teams(team, slots, room, card)
    placements = {
        role: place(order, team, itemsize, room - teams * slots) for role, order in orders.items()
    }
    registers = max(placement.registers for placement in placements.values())
    if registers > _MOST_REGISTERS:
        raise KernelUnavailableError(
            f"the cuda kernel would keep {4 * registers:,} bytes in each thread, "
            f"and the limit is {4 * _MOST_REGISTERS:,}"
        )

    sums = Sums(orders["backward"].program, plan.reached) if plan.backward else None
    weights = max(placement.shared_numbers for placement in placements.values())
    tape_width = padded_width(plan.tape_widths, team.run)
    checkpoint_width = padded_width(plan.forward.state_widths, team.run)
    gradients = max(1, len(sums.arrays)) if sums else 1
    sizes = constants(
        kLanes=team.lanes,
        kRows=team.rows,
        kTensorCores=team.tensor_cores,
        kMostThreads=team.threads if team.fills_block else MOST_THREADS,
        kWeightNumbers=weights,
        kSlotNumbers=slots,
        kStates=len(plan.forward.next_states),
        kArrays=arrays,
        kGradients=gradients,
        kMemoryWidth=checkpoint_width if plan.replay else tape_width,
    )
    parts = [_PREFACE, prelude(itemsize), sizes, *(header(f"{name}.cuh") for name in _LIBRARY)]
    parts.append(_operations({"add", *(node.op for node in nodes)}))
    if sums:
        sizes = constants(
            kReplays=plan.replay is not None,
            kTapeWidth=tape_width,
            kSheetWidth=sums.sheet_width,
            kFixedSums=sums.fixed_numbers,
            kFixedTotals=sums.fixed_totals,
            kSumsPerStep=sums.numbers_per_step,
            kSumsOnTensorCores=itemsize == 4 and card.capability >= 80,
        )
        parts += [sizes, header("sums.cuh")]
    loops, streamed = _loops(plan, team, placements, sums)
    parts += [*loops, header("forward.cuh")]
    parts += [sums.source(), header("backward.cuh")] if sums else []
    text = "\n\n".join(parts) + "\n"
    return Source(
        text, team, teams, weights, slots, streamed, tape_width, registers, arrays, gradients, sums
    )


def one_file(plans: Sequence[Plan], itemsize: int, card: Card) -> str:
    """If there are several, a namespace for each keeps their names apart."""
    first, *others = (write(plan, itemsize, card).text for plan in plans)
    if not others:
        return first
    texts = (text.replace('extern "C" ', "") for text in (first, *others))
    return "\n".join(f"namespace stretch{i} {{\n\n{text}\n}}\n" for i, text in enumerate(texts))


@functools.cache
def jump(itemsize: int) -> str:
    streams = constants(kBrownianStream=BROWNIAN_STREAM, kJumpStream=JUMP_STREAM)
    return "\n\n".join([prelude(itemsize), streams, header("philox.cuh"), header("jump.cuh")])


def _slot_numbers(orders: dict[Role, Order]) -> int:
    # An odd number of Quads, so that the teams of one warp read different banks.
    return round_up(max(order.slot_numbers for order in orders.values()), 8) + 4


def _most_teams(team: Team, slots: int, room: int, card: Card) -> int:
    if team.fills_block:
        return 1
    in_a_warp = WARP // team.lanes
    # Slots leave most of the room to weights.
    warps = min(MOST_THREADS // WARP, max(1, room // 4 // (slots * in_a_warp)))
    if slots * in_a_warp > room:
        raise KernelUnavailableError(
            f"the cuda kernel needs more shared memory than this card's {card.shared_bytes:,} bytes"
        )
    return warps * in_a_warp


def _loops(
    plan: Plan, team: Team, placements: dict[Role, Placement], sums: Sums | None
) -> tuple[list[str], int]:
    """The device functions, and how many numbers the streamed weights take."""
    loops = []
    streaming: dict[str, list[str]] = {"forward": [], "backward": []}
    ends = dict.fromkeys(streaming, 0)
    for role, placement in placements.items():
        kernel = "forward" if role == "forward" else "backward"
        sheet = sums.columns if sums and role == "backward" else {}
        writer = LoopWriter(role, plan, team, placement, sheet, ends[kernel])
        streaming[kernel] += writer.streaming()
        ends[kernel] += placement.streamed_numbers
        loops.append(writer.source())
    for kernel, lines in streaming.items():
        loops.append(function(f"stream_for_{kernel}(const Task& task)", lines))
    return loops, max(ends.values())


def _operations(used: set[str]) -> str:
    """From the table that the CPU engine is built with."""
    rows = re.findall(r"^ +X\((\w+), (\d), (.*)\)[ \\]*$", header("operations.h"), re.MULTILINE)
    lines = ["namespace op {", "", "constexpr T zero = 0, one = 1;", ""]
    for name, arity, expression in rows:
        if name in used:
            parameters = ", ".join(f"T {letter}" for letter in "abc"[: int(arity)])
            call = f"INLINE T operator()({parameters}) const {{ return {expression}; }}"
            lines.append(f"struct {name} {{ {call} }};")
    return "\n".join([*lines, "", "}  // namespace op"])
