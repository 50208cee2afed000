"""From a program to something that can be launched: a cubin, or an interpreted function."""

import contextlib
import hashlib
import linecache
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime.jit import JITFunction

from fastsde.errors import KernelUnavailableError
from fastsde.program.graph import Program

from . import tiling
from .generator import Precision, Source, generate

_REGISTERS = 1 << 16
# The interpreter patches triton.language while it runs, and keeps the block's index in a global.
_INTERPRETER_LOCK = threading.Lock()

# (blocks, arguments in the order of the kernel's parameters)
Run = Callable[[int, Sequence[Any]], None]


class Architecture(NamedTuple):
    capability: int
    # The most that one block may use, in bytes.
    shared_memory: int


# Stands in where there is no card.
A100 = Architecture(80, 163 << 10)


class Kernel(NamedTuple):
    source: Source
    run: Run


def write(program: Program, precision: Precision, shared_memory: int) -> Source:
    return generate(program, precision, tiling.choose(program, precision.bits // 8, shared_memory))


def compile_for(
    card: Architecture, program: Program, precision: Precision
) -> tuple[Source, CompiledKernel]:
    """Needs no GPU. What the compiler adds to the weights is known only afterwards."""
    for budget in (card.shared_memory, card.shared_memory // 2, 0):
        source = write(program, precision, budget)
        binary = triton.compile(
            ASTSource(JITFunction(_define(source)), source.parameters),
            target=GPUTarget("cuda", card.capability, 32),
            options={
                "num_warps": source.tiling.warps,
                # Otherwise ptxas spills to make room for more blocks than a batch has.
                "maxnreg": min(255, _REGISTERS // (32 * source.tiling.warps)),
                # Pipelining would multiply the shared memory of every streamed weight.
                "num_stages": 1,
                # Subnormal numbers are kept, as in PyTorch.
                "enable_reflect_ftz": False,
                # Said, since Triton 3.9 warns that its default will change.
                "enable_fp_fusion": True,
            },
        )
        if binary.metadata.shared <= card.shared_memory:
            return source, binary
    raise KernelUnavailableError(
        f"the triton kernel needs {binary.metadata.shared:,} bytes of shared memory, "
        f"but this card has {card.shared_memory:,}"
    )


def compiled(card: Architecture, program: Program, precision: Precision) -> Kernel:
    """Loaded on the current device, where it must also be run, on torch's current stream."""
    with refusing_failures():
        source, binary = compile_for(card, program, precision)
        return Kernel(source, load(binary))


def load(binary: CompiledKernel) -> Run:
    # Asking for a launcher loads the cubin, which is the last thing that can refuse it.
    binary[1, 1, 1]
    return lambda blocks, arguments: binary[blocks, 1, 1](*arguments)


@contextlib.contextmanager
def refusing_failures() -> Iterator[None]:
    try:
        yield
    except KernelUnavailableError:
        raise
    except Exception as error:  # Triton's passes, ptxas, the C compiler and the driver all differ.
        reason = str(error).strip().rpartition("\n")[2]
        raise KernelUnavailableError(
            f"the triton kernel did not compile or load ({type(error).__name__}: {reason})"
        ) from error


def interpreted(program: Program, precision: Precision) -> Kernel:
    source = write(program, precision, A100.shared_memory)
    return Kernel(source, interpreter_for(_define(source)))


def interpreter_for(kernel: Callable[..., None]) -> Run:
    from triton.runtime.interpreter import InterpretedFunction

    function = InterpretedFunction(kernel)

    def run(blocks: int, arguments: Sequence[Any]) -> None:
        with _INTERPRETER_LOCK, np.errstate(all="ignore"):
            function[blocks,](*arguments)

    return run


def _define(source: Source) -> Callable[..., None]:
    """Triton reads a function's text through `inspect`, which finds it in `linecache`."""
    filename = f"<fastsde kernel {hashlib.sha256(source.text.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source.text), None, source.text.splitlines(True), filename)
    namespace: dict[str, Any] = {"__name__": "fastsde.kernels.triton.generated"}
    exec(compile(source.text, filename, "exec"), namespace)
    function: Callable[..., None] = namespace[source.name]
    return function
