"""The paper's baselines without noise: equations 1 and 2 of Oh, Lim and Kim (2024)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastsde.models.base import ControlledSDE, as_time
from fastsde.models.control import ControlPath
from fastsde.ode import odeint
from fastsde.ode.packing import Packing
from fastsde.ode.stepper import Ordinary
from fastsde.ode.times import Times
from fastsde.program.symbols import Literal, Symbol
from fastsde.schemes.base import Rows
from fastsde.solver import problem
from fastsde.torch_internals import never_compiled


class Noiseless(ControlledSDE):
    """With g = 0, it also goes wherever an SDE does."""

    _follows_path = False

    def __init__(
        self,
        input_channels: int,
        hidden_channels: int,
        num_layers: int = 1,
        *,
        activation: str = "relu",
        inner_channels: int | None = None,
        frequencies: int = 1,
    ) -> None:
        sizes = (input_channels, hidden_channels, num_layers)
        super().__init__(*sizes, self._follows_path, activation, inner_channels, frequencies)

    def g(self, t: Tensor, z: Rows) -> Rows:
        return Literal(z.tracer, 0, z.width) if isinstance(z, Symbol) else torch.zeros_like(z)

    def forward(
        self,
        coeffs: Tensor,
        times: Tensor | Sequence[float],
        *,
        method: str | None = None,
        dt: float | None = None,
        bm: Any = None,
        backend: str = "auto",
        seed: int | None = None,
        rtol: float = 1e-4,
        atol: float = 1e-6,
    ) -> Tensor:
        """As for the SDEs, but `method` is one of `odeint`'s, and by default the paper's "euler".

        `rtol` and `atol` are for "dopri5". `bm` and `seed` have no effect.
        """
        if torch.compiler.is_dynamo_compiling() and method in (None, "euler") and dt is None:
            return super().forward(coeffs, times, backend=backend, seed=0)
        z: Tensor = _solve(self, coeffs, times, method or "euler", dt, (rtol, atol), backend)
        return z


@never_compiled
def _solve(
    model: Noiseless,
    coeffs: Tensor,
    times: Any,
    method: str,
    dt: float | None,
    tolerances: tuple[float, float],
    backend: str,
) -> Tensor:
    if missing := odeint.missing_feature(method, None):
        raise ValueError(f"{missing}.")
    problem.check_backend(backend)
    path = ControlPath.checked(coeffs, times, model.input_channels)
    z0 = model._first_state(coeffs)
    t = path.times.T if path.times.dim() == 2 else Times.checked(path.times, z0.device)
    if not len(z0):
        return z0[:, None].expand(-1, path.times.shape[-1], -1)
    options: dict[str, Any] = {"first_step" if method == "dopri5" else "step_size": dt}
    if method == "dopri5" and model.control:
        options["step_t"] = path.times  # The path is less smooth at its knots.
    with model._reading(path):
        equation = model._known_equation(z0) or Ordinary(model, {"f": model.f}, "none", "none")
        solver = (Packing.of(z0), t, method, options, tolerances, backend)
        return odeint.integrate(equation, *solver, z0).transpose(0, 1)


class NeuralODE(Noiseless):
    """The Neural ODE: dz = gamma(t, z) dt. It sees the series only through z(0) = h(X(t0)).

    The options are LSDE's.
    """


class NeuralCDE(Noiseless):
    """The Neural CDE: dz = f(z) dX, where f is a network whose result is (hidden, input) channels.

    The options are LSDE's. It sees time only if that is a channel of X.
    """

    _follows_path = True

    def _drift_network(self) -> nn.ModuleList:
        return self._layers(self.hidden_channels, self.num_layers, self.input_channels)

    def f(self, t: Tensor, z: Rows) -> Rows:
        matrix = self._network(self.drift_layers, [z])
        dX = self._control_path().evaluate(as_time(t), z, is_slope=True)
        if isinstance(z, Symbol):
            return (matrix * dX.widen(matrix.width)).sum_runs(dX.width)
        return (matrix.unflatten(1, (-1, dX.shape[1])) * dX[:, None]).sum(2)
