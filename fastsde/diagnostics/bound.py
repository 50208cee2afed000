"""The upper bound on the Lyapunov exponent, where there is one. docs/diagnostics.md derives it."""

import math
import numbers
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from fastsde.diagnostics.experiment import Experiment
from fastsde.diagnostics.precise import widened
from fastsde.models.base import ControlledSDE

# The steepest slope of each activation, rounded up.
SLOPES = {
    "relu": 1.0,
    "tanh": 1.0,
    "sigmoid": 0.25,
    "silu": 1.0999,
    "gelu": 1.129,
    "elu": 1.0,
    "softplus": 1.0,
}
_BISECTIONS = 50


class Bound(NamedTuple):
    """What is known of f and g. `note` says what the bound rests on, or why there is none."""

    note: str
    lipschitz: float | None = None
    # The mean of sigma^2 over time and channels.
    variance: float = 0.0
    # The most that the noise can add to the exponent. Negative where it must stabilise.
    noise_term: float = 0.0
    # The drift's Lipschitz constant at z is lipschitz + per_unit_of_state * max |z_i|.
    per_unit_of_state: float = 0.0


def find(experiment: Experiment, times: Tensor, lipschitz: Any, sigma: Any) -> Bound:
    """The bound over the steps between `times`."""
    if lipschitz is not None and not (
        isinstance(lipschitz, numbers.Real | Tensor) and math.isfinite(lipschitz)
    ):
        raise ValueError(f"lipschitz must be one finite number, not {lipschitz!r}.")
    model, growth = experiment.sde, 0.0
    is_built_in = isinstance(model, ControlledSDE) and experiment.equation.known
    sigmas: Tensor | None = None
    if sigma is not None:
        sigmas = _checked_sigma(experiment, sigma)
    elif is_built_in:
        sigmas = _model_sigma(model, times[:-1], experiment.y0)
    elif experiment.equation.noise_type == "additive":
        sigmas = times.new_zeros(1, 1)
    if is_built_in and sigmas is None:
        return Bound(f"diffusion={model.diffusion!r} is neither additive nor linear in the state")
    if lipschitz is not None:
        note = "L as given"
    elif not is_built_in:
        if sigma is not None:
            raise ValueError("A bound needs lipschitz=, the drift's constant, as well as sigma=.")
        return Bound("L is known only for an unchanged built-in model; pass lipschitz= and sigma=")
    elif model._kind == "NeuralCDE":
        return Bound("a Neural CDE's L depends on its path; pass lipschitz=")
    elif model._kind == "GSDE":
        lipschitz, growth = 1.0, _gamma_lipschitz(model)
        note = "L from the weights and the states visited, as gamma z is not globally Lipschitz"
    else:
        lipschitz, note = _gamma_lipschitz(model), "L from the weights"
    if sigmas is None:
        raise ValueError("A bound needs sigma= as well as lipschitz=. Pass 0 if g ignores y.")

    variances, dts = widened(sigmas).square(), widened(times).diff()
    is_ito = experiment.equation.sde_type == "ito"
    if experiment.channels == 1 or not variances.any():
        noise_terms = -0.5 * is_ito * variances[:, 0]
    else:
        noise_terms = _worst_direction(
            variances.expand(-1, experiment.channels), 0.5 if is_ito else 1.0
        )
        note += f"; {experiment.channels} independent noises, which need not stabilise"

    def average(values: Tensor) -> float:
        return float((values * dts).sum() / dts.sum())

    return Bound(note, float(lipschitz), average(variances.mean(1)), average(noise_terms), growth)


def _worst_direction(variances: Tensor, gain: float) -> Tensor:
    """For each row s, the most that sum s_i (gain p_i - p_i^2) can be, over p >= 0 with sum 1.

    This is the Lagrangian dual, so it is an upper bound wherever the bisection ends.
    """
    s = variances.clamp(min=1e-100)
    high = gain * s.amax(1, keepdim=True)
    low = high - 2 * s.amax(1, keepdim=True)

    def shares(multiplier: Tensor) -> Tensor:
        return (0.5 * (gain - multiplier / s)).clamp(min=0)

    for _ in range(_BISECTIONS):
        middle = 0.5 * (low + high)
        is_too_low = shares(middle).sum(1, keepdim=True) > 1
        low, high = middle.where(is_too_low, low), high.where(is_too_low, middle)
    return high[:, 0] + (s * shares(high).square()).sum(1)


def _gamma_lipschitz(model: ControlledSDE) -> float:
    first, *rest = (widened(cast(Tensor, layer.weight)) for layer in model.drift_layers)
    start = 2 * model.frequencies * model._drift_sees_time
    weights = [first[:, start : start + model.hidden_channels], *rest]
    if not all(weight.isfinite().all() for weight in weights):
        raise ValueError("The model's weights hold NaN or infinity.")
    norms = [float(torch.linalg.matrix_norm(weight, 2)) for weight in weights]
    return math.prod(norms) * SLOPES[model.activation] ** len(rest)


def _model_sigma(model: Any, times: Tensor, y0: Tensor) -> Tensor | None:
    """(steps, channels): the slope of g in z, if g is linear in z. Additive noise has none."""
    diffusion = getattr(model, "diffusion", None)
    if model._kind in ("LSDE", "NeuralODE", "NeuralCDE") or diffusion in ("constant", "additive"):
        return times.new_zeros(1, 1)
    if diffusion not in (None, "multiplicative"):
        return None
    return model.g(times, y0.new_ones(1, y0.shape[1]))[:, 0]


def _checked_sigma(experiment: Experiment, given: Any) -> Tensor:
    """(1, 1 or channels), once g is seen to be sigma y plus terms that are free of y."""
    y, kind = widened(experiment.y0), experiment.equation.noise_type
    sigma = torch.as_tensor(given, dtype=torch.float64, device=y.device).detach().reshape(1, -1)
    if sigma.numel() not in (1, y.shape[1] if kind == "diagonal" else 1):
        raise ValueError(
            "sigma must be one number, or with diagonal noise one for each channel, "
            f"but has {sigma.numel()}."
        )
    change = (1 + y.abs()) * torch.randn_like(y)
    expected = sigma * change
    for t in experiment.ts[0].lerp(experiment.ts[-1], experiment.ts.new_tensor([0, 0.37, 1])):
        before = experiment.snapshot()
        g = experiment.diffusion(t, y)
        before.restore()
        found = (experiment.diffusion(t, y + change) - g).reshape(*y.shape, -1)
        allowed = 1e-3 * expected.abs().amax() + 1e-5 * g.abs().amax()
        errors = [(found - sign * expected[..., None]).abs().amax() for sign in (1, -1)]
        if not min(errors) <= allowed or (found.shape[2] > 1 and sigma.any()):
            raise ValueError(
                f"The bound holds for diagonal or scalar noise g = sigma y, but at t = {t:g} this "
                f"SDE's g is not that with sigma={given!r}. Leave out lipschitz= and sigma=."
            )
    return sigma
