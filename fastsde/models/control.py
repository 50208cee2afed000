"""The control path X(t): a cubic spline in torchcde's layout."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastsde.device_tables import moved, note
from fastsde.own_times import grid as own_times
from fastsde.own_times.lookups import OwnLookup
from fastsde.program.prologue import as_one_call
from fastsde.program.symbols import Symbol, column_blocks
from fastsde.schemes.base import Rows
from fastsde.solver import grid


class ControlPath(NamedTuple):
    # (batch, intervals, 4 * channels): a, b, 2c and 3d of a + b s + c s^2 + d s^3.
    coeffs: Tensor
    # (points,), or (batch, points) if each row has its own.
    times: Tensor

    @staticmethod
    def checked(coeffs: Any, times: Any, channels: int) -> "ControlPath":
        if not isinstance(coeffs, Tensor) or not coeffs.is_floating_point():
            raise TypeError(
                "coeffs must be a floating-point tensor, "
                f"not {getattr(coeffs, 'dtype', type(coeffs))}."
            )
        is_own = isinstance(times, Tensor) and times.dim() > 1
        if is_own:
            given, times = times, own_times.on_host(times, coeffs, "times", rows_first=True)
        else:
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
        if is_own:
            own_times.check_values(grid.values_of(times.T), "times")
            there = moved(given, coeffs.device, times.dtype)
            if there is not given and not there.is_cpu:
                note(there, times.T, True)
            return ControlPath(coeffs, there)
        grid.check_increasing(times, "times")
        return ControlPath(coeffs, grid.on_device(times, coeffs.device))

    def evaluate(self, t: Tensor, z: Rows, is_slope: bool = False) -> Rows:
        """X(t) or dX/dt, for the rows of z. Past either end, the nearest cubic carries on."""
        t = t if t.device == self.times.device else moved(t, self.times.device)
        if self.times.dim() == 2 and not isinstance(z, Symbol):
            return _by_row(t, self.times, self.coeffs, is_slope).to(z.dtype)
        if self.times.dim() == 2:
            interval, s = _among_own_knots(t, self.times)
        else:
            interval = torch.bucketize(t, self.times[1:-1])
            s = t - self.times[interval]
        if isinstance(z, Symbol):
            square = s * s
            powers = [s, square] if is_slope else [s, square / 2, square * s / 3]
            basis = torch.stack([torch.ones_like(s), *powers], -1)
            terms = column_blocks(self.coeffs, (self.coeffs.shape[-1] // 4,) * 4)
            if interval.dim() == 2:
                data = list(map(z.tracer.cast, terms[is_slope:]))
                return OwnLookup(z.tracer, interval, z.tracer.cast(basis), data)
            return z.tracer.lookup(interval, basis[:, None], terms[is_slope:])
        return _cubic(self.coeffs[:, interval].to(z.dtype), s, is_slope)


def _cubic(coeffs: Tensor, s: Tensor, is_slope: bool) -> Tensor:
    a, b, two_c, three_d = coeffs.chunk(4, -1)
    if is_slope:
        return b + (two_c + three_d * s) * s
    return a + (b + (two_c / 2 + three_d * (s / 3)) * s) * s


def _by_row(t: Tensor, times: Tensor, coeffs: Tensor, is_slope: bool) -> Tensor:
    """X at one t on each row's own knots, in operations that capture can fuse."""
    inner = times[:, 1:-1]
    interval = ((inner < t) & (inner < times[:, -1:])).sum(1, keepdim=True)
    own = coeffs.gather(1, interval[..., None].expand(-1, -1, coeffs.shape[2]))[:, 0]
    return _cubic(own, (t - times.gather(1, interval)).to(coeffs.dtype), is_slope)


@as_one_call
def _among_own_knots(t: Tensor, times: Tensor) -> tuple[Tensor, Tensor]:
    """For t (steps,) or (steps, batch): each row's intervals, and the time since their starts."""
    t = t.reshape(len(t), -1).T.expand(len(times), -1)
    # Past a row's end its last cubic carries on, and not its padding.
    within = torch.minimum(t, times[:, -1:]).contiguous()
    interval = torch.searchsorted(times[:, 1:-1].to(within.dtype).contiguous(), within)
    return interval.T.contiguous(), (t - times.gather(1, interval)).T.contiguous()
