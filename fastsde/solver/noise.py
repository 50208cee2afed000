"""A solve's Brownian increments: the kernels' own draws, or those of the caller's `bm`."""

import functools
from typing import Any

import torch
from torch import Tensor

from fastsde import brownian
from fastsde.brownian.seeding import exact_seed, random_seed
from fastsde.solver.grid import Grid
from fastsde.solver.problem import Problem


class Noise:
    def __init__(
        self, problem: Problem, has_dropout: bool, bm: Any = None, is_needed: bool = True
    ) -> None:
        """A `bm` of ours may be the kernels' draws under some seed. `self.bm` is then None."""
        self._problem, self._is_needed = problem, is_needed
        self.bm, self._seed = problem.bm if bm is None else bm, problem.seed
        self.bm = brownian.with_first_path(self.bm)
        # Masks drawn under its seed would be the same for every solve with that bm.
        if bm is None and getattr(self.bm, "dtype", None) == problem.dtype and not has_dropout:
            seed = brownian.kernel_seed(self.bm, problem.grid.on_host.times)
            if seed is not None:
                self.bm, self._seed = None, exact_seed(seed, problem.y0.device)

    def seed(self, draws_dropout: bool = False) -> Tensor:
        device = self._problem.y0.device
        if self._seed is None:
            if (self.bm is not None or not self._is_needed) and not draws_dropout:
                # Nothing will be drawn, so torch's generator is left as it was.
                return torch.zeros(1, dtype=torch.int64, device=device)
            self._seed = random_seed(device)
        return self._seed

    def tables(self, grid: Grid) -> list[Tensor]:
        """dW and perhaps dU, for each step."""
        return brownian.increments(self.bm, grid.on_host.times, self._problem.scheme.needs_dU)

    @functools.cached_property
    def ask(self) -> Any:
        """(t0, t1) -> the same for one step."""
        problem = self._problem
        return brownian.asker(self.bm, problem.scheme.needs_dU, problem.grid.times.dtype)
