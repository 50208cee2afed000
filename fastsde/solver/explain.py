"""`explain`: what `sdeint` would do with these arguments, and why."""

import textwrap
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fastsde.errors import KernelUnavailableError, NotFusableError
from fastsde.program.graph import Program
from fastsde.solver import fused, launch
from fastsde.solver.sdeint import Call, Times


@dataclass(frozen=True)
class Explanation:
    """Print it for the whole story."""

    fused: bool
    # "cpu", "triton", "cuda", "torch", or "torchsde" if the solve is handed over.
    backend: str
    # Why it is not fused. None if it is.
    reason: str | None
    _details: str = field(default="", repr=False)
    _programs: tuple[Program, ...] = field(default=(), repr=False)
    _dtype: torch.dtype = field(default=torch.float32, repr=False)
    _device: torch.device | str = field(default="cpu", repr=False)

    def triton_source(self) -> str:
        """The forward kernel that the Triton backend generates. It needs triton, but no GPU."""
        if not self._programs:
            raise ValueError(f"There is no kernel: {self.reason}.")
        from fastsde.backends import triton

        return "\n\n".join(
            triton.source(program, self._dtype, self._device) for program in self._programs
        )

    def __str__(self) -> str:
        headline = (
            f"Fused, on the {self.backend} backend." if self.fused else f"Not fused: {self.reason}."
        )
        return f"{headline}\n{self._details}".strip()


def explain(sde: Any, y0: Tensor, ts: Times, *args: Any, **kwargs: Any) -> Explanation:
    """Takes sdeint's arguments. It solves nothing, and changes neither the SDE nor a generator."""
    call = Call.bind(sde, y0, ts, *args, **kwargs)
    if reason := call.reason_for_torchsde():
        return Explanation(
            False,
            "torchsde",
            reason,
            "torchsde solves it. Fixed steps and any other method can fuse.",
        )
    problem = call.problem()
    if not problem.has_work_to_fuse:
        return Explanation(False, "torch", "there is no step, or no row, to solve")
    try:
        tracing = fused.Tracing(problem)
    except NotFusableError as error:
        return Explanation(
            False, "torch", str(error), f"It is solved step by step in PyTorch. {error.advice}"
        )

    # Only their widths, dtype and device matter.
    states = [problem.y0.to(tracing.dtype)]
    notes: list[str] = []
    backend = call.arguments["backend"]
    try:
        requests = [
            launch.choose(backend, s.program, states, s.arrays, s.grid.steps, notes.append)
            for s in tracing.stretches
        ]
    except KernelUnavailableError as error:
        return Explanation(False, backend, str(error))
    details = "\n".join(notes + [_describe(stretch) for stretch in tracing.stretches])
    kernels = (tuple(stretch.program for stretch in tracing.stretches), tracing.dtype, y0.device)
    if requests[0] is None or None in requests:
        reason = "no fused backend can run it here" if notes else "backend='torch' was asked for"
        return Explanation(False, "torch", reason, details, *kernels)
    return Explanation(True, requests[0].backend, None, details, *kernels)


def _describe(stretch: fused.Stretch) -> str:
    roles = {}
    for node in stretch.program.nodes:
        if node.op == "load":
            per_step, per_row = node.detail
            roles[node.arrays[0]] = ("for each step" if per_step else "constant") + (
                ", for each row" * per_row
            )
        elif node.op == "matmul":
            roles[node.arrays[0]] = "weights"
        elif node.op == "lookup":
            index, basis, *data = node.arrays
            roles |= {index: "knot of each step", basis: "spline basis"} | dict.fromkeys(
                data, "spline data"
            )
    arrays = [
        f"array{i} {tuple(array.shape)}: {roles[i]}" for i, array in enumerate(stretch.arrays)
    ]
    times = stretch.grid.times
    return "\n".join(
        [
            f"\n{stretch.grid.steps:,} steps from t = {float(times[0]):g} to {float(times[-1]):g}.",
            "Left outside the loop, with PyTorch:",
            textwrap.indent("\n".join(arrays), "  "),
            "Step program:",
            textwrap.indent(str(stretch.program), "  "),
        ]
    )
