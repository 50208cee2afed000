"""Brownian increments: ours, drawn by the kernel, or those of the caller's Brownian motion."""

import itertools
from typing import Any

import torch
from torch import Tensor

from fastsde.program.symbols import BROWNIAN_STREAM, LEVY_AREA_STREAM, Tracer
from fastsde.schemes.base import Rows


def from_normals(first: Rows, second: Rows, dt: Tensor) -> tuple[Rows, Rows]:
    """dW, and from a second draw dU: dU / dt - dW / 2 is N(0, dt / 12), independent of dW."""
    dW = first * dt.sqrt()
    return dW, None if second is None else (0.5 * dW + second * (dt / 12).sqrt()) * dt


def drawn(tracer: Tracer, channels: int, dt: Tensor, needs_dU: bool) -> tuple[Rows, Rows]:
    second = tracer.draw("normal", channels, LEVY_AREA_STREAM) if needs_dU else None
    return from_normals(tracer.draw("normal", channels, BROWNIAN_STREAM), second, dt)


def query(bm: Any, t0: Tensor, t1: Tensor, needs_dU: bool) -> tuple[Tensor, ...]:
    return tuple(bm(t0, t1, return_U=True)) if needs_dU else (bm(t0, t1),)


def tabulated(
    tracer: Tracer, bm: Any, times: Tensor, shape: tuple[int, int], needs_dU: bool
) -> list[Rows]:
    increments = [
        query(bm, t0, t1, needs_dU) for t0, t1 in itertools.pairwise(times.cpu().unbind())
    ]
    try:
        tables = [
            torch.stack([part.expand(shape) for part in kind])
            for kind in zip(*increments, strict=True)
        ]
    except RuntimeError as error:
        found = tuple(increments[0][0].shape)
        raise ValueError(
            f"bm has shape {shape}, but returned increments of shape {found}."
        ) from error
    return [tracer.table(table, per_step=True, per_row=True) for table in tables]


def check_matches(bm: Any, y0: Tensor) -> None:
    """A narrower dtype is widened, as PyTorch would; a wider one would change the result's."""
    if bm is None:
        return
    widest = torch.promote_types(y0.dtype, torch.float32)
    if torch.promote_types(getattr(bm, "dtype", widest), widest) != widest:
        raise TypeError(f"bm is {bm.dtype} but y0 is {y0.dtype}. Make it with dtype=y0.dtype.")
    if torch.device(getattr(bm, "device", y0.device)).type != y0.device.type:
        raise ValueError(
            f"bm is on {bm.device} but y0 is on {y0.device}. Make it with device=y0.device."
        )
