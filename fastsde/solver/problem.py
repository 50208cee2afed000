"""One solve, with its arguments checked."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastsde.backends.choosing import registry
from fastsde.own_times.grid import OwnTimes
from fastsde.precision import is_autocasting, working_dtype
from fastsde.schemes import DERIVATIVE_FREE_MILSTEIN, SCHEMES
from fastsde.schemes.base import Functions, Scheme
from fastsde.schemes.calls import call_names
from fastsde.solver.equation import Equation
from fastsde.solver.grid import Grid

MAX_BATCH = 2**31 - 1

# Only torchsde runs log_ode. It has midpoint's sde_type and noise types.
_METHODS = {**SCHEMES, "log_ode": SCHEMES["midpoint"]}


class Control(NamedTuple):
    """The options of adaptive steps."""

    first_step: float
    rtol: float | Tensor
    atol: float | Tensor
    dt_min: float


class Problem(NamedTuple):
    equation: Equation
    scheme: Scheme
    y0: Tensor
    # With adaptive steps, one step for each interval of ts.
    grid: Grid
    bm: Any
    # See Schedule. Dropout in a fused f or g draws from it too, whatever the Brownian motion.
    seed: Tensor | None
    # That of the solve's own arithmetic.
    dtype: torch.dtype
    extra_state: tuple[Tensor, ...] | None = None
    # Whether what autograd would keep for every step must be recomputed instead.
    save_memory: bool = False
    method: str = ""
    control: Control | None = None
    # A time as f and g get it, if its dtype or shape is not that of the grid's.
    time_like: Tensor | None = None
    # If each row has its own times. `grid` is then its grid.
    own: OwnTimes | None = None

    @property
    def has_work_to_fuse(self) -> bool:
        """With no row, capture would have nothing to look at."""
        return bool(self.grid.steps and (self.y0.shape[0] or self.equation.known))

    def first_time(self) -> Tensor:
        t, like = self.grid.times[0].clone(), self.time_like
        t = t[:1].sum() if self.own else t  # The first row's, if there is one.
        return t if like is None else t.to(like.dtype).reshape(like.shape)

    def state_shapes(self, channels: int) -> list[tuple[int, ...]]:
        """Those of y, then of the scheme's extra state."""
        shape = tuple(self.y0.shape)
        matrix = shape if self.equation.noise_type == "diagonal" else (*shape, channels)
        return [shape, *(matrix if role == "g" else shape for role in self.scheme.extra_state)]

    def first_states(self, channels: int, functions: Functions | None = None) -> tuple[Tensor, ...]:
        y0 = self.y0
        if self.extra_state is None:
            if not self.scheme.extra_state:
                return (y0,)
            f, g = self.equation.field(functions).f_and_g(self.first_time(), y0)
            return (y0, *({"f": f, "g": g, "y": y0}[role] for role in self.scheme.extra_state))
        expected = self.state_shapes(channels)[1:]
        found = [tuple(state.shape) for state in self.extra_state]
        if found != expected or any(state.device != y0.device for state in self.extra_state):
            raise ValueError(
                f"extra_solver_state must have shapes {expected} on {y0.device}, but has {found}."
            )
        return (y0, *self.extra_state)

    def working_states(self, states: tuple[Tensor, ...]) -> list[Tensor]:
        """In the dtype of the solve's own arithmetic."""
        return [s.to(self.dtype) for s in states] if self.dtype != self.y0.dtype else list(states)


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
    known = _METHODS
    if method not in known:
        raise ValueError(f"method must be one of {tuple(known)}, not {method!r}.")

    def suits(name: str) -> bool:
        scheme = known[name]
        return equation.sde_type in scheme.sde_types and equation.noise_type in scheme.noise_types

    if not suits(method):
        raise ValueError(
            f"method={method!r} cannot solve an SDE with sde_type={equation.sde_type!r} and "
            f"noise_type={equation.noise_type!r}. Use one of {list(filter(suits, known))}."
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
    is_derivative_free = method == "milstein" and options and options.get("grad_free")
    scheme = DERIVATIVE_FREE_MILSTEIN if is_derivative_free else known[method]
    try:
        if not equation.known:
            call_names(scheme, *equation.kind)
    except KeyError as missing:
        either = ", or f_and_g" if method in ("reversible_heun", "geometric") else ""
        raise RuntimeError(
            f"method={method!r} needs {missing.args[0]} by itself, and the SDE defines only "
            f"{', '.join(equation.functions)}. Define f and g{either}."
        ) from None
    return scheme


def check_brownian(bm: Any, y0: Tensor) -> None:
    """A narrower dtype is widened, as PyTorch would; a wider one would change the result's."""
    if bm is None:
        return
    widest = torch.promote_types(y0.dtype, torch.float32)
    if torch.promote_types(getattr(bm, "dtype", widest), widest) != widest:
        raise TypeError(f"bm is {bm.dtype} but y0 is {y0.dtype}. Make it with dtype=y0.dtype.")
    if torch.device(getattr(bm, "device", y0.device)).type != y0.device.type:
        raise ValueError(
            f"bm is on {bm.device} but y0 is on {y0.device}. Make it with device=y0.device."
        )


def as_control(first_step: float, rtol: Any, atol: Any, dt_min: Any) -> Control:
    for name, value in (("rtol", rtol), ("atol", atol), ("dt_min", dt_min)):
        if getattr(value, "requires_grad", False):
            raise ValueError(f"{name} must not require a gradient. Pass {name}.detach().")
    return Control(first_step, rtol, atol, float(dt_min))
