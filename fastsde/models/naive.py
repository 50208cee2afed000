"""The paper's baseline, with the six diffusions of its section 2.2."""

import torch
from torch import Tensor, nn

from fastsde.models.base import ControlledSDE, as_time, for_each_row
from fastsde.program.symbols import Symbol
from fastsde.schemes.base import Rows

DIFFUSIONS = ("network", "sqrt", "cubic", "constant", "additive", "multiplicative")


class NeuralSDE(ControlledSDE):
    """dz = gamma(t, z, X) dt + g dW, with nothing to keep it stable.

    `diffusion` chooses g: a "network" of (t, z), "sqrt" of |z|, "cubic" |z|^3, a learned
    "constant", "additive" sigma(t), or "multiplicative" sigma(t) z. The other options are GSDE's.
    The paper's baseline has control=False.
    """

    def __init__(
        self,
        input_channels: int,
        hidden_channels: int,
        num_layers: int = 1,
        *,
        diffusion: str = "network",
        control: bool = True,
        affine_sigma: bool = False,
        activation: str = "relu",
        inner_channels: int | None = None,
        frequencies: int = 1,
    ) -> None:
        super().__init__(
            input_channels,
            hidden_channels,
            num_layers,
            control,
            activation,
            inner_channels,
            frequencies,
        )
        if diffusion not in DIFFUSIONS:
            raise ValueError(f"diffusion must be one of {DIFFUSIONS}, not {diffusion!r}.")
        self.diffusion = diffusion
        if diffusion == "constant":
            self.sigma = nn.Parameter(torch.full((hidden_channels,), 0.1))
        elif diffusion not in ("sqrt", "cubic"):
            inputs = 2 * frequencies + hidden_channels * (diffusion == "network")
            self.diffusion_layers = self._layers(inputs, 0 if affine_sigma else 1)

    def g(self, t: Tensor, z: Rows) -> Rows:
        if self.diffusion in ("sqrt", "cubic"):
            return torch.pow(torch.abs(z), 0.5 if self.diffusion == "sqrt" else 3)
        if self.diffusion == "constant":
            return z.tracer.table(self.sigma) if isinstance(z, Symbol) else self.sigma.expand_as(z)
        code = self._time_code(as_time(t), z)
        if self.diffusion == "network":
            return self._network(self.diffusion_layers, [for_each_row(code, z), z])
        sigma = self._network(self.diffusion_layers, [code])
        return for_each_row(sigma, z) if self.diffusion == "additive" else sigma * z
