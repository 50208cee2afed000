"""The shapes that are timed, and the model and data for one."""

from typing import NamedTuple

import torch
import torchcde

from fastsde import GSDE


class Workload(NamedTuple):
    name: str
    batch: int
    points: int
    channels: int
    width: int
    layers: int

    @property
    def training_flops(self) -> int:
        """The matrix products that a training step cannot do without."""
        per_step = 3 * (self.layers + 1) * self.width**2 + 2 * self.channels * self.width
        return 2 * self.batch * (self.points - 1) * per_step

    def times_ten(self, what: str) -> "Workload":
        """With ten times the "steps" or the "batch"."""
        if what == "batch":
            return self._replace(batch=10 * self.batch)
        return self._replace(points=10 * (self.points - 1) + 1)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("motions", 32, 100, 7, 32, 2),
        Workload("long", 32, 2844, 2, 32, 2),
        Workload("sepsis", 1024, 72, 69, 32, 2),
        Workload("mujoco", 1024, 50, 15, 64, 2),
        Workload("speech", 1024, 161, 21, 128, 3),
    )
}


class Case:
    """A float32 GSDE with its path set, to be solved by one Euler step for each interval."""

    def __init__(self, workload: Workload, device: str = "cpu") -> None:
        torch.manual_seed(0)
        self.workload = workload
        self.steps = workload.points - 1
        # A power of two: a sliver of a last step would slow torchsde's Brownian motion tenfold.
        self.dt = 2.0 ** -self.steps.bit_length()
        self.times = torch.arange(workload.points, device=device) * self.dt
        self.ts = self.times[[0, -1]]
        noise = torch.randn(workload.batch, workload.points, workload.channels, device=device)
        self.coeffs = torchcde.hermite_cubic_coefficients_with_backward_differences(
            noise.cumsum(1) * self.dt**0.5, self.times
        )
        self.y0 = torch.randn(workload.batch, workload.width, device=device)
        self.model = GSDE(workload.channels, workload.width, workload.layers).to(device)
        self.model.set_X(self.coeffs, self.times)
