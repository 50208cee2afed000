"""Fused kernels for neural SDEs. Only the names in `__all__` are public."""

from fastsde import interrupts  # noqa: F401, I001 (before the slow imports)

import sys
from importlib.metadata import version

from torchsde import (
    BaseBrownian,
    BaseSDE,
    BrownianPath,
    ReverseBrownian,
    SDEIto,
    SDEStratonovich,
    settings,
    types,
)

from fastsde.backends.tape_memory import set_tape_budget
from fastsde.brownian import BrownianInterval, BrownianTree, brownian_interval_like
from fastsde.errors import FallbackWarning, KernelUnavailableError, NotFusableError
from fastsde.models import GSDE, LNSDE, LSDE, NeuralCDE, NeuralODE, NeuralSDE
from fastsde.models.spline import CubicSpline
from fastsde.ode.cdeint import cdeint
from fastsde.ode.odeint import odeint, odeint_adjoint
from fastsde.patching import patch
from fastsde.paths import (
    causal_fill,
    hermite_cubic_coefficients_with_backward_differences,
    linear_interpolation_coeffs,
    natural_cubic_coeffs,
    observation_intensity,
)
from fastsde.solver.explain import explain
from fastsde.solver.sdeint import sdeint, sdeint_adjoint

# So that `from fastsde.settings import ...` works as it does for torchsde.
sys.modules.update({"fastsde.settings": settings, "fastsde.types": types})

__version__ = version("fastsde")

__all__ = [
    "GSDE",
    "LNSDE",
    "LSDE",
    "BaseBrownian",
    "BaseSDE",
    "BrownianInterval",
    "BrownianPath",
    "BrownianTree",
    "CubicSpline",
    "FallbackWarning",
    "KernelUnavailableError",
    "NeuralCDE",
    "NeuralODE",
    "NeuralSDE",
    "NotFusableError",
    "ReverseBrownian",
    "SDEIto",
    "SDEStratonovich",
    "brownian_interval_like",
    "causal_fill",
    "cdeint",
    "explain",
    "hermite_cubic_coefficients_with_backward_differences",
    "linear_interpolation_coeffs",
    "natural_cubic_coeffs",
    "observation_intensity",
    "odeint",
    "odeint_adjoint",
    "patch",
    "sdeint",
    "sdeint_adjoint",
    "set_tape_budget",
    "settings",
    "types",
]
