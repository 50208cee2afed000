"""A solve run as consecutive pieces."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# states -> (a trajectory that starts with the first of them, the final states)
Piece = Callable[[Sequence[Tensor]], tuple[Tensor, list[Tensor]]]


def root_length(steps: int) -> int:
    """The length that gives about as many pieces as each has steps."""
    return math.isqrt(steps - 1) + 1


def chain(pieces: Sequence[Piece], states: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    parts: list[Tensor] = []
    for piece in pieces:
        trajectory, states = piece(states)
        parts.append(trajectory)
    return joined(parts), list(states)


def joined(trajectories: Sequence[Tensor]) -> Tensor:
    """Each starts with the state in which the one before ended."""
    first, *rest = trajectories
    return torch.cat([first, *(part[1:] for part in rest)]) if rest else first
