"""The models' control path, for `cdeint` and for users' own modules."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastsde.models.control import ControlPath


class CubicSpline(nn.Module):
    """As torchcde.CubicSpline for a batch, in which each row may also have its own knots."""

    coeffs: Tensor
    grid_points: Tensor

    def __init__(self, coeffs: Tensor, t: Tensor | Sequence[float] | None = None) -> None:
        """
        Args:
            coeffs: (batch, points - 1, 4 * channels), from either of the cubic builders.
            t: As given to that builder: (points,) or (batch, points). By default 0, 1, 2, ...
        """
        super().__init__()
        if not isinstance(coeffs, Tensor) or coeffs.dim() != 3:
            found = tuple(coeffs.shape) if isinstance(coeffs, Tensor) else type(coeffs).__name__
            raise ValueError(f"coeffs must be (batch, points - 1, 4 * channels), not {found}.")
        path = ControlPath.checked(
            coeffs, range(coeffs.shape[1] + 1) if t is None else t, coeffs.shape[2] // 4
        )
        self.register_buffer("coeffs", path.coeffs)
        self.register_buffer("grid_points", path.times)

    @property
    def interval(self) -> Tensor:
        """The first and last time: (2,), or (2, batch) for rows with their own."""
        return torch.stack([self.grid_points[..., 0], self.grid_points[..., -1]])

    def evaluate(self, t: Tensor | float) -> Tensor:
        """X at one time: (batch, channels)."""
        return self._at(t, False)

    def derivative(self, t: Tensor | float) -> Tensor:
        """dX/dt at one time: (batch, channels)."""
        return self._at(t, True)

    def _at(self, t: Tensor | float, is_slope: bool) -> Tensor:
        if not isinstance(t, Tensor):
            t = self.grid_points.new_tensor(t)
        if t.dim():
            raise ValueError(f"t must be one time, but has shape {tuple(t.shape)}.")
        value: Tensor = ControlPath(self.coeffs, self.grid_points).evaluate(
            t, self.coeffs, is_slope
        )
        return value
