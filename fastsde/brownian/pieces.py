"""How stretches of a Brownian path join and split. The formulas take arrays or tensors."""

import math
from typing import Any, NamedTuple

from torch import Tensor


class Piece(NamedTuple):
    """The increment over some time, and its space-time Levy area if the path has areas."""

    W: Any
    H: Any
    length: float


def join(left: Piece, right: Piece) -> Piece:
    length = left.length + right.length
    if left.H is None:
        return Piece(left.W + right.W, None, length)
    a, b = left.length / length, right.length / length
    H = a * left.H + b * right.H + b / 2 * left.W - a / 2 * right.W
    return Piece(left.W + right.W, H, length)


def bridge(whole: Piece, left: float, right: float, first: Any, second: Any) -> tuple[Piece, Piece]:
    """The two sides of a piece, given its W and H and a normal draw for each."""
    W, H, length = whole
    a, b = left / length, right / length
    if H is None:
        bulge = math.sqrt(length * a * b) * first
        left_H = right_H = None
    else:
        cubes = a**3 + b**3
        scale = 0.5 * math.sqrt(length * a * b / cubes)
        bulge = 6 * a * b * H + 2 * scale * cubes * first
        shared = H - scale * first
        left_H = a**2 * shared + scale * b / math.sqrt(3) * second
        right_H = b**2 * shared - scale * a / math.sqrt(3) * second
    return Piece(a * W + bulge, left_H, left), Piece(b * W - bulge, right_H, right)


def own_area(piece: Piece, normals: Tensor, approximation: str) -> Tensor:
    """Davie's or Foster's Levy area of a piece of tensors."""
    W, H, length = piece
    # What W and H leave open has variance length^2 / 12. Foster's is that variance given H.
    variance = length**2 / 12
    if approximation == "foster":
        variance = length / 5 * (length / 4 + H[..., None] ** 2 + H[..., None, :] ** 2)
    rest = (variance**0.5 * normals).triu(1)
    return wedge(H, W) + (rest - rest.mT)


def wedge(x: Tensor, y: Tensor) -> Tensor:
    outer = x[..., None] * y[..., None, :]
    return outer - outer.mT
