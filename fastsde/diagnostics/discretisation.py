"""Strong error and error of the mean against step size: section 5 of Liu et al. (2020)."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fastsde.diagnostics.brownian import SharedPath
from fastsde.diagnostics.experiment import (
    Experiment,
    Readout,
    ToolOptions,
    experiment_on,
    standard_error,
)
from fastsde.diagnostics.plotting import axes_or_new
from fastsde.solver import grid
from fastsde.solver.sdeint import Times

_DEFAULT_STEPS = (8, 16, 32, 64, 128)
_REFINEMENT = 16


@dataclasses.dataclass(frozen=True)
class DiscretisationResult:
    """What `discretisation_error` measured, for each of `dts`. Tensors are float64, on the CPU."""

    # From the largest to the smallest.
    dts: Tensor
    reference_dt: float
    relative: bool
    strong_error: Tensor
    strong_stderr: Tensor
    mean_error: Tensor
    # What sampling alone would make `mean_error`, if the means were equal.
    mean_stderr: Tensor

    @property
    def strong_order(self) -> float:
        """The slope of log strong error in log dt. NaN without two finite, positive errors."""
        usable = self.strong_error.log().isfinite()
        x, y = self.dts[usable].log(), self.strong_error[usable].log()
        x = x - x.mean()
        return float((x * y).sum() / x.square().sum())

    def __repr__(self) -> str:
        kind = "Relative" if self.relative else "Absolute"
        columns = self.dts, self.strong_error, self.strong_stderr, self.mean_error, self.mean_stderr
        lines = [
            f"{kind} error against dt={self.reference_dt:g}. Strong order {self.strong_order:.2f}.",
            f"{'dt':>10}  {'strong error':>18}  {'error of the mean':>18}",
        ]
        row = "{:10.4g}  {:8.2e} ± {:7.1e}  {:8.2e} ± {:7.1e}"
        return "\n".join(lines + [row.format(*values) for values in zip(*columns, strict=True)])

    def plot(self, ax: Any = None) -> Any:
        """Draws both errors against the step size. Returns the axes."""
        ax = axes_or_new(ax)
        label = f"strong error (order {self.strong_order:.2f})"
        ax.errorbar(self.dts, self.strong_error, 2 * self.strong_stderr, marker="o", label=label)
        (line,) = ax.plot(self.dts, self.mean_error, marker="s", label="error of the mean")
        ax.plot(self.dts, self.mean_stderr, ":", color=line.get_color(), label="its sampling error")
        ax.set_xscale("log")
        if (self.strong_error > 0).any():
            ax.set_yscale("log", nonpositive="mask")
        ax.set(xlabel="step size dt", ylabel="relative error" if self.relative else "error")
        ax.legend()
        return ax


def discretisation_error(
    sde: Any,
    y0: Tensor,
    ts: Times,
    *,
    dts: Sequence[float] | Tensor | None = None,
    reference_dt: float | None = None,
    readout: Readout | None = None,
    relative: bool = True,
    samples: int | None = None,
    method: str | None = None,
    options: Mapping[str, Any] | None = None,
    names: Mapping[str, str] | None = None,
    noise_channels: int | None = None,
    backend: str = "auto",
    seed: int = 0,
) -> DiscretisationResult:
    """The error at ts[-1] for each step size, against a much finer solve on the same path.

    Other arguments are as for `lyapunov_exponent` and `output_distance`.

    Args:
        dts: The step sizes. By default, those that take 8, 16, ... 128 steps.
        reference_dt: The step of the solve that stands for the truth. By default, min(dts) / 16.
        relative: Whether to divide each error by the size of what it is the error of.
    """
    settings = ToolOptions(samples, method, options, names, noise_channels, backend, seed, readout)
    with experiment_on(sde, y0, ts, settings) as experiment:
        ends = experiment.ts[[0, -1]]
        sizes = _step_sizes(float(ends[1] - ends[0]), dts, reference_dt)
        grids = [grid.with_step(ends, dt, ends.device) for dt in sizes]
        experiment.plan(fewest_samples=2, fewest_by_default=8)
        outputs = torch.cat([_solve(experiment, grids)[:, :n] for n in experiment.rounds()], 1)

    outputs = outputs.cpu().unflatten(1, (experiment.samples, experiment.batch))
    reference, errors = outputs[-1], outputs[:-1] - outputs[-1]
    if not reference.isfinite().all():
        raise ValueError(
            f"The solution is NaN or infinite even with reference_dt={sizes[-1]:g}. "
            "Use a smaller one or a shorter ts, or check f and g."
        )
    squares = _squared_norm(errors).flatten(1)
    strong = squares.mean(1).sqrt()
    strong_stderr = (standard_error(squares) / (2 * strong)).where(strong != 0, 0)
    # Each row of y0 has a mean of its own, and their errors must not cancel.
    mean = _squared_norm(errors.mean(1)).mean(1).sqrt()
    mean_stderr = (errors.var(1).sum(2).mean(1) / experiment.samples).sqrt()
    size = _squared_norm(reference).mean().sqrt() if relative else 1
    mean_size = _squared_norm(reference.mean(0)).mean().sqrt() if relative else 1
    return DiscretisationResult(
        torch.tensor(sizes[:-1], dtype=torch.float64, device="cpu"),
        sizes[-1],
        relative,
        strong / size,
        strong_stderr / size,
        mean / mean_size,
        mean_stderr / mean_size,
    )


def _step_sizes(span: float, dts: Any, reference_dt: Any) -> list[float]:
    """From the largest down to the reference's."""
    if dts is None:
        dts = [span / steps for steps in _DEFAULT_STEPS]
    given = torch.as_tensor(dts, dtype=torch.float64).flatten().tolist()
    sizes = sorted({grid.check_step_size(dt) for dt in given}, reverse=True)
    if not sizes or (sizes[0] > span and not math.isclose(sizes[0], span, rel_tol=1e-6)):
        raise ValueError(f"dts must hold step sizes up to the span of ts, {span:g}, not {given}.")
    finest = grid.check_step_size(sizes[-1] / _REFINEMENT if reference_dt is None else reference_dt)
    if finest >= sizes[-1]:
        raise ValueError(f"reference_dt must be below all of dts, but {finest:g} >= {sizes[-1]:g}.")
    return [*sizes, finest]


def _solve(experiment: Experiment, grids: list[grid.Grid]) -> Tensor:
    """(grids, rows, outputs). All advance together, so that only a window of the path is held."""
    grid_times = [steps.on_host.times.double() for steps in grids]
    knots = torch.cat(grid_times).unique()
    states, done = [experiment.first_states()] * len(grids), [0] * len(grids)
    y0 = states[0][0]
    zeros = y0.new_zeros(len(y0), experiment.channels)
    path = SharedPath(float(knots[0]), zeros, experiment.scheme.needs_dU)
    for window in knots[1:].split(experiment.piece_length):
        path.extend(window)
        for i, (steps, times) in enumerate(zip(grids, grid_times, strict=True)):
            stop = int(torch.searchsorted(times, window[-1], right=True)) - 1
            if stop > done[i]:
                piece = grid.through(steps.times[done[i] : stop + 1], y0.device)
                solver = experiment.solver(piece._replace(first_step=done[i], signature=None), path)
                states[i], done[i] = [state.clone() for state in solver(states[i])[1]], stop
        path.forget_all_but(float(times[n]) for times, n in zip(grid_times, done, strict=True))
    before, outputs = experiment.snapshot(), []
    for y, *_ in states:
        before.restore()
        outputs.append(experiment.output(y))
    return torch.stack(outputs)


def _squared_norm(values: Tensor) -> Tensor:
    return values.abs().square().sum(-1)
