"""Random numbers that come from an estimator's own seed, and never from a global generator."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastsde.brownian import from_normals


def as_seed(random_state: Any) -> int:
    if random_state is None:
        random_state = np.random.default_rng()
    if isinstance(random_state, np.random.RandomState | np.random.Generator):
        return int.from_bytes(random_state.bytes(4))
    if not isinstance(random_state, numbers.Integral) or not 0 <= int(random_state) < 2**32:
        raise ValueError(
            "random_state must be None, an integer from 0 to 2**32 - 1 or a NumPy generator, "
            f"not {random_state!r}."
        )
    return int(random_state)


def next_seed(generator: torch.Generator) -> int:
    """A seed for one solve."""
    return int(torch.randint(2**62, (), generator=generator))


class seeded_layers(TorchFunctionMode):
    """Layers made in this block draw their first weights from `seed`.

    Unlike torch.random.fork_rng, it is safe while other threads draw numbers.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if kwargs and "generator" in kwargs:
            kwargs = {**kwargs, "generator": self.generator}
        return function(*args, **(kwargs or {}))


class SharedBrownian:
    """Brownian paths that all series share, so that a series' result does not depend on its batch.

    It serves one solve, which asks for its steps in order, and whose rows are (paths, series). The
    second half of range(paths.stop) mirrors the first, which cancels most of the noise in a mean.
    """

    levy_area_approximation = "space-time"
    _takes_own_times = True

    def __init__(
        self, paths: range, shape: tuple[int, int], device: torch.device, seed: list[int]
    ) -> None:
        self._paths, (self._series, width) = paths, shape
        self.shape, self.device = (len(paths) * self._series, width), device
        self._generator = np.random.default_rng(seed)

    def __call__(self, t0: Tensor, t1: Tensor, return_U: bool = False) -> Any:
        size = 2, (self._paths.stop + 1) // 2, 1, self.shape[1]
        draws = torch.from_numpy(self._generator.standard_normal(size, np.float32))
        mirrored = torch.cat([draws, -draws], 1)[:, self._paths.start : self._paths.stop]
        first, second = mirrored.to(self.device)
        dt = (t1 - t0).to(first) if t0.dim() else t1 - t0
        parts = from_normals(first, second if return_U else None, dt)[: 1 + return_U]
        rows = tuple(part.expand(-1, self._series, -1).flatten(0, 1) for part in parts)
        return rows if return_U else rows[0]
