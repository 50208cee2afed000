"""What is cached for one structure of f and g: from their tensors and a grid to the solution."""

import functools
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from fastsde.backends import node, operators, tape_memory
from fastsde.backends.choosing import registry
from fastsde.errors import NotFusableError
from fastsde.precision import allows_tf32
from fastsde.program.prologue import Prologue
from fastsde.program.symbols import FIRST_FREE_STREAM
from fastsde.program.wiring import Wiring
from fastsde.solver.grid import Grid
from fastsde.torch_internals import is_untraced

# Combinations of backend, batch size, number of steps and frozen inputs.
_MAX_BOUND = 64


class Increments(Protocol):
    def seed(self, draws_dropout: bool = False) -> Tensor: ...

    def tables(self, grid: Grid) -> list[Tensor]: ...


class Solver:
    """It holds no tensor of the user's. The cache keeps its programs' plans beside it."""

    def __init__(
        self,
        wiring: Wiring,
        for_wiring: Prologue,
        for_arrays: Prologue,
        increments: Sequence[int],
        batch: int | None,
        is_users: bool,
    ) -> None:
        """`for_wiring` gives the wiring's tensors, and `for_arrays` the step program's own.

        Both give None for each table of `increments`, which are in order 0 for dW or 1 for dU.
        `batch` is set only if some width equals it, so that the structure cannot tell them apart.
        """
        self.program, self.batch = wiring.program, batch
        self._wiring, self._for_wiring, self._for_arrays = wiring, for_wiring, for_arrays
        self._increments, self._is_users = increments, is_users
        self._bound: dict[tuple[Any, ...], node.Kernels | bool] = {}
        self.numbers_per_step = for_arrays.numbers_per_step
        self.size = 2 * self.program.size + for_wiring.size + for_arrays.size + (1 << 17)
        draws = (n for n in self.program.nodes if n.op in ("normal", "uniform"))
        self._draws_dropout = any(n.integers[0] >= FIRST_FREE_STREAM for n in draws)

    def __call__(
        self,
        inputs: Sequence[Any],
        states: Sequence[Tensor],
        grid: Grid,
        noise: Increments,
        backend: str,
        warn: registry.Warn,
    ) -> tuple[Tensor, list[Tensor]]:
        """The trajectory of the first state, and the final value of each."""
        y, kernels = states[0], None
        is_direct = backend != "torch" and is_untraced(y)
        prologue = self._for_wiring if is_direct else self._for_arrays
        tensors = self._prepared(prologue, inputs, grid, y.shape[0])
        tables = noise.tables(grid) if self._increments else []
        schedule = grid.schedule(noise.seed(self._draws_dropout), y.dtype)
        if is_direct:
            count = self._wiring.inputs
            own = self._with_increments(tensors[:count], tables, y)
            bind = functools.partial(self._bind, states, own, grid.steps)
            if kernels := registry.first_available(backend, y.device, bind, warn):
                trajectory, _, finals = kernels(states, own, tensors[count:], schedule)
                return trajectory, finals
            backend = "torch" if kernels is None else backend
            tensors = self.arrays(inputs, grid, y.shape[0])
        arrays = self._with_increments(tensors, tables, y)
        return operators.run(backend, self.program, states, arrays, schedule, warn)

    def arrays(self, inputs: Sequence[Any], grid: Grid, batch: int) -> list[Tensor]:
        return self._prepared(self._for_arrays, inputs, grid, batch)

    def _prepared(
        self, prologue: Prologue, inputs: Sequence[Any], grid: Grid, batch: int
    ) -> list[Tensor]:
        try:
            return prologue(grid.signature, grid.times, grid.steps, batch, *inputs)
        except (RuntimeError, IndexError) as error:
            if not self._is_users or isinstance(error, torch.OutOfMemoryError):
                raise
            raise NotFusableError(
                f"the part of f or g that depends on t raised {error!r}"
            ) from error

    def _with_increments(self, tensors: list[Any], tables: list[Tensor], y: Tensor) -> list[Tensor]:
        if not tables:
            return tensors
        each = (tables[kind].to(y.dtype).expand(-1, y.shape[0], -1) for kind in self._increments)
        return [next(each) if tensor is None else tensor for tensor in tensors]

    def _bind(
        self, states: Sequence[Tensor], inputs: Sequence[Tensor], steps: int, backend: str
    ) -> Any:
        """False if the backend can run the steps, but PyTorch must make their tables."""
        y, needs_gradient = states[0], None
        engine = registry.load(backend, y.device)
        if torch.is_grad_enabled():
            needs_gradient = tuple([tensor.requires_grad for tensor in inputs])
            if not (True in needs_gradient or any(state.requires_grad for state in states)):
                needs_gradient = None
        settings = (engine, tape_memory.budget(engine.tape_budget), allows_tf32(y.device))
        key = (settings, y.shape[0], steps, needs_gradient)
        if (kernels := self._bound.get(key)) is None:
            if len(self._bound) >= _MAX_BOUND:
                self._bound.clear()
            kernels = node.bind(self._wiring, backend, engine, needs_gradient, steps, y) or False
            self._bound[key] = kernels
        return kernels
