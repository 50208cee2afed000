"""All the steps in one kernel, drift included, for a drift that capture can record."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastsde.backends import operators, reference
from fastsde.backends.interface import Schedule
from fastsde.capture import MAX_WIDTH, BranchChanges, Capture
from fastsde.errors import KernelUnavailableError, NotFusableError
from fastsde.jump.step import JumpSettings, advance
from fastsde.precision import without_autocast, working_dtype
from fastsde.program.graph import Program
from fastsde.program.symbols import Tracer
from fastsde.solver.serial import one_thread

Drift = Callable[[Tensor, Tensor], Tensor]


class WholeSolve(NamedTuple):
    start: Tensor
    steps: int
    program: Program
    arrays: list[Tensor]
    # None for the torch backend.
    request: operators.Request | None

    @property
    def draws(self) -> bool:
        return any(node.op in ("normal", "uniform") for node in self.program.nodes)

    def run(self, seed: Tensor | None) -> Tensor:
        # No step yields an output: only the final state is wanted.
        starts = self.start.new_zeros(self.steps + 1, dtype=torch.int64)
        seed = starts.new_zeros(1) if seed is None else seed
        solve = ([self.start], self.arrays, Schedule(starts, self.start.new_empty(0, 2), seed, 0))
        with without_autocast(self.start):
            if self.request is None:
                return reference.solve(self.program, *solve)[1][0]
            return operators.solve(self.request, *solve)[1][0]


def prepare(
    drift: Drift, settings: JumpSettings, backend: str, h: Tensor, times: Tensor
) -> WholeSolve:
    """Raises NotFusableError, having changed nothing, if the drift must stay with PyTorch."""
    # The engines would unroll a layer over any further axis, which PyTorch does in one product.
    if h.dim() != 2 or not h.numel() or h.shape[1] > MAX_WIDTH:
        raise NotFusableError(f"the state is not (batch, 1 to {MAX_WIDTH:,} channels)")
    start, steps = h.to(working_dtype(h.dtype)), settings.steps

    def by_step(number: Callable[[int], float]) -> Tensor:
        numbers = start.new_full((steps,), number(0))
        numbers[-1].fill_(number(steps - 1))
        return numbers

    try:
        with without_autocast(h), one_thread():
            capture = Capture({"f": drift}, h, lambda _, f, y: check_drift(f, y), False)
            tracer = Tracer(start.dtype, h.device)
            state = tracer.state(h.shape[1])
            f = capture.functions["f"](times, state)
            dt, probability = by_step(settings.step_size), by_step(settings.probability)
            program, arrays = tracer.finish(
                [advance(settings, state, f, dt, probability, tracer.draw, state.width)]
            )
        request = None
        if backend != "torch":
            request = operators.make_request(backend, program, [start], arrays, steps)
    except BranchChanges as change:
        raise NotFusableError(f"{change} changes") from None
    except KernelUnavailableError as error:
        raise NotFusableError(str(error)) from None
    return WholeSolve(start, steps, program, arrays, request)


def check_drift(f: Any, h: Tensor) -> None:
    if not isinstance(f, Tensor) or f.is_complex():
        found = f.dtype if isinstance(f, Tensor) else type(f).__name__
        raise TypeError(f"drift(t, h) must return a real tensor, not {found}.")
    if f.shape != h.shape or f.device != h.device:
        raise ValueError(
            f"drift(t, h) has shape {tuple(f.shape)} on {f.device}, but must match h, which has "
            f"shape {tuple(h.shape)} on {h.device}."
        )
