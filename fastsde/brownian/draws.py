"""The kernels' normal draws as tensors, and the increments made of them."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from fastsde.backends import operators, registry
from fastsde.backends.interface import Schedule
from fastsde.program import philox
from fastsde.program.graph import Graph, Program
from fastsde.torch_internals import FAULT, transforms_active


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
    if steps and batch and width and not (FAULT or transforms_active()):
        # A kernel whose state is just the draw: Philox in PyTorch operations is far slower.
        states = [torch.zeros(batch, width, dtype=dtype, device=device)]
        request = registry.first_available(
            "auto",
            device,
            lambda name: operators.make_request(
                name, _drawing(width, stream), states, [], len(steps)
            ),
            warn=lambda message: None,  # The draws are the same without a kernel.
        )
        if request is not None:
            weights = torch.arange(2, dtype=dtype, device=device).expand(len(steps), 2)
            starts = torch.arange(len(steps) + 1, device=device)
            schedule = Schedule(starts, weights, seed, steps.start)
            return operators.solve(request, states, [], schedule)[0][1:]
    return philox.draw("normal", seed, stream, steps, batch, width, dtype)


def _working(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


@functools.lru_cache(maxsize=256)
def _drawing(width: int, stream: int) -> Program:
    graph = Graph()
    graph.state(width)
    return graph.finish([graph.add("normal", width, detail=(stream,))])
