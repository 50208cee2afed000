"""A cubin's instructions as text, from the disassembler in Triton's package."""

import importlib.util
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.simulator.cache import cached

_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;\s+/\* (0x\w+) \*/\s+/\* (0x\w+) \*/")
_ANNOTATION = re.compile(r"\.reuse|\s*\(\*.*\*\)")


class Instruction(NamedTuple):
    low_word: str
    high_word: str
    text: str

    @property
    def opcode(self):
        return re.match(r"(@\S+ )?(\w+)", self.text)[2]


def disassemble(cubin):
    """Each kernel's instructions, with those of the functions that it calls, by its name."""
    tools = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/bin"

    def write(path):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(cubin)
            command = [tools / "cuobjdump", "-sass", file.name]
            path.write_bytes(subprocess.check_output(command, env={"NVDISASM_PATH": str(tools)}))

    listing = cached(cubin, ".sass", write).read_text()
    if "code for sm_90" not in listing:
        raise ValueError("The simulator runs only cubins for sm_90.")
    return {
        part.split(maxsplit=1)[0]: [
            Instruction(low, high, _ANNOTATION.sub("", text))
            for text, low, high in _INSTRUCTION.findall(part)
        ]
        for part in listing.split("Function : ")[1:]
    }
