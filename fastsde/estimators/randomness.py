"""Random numbers that come from an estimator's own seed, and never from a global generator."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode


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
