"""Takes real steps in PyTorch ahead of the kernel, to see what f and g do there.

If the kernel cannot follow, these steps are the solve's own. So no call is made twice.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastsde.capture.effects import Generators
from fastsde.capture.stage import Stage
from fastsde.errors import NotFusableError
from fastsde.solver.grid import Grid
from fastsde.solver.noise import Noise

# (one step, states, noise) -> its trajectory, the next states, and its calls
WatchedStep = Callable[[Grid, Sequence[Tensor], Any], tuple[Tensor, list[Tensor], list[Stage]]]


class Scout:
    def __init__(
        self, take: WatchedStep, grid: Grid, origin: int, states: Sequence[Tensor], noise: "Heard"
    ) -> None:
        self._take, self._grid, self._noise = take, grid, noise
        self._has_drawn = False
        # It has gone from the first of these steps up to the second.
        self.origin = self.frontier = origin
        self.states, self.trajectories = list(states), list[Tensor]()
        self._latest: list[Stage] = []
        self._generators: Generators | None = None

    def calls_at(self, step: int, obstacles: list[NotFusableError]) -> list[Stage]:
        """Those of its latest step or a later one. It raises the first of `obstacles` to appear."""
        while self.frontier <= step:
            if self._generators is None:
                self._noise.seed()  # A solve that needs no scout draws it at this point too.
                self._generators = Generators()
            piece = self._grid.piece(self.frontier, self.frontier + 1)
            trajectory, self.states, self._latest = self._take(piece, self.states, self._noise)
            self.trajectories.append(trajectory)
            self._has_drawn |= any(stage.recording.draws for stage in self._latest)
            self.frontier += 1
            if obstacles:
                raise obstacles[0]
        return self._latest

    def leave_draws_to_kernel(self) -> None:
        """The kernel draws from its seed, so torch's generator ends as if nothing was scouted."""
        if self._generators and self._has_drawn:
            self._generators.restore()
        self._generators = None


class Heard:
    """Gives the kernel the increments that the scout got: a bm need not answer twice alike."""

    def __init__(self, noise: Noise) -> None:
        self._noise, self.bm, self.seed = noise, noise.bm, noise.seed
        self._answers: dict[float, tuple[Tensor, ...]] = {}

    def ask(self, t0: Tensor, t1: Tensor) -> tuple[Tensor, ...]:
        answer = self._answers[float(t0)] = tuple(x.clone() for x in self._noise.ask(t0, t1))
        return answer

    def tables(self, grid: Grid) -> list[Tensor]:
        starts = grid.on_host.times[:-1].tolist() if self._answers else []
        heard = list(itertools.takewhile(bool, map(self._answers.get, starts)))
        if not heard:
            return self._noise.tables(grid)
        shape = tuple(self.bm.shape)
        kinds = zip(*heard, strict=True)
        first = [torch.stack([x.expand(shape) for x in kind]) for kind in kinds]
        if len(heard) == grid.steps:
            return first
        rest = self._noise.tables(grid.piece(len(heard), grid.steps))
        return [torch.cat([a, b.expand(-1, *shape)]) for a, b in zip(first, rest, strict=True)]
