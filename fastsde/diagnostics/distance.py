"""The distance between the outputs for clean and perturbed inputs, as depth grows."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fastsde.diagnostics.experiment import (
    Experiment,
    Readout,
    ToolOptions,
    experiment_on,
    standard_error,
    step_size,
)
from fastsde.diagnostics.plotting import axes_or_new
from fastsde.solver.sdeint import Times


@dataclasses.dataclass(frozen=True)
class DistanceResult:
    """What `output_distance` measured, at each of `times`. Tensors are float64, on the CPU."""

    times: Tensor
    # (times, paths): the Euclidean distance between two outputs that shared their noise.
    distances: Tensor

    @property
    def mean(self) -> Tensor:
        """An upper bound on the Wasserstein-1 distance between the two outputs' laws."""
        return self.distances.mean(1)

    @property
    def stderr(self) -> Tensor:
        """The standard error of `mean`."""
        return standard_error(self.distances)

    @property
    def rms(self) -> Tensor:
        """The root mean square: an upper bound on the Wasserstein-2 distance."""
        return self.distances.square().mean(1).sqrt()

    @property
    def median(self) -> Tensor:
        """The distance on a typical path, which is what the Lyapunov exponent governs."""
        return self.distances.median(1).values

    def __repr__(self) -> str:
        ends = (
            f"at t={self.times[i]:g}: mean {self.mean[i]:.3g} ± {self.stderr[i]:.1g}, "
            f"median {self.median[i]:.3g}"
            for i in (0, -1)
        )
        return f"DistanceResult({'; '.join(ends)})"

    def plot(self, ax: Any = None) -> Any:
        """Draws the mean and median distances against depth. Returns the axes."""
        ax = axes_or_new(ax)
        mean, margin = self.mean, 2 * self.stderr
        (line,) = ax.plot(self.times, mean, label="mean (at least Wasserstein-1)")
        ax.plot(self.times, self.median, "--", color=line.get_color(), label="median")
        ax.fill_between(self.times, mean - margin, mean + margin, color=line.get_color(), alpha=0.2)
        ax.set(xlabel="depth t", ylabel="distance between clean and perturbed outputs")
        shown = torch.cat([mean, self.median])
        shown = shown[(shown > 0) & shown.isfinite()]
        if len(shown) and shown.max() > 10 * shown.min():
            ax.set_yscale("log")
        ax.legend()
        return ax


def output_distance(
    sde: Any,
    y0: Tensor,
    ts: Times,
    *,
    perturbed: Tensor | None = None,
    perturbed_sde: Any = None,
    readout: Readout | None = None,
    dt: float | None = None,
    samples: int | None = None,
    method: str | None = None,
    options: Mapping[str, Any] | None = None,
    names: Mapping[str, str] | None = None,
    noise_channels: int | None = None,
    backend: str = "auto",
    seed: int = 0,
) -> DistanceResult:
    """How far apart the outputs for a clean and a perturbed input are, at each depth in ts.

    Both are solved with the same noise. Other arguments are as for `lyapunov_exponent`.

    Args:
        perturbed: Takes the place of y0, or of a built-in model's coeffs.
        perturbed_sde: Takes the place of sde, for an SDE that holds its input as a context.
        readout: Maps (rows, channels) states to the outputs. By default, the states themselves.
    """
    if perturbed is None and perturbed_sde is None:
        raise ValueError("There is nothing to compare. Pass perturbed=, perturbed_sde= or both.")
    if perturbed is not None and _describe(perturbed) != _describe(y0):
        raise ValueError(
            f"perturbed must be like the clean input, {_describe(y0)}, "
            f"but is {_describe(perturbed)}."
        )
    settings = ToolOptions(samples, method, options, names, noise_channels, backend, seed, readout)
    dt = step_size(sde, y0, dt)
    with experiment_on(sde, y0, ts, settings) as first:
        first.plan(may_stack=perturbed_sde is None)
        clean = _outputs(first, dt)
    sde, y0 = (
        sde if perturbed_sde is None else perturbed_sde,
        y0 if perturbed is None else perturbed,
    )
    with experiment_on(sde, y0, ts, settings) as second:
        if second.channels != first.channels:
            raise ValueError(
                f"perturbed_sde has {second.channels} noise channels but sde has "
                f"{first.channels}, so they cannot share their noise."
            )
        second.stack(first.samples, first.copies)
        differences = _outputs(second, dt).sub_(clean)
    distances = torch.linalg.vector_norm(differences, dim=2)
    return DistanceResult(first.ts.to("cpu", torch.float64, copy=True), distances.cpu())


def _outputs(experiment: Experiment, dt: float | None) -> Tensor:
    """(times, paths, outputs)"""
    steps, outputs = experiment.grid(dt), []
    for rows in experiment.rounds():
        trajectory, _ = experiment.solver(steps)(experiment.first_states())
        outputs.append(torch.stack([experiment.output(y)[:rows] for y in trajectory]))
    return torch.cat(outputs, 1)


def _describe(value: Any) -> str:
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    return f"{value.dtype} of shape {tuple(value.shape)} on {value.device}"
