"""The layers that the estimators are made of."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fastsde.models import GSDE, LNSDE, LSDE, NeuralCDE, NeuralODE, NeuralSDE
from fastsde.models.base import ControlledSDE

MODELS: dict[str, Any] = {
    "lsde": LSDE,
    "lnsde": LNSDE,
    "gsde": GSDE,
    "naive": NeuralSDE,
    "ode": NeuralODE,
    "cde": NeuralCDE,
}


def make_sde(
    model: str | None,
    input_channels: int,
    hidden_channels: int,
    num_layers: int,
    options: Mapping[str, Any] | None = None,
) -> ControlledSDE:
    """One of MODELS, with first weights that train well. `options` go to its constructor."""
    model = "lnsde" if model is None else model
    options = {**({"control": False} if model == "naive" else {}), **(options or {})}
    sde = MODELS[model](input_channels, hidden_channels, num_layers, **options)
    with torch.no_grad():
        if _drift_reads_path(sde):
            # z(0) starts out deaf to the first reading, whose noise a GSDE could only rescale.
            sde.initial.weight.zero_()
            sde.initial.bias.fill_(1)
        if hasattr(sde, "diffusion_layers"):
            for parameter in sde.diffusion_layers[-1].parameters():
                parameter *= 0.1
    return sde


def _drift_reads_path(sde: ControlledSDE) -> bool:
    """A CDE's network does not: it only multiplies the path's changes."""
    return sde.control and not isinstance(sde, NeuralCDE)


class Head(nn.Module):
    """Equation 30: two layers, with ReLU and dropout between them."""

    def __init__(self, width: int, outputs: int, dropout: float) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(width, width), nn.Linear(width, outputs)
        self.dropout = dropout

    def forward(self, z: Tensor, generator: torch.Generator | None) -> Tensor:
        hidden = self.first(z).relu()
        if self.training and self.dropout:
            kept = torch.rand(hidden.shape, generator=generator) >= self.dropout
            hidden = hidden * kept.to(z.device) / (1 - self.dropout)
        return self.last(hidden)


class Standardiser(nn.Module):
    """Batch normalisation, whose statistics for prediction are measured rather than averaged.

    With few updates in an epoch, running averages lag too far behind the weights.
    """

    mean: Tensor
    variance: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("variance", torch.ones(width))

    def measure(self, z: Tensor) -> None:
        self.variance, self.mean = torch.var_mean(z, 0, correction=0)

    def forward(self, z: Tensor) -> Tensor:
        if self.training and len(z) > 1:
            return nn.functional.batch_norm(z, None, None, training=True)
        return nn.functional.batch_norm(z, self.mean, self.variance)


class FinalStateNetwork(nn.Module):
    """Solves along each series, and gives the head the standardised state at that series' end."""

    def __init__(self, sde: ControlledSDE, head: Head, method: str | None) -> None:
        super().__init__()
        self.sde, self.head, self.method = sde, head, method
        self.standardiser = Standardiser(sde.hidden_channels)

    def states(self, coeffs: Tensor, times: Tensor, **noise: Any) -> Tensor:
        return self.sde(coeffs, times, method=self.method, **noise)

    def final_states(self, coeffs: Tensor, times: Tensor, ends: Tensor, **noise: Any) -> Tensor:
        series = torch.arange(len(ends), device=ends.device)
        return self.states(coeffs, times, **noise)[series, ends]

    def forward(self, z: Tensor, generator: torch.Generator) -> Tensor:
        return self.head(self.standardiser(z), generator)


@torch.no_grad()
def widen_path_weights(sde: ControlledSDE) -> None:
    """Spreads the drift's first kinks over the range of the path, whose first channel is time.

    With PyTorch's small first weights, z(T) holds little more than each channel's mean.
    """
    if _drift_reads_path(sde):
        zeta: Any = sde.drift_layers[0]
        channels = sde.input_channels
        nn.init.normal_(zeta.weight[:, -channels], std=2)
        nn.init.normal_(zeta.weight[:, 1 - channels :], std=3 / (channels - 1) ** 0.5)
        nn.init.normal_(zeta.bias)
