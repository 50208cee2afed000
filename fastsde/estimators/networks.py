"""The layers that the estimators are made of."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fastsde.estimators.randomness import next_seed
from fastsde.models import GSDE, LNSDE, LSDE, NeuralSDE
from fastsde.models.base import ControlledSDE

MODELS: dict[str, Any] = {"lsde": LSDE, "lnsde": LNSDE, "gsde": GSDE, "naive": NeuralSDE}


def make_sde(
    model: str,
    input_channels: int,
    hidden_channels: int,
    num_layers: int,
    options: Mapping[str, Any] | None = None,
) -> ControlledSDE:
    """One of MODELS, with first weights that train well. `options` go to its constructor."""
    options = {"control": model != "naive", **(options or {})}
    sde: ControlledSDE = MODELS[model](input_channels, hidden_channels, num_layers, **options)
    with torch.no_grad():
        if sde.control:
            # z(0) starts out deaf to the first reading, whose noise a GSDE could only rescale.
            sde.initial.weight.zero_()
            sde.initial.bias.fill_(1)
        if hasattr(sde, "diffusion_layers"):
            for parameter in sde.diffusion_layers[-1].parameters():
                parameter *= 0.1
    return sde


class Head(nn.Module):
    """Equation 30: two layers, with ReLU and dropout between them."""

    def __init__(self, width: int, outputs: int, dropout: float) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(width, width), nn.Linear(width, outputs)
        self.dropout = dropout

    def forward(self, z: Tensor, generator: torch.Generator) -> Tensor:
        hidden = self.first(z).relu()
        if self.training and self.dropout:
            kept = torch.rand(hidden.shape, generator=generator) >= self.dropout
            hidden = hidden * kept.to(z.device) / (1 - self.dropout)
        return self.last(hidden)


class FinalStateNetwork(nn.Module):
    """Solves along each series, and gives the head the state at that series' end."""

    def __init__(self, sde: ControlledSDE, head: Head, method: str | None) -> None:
        super().__init__()
        self.sde, self.head, self.method = sde, head, method

    def forward(
        self, coeffs: Tensor, times: Tensor, ends: Tensor, generator: torch.Generator
    ) -> Tensor:
        z = self.sde(coeffs, times, method=self.method, seed=next_seed(generator))
        return self.head(z[torch.arange(len(z), device=z.device), ends], generator)
