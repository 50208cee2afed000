"""An SDE as torchsde defines one: its functions by name, and the shapes they must return."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastsde.schemes.base import NOISE_TYPES, Field, Functions
from fastsde.solver.compile import Record
from fastsde.solver.logqp import augment
from fastsde.torch_internals import FAULT

SDE_TYPES = ("ito", "stratonovich")

# Function -> its key in `names=`. torchsde offers no key for g_prod.
_RENAMES = {
    "f": "drift",
    "g": "diffusion",
    "h": "prior_drift",
    "f_and_g": "drift_and_diffusion",
    "g_prod": "",
    "f_and_g_prod": "drift_and_diffusion_prod",
}
# Function -> what it returns. All but "diffusion" are shaped like the state.
RESULTS = {
    "f": ("drift",),
    "g": ("diffusion",),
    "f_and_g": ("drift", "diffusion"),
    "g_prod": ("diffusion product",),
    "f_and_g_prod": ("drift", "diffusion product"),
}


class Equation(NamedTuple):
    # The user's object.
    owner: Any
    functions: Functions
    noise_type: str
    sde_type: str
    # A built-in model knows its own record, without being called.
    known: Record | None = None

    @property
    def kind(self) -> tuple[tuple[str, ...], str, str]:
        """What decides which of the functions a scheme calls."""
        return tuple(self.functions), self.noise_type, self.sde_type

    def field(self, functions: Functions | None = None) -> Field:
        return Field(functions or self.functions, self.noise_type, self.sde_type)

    def check_results(self, name: str, result: Any, y: Tensor) -> int | None:
        """Checks what a function returned. Gives the number of noise channels, if it shows."""
        roles = RESULTS[name]
        values = [result] if len(roles) == 1 else result
        if not isinstance(values, list | tuple) or len(values) != len(roles):
            raise ValueError(
                f"{name} must return {len(roles)} tensors, not {type(result).__name__}."
            )
        channels = None
        for role, value in zip(roles, values, strict=True):
            if not isinstance(value, Tensor):
                raise TypeError(
                    f"The {role} from {name} must be a tensor, not {type(value).__name__}."
                )
            is_matrix = role == "diffusion" and self.noise_type != "diagonal"
            if value.dim() != 2 + is_matrix or value.shape[:2] != y.shape:
                expected = f"({y.shape[0]}, {y.shape[1]}{', noise channels' * is_matrix})"
                raise ValueError(
                    f"The {role} from {name} has shape {tuple(value.shape)}, but for this y0 "
                    f"and {self.noise_type} noise it must have shape {expected}."
                )
            if role == "diffusion":
                channels = value.shape[-1]
        return channels

    def noise_channels(self, y0: Tensor, bm: Any, from_diffusion: int | None) -> int:
        channels = from_diffusion
        if bm is not None:
            channels = bm.shape[-1] if channels is None and len(bm.shape) else channels
            if tuple(bm.shape) != (y0.shape[0], channels):
                raise ValueError(
                    f"bm has shape {tuple(bm.shape)}, but this solve needs (batch, noise channels) "
                    f"= ({y0.shape[0]}, {channels})."
                )
        if channels is None:
            raise ValueError(
                "The number of noise channels is unknown. Pass bm, or define g or f_and_g."
            )
        if self.noise_type == "scalar" and channels != 1:
            raise ValueError(f"Scalar noise has one channel, but the diffusion has {channels}.")
        return channels

    def check_by_calling(
        self,
        t: Tensor,
        y0: Tensor,
        bm: Any,
        call: Callable[..., Any] | None = None,
    ) -> int:
        """Calls each function once, as torchsde does. Gives the number of noise channels."""
        channels = None
        for name in RESULTS:
            if (function := self.functions.get(name)) is not None:
                args = [t, y0]
                if name.endswith("prod"):
                    shape = (y0.shape[0], self.noise_channels(y0, bm, channels))
                    args.append(torch.randn(shape, dtype=y0.dtype, device=y0.device))
                result = call(name, function, *args) if call else function(*args)
                channels = self.check_results(name, result, y0) or channels
        return self.noise_channels(y0, bm, channels)


def _functions_of(sde: Any, names: Mapping[str, str] | None) -> Functions:
    found = {
        name: _method(sde, names.get(key, name) if names else name)
        for name, key in _RENAMES.items()
    }
    return {name: function for name, function in found.items() if function is not None}


def _method(sde: Any, name: str) -> Any:
    # Asking a module for what it lacks costs as much as a small operation.
    if getattr(type(sde), "__getattr__", None) is torch.nn.Module.__getattr__ and not FAULT:
        own = vars(sde)
        if not (name in own or name in own.get("_modules", ()) or hasattr(type(sde), name)):
            return None
    return getattr(sde, name, None)


def read(
    sde: Any, y0: Tensor, names: Mapping[str, str] | None = None, logqp: bool = False
) -> Equation:
    for attribute, allowed in (("noise_type", NOISE_TYPES), ("sde_type", SDE_TYPES)):
        found = getattr(sde, attribute, None)
        if found not in allowed:
            raise ValueError(f"sde.{attribute} must be one of {allowed}, not {found!r}.")
    is_built_in = hasattr(type(sde), "_known_equation") and not (names or logqp)
    if is_built_in and (known := sde._known_equation(y0)):
        return known
    functions = _functions_of(sde, names)
    if not functions.keys() & {"f", "f_and_g", "f_and_g_prod"}:
        raise ValueError("sde has no drift. Define f, f_and_g or f_and_g_prod, or check `names`.")
    if not functions.keys() & {"g", "f_and_g", "g_prod", "f_and_g_prod"}:
        raise ValueError(
            "sde has no diffusion. Define g, f_and_g, g_prod or f_and_g_prod, or check `names`."
        )

    equation = Equation(sde, functions, sde.noise_type, sde.sde_type)
    if logqp:
        return equation._replace(
            functions=augment(functions, sde.noise_type, equation.check_results)
        )
    return equation
