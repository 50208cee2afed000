"""Where seeds come from, and which runs must share one."""

import numbers
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from fastsde.torch_frames import checkpoint_runs, differing_members
from fastsde.torch_internals import add_batch_dim, outside_transforms

T = TypeVar("T")

# Odd, and 2^64 over the golden ratio: its multiples stay clear of the seeds that people type.
_SPREAD = 0x9E3779B97F4A7C15
_DRAWN_SEEDS = 2**62
_KEPT = "_fastsde_first_run"


def as_seed(seed: Any, device: torch.device) -> Tensor | None:
    """The caller's `seed`, as a kernel takes it. It differs by member where vmap's draws do."""
    if seed is None:
        return None
    if not isinstance(seed, numbers.Integral):
        raise TypeError(f"seed must be an integer or None, not {type(seed).__name__}.")
    if not -(2**63) <= int(seed) < 2**64:
        raise ValueError(f"seed must fit in 64 bits, and {seed} does not.")
    levels = differing_members()
    if not levels:
        return exact_seed(int(seed), device)
    with outside_transforms():
        seeds = exact_seed(int(seed), device)
        for depth, (_, members) in enumerate(levels, 1):
            offsets = torch.arange(members.start, members.stop, device=device)[:, None]
            seeds = seeds[..., None, :] + offsets * _signed(_SPREAD**depth)
    for level, _ in levels:
        seeds = add_batch_dim(seeds, 0, level)
    return seeds


def exact_seed(seed: int, device: torch.device) -> Tensor:
    return torch.full((1,), _signed(seed), dtype=torch.int64, device=device)


def random_seed(device: torch.device) -> Tensor:
    """From torch's generator, in one launch, so that a CUDA graph draws anew on each replay.

    Ranks often seed that generator alike, to start from the same weights. Each has its own range.
    """
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    low = rank * _SPREAD % _DRAWN_SEEDS
    return torch.randint(low, low + _DRAWN_SEEDS, (1,), dtype=torch.int64, device=device)


def random_entropy() -> int:
    """From NumPy's generator, as torchsde draws it."""
    return as_in_first_run(lambda: int(np.random.randint(0, 2**31 - 1)), must_repeat=True)


def as_in_first_run(make: Callable[[], T], must_repeat: bool = False) -> T:
    """make(), or while an activation checkpoint runs again, what it gave the first time.

    A checkpoint rewinds torch's generators, but not NumPy's.
    """
    first_runs, rerun = checkpoint_runs()
    result = None
    if rerun:
        owner, variables = rerun
        result = next(variables.setdefault(_KEPT, iter(vars(owner).get(_KEPT, ()))), None)
        if result is None and must_repeat:
            raise RuntimeError(
                "A Brownian motion is being made while a checkpoint runs again, and its first run "
                "was not seen, so its path would differ. Make it outside the checkpoint, or give "
                "it an `entropy`."
            )
    result = make() if result is None else result
    for owner in first_runs:
        vars(owner).setdefault(_KEPT, []).append(result)
    return result


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63
