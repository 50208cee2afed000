"""The sizes of dopri5's steps: Hairer, Norsett and Wanner's rules, with torchdiffeq's options."""

import bisect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastsde.ode.packing import Packing
from fastsde.schemes.dopri5 import ORDER


class Options(NamedTuple):
    first_step: Any = None
    min_step: Any = 0
    max_step: Any = math.inf
    # Times at which a step must end; and those at which f jumps as well.
    step_t: Any = None
    jump_t: Any = None
    safety: Any = 0.9
    # The most that a step may grow, and shrink.
    ifactor: Any = 10.0
    dfactor: Any = 0.2
    max_num_steps: Any = 2**31 - 1
    norm: Callable[..., Any] | None = None
    # Times are always float64, on the host.
    dtype: Any = None


class Controller:
    """Its failures are AssertionErrors, since those are what torchdiffeq's users catch."""

    def __init__(
        self, options: Options, rtol: Any, atol: Any, packing: Packing, y0: Tensor, sign: int
    ) -> None:
        self._options, self._packing, self._sign = options, packing, sign
        self._rtol = packing.tolerance("rtol", rtol, y0)
        self._atol = packing.tolerance("atol", atol, y0)
        self._least, self._most = float(options.min_step), float(options.max_step)
        self.step_size = math.nan
        # (sign * time, the option that names it), in the order in which they are met.
        self._stops = sorted(
            (sign * time, name)
            for name, times in (("step_t", options.step_t), ("jump_t", options.jump_t))
            if times is not None
            for time in torch.as_tensor(times, dtype=torch.float64).reshape(-1).tolist()
        )
        if len({time for time, _ in self._stops}) < len(self._stops):
            raise ValueError("No time may occur twice in step_t and jump_t.")

    def _norm(self, scaled: Tensor) -> float:
        """By default the root mean square, and for a tuple the greatest of its parts'."""
        if self._options.norm:
            return abs(float(self._options.norm(self._packing.unpacked(scaled))))
        parts = self._packing.unpacked(scaled) if self._packing.is_tuple else [scaled]
        norms = [float(torch.linalg.vector_norm(x)) / x.numel() ** 0.5 for x in parts if x.numel()]
        return math.nan if any(map(math.isnan, norms)) else max(norms)

    def begin(self, t0: float, y0: Tensor, f0: Tensor, f: Callable[..., Tensor]) -> None:
        if self._options.first_step is not None:
            return self._resize(float(self._options.first_step))
        scale = self._atol + y0.abs() * self._rtol
        size, speed = self._norm(y0 / scale), self._norm(f0 / scale)
        trial = 1e-6 if size < 1e-5 or speed < 1e-5 else 0.01 * size / speed
        if not 0 < trial < math.inf:
            return self._resize(math.nan)
        f1 = f(t0 + self._sign * trial, y0 + self._sign * trial * f0)
        fastest = max(speed, self._norm((f1 - f0) / scale) / trial)
        guess = max(1e-6, trial * 1e-3) if fastest <= 1e-15 else (0.01 / fastest) ** (1 / ORDER)
        return self._resize(min(100 * trial, guess))

    def _resize(self, size: float) -> None:
        self.step_size = min(max(size if size < math.inf else 0, self._least), self._most)

    def check_attempts(self, attempts: int) -> None:
        """Those since the latest output."""
        if attempts >= self._options.max_num_steps:
            raise AssertionError(f"max_num_steps exceeded: {attempts} steps reached no output.")

    def next_end(self, t0: float, y: Tensor) -> tuple[float, float, str]:
        """The end of the next attempt, its size, and the option that cut it short, if one did."""
        start, size = self._sign * t0, self.step_size
        if not start + size > start:
            _check_finite(y)
            raise AssertionError(
                f"underflow in dt: a step of {size} does not move t = {t0}. The solution may "
                "blow up there, or f be NaN. If not, loosen rtol and atol."
            )
        ahead = bisect.bisect(self._stops, start, key=lambda stop: stop[0])
        if ahead < len(self._stops) and self._stops[ahead][0] < start + size:
            end, name = self._stops[ahead]
            return self._sign * end, end - start, name
        return self._sign * (start + size), size, ""

    def accepts(self, size: float, y0: Tensor, y1: Tensor, error: Tensor) -> bool:
        """Judges an attempt, and sets `step_size` for the next."""
        options = self._options
        ratio = self._norm(error / (torch.maximum(y0.abs(), y1.abs()) * self._rtol + self._atol))
        if math.isnan(ratio):
            _check_finite(y0)
            self._resize(ratio)
        else:
            factor = float(options.safety) / ratio ** (1 / ORDER) if ratio else math.inf
            floor = 1 if ratio < 1 else float(options.dfactor)
            self._resize(size * min(float(options.ifactor), max(factor, floor)))
        return size <= self._least or (ratio <= 1 and size <= self._most)


def _check_finite(y: Tensor) -> None:
    if not y.isfinite().all():
        raise AssertionError("non-finite values in state `y`. Check y0 and func.")
