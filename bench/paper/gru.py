"""The recurrent baselines. They share the classifier's grid, scaling, head and training loop."""

from typing import Any

import torch
from torch import Tensor, nn

from fastsde.estimators import NeuralSDEClassifier
from fastsde.estimators.common.encoding import Paths
from fastsde.estimators.common.networks import FinalStateNetwork
from fastsde.estimators.common.panel import Panel


class _Recurrence(nn.GRU):
    """Called like one of the SDEs, it reads the path at the grid points."""

    def forward(self, coeffs: Tensor, times: Tensor, **solver_options: Any) -> Tensor:
        states, _ = super().forward(coeffs[..., : self.input_size])
        return nn.functional.pad(states, (0, 0, 1, 0))


class PathGRUClassifier(NeuralSDEClassifier):
    """A GRU on the very path that the SDEs see, with its gaps interpolated."""

    def _make_network(self) -> FinalStateNetwork:
        network = super()._make_network()
        network.sde = _Recurrence(
            self._encoder.path_channels, self.hidden_channels, batch_first=True
        )
        return network


class GRUClassifier(PathGRUClassifier):
    """The paper's GRU, for which a missing value is the channel's mean."""

    def _encode(self, X: Panel) -> Paths:
        x, ends = self._encoder.on_grid(X)
        coeffs, times = self._encoder.path(x)
        coeffs[..., 1 : 1 + x.shape[-1]] = torch.nan_to_num(x)
        return Paths(coeffs, times, ends)
