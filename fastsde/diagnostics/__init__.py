"""Measures an SDE's stability, and the error of its discretisation. See docs/diagnostics.md."""

from fastsde.diagnostics.discretisation import DiscretisationResult, discretisation_error
from fastsde.diagnostics.distance import DistanceResult, output_distance
from fastsde.diagnostics.lyapunov import LyapunovResult, lyapunov_exponent

__all__ = [
    "DiscretisationResult",
    "DistanceResult",
    "LyapunovResult",
    "discretisation_error",
    "lyapunov_exponent",
    "output_distance",
]
