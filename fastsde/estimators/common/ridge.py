"""The one ridge solver."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Ridge(NamedTuple):
    """Solves (gram + penalty I) w = b. With x'x for `gram` w are weights, and with xx' duals."""

    root: Tensor

    @staticmethod
    def of(gram: Tensor, penalty: float | np.ndarray) -> "Ridge":
        """Several penalties give as many solutions, along a first axis."""
        shifted = gram.expand(*np.shape(penalty), *gram.shape).clone()
        shifted.diagonal(0, -2, -1).add_(torch.as_tensor(np.asarray(penalty)[..., None]))
        return Ridge(torch.linalg.cholesky(shifted))

    def solve(self, b: Tensor) -> Tensor:
        return torch.cholesky_solve(b, self.root)

    def inverse(self) -> Tensor:
        return torch.cholesky_inverse(self.root)
