"""What the paper's models share: the drift network gamma, the time code and the solve."""

import contextlib
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fastsde.models import solving
from fastsde.models.control import ControlPath
from fastsde.models.design import KINDS, STACKS, Design
from fastsde.precision import working_dtype
from fastsde.program.symbols import Symbol
from fastsde.schemes.base import Functions, Rows
from fastsde.single_thread import one_thread
from fastsde.solver import equation, problem
from fastsde.torch_internals import FAULT, GLOBAL_HOOKS, MODULE_HOOKS

ACTIVATIONS = ("relu", "tanh", "sigmoid", "silu", "gelu", "elu", "softplus")

# What f and g read, besides their layers and the path.
_SETTINGS = ("input_channels", "control", "activation", "frequencies", "diffusion")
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

_PLAIN = (nn.Parameter, Tensor)
_LINEAR_FORWARD = nn.Linear.forward


class _Lent(threading.local):
    """By a model's id, the path that its f reads in this thread, in place of that from `set_X`."""

    def __init__(self) -> None:
        self.paths: dict[int, ControlPath | None] = {}


_lent = _Lent()


class ControlledSDE(nn.Module):
    """The methods that take (t, z) serve tensors and symbols alike."""

    noise_type = "diagonal"
    sde_type = "ito"
    # The name and methods of our class, which a user's subclass inherits.
    _kind: ClassVar[str]
    _as_shipped: ClassVar[list[tuple[str, Any]]]
    _default_method: ClassVar[str] = "euler"
    _drift_sees_time: ClassVar[bool] = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith("fastsde."):
            cls._kind, KINDS[cls.__name__] = cls.__name__, cls
            cls._as_shipped = [(name, getattr(cls, name, None)) for name in _DYNAMICS]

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

        self.initial = nn.Linear(input_channels, hidden_channels)
        # The first layer is the paper's zeta.
        self.drift_layers = self._drift_network()
        self._path: ControlPath | None = None

    def _drift_network(self) -> nn.ModuleList:
        time_code = 2 * self.frequencies * self._drift_sees_time
        path = self.input_channels * bool(self.control)
        return self._layers(time_code + self.hidden_channels + path, self.num_layers)

    def _layers(self, inputs: int, hidden_layers: int, columns: int = 1) -> nn.ModuleList:
        widths = [inputs, *[self.inner_channels] * hidden_layers, self.hidden_channels * columns]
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
        """c(t): the sines and then cosines of t, 2t, 4t, ... Rows with one t share it."""
        is_own = isinstance(z, Symbol) and t.dim() == 2
        angles = t[..., None] if is_own else t[..., None, None]
        if self.frequencies > 1:
            angles = angles * 2 ** torch.arange(self.frequencies, device=t.device)
        code = torch.cat([angles.sin(), angles.cos()], -1)
        return z.tracer.table(code, True, is_own) if isinstance(z, Symbol) else code.to(z)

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
        """z at each of `times`, from z(0) = h(X(t0)): (batch, points, hidden_channels).

        `times` is (points,), or (batch, points) if each row has its own.
        It takes one step for each interval, or steps of `dt`. The other options are `sdeint`'s.
        The path given to `set_X` is neither used nor changed.
        """
        options = (method or self._default_method, dt, bm, backend, seed)
        if not torch.compiler.is_dynamo_compiling():
            return self._forward(coeffs, times, options)
        is_shared = not (isinstance(times, Tensor) and times.dim() == 2)
        if dt is None and bm is None and is_shared and (parts := self._as_parts()):
            from fastsde.models import compiled

            z0 = self._first_state(coeffs)
            return compiled.solve(tuple(parts[0]), parts[1], z0, coeffs, times, options)
        z: Tensor = torch.compiler.disable(self._forward)(coeffs, times, options)
        return z

    def _forward(self, coeffs: Tensor, times: Any, options: tuple[Any, ...]) -> Tensor:
        path = ControlPath.checked(coeffs, times, self.input_channels)
        z0 = self._first_state(coeffs)
        with self._reading(path):
            return solving.solve(equation.read(self, z0), z0, path.times, *options)

    @contextlib.contextmanager
    def _reading(self, path: ControlPath | None) -> Iterator[None]:
        """Has f read this path for a while, in this thread alone."""
        paths = _lent.paths
        _lent.paths = {**paths, id(self): path}
        try:
            yield
        finally:
            _lent.paths = paths

    def _first_state(self, coeffs: Tensor) -> Tensor:
        self._check_matches("coeffs", coeffs)
        # A copy for autograd to save, since the caller may refill `coeffs` before backward.
        start = coeffs[:, 0, : self.input_channels].clone()
        if torch.compiler.is_dynamo_compiling():
            return problem.check_initial_state(self.initial(start))
        with one_thread():
            return problem.check_initial_state(self.initial(start))

    def _current_path(self) -> ControlPath | None:
        return (
            self._path
            if torch.compiler.is_dynamo_compiling()
            else _lent.paths.get(id(self), self._path)
        )

    def _control_path(self) -> ControlPath:
        if (path := self._current_path()) is None:
            raise ValueError(
                "This model has no control path. Call set_X(coeffs, times) before solving."
            )
        return path

    def _check_matches(self, name: str, tensor: Tensor) -> None:
        initial: Any = self.initial if FAULT else self._modules["initial"]
        # Walking a module's parameters costs more than all the rest of the checks.
        weight: Tensor | None = None if FAULT else initial._parameters.get("weight")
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

    def _known_equation(self, y0: Tensor) -> equation.Equation | None:
        """The solver's hook. None has f and g captured, like anyone else's."""
        if not (parts := self._as_parts()):
            return None
        self._check_matches("y0", y0)
        if y0.shape[1] != self.hidden_channels:
            raise ValueError(
                f"y0 has {y0.shape[1]} channels but the model has "
                f"{self.hidden_channels} hidden channels."
            )
        path = self._control_path() if self.control else None
        if path:
            self._check_matches("The control path", path.coeffs)
            if y0.shape[0] != path.coeffs.shape[0]:
                raise ValueError(
                    f"y0 has {y0.shape[0]} rows but the control path has {path.coeffs.shape[0]}. "
                    "Call set_X() with this batch's coefficients."
                )
        return parts[0].equation(self, parts[1], path)

    def _functions(self) -> Functions:
        return {"f": self.f, "g": self.g}

    def _as_parts(self) -> tuple[Design, list[Tensor]] | None:
        """Its design and weights, if f and g are ours and its layers are plain and unwatched."""
        kind, own = type(self), self.__dict__
        modules = own["_modules"]
        for name, method in self._as_shipped:
            if name in own or name in modules or getattr(kind, name, None) is not method:
                return None
        is_watched = _has_hooks(vars(nn.modules.module), GLOBAL_HOOKS)
        is_patched = nn.Linear.forward is not _LINEAR_FORWARD
        if FAULT or is_watched or is_patched or self.noise_type != "diagonal":
            return None
        for name in (*_SETTINGS, *STACKS):
            if hasattr(kind, name):
                return None
        weights: list[Tensor] = []
        facts: list[Any] = [self._kind, self.sde_type]
        for stack in STACKS:
            if stack in own or (stack in modules and type(modules[stack]) is not nn.ModuleList):
                return None
            has_bias = []
            for layer in modules[stack]._modules.values() if stack in modules else ():
                if not _is_plain_linear(layer):
                    return None
                weight, bias = layer._parameters["weight"], layer._parameters["bias"]
                weights += [weight] if bias is None else [weight, bias]
                has_bias.append(bias is not None)
            facts.append(tuple(has_bias))
        if own.get("diffusion") == "constant":
            if (sigma := self._parameters.get("sigma")) is None:
                return None
            weights.append(sigma)
        facts += [own.get(name) for name in _SETTINGS]
        return Design(*facts), weights

    def __getstate__(self) -> dict[str, Any]:
        # A path that came out of another network is no leaf, and could not be copied.
        state: dict[str, Any] = super().__getstate__()
        if self._path is not None:
            state["_path"] = self._path._replace(coeffs=self._path.coeffs.detach())
        return state


def _has_hooks(space: dict[str, Any], names: tuple[str, ...]) -> bool:
    return bool(space[names[0]] or space[names[1]] or space[names[2]] or space[names[3]])


def _is_plain_linear(layer: nn.Module) -> bool:
    own = layer.__dict__
    if type(layer) is not nn.Linear or "forward" in own or _has_hooks(own, MODULE_HOOKS):
        return False
    parameters = own["_parameters"]
    weight, bias = parameters.get("weight"), parameters.get("bias", 0)
    is_plain = type(weight) in _PLAIN and (bias is None or type(bias) in _PLAIN)
    # torch.export puts stand-ins in their place.
    return len(parameters) == 2 and (is_plain or torch.compiler.is_exporting())


def as_time(t: Tensor | float) -> Tensor:
    return t if isinstance(t, Tensor) else torch.tensor(t, dtype=torch.float64)


def for_each_row(shared: Rows, z: Rows) -> Rows:
    return shared if isinstance(z, Symbol) else shared.expand(z.shape[0], -1)
