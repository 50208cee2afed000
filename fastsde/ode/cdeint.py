"""`cdeint`, with torchcde's signature."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastsde.backends.choosing import registry
from fastsde.ode import odeint
from fastsde.ode.packing import State
from fastsde.solver.sdeint import sdeint, sdeint_adjoint

_BACKENDS = ("torchdiffeq", "torchsde", *registry.NAMES)
_KEYWORDS = {
    is_adjoint: set(inspect.signature(function).parameters) - {"func", "y0", "t"}
    for is_adjoint, function in ((False, odeint.odeint), (True, odeint.odeint_adjoint))
}


def cdeint(
    X: Any,
    func: Any,
    z0: Any,
    t: Tensor,
    adjoint: bool = True,
    backend: str = "torchdiffeq",
    **kwargs: Any,
) -> Any:
    """Solves dz = func(t, z) dX from z0 at t[0], and returns z at t: (..., len(t), hidden).

    The arguments and results are torchcde.cdeint's.

    Args:
        X: Anything whose `derivative(t)` gives (..., channels), such as a `CubicSpline`.
        func: Gives (..., hidden, channels). If it has `prod(t, z, dXdt)`, that is called instead.
        t: With fixed steps it may be (points, batch): each row's own times, as for `sdeint`.
        adjoint: Whether to solve as `odeint_adjoint` does, or as `odeint`.
        backend: "torchdiffeq" takes `odeint`'s methods and arguments, and "torchsde" takes
            `sdeint`'s. One of `odeint`'s own backends, such as "cpu", is passed on to it.
        **kwargs: For that solver. Here the tolerances default to rtol=1e-4 and atol=1e-6.
    """
    if backend not in _BACKENDS:
        raise ValueError(f"backend must be one of {_BACKENDS}, not {backend!r}.")
    if not hasattr(X, "derivative"):
        raise ValueError(f"X must have a 'derivative' method, and a {type(X).__name__} has none.")
    kwargs = {"rtol": 1e-4, "atol": 1e-6, **kwargs}
    field = _Field(X, func)
    if backend == "torchsde":
        path = (sdeint_adjoint if adjoint else sdeint)(field, z0, t, **kwargs)
    else:
        if unknown := kwargs.keys() - _KEYWORDS[bool(adjoint)]:
            raise TypeError(f"cdeint() got an unexpected keyword argument {min(unknown)!r}")
        path = odeint.solve(
            func,
            field.f,
            tuple(z0) if isinstance(z0, list) else z0,
            t,
            *map(kwargs.get, ("rtol", "atol", "method", "options", "event_fn")),
            backend="auto" if backend == "torchdiffeq" else backend,
            is_adjoint=adjoint,
            adjoint_params=kwargs.get("adjoint_params"),
            is_controlled=True,
        )
    if isinstance(path, Tensor):
        return path.movedim(0, -2)
    return tuple(part.movedim(0, -2) for part in path)


class _Field:
    """dz/dt. It is also an SDE with no noise."""

    def __init__(self, X: Any, func: Any) -> None:
        # As bound methods, so that capture follows their code.
        self._derivative: Callable[..., Any] = X.derivative
        self._prod, self._func = getattr(func, "prod", None), func
        self.sde_type = getattr(func, "sde_type", "stratonovich")
        self.noise_type = getattr(func, "noise_type", "additive")

    def f(self, t: Tensor, z: State) -> State:
        dX = self._derivative(t)
        value = self._prod(t, z, dX) if self._prod else self._func(t, z)
        if isinstance(z, Tensor):
            return self._product(value, dX, z)
        for name, parts in (("X.derivative", dX), ("func", value)):
            if not isinstance(parts, tuple | list) or len(parts) != len(z):
                raise ValueError(f"z0 has {len(z)} parts, so {name} must return as many.")
        return tuple(map(self._product, value, dX, z))

    def g(self, t: Tensor, z: Tensor) -> Tensor:
        return torch.zeros_like(z).unsqueeze(-1)

    def _product(self, value: Any, dX: Any, z: Tensor) -> Tensor:
        _check("X.derivative", dX, (*z.shape[:-1], *getattr(dX, "shape", ())[-1:]), z)
        if self._prod:
            return _check("func.prod", value, tuple(z.shape), z)
        matrix = _check("func", value, (*z.shape, dX.shape[-1]), z)
        return (matrix @ dX.unsqueeze(-1)).squeeze(-1)


def _check(name: str, value: Any, shape: tuple[int, ...], z: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        raise ValueError(f"{name} must return tensors, not {type(value).__name__}.")
    if value.shape != shape:
        raise ValueError(
            f"{name} returned shape {tuple(value.shape)}, but for z0 of shape {tuple(z.shape)} "
            f"and this path it must return {shape}."
        )
    return value
