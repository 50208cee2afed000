"""What a scheme is written in terms of. The same lines serve tensors and symbols."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastsde.program.symbols import Symbol, Table, linear

# A (batch, width) tensor or a Symbol. As a Symbol, a (batch, d, m) diffusion has d * m columns.
Rows = Any
Functions = Mapping[str, Callable[..., Rows]]

NOISE_TYPES = ("diagonal", "scalar", "additive", "general")

# Far below any state that matters, yet its square is still a normal float32.
_TINY = 1e-18


class Step(NamedTuple):
    """With symbols, each time is a tensor that holds all steps."""

    t0: Tensor
    t1: Tensor
    dt: Tensor
    # None for an ODE.
    dW: Rows = None
    # The integral of W(s) - W(t0) over the step, for schemes that ask for it.
    dU: Rows = None


class Field:
    """An SDE's functions. Those it lacks are made from the rest, with torchsde's precedence."""

    def __init__(
        self, functions: Functions, noise_type: str, sde_type: str, repeats_calls: bool = False
    ) -> None:
        self._functions = functions
        # Whether to make every call that torchsde would, even one whose result is known.
        self.repeats_calls = repeats_calls
        self.noise_type = noise_type
        self.sde_type = sde_type

    def _required(self, name: str) -> Callable[..., Rows]:
        if name not in self._functions:
            raise KeyError(name)
        return self._functions[name]

    def f(self, t: Tensor, y: Rows) -> Rows:
        return self._required("f")(t, y)

    def g(self, t: Tensor, y: Rows) -> Rows:
        return self._required("g")(t, y)

    def f_and_g(self, t: Tensor, y: Rows) -> Rows:
        if "f_and_g" in self._functions:
            return self._functions["f_and_g"](t, y)
        return self.f(t, y), self.g(t, y)

    def g_prod(self, t: Tensor, y: Rows, v: Rows) -> Rows:
        if self.has_own_product:
            return self._functions["g_prod"](t, y, v)
        return self.prod(self.g(t, y), v)

    @property
    def has_own_product(self) -> bool:
        return "g_prod" in self._functions

    def f_and_g_prod(self, t: Tensor, y: Rows, v: Rows) -> Rows:
        if "f_and_g_prod" in self._functions:
            return self._functions["f_and_g_prod"](t, y, v)
        if "f" in self._functions and self.has_own_product:
            return self.f(t, y), self.g_prod(t, y, v)
        f, g = self.f_and_g(t, y)
        return f, self.prod(g, v)

    def prod(self, g: Rows, v: Rows) -> Rows:
        """g times the noise v."""
        if not isinstance(g, Symbol):
            return g * v if self.noise_type == "diagonal" else torch.bmm(g, v[..., None])[..., 0]
        if self.noise_type == "diagonal" or v.width == 1:
            return self.scale(g, v)
        if isinstance(g, Table) and not (g.per_step or g.per_row or g.is_zero):
            return linear(v, g.tensor.reshape(-1, v.width))
        return self.scale(g, v.widen(g.width)).sum_runs(v.width)

    @staticmethod
    def scale(g: Rows, noise: Rows) -> Rows:
        """g * noise. Where g is zero, leaving the noise out leaves its draws out of the program."""
        return g if isinstance(g, Symbol) and g.is_zero else g * noise

    @staticmethod
    def column(g: Rows) -> Rows:
        """Diagonal or scalar noise's g, shaped like the state."""
        return g[..., 0] if isinstance(g, Tensor) and g.dim() == 3 else g

    def g_and_dg(self, t: Tensor, y: Rows, v: Rows) -> tuple[Rows, Rows]:
        """g, and the vector-Jacobian product (g v) dg/dy, for diagonal or scalar noise."""
        if isinstance(y, Symbol):
            g = self.g(t, y)
            return g, g if g.is_zero else g.vjp(y, g * v)
        differentiable = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.enable_grad():
            y = y if y.requires_grad and differentiable else y.detach().clone().requires_grad_()
            g = self.g(t.clone(), y)
            if not g.requires_grad:
                return g, 0.0
            (dg,) = torch.autograd.grad(
                self.column(g),
                y,
                self.column(g) * v.clone(),
                create_graph=differentiable,
                allow_unused=True,
            )
        return g, 0.0 if dg is None else dg

    def rates(self, t: Tensor, y: Rows) -> Rows:
        """f / y and g / y, taken as limits where y is zero."""
        if "rates" in self._functions:
            return self._functions["rates"](t, y)
        y = torch.where(torch.abs(y) < _TINY, y + 2 * _TINY, y)
        f, g = self.f_and_g(t, y)
        return f / y, g / y


class Scheme(NamedTuple):
    # (field, step, y, *extra state) -> the next y, or a tuple with the next extra state.
    advance: Callable[..., Rows]
    sde_types: tuple[str, ...]
    noise_types: tuple[str, ...] = NOISE_TYPES
    needs_dU: bool = False
    differentiates_g: bool = False
    # What each extra state starts as: "f", "g" or "y", at the first time.
    extra_state: tuple[str, ...] = ()

    def next_states(self, sde: Field, step: Step, *states: Rows) -> tuple[Rows, ...]:
        result = self.advance(sde, step, *states)
        return result if isinstance(result, tuple) else (result,)
