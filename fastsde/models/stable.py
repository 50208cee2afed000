"""The three stable models: equations 4-6 and 12-14 of Oh, Lim and Kim (2024)."""

from torch import Tensor

from fastsde.models.base import ControlledSDE, as_time, for_each_row
from fastsde.schemes.base import Functions, Rows


class StableSDE(ControlledSDE):
    def __init__(
        self,
        input_channels: int,
        hidden_channels: int,
        num_layers: int = 1,
        *,
        control: bool = True,
        affine_sigma: bool = False,
        activation: str = "relu",
        inner_channels: int | None = None,
        frequencies: int = 1,
    ) -> None:
        """
        Args:
            input_channels: Channels of the control path X.
            hidden_channels: Channels of the state z.
            num_layers: (activation, Linear) pairs in gamma, after zeta.
            control: Whether the drift sees X(t). z(0) always does.
            affine_sigma: Whether sigma(t) has one Linear layer rather than two.
            activation: relu, tanh, sigmoid, silu, gelu, elu or softplus.
            inner_channels: Width inside the networks. By default, hidden_channels.
            frequencies: How many of t, 2t, 4t, ... the time code holds the sine and cosine of.
        """
        super().__init__(
            input_channels,
            hidden_channels,
            num_layers,
            control,
            activation,
            inner_channels,
            frequencies,
        )
        self.diffusion_layers = self._layers(2 * frequencies, 0 if affine_sigma else 1)

    def _sigma(self, t: Tensor, z: Rows) -> Rows:
        return self._network(self.diffusion_layers, [self._time_code(as_time(t), z)])


class LSDE(StableSDE):
    """The Langevin-type SDE: dz = gamma(z, X) dt + sigma(t) dW."""

    _drift_sees_time = False

    def g(self, t: Tensor, z: Rows) -> Rows:
        return for_each_row(self._sigma(t, z), z)


class LNSDE(StableSDE):
    """The linear-noise SDE: dz = gamma(t, z, X) dt + sigma(t) z dW."""

    def g(self, t: Tensor, z: Rows) -> Rows:
        return self._sigma(t, z) * z


class GSDE(StableSDE):
    """The geometric SDE: dz / z = gamma(t, z, X) dt + sigma(t) dW.

    Calling it solves with method="geometric", which keeps the sign of z.
    """

    _default_method = "geometric"

    def f(self, t: Tensor, z: Rows) -> Rows:
        return self._gamma(as_time(t), z) * z

    def g(self, t: Tensor, z: Rows) -> Rows:
        return self._sigma(t, z) * z

    def _rates(self, t: Tensor, z: Rows) -> tuple[Rows, Rows]:
        return self._gamma(t, z), self._sigma(t, z)

    def _functions(self) -> Functions:
        return {**super()._functions(), "rates": self._rates}
