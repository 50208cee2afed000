"""What a solve wants of a Brownian motion, by the cheapest way that gives the same values."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torchsde
from torch import Tensor

from fastsde.brownian import tree
from fastsde.brownian.objects import BrownianInterval
from fastsde.brownian.seeding import as_in_first_run

Ask = Callable[[Any, Any], tuple[Tensor, ...]]


def with_first_path(bm: Any) -> Any:
    """`bm`, unless a checkpoint that runs again has made one of torchsde's with other entropy."""
    if type(bm) not in (torchsde.BrownianInterval, torchsde.BrownianPath, torchsde.BrownianTree):
        return bm
    first = as_in_first_run(lambda: bm)
    return bm if np.array_equal(*(_source(x, False).entropy for x in (first, bm))) else first


def kernel_seed(bm: Any, times: Tensor) -> int | None:
    """The seed under which a kernel in bm's dtype draws bm's increments over this grid, if any.

    `times` is 1-D and on the CPU, and the kernel's first step is 0. Asking fixes the path there.
    """
    if not _answers_as(bm, BrownianInterval) or bm._path is None or len(bm.shape) != 2:
        return None
    # A kernel would round the steps' lengths to float32, which a float64 path can tell.
    if times.dtype.itemsize < bm.dtype.itemsize or bm._lay(times) != 0:
        return None
    seed: int = bm._path.seed
    return seed if all(bm._on_path(t) == t for t in (float(times[0]), float(times[-1]))) else None


def increments(bm: Any, times: Tensor, needs_dU: bool) -> list[Tensor]:
    """[dW] or [dW, dU] for the steps between `times`, of which there is at least one.

    Each is (steps, batch, channels), or (steps, 1, channels) if bm's rows are one row expanded.
    """
    times, source = times.cpu(), _source(bm, needs_dU)
    if _answers_as(source, BrownianInterval) and (first := source._lay(times)) is not None:
        tables: list[Tensor] = source._path.table(first, len(times) - 1, needs_dU)
        return tables
    if reader := _reader(source):
        return reader.table(times.tolist(), needs_dU)
    ask = _direct(bm, needs_dU)
    if ask is None:
        return _foreign_table(bm, times, needs_dU)
    steps = itertools.starmap(ask, itertools.pairwise(times.tolist()))
    return [torch.stack(kind) for kind in zip(*steps, strict=True)]


def asker(bm: Any, needs_dU: bool, time_dtype: torch.dtype = torch.float64) -> Ask:
    """(t0, t1) -> (dW,) or (dW, dU). Keep it for a whole solve: it may hold a cache.

    Times are numbers or 0-d tensors. An object of an unknown class gets tensors: those given, or
    new ones of `time_dtype`.
    """
    if ask := _direct(bm, needs_dU):
        return lambda t0, t1: ask(float(t0), float(t1))

    def ask_foreign(*times: Any) -> tuple[Tensor, ...]:
        t0, t1 = (t if isinstance(t, Tensor) else torch.tensor(t, dtype=time_dtype) for t in times)
        return tuple(bm(t0, t1, return_U=True)) if needs_dU else (bm(t0, t1),)

    return ask_foreign


def _answers_as(bm: Any, kind: Any) -> bool:
    """A subclass that answers queries in its own way must be asked."""
    return type(bm).__call__ is kind.__call__


def _source(bm: Any, needs_dU: bool) -> Any:
    """The object that works out bm's increments. None if it lacks the areas asked for."""
    if _answers_as(bm, torchsde.BrownianTree) or _answers_as(bm, torchsde.BrownianPath):
        bm = bm._interval
    return bm if not needs_dU or getattr(bm, "_have_H", True) else None


def _reader(source: Any) -> tree.Reader | None:
    if not tree.IS_KNOWN:
        return None
    if _answers_as(source, BrownianInterval):
        return source._reader if source._path is None else None
    return tree.Reader(source) if _answers_as(source, torchsde.BrownianInterval) else None


def _direct(bm: Any, needs_dU: bool) -> Ask | None:
    """For the classes that we know, a function of two floats."""
    source = _source(bm, needs_dU)
    if reader := _reader(source):
        return lambda t0, t1: reader.ask(t0, t1, needs_dU)
    if _answers_as(source, BrownianInterval) and source._path is not None:
        return lambda t0, t1: source._ask(t0, t1, needs_dU)
    if _answers_as(bm, torchsde.ReverseBrownian) and (ask := _direct(bm.base_brownian, needs_dU)):
        return lambda t0, t1: ask(-t1, -t0)
    return None


def _foreign_table(bm: Any, times: Tensor, needs_dU: bool) -> list[Tensor]:
    ask, shape = asker(bm, needs_dU), tuple(bm.shape)
    # Copies both ways: bm may write to its times, or answer every query in one buffer.
    steps = [
        [_own_rows(part, shape) for part in ask(t0, t1)]
        for t0, t1 in itertools.pairwise(times.clone().unbind())
    ]
    return [torch.stack(torch.broadcast_tensors(*kind)) for kind in zip(*steps, strict=True)]


def _own_rows(part: Tensor, shape: tuple[int, ...]) -> Tensor:
    try:
        rows = part if part.shape == shape else part.expand(shape)
    except RuntimeError as error:
        raise ValueError(
            f"bm has shape {shape}, but returned increments of shape {tuple(part.shape)}."
        ) from error
    return (rows if rows.stride(0) else rows[:1]).clone()
