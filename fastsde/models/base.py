"""What the paper's models share: the drift network gamma, the time code and the solve."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from fastsde.capture.watch import has_global_hooks, has_hooks
from fastsde.models.control import ControlPath
from fastsde.precision import working_dtype
from fastsde.program.symbols import Symbol
from fastsde.schemes.base import Functions, Rows
from fastsde.solver import dispatch, equation, grid, problem, serial

ACTIVATIONS = ("relu", "tanh", "sigmoid", "silu", "gelu", "elu", "softplus")

# What f and g read, besides their layers and the path.
_SETTINGS = ("input_channels", "control", "activation", "frequencies", "diffusion", "sigma")
_DYNAMICS = (
    "f_and_g",
    "g_prod",
    "f_and_g_prod",
    "f",
    "g",
    "_gamma",
    "_sigma",
    "_rates",
    "_network",
    "_time_code",
)


class ControlledSDE(nn.Module):
    """The methods that take (t, z) serve tensors and symbols alike."""

    noise_type = "diagonal"
    sde_type = "ito"
    # The name and methods of our class, which a user's subclass inherits.
    _kind: ClassVar[str]
    _as_shipped: ClassVar[dict[str, Any]]
    _default_method: ClassVar[str] = "euler"
    _drift_sees_time: ClassVar[bool] = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith("fastsde."):
            cls._kind = cls.__name__
            cls._as_shipped = {name: getattr(cls, name, None) for name in _DYNAMICS}

    def __init__(
        self,
        input_channels: int,
        hidden_channels: int,
        num_layers: int,
        control: bool,
        activation: str,
        inner_channels: int | None,
        frequencies: int,
    ) -> None:
        super().__init__()
        self.input_channels = input_channels
        self.hidden_channels = hidden_channels
        self.num_layers = num_layers
        self.control = control
        self.activation = activation
        self.inner_channels = hidden_channels if inner_channels is None else inner_channels
        self.frequencies = frequencies
        for name in (
            "input_channels",
            "hidden_channels",
            "num_layers",
            "inner_channels",
            "frequencies",
        ):
            size = getattr(self, name)
            if not hasattr(size, "__index__") or size < 1:
                raise ValueError(f"{name} must be a positive integer, not {size!r}.")
        if activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {ACTIVATIONS}, not {activation!r}.")

        zeta_inputs = (
            2 * frequencies * self._drift_sees_time
            + hidden_channels
            + input_channels * bool(control)
        )
        self.initial = nn.Linear(input_channels, hidden_channels)
        # The first layer is the paper's zeta.
        self.drift_layers = self._layers(zeta_inputs, num_layers)
        self._path: ControlPath | None = None

    def _layers(self, inputs: int, hidden_layers: int) -> nn.ModuleList:
        widths = [inputs, *[self.inner_channels] * hidden_layers, self.hidden_channels]
        return nn.ModuleList(nn.Linear(a, b) for a, b in itertools.pairwise(widths))

    def _network(self, layers: nn.ModuleList, inputs: Sequence[Rows]) -> Rows:
        activation = getattr(torch, self.activation, None) or getattr(
            nn.functional, self.activation
        )
        x = inputs[0] if len(inputs) == 1 else torch.cat(list(inputs), -1)
        for depth, layer in enumerate(layers):
            x = layer(activation(x) if depth else x)
        return torch.tanh(x)

    def _time_code(self, t: Tensor, z: Rows) -> Rows:
        """c(t): the sines and then cosines of t, 2t, 4t, ... One row, which all of z's share."""
        angles = t[..., None, None]
        if self.frequencies > 1:
            angles = angles * 2 ** torch.arange(self.frequencies, device=t.device)
        code = torch.cat([angles.sin(), angles.cos()], -1)
        return z.tracer.table(code, per_step=True) if isinstance(z, Symbol) else code.to(z)

    def _gamma(self, t: Tensor, z: Rows) -> Rows:
        inputs = [for_each_row(self._time_code(t, z), z), z] if self._drift_sees_time else [z]
        if self.control:
            inputs.append(self._control_path().evaluate(t, z))
        return self._network(self.drift_layers, inputs)

    def f(self, t: Tensor, z: Rows) -> Rows:
        """The drift."""
        return self._gamma(as_time(t), z)

    def g(self, t: Tensor, z: Rows) -> Rows:
        """The diagonal of the diffusion."""
        raise NotImplementedError

    def set_X(self, coeffs: Tensor, times: Tensor | Sequence[float]) -> None:
        """Sets the control path that f reads, from torchcde's cubic coefficients."""
        self._path = ControlPath.checked(coeffs, times, self.input_channels)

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
    ) -> Tensor:
        """z at each of `times`, from z(0) = h(X(t0)): (batch, len(times), hidden_channels).

        It takes one step for each interval, or steps of `dt`. The other options are `sdeint`'s.
        The path given to `set_X` is neither used nor changed.
        """
        options = {"method": method, "dt": dt, "bm": bm, "backend": backend, "seed": seed}
        if not torch.compiler.is_dynamo_compiling():
            return self._forward(coeffs, times, options)
        if dt is None and bm is None and self._is_unmodified():
            return self._forward_in_graph(coeffs, times, options)
        z: Tensor = torch.compiler.disable(self._forward)(coeffs, times, options)
        return z

    def _forward(self, coeffs: Tensor, times: Any, options: dict[str, Any]) -> Tensor:
        path = ControlPath.checked(coeffs, times, self.input_channels)
        z0 = self._first_state(coeffs)
        if self._is_unmodified():
            return self._solve(self._own_equation(z0, path), z0, path.times, **options)
        # The user's own f and g must see, and may write to, this very module.
        previous, self._path = self._path, path
        try:
            return self._solve(equation.read(self, z0), z0, path.times, **options)
        finally:
            self._path = previous

    def _forward_in_graph(self, coeffs: Tensor, times: Any, options: dict[str, Any]) -> Tensor:
        from fastsde.models import compiled

        attributes = {name: getattr(self, name) for name in _SETTINGS if hasattr(self, name)}
        stacks = {
            name: [[layer.weight, layer.bias] for layer in layers]
            for name, layers in self._stacks().items()
        }
        z0 = self._first_state(coeffs)
        z: Tensor = compiled.solve(self._kind, attributes, stacks, z0, coeffs, times, options)
        return z

    def _first_state(self, coeffs: Tensor) -> Tensor:
        self._check_matches("coeffs", coeffs)
        start = coeffs[:, 0, : self.input_channels]
        if torch.compiler.is_dynamo_compiling():
            return problem.check_initial_state(self.initial(start))
        with serial.one_thread():
            return problem.check_initial_state(self.initial(start))

    def _with_path(self, path: ControlPath | None) -> Self:
        """A view of this model, so that threads which share it do not share a path."""
        view = object.__new__(type(self))
        vars(view).update(vars(self), _path=path)
        return view

    def _solve(
        self,
        sde: equation.Equation,
        z0: Tensor,
        times: Tensor,
        method: str | None,
        dt: float | None,
        bm: Any,
        backend: str,
        seed: Any,
    ) -> Tensor:
        problem.check_backend(backend)
        if method == "log_ode":
            raise ValueError("method='log_ode' is available through set_X() and sdeint().")
        scheme = problem.choose_scheme(sde, method or self._default_method, None, bm)
        steps = (
            grid.through(times, z0.device) if dt is None else grid.with_step(times, dt, z0.device)
        )
        task = problem.Problem(sde, scheme, z0, steps, bm, problem.as_seed(seed, z0.device))
        return dispatch.solve(task, backend)[0].transpose(0, 1)

    def _control_path(self) -> ControlPath:
        if self._path is None:
            raise ValueError(
                "This model has no control path. Call set_X(coeffs, times) before solving."
            )
        return self._path

    def _check_matches(self, name: str, tensor: Tensor) -> None:
        initial = self.initial
        # Walking a module's parameters costs more than all the rest of the checks.
        weight: Tensor | None = initial._parameters.get("weight")
        if weight is None:
            weight = next(initial.parameters(), tensor)
        if tensor.device != weight.device:
            raise ValueError(
                f"{name} is on {tensor.device} but the model is on {weight.device}. "
                "Move one with .to()."
            )
        if working_dtype(tensor.dtype) != working_dtype(weight.dtype):
            raise TypeError(
                f"{name} is {tensor.dtype} but the model is {weight.dtype}. Convert one with .to()."
            )

    def _symbolic_equation(self, y0: Tensor) -> equation.Equation | None:
        """The solver's hook. None has f and g captured, like anyone else's."""
        return self._own_equation(y0, self._path) if self._is_unmodified() else None

    def _own_equation(self, y0: Tensor, path: ControlPath | None) -> equation.Equation:
        self._check_matches("y0", y0)
        if y0.shape[1] != self.hidden_channels:
            raise ValueError(
                f"y0 has {y0.shape[1]} channels but the model has "
                f"{self.hidden_channels} hidden channels."
            )
        view = self._with_path(path)
        inputs, layout = [], []
        for stack in self._stacks().values():
            for layer in stack._modules.values():
                tensors = [tensor for tensor in layer._parameters.values() if tensor is not None]
                inputs += tensors
                layout.append(len(tensors))
            layout.append(0)
        inputs += self._parameters.values()
        knots: Hashable = True
        if self.control:
            coeffs, times = view._control_path()
            self._check_matches("The control path", coeffs)
            if y0.shape[0] != coeffs.shape[0]:
                raise ValueError(
                    f"y0 has {y0.shape[0]} rows but the control path has {coeffs.shape[0]}. "
                    "Call set_X() with this batch's coefficients."
                )
            inputs.append(coeffs)
            knots = grid.signature(times)
        settings = [self.__dict__.get(name) for name in _SETTINGS]
        signature = knots and (self._kind, self.sde_type, y0.shape[1], knots, *settings, *layout)
        return equation.Equation(
            self, view._functions(), self.noise_type, self.sde_type, True, tuple(inputs), signature
        )

    def _functions(self) -> Functions:
        return {"f": self.f, "g": self.g}

    def _is_unmodified(self) -> bool:
        """Whether f and g are ours, through plain layers that nothing watches."""
        # NeuralSDE's constant sigma must still be a plain parameter.
        if self.noise_type != "diagonal" or (
            hasattr(self, "sigma") and "sigma" not in self._parameters
        ):
            return False
        kind, own = type(self), self.__dict__
        for name, method in self._as_shipped.items():
            if name in own or getattr(kind, name, None) is not method:
                return False
        if has_global_hooks():
            return False
        return all(_is_plain_linear(layer) for stack in self._stacks().values() for layer in stack)

    def _stacks(self) -> dict[str, Any]:
        return {
            name: self._modules[name]
            for name in ("drift_layers", "diffusion_layers")
            if name in self._modules
        }

    def __getstate__(self) -> dict[str, Any]:
        # A path that came out of another network is no leaf, and could not be copied.
        state: dict[str, Any] = super().__getstate__()
        if self._path is not None:
            state["_path"] = self._path._replace(coeffs=self._path.coeffs.detach())
        return state


def _is_plain_linear(layer: nn.Module) -> bool:
    return (
        type(layer) is nn.Linear
        and "forward" not in layer.__dict__
        and not has_hooks(layer)
        and len(layer._parameters) == 2
        and type(layer._parameters.get("weight")) in (nn.Parameter, Tensor)
        and type(layer._parameters.get("bias")) in (nn.Parameter, Tensor, type(None))
    )


def as_time(t: Tensor | float) -> Tensor:
    return t if isinstance(t, Tensor) else torch.tensor(t, dtype=torch.float64)


def for_each_row(shared: Rows, z: Rows) -> Rows:
    return shared if isinstance(z, Symbol) else shared.expand(z.shape[0], -1)
