"""One solve, with its arguments checked."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastsde.backends import registry
from fastsde.precision import is_autocasting, working_dtype
from fastsde.schemes import DERIVATIVE_FREE_MILSTEIN, SCHEMES
from fastsde.schemes.base import Scheme
from fastsde.solver.equation import Equation
from fastsde.solver.grid import Grid

MAX_BATCH = 2**31 - 1

# With its sde_type and noise types; only torchsde runs it.
_LOG_ODE = SCHEMES["midpoint"]


class Problem(NamedTuple):
    equation: Equation
    scheme: Scheme
    y0: Tensor
    grid: Grid
    bm: Any
    # See Schedule. Dropout in a fused f or g draws from it too, whatever the Brownian motion.
    seed: Tensor | None
    extra_state: tuple[Tensor, ...] | None = None
    # Whether what autograd would keep for every step must be recomputed instead.
    save_memory: bool = False

    @property
    def has_work_to_fuse(self) -> bool:
        """With no row, capture would have nothing to look at."""
        return bool(self.grid.steps and (self.y0.shape[0] or self.equation.takes_symbols))

    def noise_seed(self, draws_dropout: bool = False) -> Tensor:
        if self.seed is not None:
            return self.seed
        if self.bm is None or draws_dropout:
            return random_seed(self.y0.device)
        # Nothing will be drawn, so torch's generator is left as it was.
        return torch.zeros(1, dtype=torch.int64, device=self.y0.device)

    def state_shapes(self, channels: int) -> list[tuple[int, ...]]:
        """Those of y, then of the scheme's extra state."""
        shape = tuple(self.y0.shape)
        matrix = shape if self.equation.noise_type == "diagonal" else (*shape, channels)
        return [shape, *(matrix if role == "g" else shape for role in self.scheme.extra_state)]

    def first_states(self, channels: int) -> tuple[Tensor, ...]:
        y0 = self.y0
        if self.extra_state is None:
            if not self.scheme.extra_state:
                return (y0,)
            f, g = self.equation.field().f_and_g(self.grid.times[0].clone(), y0)
            return (y0, *({"f": f, "g": g, "y": y0}[role] for role in self.scheme.extra_state))
        expected = self.state_shapes(channels)[1:]
        found = [tuple(state.shape) for state in self.extra_state]
        if found != expected or any(state.device != y0.device for state in self.extra_state):
            raise ValueError(
                f"extra_solver_state must have shapes {expected} on {y0.device}, but has {found}."
            )
        return (y0, *self.extra_state)


def check_initial_state(y0: Any) -> Tensor:
    if not isinstance(y0, Tensor):
        raise ValueError(f"y0 must be a tensor, not {type(y0).__name__}.")
    if y0.dim() != 2 or y0.shape[1] == 0:
        raise ValueError(
            "y0 must have shape (batch, channels) with at least one channel, "
            f"not {tuple(y0.shape)}."
        )
    if not (y0.is_floating_point() or y0.is_complex()):
        raise TypeError(f"y0 must be floating point, not {y0.dtype}. Pass y0.float().")
    if y0.shape[0] > MAX_BATCH:
        raise ValueError(
            f"y0 has {y0.shape[0]:,} rows, and the limit is {MAX_BATCH:,}. Solve in batches."
        )
    if y0.dtype != working_dtype(y0.dtype) and is_autocasting(y0):
        return y0.float()
    return y0


def check_backend(backend: str) -> None:
    if backend not in registry.NAMES:
        raise ValueError(f"backend must be one of {registry.NAMES}, not {backend!r}.")


def default_method(equation: Equation) -> str:
    if equation.sde_type == "stratonovich":
        return "midpoint"
    return "euler" if equation.noise_type == "general" else "srk"


def choose_scheme(
    equation: Equation, method: str, options: Mapping[str, Any] | None, bm: Any
) -> Scheme:
    known = {**SCHEMES, "log_ode": _LOG_ODE}
    if method not in known:
        raise ValueError(f"method must be one of {tuple(known)}, not {method!r}.")
    suitable = [
        name
        for name, scheme in known.items()
        if equation.sde_type in scheme.sde_types and equation.noise_type in scheme.noise_types
    ]
    if method not in suitable:
        raise ValueError(
            f"method={method!r} cannot solve an SDE with sde_type={equation.sde_type!r} and "
            f"noise_type={equation.noise_type!r}. Use one of {suitable}."
        )
    if bm is not None and not (callable(bm) and hasattr(bm, "shape")):
        raise TypeError(
            f"bm must be a Brownian motion such as BrownianInterval, not {type(bm).__name__}."
        )
    if known[method].needs_dU and bm is not None and bm.levy_area_approximation == "none":
        raise ValueError(
            f"method={method!r} needs a Brownian motion made with "
            "levy_area_approximation='space-time'."
        )
    if method == "milstein" and options and options.get("grad_free"):
        return DERIVATIVE_FREE_MILSTEIN
    return known[method]


def as_seed(seed: Any, device: torch.device) -> Tensor | None:
    if seed is None:
        return None
    if not isinstance(seed, numbers.Integral):
        raise TypeError(f"seed must be an integer or None, not {type(seed).__name__}.")
    if not -(2**63) <= int(seed) < 2**64:
        raise ValueError(f"seed must fit in 64 bits, and {seed} does not.")
    return torch.full((1,), (int(seed) + 2**63) % 2**64 - 2**63, dtype=torch.int64, device=device)


def random_seed(device: torch.device) -> Tensor:
    return torch.randint(2**62, (1,), dtype=torch.int64, device=device)
