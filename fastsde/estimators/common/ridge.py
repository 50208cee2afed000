"""The one ridge solver."""

from typing import NamedTuple

import torch
from torch import Tensor


class Ridge(NamedTuple):
    """Solves (gram + penalty I) w = b. With x'x for `gram` w are weights, and with xx' duals."""

    root: Tensor

    @staticmethod
    def of(gram: Tensor, penalty: float) -> "Ridge":
        shifted = gram.clone()
        shifted.diagonal().add_(penalty)
        return Ridge(torch.linalg.cholesky(shifted))

    def solve(self, b: Tensor) -> Tensor:
        return torch.cholesky_solve(b, self.root)

    def inverse(self) -> Tensor:
        return torch.cholesky_inverse(self.root)
