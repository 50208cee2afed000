"""`explain`: what `sdeint` would do with these arguments, and why."""

import textwrap
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fastsde.backends import operators
from fastsde.errors import KernelUnavailableError
from fastsde.program.graph import Program
from fastsde.program.plan import make_plan
from fastsde.solver.grid import Grid
from fastsde.solver.rehearsal import rehearse
from fastsde.solver.sdeint import LOG_ODE, Times, arguments, check


@dataclass(frozen=True)
class Explanation:
    """Print it for the whole story."""

    fused: bool
    # "cpu", "triton", "cuda", "torch", or "torchsde" if the solve is handed over.
    backend: str
    # Why it is not fused. None if it is.
    reason: str | None
    _details: str = field(default="", repr=False)
    # Each step program, with the arrays that need a gradient.
    _programs: tuple[tuple[Program, tuple[int, ...]], ...] = field(default=(), repr=False)
    _dtype: torch.dtype = field(default=torch.float32, repr=False)
    _device: torch.device | str = field(default="cpu", repr=False)

    def triton_source(self) -> str:
        """The forward kernel that the Triton backend generates. It needs triton, but no GPU."""
        from fastsde.backends import triton

        return "\n\n".join(
            triton.source(program, self._dtype, self._device) for program, _ in self._kernels()
        )

    def cuda_source(self) -> str:
        """The forward and backward kernels that the cuda backend generates, as one file.

        It needs no GPU and no toolkit. It is laid out for y0's card, or else for an H100, and
        compiles for sm_75 to sm_120.
        """
        from fastsde.kernels.cuda import source, team

        plans = [make_plan(program, wanted, True) for program, wanted in self._kernels()]
        return source.one_file(
            plans, self._dtype.itemsize, team.card_of(torch.device(self._device))
        )

    def _kernels(self) -> tuple[tuple[Program, tuple[int, ...]], ...]:
        if not self._programs:
            raise ValueError(f"There is no kernel: {self.reason}.")
        return self._programs

    def __str__(self) -> str:
        headline = (
            f"Fused, on the {self.backend} backend." if self.fused else f"Not fused: {self.reason}."
        )
        return f"{headline}\n{self._details}".strip()


def explain(sde: Any, y0: Tensor, ts: Times, *args: Any, **kwargs: Any) -> Explanation:
    """Takes sdeint's arguments. It solves nothing, and undoes what its calls of f and g change."""
    given = arguments(sde, y0, ts, *args, **kwargs)
    problem = check(given)
    if given.method == "log_ode":
        return Explanation(
            False, "torchsde", LOG_ODE, "torchsde solves it. Any other method can fuse."
        )
    if not problem.has_work_to_fuse:
        return Explanation(False, "torch", "there is no step, or no row, to solve")
    parts, found = rehearse(problem, given.backend)
    if found:
        lines = dict.fromkeys(f"- {each}. {each.advice}".strip() for each in found)
        details = "\n".join(
            ["It is solved step by step in PyTorch. What stands in the way:", *lines]
        )
        return Explanation(False, "torch", str(found[0]), details)

    # Only their widths, dtype and device matter.
    states = [problem.y0.to(problem.dtype)]
    notes: list[str] = []
    try:
        requests = [
            operators.choose(given.backend, program, states, arrays, grid.steps, notes.append)
            for program, arrays, grid in parts
        ]
    except KernelUnavailableError as error:
        return Explanation(False, given.backend, str(error))
    details = "\n".join(notes + [_describe(*part, given.adaptive) for part in parts])
    programs = dict.fromkeys(
        (program, tuple(i for i, array in enumerate(arrays) if array.requires_grad))
        for program, arrays, _ in parts
    )
    kernels = (tuple(programs), problem.dtype, y0.device)
    if requests[0] is None or None in requests:
        reason = "no fused backend can run it here" if notes else "backend='torch' was asked for"
        return Explanation(False, "torch", reason, details, *kernels)
    return Explanation(True, requests[0].backend, None, details, *kernels)


def _describe(program: Program, tensors: list[Tensor], grid: Grid, adaptive: bool) -> str:
    roles = {}
    for node in program.nodes:
        if node.op in ("load", "take"):
            per_step, per_row = node.integers[:2]
            roles[node.arrays[0]] = ("for each step" if per_step else "constant") + (
                ", for each row" * per_row
            )
        elif node.op in ("matmul", "row_matmul"):
            roles[node.arrays[0]] = "weights" + ", for each row" * (node.op == "row_matmul")
        elif node.op == "lookup":
            index, basis, *data = node.arrays
            roles |= {index: "knot of each step", basis: "spline basis"} | dict.fromkeys(
                data, "spline data"
            )
    arrays = [f"array{i} {tuple(array.shape)}: {roles[i]}" for i, array in enumerate(tensors)]
    times, steps = grid.times, "Adaptive" if adaptive else f"{grid.steps:,}"
    first, last = float(times[0].min()), float(times[-1].max())
    own = ", each row on its own times" * (times.dim() == 2)
    return "\n".join(
        [
            f"\n{steps} steps from t = {first:g} to {last:g}{own}.",
            "Left outside the loop, with PyTorch:",
            textwrap.indent("\n".join(arrays), "  "),
            "Step program:",
            textwrap.indent(str(program), "  "),
        ]
    )
