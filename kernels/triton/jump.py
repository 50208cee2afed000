"""The jump-diffusion step in Triton. csrc/shared/jump.h explains its factors and arguments."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime.jit import JITFunction

from fastsde.program.jump_step import JUMP_STREAM, JumpCoefficients, JumpStep
from fastsde.program.symbols import BROWNIAN_STREAM

from . import build, noise

_BROWNIAN_STREAM, _JUMP_STREAM = tl.constexpr(BROWNIAN_STREAM), tl.constexpr(JUMP_STREAM)
_TILE = 512
_interpreted = functools.cache(build.interpreter_for)


class Variant(NamedTuple):
    """What a kernel is compiled for. Sizes, step and coefficients are arguments."""

    backward: bool
    diffuses: bool
    jumps: bool
    per_sample: bool
    has_state: bool
    channels_last: bool
    tile_rows: int
    tile_columns: int


def jump_step(  # type: ignore[no-untyped-def]  # Triton reads annotations as its own types.
    state,
    drift,
    next_state,
    seed,
    rows,
    positions,
    channels,
    step,
    additive,
    multiplicative,
    by_drift,
    probability,
    size,
    dt_change,
    dt,
    backward: tl.constexpr,
    diffuses: tl.constexpr,
    jumps: tl.constexpr,
    per_sample: tl.constexpr,
    has_state: tl.constexpr,
    channels_last: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
):
    dtype = next_state.dtype.element_ty
    width = positions * channels
    tiles_per_row = (width - 1) // tile_columns + 1
    row = (tl.program_id(0) // tiles_per_row).to(tl.int64) * tile_rows
    row += tl.arange(0, tile_rows)[:, None]
    place = tl.program_id(0) % tiles_per_row * tile_columns + tl.arange(0, tile_columns)[None, :]
    column = place % channels * positions + place // channels if channels_last else place
    at, inside = row * width + place, (row < rows) & (place < width)

    key, counter = tl.load(seed), tl.full((), step, tl.int32)
    zero = tl.full((tile_rows, tile_columns), 0.0, dtype)
    of_state, of_drift, offset = zero + 1.0, zero + dt, zero
    if diffuses:
        normal = noise.normal(key, counter, _BROWNIAN_STREAM, row, column, dtype)
        of_state += normal * multiplicative
        of_drift += normal * by_drift
        offset += normal * additive
    if jumps:
        drawn = tl.full((1, 1), 0, tl.int32) if per_sample else column
        uniform = noise.uniform(key, counter, _JUMP_STREAM, row, drawn, dtype)
        jumped = (uniform < probability).to(dtype)
        of_state += tl.where(uniform * 2.0 < probability, jumped * -1.0, jumped) * size
        of_drift += jumped * dt_change

    if backward:
        cotangent = tl.load(next_state + at, inside)
        if has_state:
            tl.store(state + at, of_state * cotangent, inside)
        tl.store(drift + at, of_drift * cotangent, inside)
    else:
        change = of_drift * tl.load(drift + at, inside) + offset
        tl.store(next_state + at, of_state * tl.load(state + at, inside) + change, inside)


def run(step: JumpStep, interpret: bool) -> None:
    rows, positions, channels = step.next.shape
    width, coefficients = positions * channels, step.coefficients
    # Powers of 8, so that few widths need a kernel of their own.
    columns = next(size for size in (1, 8, 64, _TILE) if size >= min(width, _TILE))
    variant = Variant(
        backward=step.backward,
        diffuses=coefficients.diffuses,
        jumps=coefficients.probability > 0,
        per_sample=step.per_sample,
        has_state=step.state.numel() > 0,
        channels_last=channels > 1,
        tile_rows=_TILE // columns,
        tile_columns=columns,
    )
    blocks = len(range(0, rows, variant.tile_rows)) * len(range(0, width, columns))
    state = step.state if variant.has_state else step.drift
    arguments = [state, *step[1:4], *step.next.shape, step.step, *coefficients, *variant]
    if interpret:
        _interpreted(jump_step)(blocks, arguments)
    else:
        with torch.cuda.device(state.device):
            _loaded(variant, 8 * state.element_size(), state.device)(blocks, arguments)


def compile_for(capability: int, variant: Variant, bits: int) -> CompiledKernel:
    """Needs no GPU."""
    signature = {
        **dict.fromkeys(("state", "drift", "next_state"), f"*fp{bits}"),
        "seed": "*i64",
        **dict.fromkeys(("rows", "positions", "channels", "step"), "i32"),
        **dict.fromkeys(JumpCoefficients._fields, f"fp{bits}"),
        **dict.fromkeys(Variant._fields, "constexpr"),
    }
    return triton.compile(
        ASTSource(JITFunction(jump_step), signature, variant._asdict()),
        target=GPUTarget("cuda", capability, 32),
        # Subnormal numbers are kept, as in PyTorch.
        options={"num_warps": 4, "enable_reflect_ftz": False, "enable_fp_fusion": True},
    )


# Never evicted: that could unload a kernel which a CUDA graph still launches.
@functools.cache
def _loaded(variant: Variant, bits: int, device: torch.device) -> build.Run:
    card = torch.cuda.get_device_properties(device)
    with torch.cuda.device(device), build.refusing_failures():
        return build.load(compile_for(10 * card.major + card.minor, variant, bits))


def check_loads(device: torch.device) -> None:
    """Raises KernelUnavailableError if even the plainest variant does not compile or load."""
    _loaded(Variant(False, False, False, False, True, False, 1, _TILE), 32, device)
