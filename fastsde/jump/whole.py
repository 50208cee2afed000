"""All the steps in one kernel, drift included, for a drift that capture can record."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastsde.backends import operators
from fastsde.errors import KernelUnavailableError, NotFusableError
from fastsde.jump.step import JumpSettings, advance
from fastsde.precision import working_dtype
from fastsde.program.prologue import as_one_call
from fastsde.program.rows import MAX_WIDTH
from fastsde.schemes.base import Field, Rows, Scheme, Step
from fastsde.solver import grid
from fastsde.solver.equation import Equation
from fastsde.solver.noise import Noise
from fastsde.solver.problem import Problem
from fastsde.solver.record import Recorded
from fastsde.solver.run import Fused

Drift = Callable[[Tensor, Tensor], Tensor]


class _Drift(Equation):
    def check_results(self, name: str, result: Any, y: Tensor) -> int:
        check_drift(result, y)
        return y.shape[1]


def record(
    drift: Drift, settings: JumpSettings, h: Tensor, seed: Tensor | None, is_probe: bool = False
) -> Recorded:
    """Makes the first step's call of the drift. For an image, it raises NotFusableError first."""
    # The engines would unroll a layer over any further axis, which PyTorch does in one product.
    if h.dim() != 2 or not h.numel() or h.shape[1] > MAX_WIDTH:
        raise NotFusableError(f"the state is not (batch, 1 to {MAX_WIDTH:,} channels)")
    dtype = working_dtype(h.dtype)
    steps = _grid(settings.dt, settings.steps, dtype, torch.is_inference_mode_enabled()).to(
        h.device
    )
    like = None if dtype == h.dtype else h.new_empty(())
    equation = _Drift(drift, {"f": drift}, "diagonal", "ito")
    return Recorded(
        Problem(equation, _scheme(settings), h, steps, None, seed, dtype, time_like=like), is_probe
    )


def check(recorded: Recorded, backend: str) -> None:
    """Raises NotFusableError if the drift must stay with PyTorch."""
    fused, problem = Fused(recorded, backend, must_pay=True), recorded.problem
    try:
        for step, record, part in fused.pieces(problem.grid, True):
            arrays = fused.arrays(step, record, part)
            operators.choose(
                backend, step.program, fused.first_states(), arrays, part.steps, fused.warn
            )
    except KernelUnavailableError as error:
        raise NotFusableError(str(error)) from None


def solve(recorded: Recorded, backend: str, noise: Noise) -> Tensor:
    fused, steps = Fused(recorded, backend, must_pay=True), recorded.problem.grid
    try:
        _, (final,) = fused.advance(steps, fused.first_states(), noise)
    except KernelUnavailableError as error:
        raise NotFusableError(str(error)) from None
    recorded.count_calls(steps.steps - 1)
    return final


@functools.lru_cache(maxsize=16)
def _grid(dt: float, steps: int, dtype: torch.dtype, in_inference: bool) -> grid.Grid:
    """With no outputs, and t as the steps taken one by one give it. The last time is 1 exactly."""
    times = torch.arange(steps + 1, dtype=dtype, device="cpu") * dt
    times[-1] = 1
    starts = torch.from_numpy(np.zeros(steps + 1, np.int64))
    return grid.Grid(times, starts, times.new_empty(0, 2), signature=(dt, dtype, in_inference))


@functools.lru_cache(maxsize=256)
def _scheme(settings: JumpSettings) -> Scheme:
    def step_with_jumps(sde: Field, step: Step, h: Rows) -> Rows:
        dt, probability = (
            _by_step(step.t1, number(0), number(settings.steps - 1))
            for number in (settings.step_size, settings.probability)
        )
        return advance(settings, h, sde.f(step.t0, h), dt, probability, h.tracer.draw, h.width)

    return Scheme(step_with_jumps, ("ito",))


@as_one_call
def _by_step(ends: Tensor, usual: float, last: float) -> Tensor:
    return torch.full_like(ends, usual).masked_fill(ends == 1, last)


def check_drift(f: Any, h: Tensor) -> None:
    if not isinstance(f, Tensor) or f.is_complex():
        found = f.dtype if isinstance(f, Tensor) else type(f).__name__
        raise TypeError(f"drift(t, h) must return a real tensor, not {found}.")
    if f.shape != h.shape or f.device != h.device:
        raise ValueError(
            f"drift(t, h) has shape {tuple(f.shape)} on {f.device}, but must match h, which has "
            f"shape {tuple(h.shape)} on {h.device}."
        )
