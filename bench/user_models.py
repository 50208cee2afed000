"""SDEs as a torchsde user would write them, knowing nothing of fastsde."""

import torch
import torchcde
from torch import Tensor, nn

from bench.workloads import Case


class PlainGSDE(nn.Module):
    """The case's model, with the same layers."""

    noise_type, sde_type = "diagonal", "ito"

    def __init__(self, case: Case) -> None:
        super().__init__()
        zeta, *rest = case.model.drift_layers
        first, second = case.model.diffusion_layers
        hidden = [module for layer in rest for module in (nn.ReLU(), layer)]
        self.gamma = nn.Sequential(zeta, *hidden, nn.Tanh())
        self.sigma = nn.Sequential(first, nn.ReLU(), second, nn.Tanh())
        self.X = torchcde.CubicSpline(case.coeffs, case.times)

    def f(self, t: Tensor, z: Tensor) -> Tensor:
        code = torch.stack([t.sin(), t.cos()]).expand(len(z), 2)
        return self.gamma(torch.cat([code, z, self.X.evaluate(t)], dim=1)) * z

    def g(self, t: Tensor, z: Tensor) -> Tensor:
        return self.sigma(torch.stack([t.sin(), t.cos()])) * z


class MatrixSDE(nn.Module):
    """A layer gives each row a matrix, for Brownian motions or for the channels of a path."""

    sde_type = "ito"

    def __init__(self, case: Case, controlled: bool) -> None:
        super().__init__()
        width, channels = case.workload.width, case.workload.channels
        self.controlled = controlled
        self.noise_type = "diagonal" if controlled else "general"
        self.vector = nn.Sequential(nn.Linear(width, width), nn.Tanh())
        self.matrix = nn.Sequential(
            nn.Linear(width, width * channels), nn.Tanh(), nn.Unflatten(1, (width, channels))
        )
        self.X = torchcde.CubicSpline(case.coeffs, case.times)

    def f(self, t: Tensor, y: Tensor) -> Tensor:
        if self.controlled:
            return (self.matrix(y) @ self.X.derivative(t).unsqueeze(-1)).squeeze(-1)
        return self.vector(y)

    def g(self, t: Tensor, y: Tensor) -> Tensor:
        return self.vector(y) if self.controlled else self.matrix(y)


class LatentSDE(nn.Module):
    """A posterior drift that reads an encoder's context, a prior drift and a learned diffusion."""

    noise_type, sde_type = "diagonal", "ito"

    def __init__(
        self, times: Tensor, batch: int, state: int = 4, context: int = 64, width: int = 128
    ) -> None:
        super().__init__()

        def network(inputs: int) -> nn.Sequential:
            layers = [
                nn.Linear(inputs, width),
                nn.Softplus(),
                nn.Linear(width, width),
                nn.Softplus(),
            ]
            return nn.Sequential(*layers, nn.Linear(width, state))

        self.posterior, self.prior, self.noise = (
            network(state + context),
            network(state),
            network(state),
        )
        self.times = times
        self.context = nn.Parameter(torch.randn(len(times), batch, context))

    def f(self, t: Tensor, y: Tensor) -> Tensor:
        now = torch.searchsorted(self.times, t, right=True).clamp(max=len(self.times) - 1)
        return self.posterior(torch.cat([y, self.context[now]], dim=1))

    def h(self, t: Tensor, y: Tensor) -> Tensor:
        return self.prior(y)

    def g(self, t: Tensor, y: Tensor) -> Tensor:
        return torch.sigmoid(self.noise(y))
