"""The jump-diffusion step, for tensors and symbols alike, and the settings that define it."""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

from fastsde.program.jump_step import JUMP_STREAM
from fastsde.program.symbols import BROWNIAN_STREAM
from fastsde.schemes import euler
from fastsde.schemes.base import Field, Rows, Step
from fastsde.solver.grid import MAX_STEPS

# Noise -> g / sigma, of the state and the drift.
DIFFUSIONS: dict[str, Callable[[Rows, Rows], Rows]] = {
    "additive": lambda h, f: 1.0,
    "multiplicative": lambda h, f: h,
    "dropout": lambda h, f: f,
}
JUMPS = ("signed", "dropout", "depth")

# A last step shorter than this share of dt is rounding error, and joins the one before.
_SLIVER = 1e-3
# A uniform draw has 24 bits, and each sign gets half of the probability.
_PROBABILITY_LEVELS = 2**23


class JumpSettings(NamedTuple):
    dt: float
    noise: str | None
    sigma: float
    jump: str | None
    jump_rate: float
    jump_scale: float

    def checked(self) -> "JumpSettings":
        """The same, with a noise or a jump that has no effect named None."""
        for name, allowed in (("noise", (None, *DIFFUSIONS)), ("jump", (None, *JUMPS))):
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {allowed}, not {getattr(self, name)!r}.")
        dt, sigma, rate, scale = (
            _as_number(name, getattr(self, name))
            for name in ("dt", "sigma", "jump_rate", "jump_scale")
        )
        if dt * MAX_STEPS < 1:
            raise ValueError(f"dt must be at least {1 / MAX_STEPS:g}, not {dt}.")
        jumps = rate > 0 and (scale > 0 or self.jump != "signed")
        noise, jump = self.noise if sigma else None, self.jump if jumps else None
        result = JumpSettings(min(dt, 1.0), noise, sigma, jump, rate, scale)
        probability = _rounded(rate * result.dt)
        if jump and (probability > 1 or (probability == 1 and jump != "signed")):
            raise ValueError(
                f"jump_rate * dt is the probability of a jump in one step, so it must be "
                f"{'at most' if jump == 'signed' else 'below'} 1, but it is {rate:g} * "
                f"{result.dt:g} = {rate * result.dt:g}. Lower jump_rate or dt."
            )
        return result

    @property
    def steps(self) -> int:
        return math.ceil(1 / self.dt - _SLIVER)

    def step_size(self, step: int) -> float:
        return self.dt if step + 1 < self.steps else 1 - step * self.dt

    def probability(self, step: int) -> float:
        """Of a jump. Exact in float32, so that all backends and dtypes jump together."""
        return _rounded(self.jump_rate * min(self.step_size(step), self.dt)) if self.jump else 0.0


def advance(
    settings: JumpSettings,
    h: Rows,
    f: Rows,
    dt: Any,
    probability: Any,
    draw: Callable[[str, int, int], Rows],
    width: int,
) -> Rows:
    """The next state. `draw(op, width, stream)` is this step's noise."""
    drift = f
    if settings.jump:
        uniform = draw("uniform", 1 if settings.jump == "depth" else width, JUMP_STREAM)
        if settings.jump != "signed":
            drift = f * (uniform >= probability) / (1 - probability)
    if settings.noise:
        g = settings.sigma * DIFFUSIONS[settings.noise](h, f)
        dW = draw("normal", width, BROWNIAN_STREAM) * dt**0.5
        field = Field({"f_and_g": lambda t, y: (drift, g)}, "diagonal", "ito")
        # The drift has been evaluated, so the scheme has no use for the times.
        result = euler(field, Step(dt, dt, dt, dW), h)
    else:
        result = h + drift * dt
    if settings.jump == "signed":
        sign = (uniform < probability) * 1 - (uniform < probability / 2) * 2
        result = result + h * sign * settings.jump_scale
    return result


def _as_number(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a plain number, not {type(value).__name__}.")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, but is {value}.")
    return float(value)


def _rounded(probability: float) -> float:
    return round(min(probability, 2) * _PROBABILITY_LEVELS) / _PROBABILITY_LEVELS
