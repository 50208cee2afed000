"""The kernels' normal draws as tensors, and the increments made of them."""

import math
from typing import Any

import torch
from torch import Tensor

from fastsde.backends import node
from fastsde.backends.choosing import registry
from fastsde.backends.interface import Backend, Schedule
from fastsde.cache import cached
from fastsde.device_tables import kept
from fastsde.program import philox
from fastsde.program.graph import Graph
from fastsde.program.wiring import Wiring
from fastsde.torch_internals import FAULT, is_untraced, transforms_active


def from_normals(first: Any, second: Any, dt: Any) -> tuple[Any, Any]:
    """dW, and from a second draw dU: dU / dt - dW / 2 is N(0, dt / 12), independent of dW."""
    dW = first * dt.sqrt()
    return dW, None if second is None else (0.5 * dW + second * (dt / 12).sqrt()) * dt


def normals(
    seed: int | Tensor,
    stream: int,
    steps: range,
    batch: int,
    width: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    """What a kernel draws at these steps: (len(steps), batch, width), in memory of its own."""
    if dtype.is_complex:
        parts = normals(seed, stream, steps, batch, 2 * width, _working(dtype.to_real()), device)
        return (torch.complex(parts[..., :width], parts[..., width:]) * math.sqrt(0.5)).to(dtype)
    if dtype != _working(dtype):
        return normals(seed, stream, steps, batch, width, _working(dtype), device).to(dtype)
    if not isinstance(seed, Tensor):
        seed = torch.full((1,), seed, dtype=torch.int64, device=device)
    if steps and batch and width and not (FAULT or transforms_active()) and is_untraced(seed):
        # A kernel whose state is just the draw: Philox in PyTorch operations is far slower.
        sizes = (width, stream, len(steps), batch, dtype, device)
        found = registry.first_available(
            "auto",
            device,
            lambda name: _drawing(name, registry.load(name, device), *sizes),
            warn=lambda message: None,  # The draws are the same without a kernel.
        )
        if found is not None:
            zeros, starts, weights = kept(sizes, lambda: _tables(*sizes[2:], width))
            return found([zeros], (), (), Schedule(starts, weights, seed, steps.start))[0][1:]
    return philox.draw("normal", seed, stream, steps, batch, width, dtype)


def _working(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _tables(
    steps: int, batch: int, dtype: torch.dtype, device: torch.device, width: int
) -> list[Tensor]:
    """The first state, and a schedule with an output after each step."""
    return [
        torch.zeros(width, dtype=dtype, device=device).expand(batch, width),
        torch.arange(steps + 1, device=device),
        torch.arange(2, dtype=dtype, device=device).repeat(steps, 1),
    ]


@cached(lambda *_: 1 << 14)
def _drawing(
    name: str,
    engine: Backend,
    width: int,
    stream: int,
    steps: int,
    batch: int,
    dtype: torch.dtype,
    device: torch.device,
) -> node.Kernels | None:
    graph = Graph()
    graph.state(width)
    program = graph.finish([graph.add("normal", width, detail=(stream,))])
    like = torch.empty(batch, 0, dtype=dtype, device=device)
    return node.bind(Wiring(program, (), 0), name, engine, None, steps, like)
