"""The control path X(t): a cubic spline in torchcde's layout."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastsde.device_tables import moved
from fastsde.program.symbols import Symbol, column_blocks
from fastsde.schemes.base import Rows
from fastsde.solver import grid


class ControlPath(NamedTuple):
    # (batch, intervals, 4 * channels): a, b, 2c and 3d of a + b s + c s^2 + d s^3.
    coeffs: Tensor
    times: Tensor

    @staticmethod
    def checked(coeffs: Any, times: Any, channels: int) -> "ControlPath":
        if not isinstance(coeffs, Tensor) or not coeffs.is_floating_point():
            raise TypeError(
                "coeffs must be a floating-point tensor, "
                f"not {getattr(coeffs, 'dtype', type(coeffs))}."
            )
        times = grid.as_times(times, coeffs, "times")
        if times.shape[0] < 2:
            raise ValueError("times must hold at least two points.")
        if coeffs.dim() != 3 or coeffs.shape[1:] != (times.shape[0] - 1, 4 * channels):
            raise ValueError(
                f"coeffs has shape {tuple(coeffs.shape)}, "
                f"but cubic coefficients for {times.shape[0]} times and "
                f"{channels} input channels have shape (batch, {times.shape[0] - 1}, "
                f"{4 * channels}). Make them "
                "with fastsde.hermite_cubic_coefficients_with_backward_differences(x, times)."
            )
        grid.check_increasing(times, "times")
        return ControlPath(coeffs, grid.on_device(times, coeffs.device))

    def evaluate(self, t: Tensor, z: Rows) -> Rows:
        """X(t), for the rows of z. Past either end, the nearest cubic carries on."""
        t = t if t.device == self.times.device else moved(t, self.times.device)
        interval = torch.bucketize(t, self.times[1:-1])
        s = t - self.times[interval]
        if isinstance(z, Symbol):
            square = s * s
            basis = torch.stack([torch.ones_like(s), s, square / 2, square * s / 3], -1)
            terms = column_blocks(self.coeffs, (self.coeffs.shape[-1] // 4,) * 4)
            return z.tracer.lookup(interval, basis[:, None], terms)
        a, b, two_c, three_d = self.coeffs[:, interval].to(z.dtype).chunk(4, -1)
        return a + (b + (two_c / 2 + three_d * (s / 3)) * s) * s
