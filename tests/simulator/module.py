"""Launches a cubin's kernels on CPU tensors."""

import collections
import struct
import weakref
from dataclasses import dataclass

import numpy as np
import torch

from tests.simulator import interface
from tests.simulator.cubin import Cubin
from tests.simulator.disassembly import Instruction
from tests.simulator.interface import RESERVED_SHARED, Latencies, Launch, Range, Report

# An H100's. Registers are given out by eights, in four equal parts of the multiprocessor.
MOST_SHARED_BYTES, SHARED_AND_L1_BYTES = 227 << 10, 256 << 10
REGISTERS, MOST_RESIDENT_WARPS, MOST_RESIDENT_BLOCKS = 65536, 64, 32
INSTRUCTION_BYTES = 16
PARAMETERS_ADDRESS = 0x198  # where in bank 0 a kernel finds a pointer to its parameters
# All assumed, in cycles: shared load, L1 hit, L2 hit, constant load, slow unit, branch, barrier.
LATENCIES = {
    "kind": Latencies(19, 28, 200, 8, 12, 0, 0),
    "nominal": Latencies(23, 33, 260, 26, 18, 6, 15),
    "harsh": Latencies(30, 40, 400, 35, 25, 12, 30),
}


class Fault(Exception):
    """A kernel did something wrong, or an H100 would refuse to launch it."""


@dataclass(frozen=True, repr=False)
class Run:
    """`counts` has the warp instructions of each opcode, of each warp ("warp0") and of all
    ("instructions"), and `interface.COUNTERS`. `executed` and `waited` are by instruction."""

    counts: collections.Counter
    instructions: list[Instruction]
    executed: np.ndarray
    waited: np.ndarray

    @property
    def cycles(self):
        return self.counts["cycles"]

    def profile(self):
        """The listing, with how often each instruction ran and the cycles warps waited at it."""
        rows = zip(self.executed, self.waited, self.instructions, strict=True)
        lines = [
            f"{k * INSTRUCTION_BYTES:7x} {executed:9} {waited:10}  {instruction.text}"
            for k, (executed, waited, instruction) in enumerate(rows)
        ]
        return "\n".join([f"{'address':>7} {'ran':>9} {'waited':>10}", *lines])


class Module:
    def __init__(self, cubin):
        self._cubin = Cubin(bytes(cubin))
        self.kernels = self._cubin.kernels
        self._parsed = {}

    def registers(self, name):
        return self.kernels[name].registers

    def stack_bytes(self, name):
        """A thread's local memory: spills, and arrays that are indexed at run time."""
        return self.kernels[name].stack_bytes

    def launch(
        self,
        name,
        blocks,
        threads,
        shared_bytes,
        parameters,
        memory,
        *,
        read_only=(),
        latencies="nominal",
        together=1,
    ):
        """Runs the blocks on one multiprocessor, `together` at a time.

        `shared_bytes` is the dynamic shared memory. The kernel may read and write the tensors in
        `memory`, and read those in `read_only`, each from its first element to its last.
        """
        kernel, cubin = self.kernels[name], self._cubin
        shared_bytes += kernel.static_shared_bytes
        together = min(together, blocks)
        if reason := _refusal(kernel, blocks, threads, shared_bytes, parameters, together):
            raise Fault(f"{name} cannot be launched: {reason}.")

        constants = b"", kernel.own_constants, cubin.constants, cubin.addresses
        banks = [_launch_bank(kernel, blocks, threads, parameters), *map(_bank, constants)]
        writable = [_extent(tensor) for tensor in (*memory, *cubin.variables.values())]
        ranges = [*writable, *map(_extent, [*read_only, banks[0]])]
        launch = Launch(
            blocks=blocks,
            threads=threads,
            together=together,
            shared_bytes=shared_bytes,
            stack_bytes=_stack_bytes(kernel),
            l1_bytes=SHARED_AND_L1_BYTES - together * (shared_bytes + RESERVED_SHARED),
            latencies=LATENCIES[latencies],
            banks=tuple(map(_extent, banks)),
            ranges=(Range * len(ranges))(*ranges),
            range_count=len(ranges),
            writable_count=len(writable),
        )
        executed, waited = np.zeros((2, len(kernel.instructions)), np.int64)
        report = Report(executed=executed.ctypes.data, waited=waited.ctypes.data)
        code, opcodes = self._parse(name)
        interface.library().run_code(code, launch, report)
        if report.fault:
            k = report.fault_instruction
            where = f"{name}+{k * INSTRUCTION_BYTES:#x}: {kernel.instructions[k].text}"
            raise Fault(f"{report.fault.decode()} at {where}")

        counts = collections.Counter({key: getattr(report, key) for key in interface.COUNTERS})
        counts.update({f"warp{k}": n for k, n in enumerate(report.issued_by_warp) if n})
        for opcode, n in zip(opcodes, executed.tolist(), strict=True):
            counts[opcode] += n
        counts["instructions"] = int(executed.sum())
        return Run(counts, kernel.instructions, executed, waited)

    def _parse(self, name):
        if name not in self._parsed:
            library, instructions = interface.library(), self.kernels[name].instructions
            code = library.parse_code("\n".join(map(" ".join, instructions)).encode())
            weakref.finalize(self, library.free_code, code)
            self._parsed[name] = code, [instruction.opcode for instruction in instructions]
        return self._parsed[name]


def _refusal(kernel, blocks, threads, shared_bytes, parameters, together):
    if not 0 < blocks < 1 << 31 or together < 1:
        return f"a grid of {blocks} blocks, {together} at a time"
    if not 0 < threads <= kernel.most_threads:
        return f"{threads} threads, where its bound is {kernel.most_threads}"
    if kernel.required_threads not in (None, threads):
        return f"{threads} threads, where it requires {kernel.required_threads}"
    if not kernel.static_shared_bytes <= shared_bytes <= MOST_SHARED_BYTES:
        return f"{shared_bytes} bytes of shared memory, where a block may have {MOST_SHARED_BYTES}"
    if len(parameters) != kernel.parameter_bytes:
        return f"{len(parameters)} bytes of parameters, where it takes {kernel.parameter_bytes}"
    warps = together * _round_up(threads, 32) // 32
    if (needed := _round_up(warps, 4) * 32 * _round_up(kernel.registers, 8)) > REGISTERS:
        return f"{warps} warps of {kernel.registers} registers take {needed}, of {REGISTERS}"
    if (
        together > MOST_RESIDENT_BLOCKS
        or warps > MOST_RESIDENT_WARPS
        or together * (shared_bytes + RESERVED_SHARED) > MOST_SHARED_BYTES + RESERVED_SHARED
    ):
        return f"{together} such blocks do not fit on one multiprocessor"
    return None


def _round_up(number, multiple):
    return number + -number % multiple


def _stack_bytes(kernel):
    """At least the driver's default, as the compiler cannot size a recursion's stack."""
    return max(kernel.stack_bytes, 1024)


def _bank(contents):
    """Padded, as the compiler may widen a load past the last item."""
    padded = bytes(contents) + bytes(-len(contents) % 16)
    return torch.tensor(np.frombuffer(padded, np.uint8))


def _launch_bank(kernel, blocks, threads, parameters):
    """Constant bank 0: what the driver tells a kernel, and then its parameters."""
    windows = interface.SHARED_WINDOW, interface.LOCAL_WINDOW
    start = struct.pack("6I2QI", threads, 1, 1, blocks, 1, 1, *windows, _stack_bytes(kernel))
    bank = _bank(start.ljust(kernel.parameter_offset, b"\0") + parameters)
    address = bank.data_ptr() + kernel.parameter_offset
    struct.pack_into("Q", bank.numpy(), PARAMETERS_ADDRESS, address)
    return bank


def _extent(tensor):
    """From a tensor's first element to its last, which is tighter than its storage."""
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    size = (last + 1) * tensor.element_size() if tensor.numel() else 0
    return Range(tensor.data_ptr(), tensor.data_ptr() + size)
