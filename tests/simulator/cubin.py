"""What a cubin says of its kernels, and the memory that a driver would set up for it."""

import io
import math
import struct
from dataclasses import dataclass

import torch
from elftools.elf.elffile import ELFFile

from tests.simulator.disassembly import Instruction, disassemble
from tests.simulator.interface import RESERVED_SHARED

# Attributes in the .nv.info sections, which `cuobjdump -elf` prints as EIATTR_*.
MAX_THREADS, PARAM_CBANK, REQNTID, MIN_STACK_SIZE, REGCOUNT = 0x05, 0x0A, 0x10, 0x12, 0x2F
SIZED_FORMAT = 4


@dataclass(frozen=True)
class Kernel:
    instructions: list[Instruction]
    registers: int
    stack_bytes: int
    static_shared_bytes: int
    most_threads: int
    required_threads: int | None
    parameter_offset: int
    parameter_bytes: int
    own_constants: bytes


class Cubin:
    def __init__(self, image):
        self._sections = {s.name: s for s in ELFFile(io.BytesIO(image)).iter_sections()}
        self._symbols = list(self._sections[".symtab"].iter_symbols())
        self.kernels = {name: self._kernel(name, code) for name, code in disassemble(image).items()}
        self.constants = self._data(".nv.constant3")
        # __device__ variables and the math library's tables, whose addresses are in bank 4.
        self.variables = {
            name: torch.tensor(bytearray(self._data(name)), dtype=torch.uint8)
            for name in (".nv.global", ".nv.global.init")
        }
        self.addresses = self._relocated(".nv.constant4")

    def _data(self, name):
        return self._sections[name].data() if name in self._sections else b""

    def _attributes(self, section):
        """The attributes that are lists of words, as (name, words)."""
        stream = io.BytesIO(self._data(section))
        while header := stream.read(4):
            form, name, size = struct.unpack("BBH", header)
            if form == SIZED_FORMAT:
                yield name, struct.unpack_from(f"{size // 4}I", stream.read(size))

    def _kernel(self, name, instructions):
        own = dict(self._attributes(f".nv.info.{name}"))
        usage = {
            attribute: words[1]
            for attribute, words in self._attributes(".nv.info")
            if attribute in (REGCOUNT, MIN_STACK_SIZE) and self._symbols[words[0]].name == name
        }
        without_parameters = 0, len(self._data(f".nv.constant0.{name}"))
        parameter_bytes, parameter_offset = divmod(
            own.get(PARAM_CBANK, without_parameters)[1], 1 << 16
        )
        shared = len(self._data(f".nv.shared.{name}"))
        return Kernel(
            instructions=instructions,
            registers=usage[REGCOUNT],
            stack_bytes=usage[MIN_STACK_SIZE],
            static_shared_bytes=max(0, shared - RESERVED_SHARED),
            most_threads=math.prod(own.get(MAX_THREADS, [1024])),
            required_threads=math.prod(own[REQNTID]) if REQNTID in own else None,
            parameter_offset=parameter_offset,
            parameter_bytes=parameter_bytes,
            own_constants=self._data(f".nv.constant2.{name}"),
        )

    def _relocated(self, name):
        data, sections = bytearray(self._data(name)), list(self._sections)
        relocations = self._sections.get(f".rela{name}")
        for relocation in relocations.iter_relocations() if relocations else ():
            symbol = self._symbols[relocation["r_info_sym"]]
            if symbol["st_shndx"] == "SHN_UNDEF":  # printf or assert, whose call will fault
                continue
            start = self.variables[sections[symbol["st_shndx"]]].data_ptr()
            address = start + symbol["st_value"] + relocation["r_addend"]
            struct.pack_into("Q", data, relocation["r_offset"], address)
        return bytes(data)
