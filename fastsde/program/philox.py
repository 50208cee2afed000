"""The definition of our noise, in plain PyTorch.

Philox4x32-10 (Salmon et al., 2011), keyed by the seed's low and high words, turns the counter
(column // 4, row, step, stream) into four words, one for each of four neighbouring columns.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_INCREMENTS = (0x9E3779B9, 0xBB67AE85)
ROUNDS = 10
_WORD = 0xFFFFFFFF


def philox(counter: Sequence[Tensor], seed: Tensor) -> list[Tensor]:
    """Four 32-bit words from four, all held in int64."""
    a, b, c, d = counter
    low_key, high_key = seed, seed >> 32
    for _ in range(ROUNDS):
        # The products wrap around in int64, which leaves their 64 bits as they should be.
        first, second = a * MULTIPLIERS[0], c * MULTIPLIERS[1]
        a, b = ((second >> 32) ^ b ^ low_key) & _WORD, second
        c, d = ((first >> 32) ^ d ^ high_key) & _WORD, first
        low_key, high_key = low_key + KEY_INCREMENTS[0], high_key + KEY_INCREMENTS[1]
    return [a, b & _WORD, c, d & _WORD]


def draw(
    op: str, seed: Tensor, stream: int, steps: range, rows: int, width: int, dtype: torch.dtype
) -> Tensor:
    """The values of a `normal` or `uniform` node, shaped (steps, rows, width)."""
    device = seed.device
    counter = torch.broadcast_tensors(
        torch.arange((width + 3) // 4, device=device),
        torch.arange(rows, device=device)[:, None],
        torch.arange(steps.start, steps.stop, device=device)[:, None, None],
        torch.full((), stream, device=device),
    )
    words = philox(counter, seed)
    if op == "uniform":
        columns = [_uniform(word, dtype) for word in words]
    else:
        columns = [*_box_muller(words[0], words[1], dtype), *_box_muller(words[2], words[3], dtype)]
    return torch.stack(columns, -1).flatten(-2)[..., :width]


def _uniform(word: Tensor, dtype: torch.dtype) -> Tensor:
    return (word >> 8).to(dtype) * 2.0**-24


def _box_muller(first: Tensor, second: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    # Rounded to float32 in either dtype, so that a seed gives both the same path.
    tail = ((first >> 1) | 1).float().to(dtype) * 2.0**-31
    radius = (-2 * tail.log()).sqrt()
    angle = 2 * math.pi * _uniform(second, dtype)
    return radius * angle.cos(), radius * angle.sin()
