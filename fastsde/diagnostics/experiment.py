"""What the three tools share: their arguments, many paths for each row, and leaving no trace."""

import contextlib
import functools
import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from fastsde.brownian import seeding
from fastsde.capture.reach import Reach
from fastsde.capture.snapshot import Snapshot
from fastsde.diagnostics.precise import PreciseSolver, call_as_given, widened
from fastsde.models.base import ControlledSDE
from fastsde.models.control import ControlPath
from fastsde.precision import without_autocast, working_dtype
from fastsde.solver import equation, grid, problem
from fastsde.solver.grid import Grid
from fastsde.solver.rehearsal import rehearse
from fastsde.solver.sdeint import DEFAULT_DT

Readout = Callable[[Tensor], Tensor]

_DEFAULT_PATHS = 256
_MAX_DEFAULT_ROUNDS = 16
_MAX_STACKED_ROWS = 1024
_MAX_SAMPLES = 1_000_000
_NUMBERS_PER_PIECE = 1 << 21


class ToolOptions(NamedTuple):
    """The options that all tools take."""

    samples: int | None
    method: str | None
    options: Mapping[str, Any] | None
    names: Mapping[str, str] | None
    noise_channels: int | None
    backend: str
    seed: int
    readout: Readout | None = None


class Experiment:
    """An SDE, to be solved `samples` times from each row of y0.

    Where it can, it stacks `copies` of the batch in one solve. The rest take further rounds.
    """

    def __init__(
        self,
        sde: Any,
        y0: Tensor,
        ts: Tensor,
        settings: ToolOptions,
        grad_mode: bool,
        scope: contextlib.ExitStack,
    ) -> None:
        self.scope = scope
        self._grad_mode = grad_mode
        self.sde, self.y0, self.ts, self.settings = sde, y0, ts, settings
        self.batch, self.copies, self.samples = len(y0), 1, 1
        self.equation = equation.read(sde, y0, settings.names)
        # All that the SDE and the readout could change.
        functions = () if self.equation.known else self.equation.functions.values()
        self._reach = Reach([*functions, settings.readout, *_generators(y0.device)])
        self.as_found = self.snapshot()

    def prepare(self) -> None:
        settings, y0 = self.settings, self.y0
        self._learn_noise_channels()
        method = settings.method or problem.default_method(self.equation)
        if method == "log_ode":
            raise ValueError("Diagnostics cannot use method='log_ode'. Pass another method.")
        self.scheme = problem.choose_scheme(self.equation, method, settings.options, None)
        self._seeds = torch.Generator().manual_seed(settings.seed)
        self._seed = seeding.as_seed(settings.seed, y0.device)

    def _learn_noise_channels(self) -> None:
        sde, y0 = self.equation, self.y0
        if not sde.functions.keys() & {"g", "f_and_g"}:
            implied = {"diagonal": y0.shape[1], "scalar": 1}.get(sde.noise_type)
            channels = implied or self.settings.noise_channels
            if not isinstance(channels, numbers.Integral) or channels < 1:
                raise ValueError(
                    "This SDE defines only products with its diffusion, so noise_channels= must "
                    f"give the number of Brownian motions, not {channels!r}."
                )
            g = functools.partial(_diffusion_from_products, sde, int(channels))
            self.equation = sde._replace(functions={**sde.functions, "g": g})
        with torch.set_grad_enabled(self._grad_mode):
            self.channels = self.equation.check_by_calling(self.ts[0].clone(), y0.clone(), None)

    def plan(
        self, fewest_samples: int = 1, fewest_by_default: int = 1, may_stack: bool = True
    ) -> None:
        """Settles `samples` and `copies`."""
        given = self.settings.samples
        if given is not None and not (
            isinstance(given, numbers.Integral) and fewest_samples <= given <= _MAX_SAMPLES
        ):
            raise ValueError(
                f"samples must be an integer from {fewest_samples} to {_MAX_SAMPLES:,}, "
                f"not {given!r}."
            )
        samples = given or max(fewest_by_default, math.ceil(_DEFAULT_PATHS / self.batch))
        rounds = math.ceil(samples / max(1, _MAX_STACKED_ROWS // self.batch))
        copies = math.ceil(samples / rounds)
        if may_stack and copies > 1 and self._can_stack(copies):
            self.stack(samples, copies)
        else:
            self.samples = given or min(samples, _MAX_DEFAULT_ROUNDS)

    def stack(self, samples: int, copies: int) -> None:
        self.samples, self.copies = samples, copies
        if copies > 1:
            self.y0 = self.y0.repeat(copies, 1).detach().requires_grad_(self.y0.requires_grad)
            self.scope.enter_context(_stacked_path(self.sde, copies))
            self.equation = equation.read(self.sde, self.y0, self.settings.names)
            self._learn_noise_channels()

    def _can_stack(self, copies: int) -> bool:
        """Whether rows are independent, and nothing in the SDE is sized for this batch."""
        if self.equation.known:
            return True
        before = self.snapshot()
        # At no special time or state, where a context could drop out of f and g.
        t, y0 = self.ts[0].lerp(self.ts[-1], 0.37), self.y0.detach() + torch.rand_like(self.y0)
        try:
            alone = self._evaluate(t, y0)
            stacked = y0.repeat(copies, 1)
            with _stacked_path(self.sde, copies):
                task = self._problem(grid.through(self.ts[[0, -1]], y0.device), None)
                if rehearse(task._replace(y0=stacked), "torch")[1]:
                    return False
                together = self._evaluate(t, stacked).unflatten(0, (copies, -1))
            return torch.allclose(together, alone, rtol=1e-3, atol=1e-5)
        except Exception:  # Any failure on a batch that the user never gave only means "no".
            return False
        finally:
            before.restore()

    def _evaluate(self, t: Tensor, y: Tensor) -> Tensor:
        results = self.equation.field().f_and_g_prod(t, y, y.new_ones(len(y), self.channels))
        return torch.cat(results, 1)

    def check_repeatable(self) -> None:
        """Noise cannot be shared if f or g draws from a generator that is out of reach."""
        before, results = self.snapshot(), []
        for _ in range(2):
            results.append(self._call(self._evaluate, self.ts[0].clone(), self.y0))
            before.restore()
        first, second = results
        if not torch.allclose(first, second, rtol=1e-3, atol=1e-5, equal_nan=True):
            raise ValueError(
                "f or g gave two results for one state, so two solves cannot share their noise. "
                "Draw random numbers from torch's default generator."
            )

    def _call(self, function: Callable[..., Any], t: Tensor, y: Tensor) -> Any:
        return call_as_given(self.y0, self._grad_mode, function, t, y)

    def diffusion(self, t: Tensor, y: Tensor) -> Tensor:
        functions = self.equation.functions
        if "g" in functions:
            return self._call(functions["g"], t, y)
        return self._call(functions["f_and_g"], t, y)[1]

    def rounds(self) -> Iterator[int]:
        """Draws fresh noise for each round, and gives the number of its rows that count."""
        for done in range(0, self.samples, self.copies):
            seed = int(torch.randint(2**62, (), generator=self._seeds, device="cpu"))
            for generator in _generators(self.y0.device):
                generator.manual_seed(seed)
            if done:
                self._seed = seeding.as_seed(seed, self.y0.device)
            yield min(self.copies, self.samples - done) * self.batch

    def grid(self, dt: float | None) -> Grid:
        if dt is None:
            return grid.through(self.ts, self.y0.device)
        return grid.with_step(self.ts, dt, self.y0.device)

    @property
    def piece_length(self) -> int:
        """How many steps' states, or noise, may be held at once."""
        return max(1, _NUMBERS_PER_PIECE // (len(self.y0) * max(self.y0.shape[1], self.channels)))

    def first_states(self) -> list[Tensor]:
        found = {"y": widened(self.y0)}
        if self.scheme.extra_state:
            f_and_g = self.equation.field().f_and_g
            found["f"], found["g"] = self._call(f_and_g, self.ts[0].clone(), self.y0)
        return [found[role] for role in ("y", *self.scheme.extra_state)]

    def _problem(self, steps: Grid, bm: Any) -> problem.Problem:
        return problem.Problem(
            self.equation, self.scheme, self.y0, steps, bm, self._seed, working_dtype(self.y0.dtype)
        )

    def solver(self, steps: Grid, bm: Any = None) -> PreciseSolver:
        return PreciseSolver(
            self._problem(steps, bm), self.channels, self.settings.backend, self._grad_mode
        )

    def snapshot(self) -> Snapshot:
        buffers = (x for x in self._reach.tensors if not (x.requires_grad or is_lazy(x)))
        return Snapshot(self._reach, [x for x in buffers if x.numel() <= _NUMBERS_PER_PIECE])

    def output(self, y: Tensor) -> Tensor:
        """(rows, outputs): the readout of the states y."""
        if self.settings.readout is None:
            return y
        # A copy of the batch at a time, since the readout may hold something for each row.
        return torch.cat([self._read(self.settings.readout, part) for part in y.split(self.batch)])

    def _read(self, readout: Readout, y: Tensor) -> Tensor:
        result = readout(y.to(self.y0.dtype, copy=True))
        if not isinstance(result, Tensor) or result.shape[:1] != y.shape[:1]:
            raise ValueError(
                f"readout must map states of shape {tuple(y.shape)} to a tensor with as many "
                f"rows, not {getattr(result, 'shape', type(result).__name__)}."
            )
        return widened(result).reshape(len(y), -1)


def is_model_input(sde: Any, y0: Any) -> bool:
    """Whether y0 is in fact the coefficients that a built-in model is called on."""
    return isinstance(sde, ControlledSDE) and isinstance(y0, Tensor) and y0.dim() == 3


def step_size(sde: Any, y0: Any, dt: float | None) -> float | None:
    """`dt` or its default. None stands for one step for each interval of ts."""
    return DEFAULT_DT if dt is None and not is_model_input(sde, y0) else dt


@contextlib.contextmanager
def experiment_on(sde: Any, y0: Any, ts: Any, settings: ToolOptions) -> Iterator[Experiment]:
    problem.check_backend(settings.backend)
    if seeding.as_seed(settings.seed, torch.device("cpu")) is None:
        raise TypeError("seed must be an integer, not None.")
    settings = settings._replace(seed=int(settings.seed))
    if not is_model_input(sde, y0):
        y0 = problem.check_initial_state(y0)
    grad_mode = torch.is_grad_enabled()
    with torch.no_grad(), without_autocast(y0), contextlib.ExitStack() as scope:
        if is_model_input(sde, y0):
            path = ControlPath.checked(y0, ts, sde.input_channels)
            scope.enter_context(sde._reading(path))
            y0, ts = sde._first_state(y0), path.times
            settings = settings._replace(method=settings.method or sde._default_method)
        ts = grid.as_times(ts, y0).to(y0.device)
        _check_start(sde, y0, ts)
        y0 = y0.detach().clone().requires_grad_(y0.requires_grad)
        experiment = Experiment(sde, y0, ts, settings, grad_mode, scope)
        scope.callback(experiment.as_found.restore)
        experiment.prepare()
        experiment.check_repeatable()
        yield experiment


def _stacked_path(sde: Any, copies: int) -> contextlib.AbstractContextManager[None]:
    if isinstance(sde, ControlledSDE) and (path := sde._current_path()):
        return sde._reading(path._replace(coeffs=path.coeffs.repeat(copies, 1, 1)))
    return contextlib.nullcontext()


def _check_start(sde: Any, y0: Tensor, ts: Tensor) -> None:
    grid.check_increasing(ts)
    if len(ts) < 2:
        raise ValueError("ts must hold at least two times: a start and an end.")
    if not len(y0):
        raise ValueError("y0 has no rows, so there is nothing to measure.")
    if not y0.isfinite().all():
        raise ValueError("y0 must be finite, but holds NaN or infinity.")
    if isinstance(sde, ControlledSDE) and sde.control and (path := sde._current_path()):
        first, last = path.times[[0, -1]].tolist()
        slack = 1e-5 * (last - first)
        if ts[0] < first - slack or ts[-1] > last + slack:
            raise ValueError(
                f"ts runs from {float(ts[0]):g} to {float(ts[-1]):g}, but the control path from "
                f"{first:g} to {last:g}, and beyond it the last cubic runs away. "
                "Shorten ts, or give a longer path."
            )


def _diffusion_from_products(sde: equation.Equation, channels: int, t: Tensor, y: Tensor) -> Tensor:
    def product(v: Tensor) -> Tensor:
        if "g_prod" in sde.functions:
            return sde.functions["g_prod"](t, y, v)
        return sde.functions["f_and_g_prod"](t, y, v)[1]

    if sde.noise_type == "diagonal":
        return product(torch.ones_like(y))
    units = torch.eye(channels, dtype=y.dtype, device=y.device)
    return torch.stack([product(unit.expand(len(y), -1)) for unit in units], -1)


def _generators(device: torch.device) -> list[torch.Generator]:
    gpus = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *gpus]


def standard_error(values: Tensor) -> Tensor:
    """That of the mean over the last axis. NaN for a single value."""
    count = values.shape[-1]
    squares = (values - values.mean(-1, keepdim=True)).square().sum(-1)
    return (squares / (count * (count - 1))).sqrt()
