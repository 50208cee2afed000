"""What the forecaster and the imputer share: they learn from windows cut out of the series."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from fastsde.estimators.common import options
from fastsde.estimators.common.base import SDEEstimator
from fastsde.estimators.common.encoding import Encoder
from fastsde.estimators.common.networks import make_sde
from fastsde.estimators.common.panel import Panel
from fastsde.estimators.common.randomness import SharedBrownian, as_seed, next_seed
from fastsde.estimators.common.readings import Readings, typical_gap
from fastsde.estimators.common.screening import Bounds, warn_of_empty_series
from fastsde.estimators.common.training import Settings, train
from fastsde.models.base import ControlledSDE
from fastsde.paths import hermite_cubic_coefficients_with_backward_differences

MAX_WINDOW = 10_000
# Bounds the memory of a prediction.
_NUMBERS_AT_ONCE = 2**23
_MANY_SERIES = 20
# In widths of the training data's range: how far a trend may carry a series without a warning.
_DRIFT = 3
# The most windows in an epoch. More data means other windows each time.
_TRAINING_WINDOWS, _VALIDATION_WINDOWS = 2048, 512
# Keeps an outlier from disturbing the other channels.
MOST_INPUT = 5


class WindowedSDE(SDEEstimator):
    # The share is how much of the network's correction is used.
    _saved: ClassVar[dict[str, Any]] = {"encoder": Encoder, "bounds": Bounds}
    _saved |= dict.fromkeys(("seed", "range", "share"))

    def __init__(
        self,
        model: str = "lnsde",
        random_state: Any = None,
        *,
        window_length: int = 32,
        hidden_channels: int = 32,
        num_layers: int = 1,
        model_options: Mapping[str, Any] | None = None,
        method: str | None = None,
        horizon: float = 4.0,
        dropout: float = 0.1,
        learning_rate: float = 0.003,
        last_layer_factor: float = 3.0,
        batch_size: int = 32,
        max_epochs: int = 200,
        patience: int | str | None = "auto",
        validation_fraction: float = 0.15,
        n_paths: int = 32,
        device: str | torch.device = "cpu",
        verbose: bool = False,
    ) -> None:
        super().__init__(locals())

    def _check_options(self) -> None:
        options.check(self.get_params(deep=False), window_length=options.integer(2, MAX_WINDOW))

    def _start(self, panel: Panel) -> None:
        self._check_options()
        if np.isnan(panel.values).all():
            raise ValueError("The data holds nothing but NaN, so there is nothing to learn from.")
        self.__dict__.pop("_prediction_noise", None)
        self._seed, self._bounds = as_seed(self.random_state), Bounds.fit(panel)

    def _learn_scales(self, panel: Panel, is_held: np.ndarray) -> None:
        kept = self._bounds.blanked(panel, margin=np.inf).without(is_held)
        self._encoder = dataclasses.replace(
            Encoder.fit(kept, max_steps=2), spacing=typical_gap(panel.series, panel.elapsed)
        )
        self._range = span(self._encoder.scaled(kept))

    def _screen(self, panel: Panel, has_bare_times: bool) -> None:
        """Refuses, or warns of, what is odd in new data."""
        panel = self._encoder.ordered(panel)
        warn_of_empty_series(panel, "its values are only a guess")
        if has_bare_times:
            self._bounds.check_time_unit(panel, spans_matter=False)
        self._bounds.blanked(panel, _DRIFT)

    def _familiar(self, levels: np.ndarray) -> np.ndarray:
        """Levels as the network is shown them. It knows nothing past the training data's range."""
        return levels.clip(*self._range.clip(-MOST_INPUT, MOST_INPUT))

    def _readings(self, panel: Panel) -> Readings:
        encoder = self._encoder
        encoder.check_clock(panel)
        panel = self._bounds.blanked(encoder.ordered(panel), margin=None)
        return Readings(panel.series, panel.elapsed / encoder.spacing, encoder.scaled(panel))

    def _channel_order(self, frame: pd.DataFrame) -> np.ndarray:
        """Where each column of `frame` stood in training."""
        names = self._encoder.channels or list(range(frame.shape[1]))
        if sorted(map(repr, names)) != sorted(map(repr, frame.columns.tolist())):
            return np.arange(frame.shape[1])
        return np.array([names.index(name) for name in frame.columns])

    def _held_out(self, panel: Panel, places: np.ndarray, share: float) -> np.ndarray:
        """Rows kept from training: whole series if many, or those whose place is in the share."""
        if len(panel) >= _MANY_SERIES:
            lots = np.random.default_rng(self._seed).permutation(len(panel))
            places = (lots[panel.series] + 1) / len(panel)
        return places <= share

    def _make_sde(self, channels: int) -> ControlledSDE:
        """For a path of time and `channels` more."""
        return make_sde(
            self.model, 1 + channels, self.hidden_channels, self.num_layers, self.model_options
        )

    def _make_network(self) -> nn.ModuleDict:
        """Layers, of which one is a "head"."""
        raise NotImplementedError

    def _train(self, training: Any, validation: Any) -> None:
        """On windows with `origins`, some of which `_loss` takes. `validation` may be None."""

        def loss(batch: Sequence[Tensor], generator: torch.Generator) -> Tensor:
            windows = validation if validation and not self.network_.training else training
            low, high = (bound.cpu() for bound in batch)
            drawn = low + torch.randint(2**62, low.shape, generator=generator) % (high - low)
            return self._loss(windows, windows.origins[drawn.numpy()], generator)

        self._build()
        self.history_ = train(
            self.network_,
            self.network_.get_submodule("head.last"),
            loss,
            _strata(len(training.origins), _TRAINING_WINDOWS),
            _strata(len(validation.origins), _VALIDATION_WINDOWS) if validation else None,
            Settings(*(getattr(self, name) for name in Settings._fields)),
            self._seed,
        )

    def _solve(
        self, name: str, x: Tensor, n_paths: int, generator: torch.Generator | None
    ) -> Tensor:
        """The state after each point of x: (paths, windows, points, hidden).

        With no generator, all windows follow the same Brownian paths.
        """
        points = x.shape[1]
        clock = torch.linspace(-2, 2, points, dtype=x.dtype, device=x.device).expand(len(x), -1)
        x = torch.cat([clock[..., None], x], -1)
        times = torch.linspace(0, self.horizon, points + 1, dtype=x.dtype)
        coeffs = hermite_cubic_coefficients_with_backward_differences(
            torch.cat([x, x[:, -1:]], 1), times
        )
        sde = self.network_[name]
        if generator is None:
            shape = n_paths, len(x), self.hidden_channels
            bm = SharedBrownian(range(n_paths), shape[1:], x.device, [self._seed, *name.encode()])
            stacked = sde(coeffs.repeat(n_paths, 1, 1), times, method=self.method, bm=bm)
            return stacked.unflatten(0, shape[:2])[:, :, 1:]
        z = [
            sde(coeffs, times, method=self.method, seed=next_seed(generator))
            for _ in range(n_paths)
        ]
        return torch.stack(z)[:, :, 1:]

    def _ready(self) -> torch.Generator | None:
        """Prepares to predict. The noise is the same at each call."""
        self._check_options()
        self.network_.to(self.device)
        return self._prediction_noise()

    def _prediction_noise(self) -> torch.Generator | None:
        """None shares it between windows. Loading a file of format 1 replaces this."""
        return None

    def _windows_at_once(self, points: int, outputs_per_channel: int) -> int:
        width = 2 * self.hidden_channels + outputs_per_channel * len(self._encoder.mean)
        if self._prediction_noise() is None:
            # Each path has its own copy of the control.
            width += 4 * next(self.network_.children()).input_channels
        return max(1, _NUMBERS_AT_ONCE // (self.n_paths * points * width))

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, dtype=torch.float32, device=self.device)

    def _export(self) -> dict[str, Any]:
        return super()._export() | {"weights": dict(self.network_.state_dict())}

    def _restore(self, state: dict[str, Any]) -> None:
        self._check_options()
        super()._restore(state)
        self._build()
        self.network_.load_state_dict(state["weights"])
        self._is_vectorized = False

    @classmethod
    def get_test_params(cls, parameter_set: str = "default") -> list[dict[str, Any]]:
        """Small settings for sktime's check_estimator."""
        small = {"hidden_channels": 2, "window_length": 3, "max_epochs": 1, "batch_size": 256}
        small |= {"n_paths": 2}
        return [{**small, "validation_fraction": 0}, {**small, "model": "gsde"}]


def span(values: np.ndarray) -> np.ndarray:
    """(2, channels): the least and the greatest standardised value."""
    return np.stack([extreme(np.nan_to_num(values), 0) for extreme in (np.min, np.max)])


def at_times(z: Tensor, window: np.ndarray, place: np.ndarray) -> Tensor:
    """z (paths, windows, points, hidden) between its points: (paths, places, hidden)."""
    points = z.shape[2]
    place = place.clip(0, points - 1)
    low = np.minimum(place.astype(int), points - 2)
    flat, index = z.flatten(1, 2), torch.as_tensor(window * points + low, device=z.device)
    share = torch.as_tensor(place - low).to(z)[:, None]
    return torch.lerp(flat.index_select(1, index), flat.index_select(1, index + 1), share)


def _strata(count: int, most: int) -> list[Tensor]:
    """The bounds of at most `most` ranges that cover range(count)."""
    parts = min(count, most)
    bounds = torch.arange(parts + 1) * count // parts
    return [bounds[:-1], bounds[1:]]
