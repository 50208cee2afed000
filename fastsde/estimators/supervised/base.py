"""What the classifier and the regressor share: one answer for each whole series."""

import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.utils import resample
from torch import Tensor

from fastsde.estimators.common import options
from fastsde.estimators.common.encoding import Encoder
from fastsde.estimators.common.panel import Panel
from fastsde.estimators.common.randomness import as_seed
from fastsde.estimators.common.screening import Bounds, warn_of_empty_series
from fastsde.estimators.supervised.ensemble import MOST_POINTS, Ensemble
from fastsde.estimators.supervised.final_state import FinalStateTraining, Part
from fastsde.estimators.supervised.interface import PanelInterface

# All other options belong to the paper's architecture alone.
_SHARED_OPTIONS = ("architecture", "device", "intensity", "random_state", "verbose")


class SupervisedSDE(PanelInterface, FinalStateTraining):
    _saved: ClassVar[dict[str, Any]] = {"seed": None, "encoder": Encoder, "bounds": Bounds}

    def __init__(
        self,
        model: str | None = None,
        random_state: Any = None,
        *,
        architecture: str = "auto",
        hidden_channels: int = 32,
        num_layers: int = 1,
        model_options: Mapping[str, Any] | None = None,
        method: str | None = None,
        horizon: float = 1.0,
        max_steps: int = 100,
        interpolation: str = "hermite",
        intensity: bool = False,
        dropout: float = 0.1,
        learning_rate: float = 0.01,
        last_layer_factor: float = 3.0,
        batch_size: int = 32,
        max_epochs: int = 200,
        patience: int | str | None = "auto",
        validation_fraction: float = 0.15,
        n_paths: int = 8,
        device: str | torch.device = "cpu",
        verbose: bool = False,
    ) -> None:
        super().__init__(locals())

    def fit(self, X: Any, y: Any, *, validation: tuple[Any, Any] | None = None) -> Self:
        """Trains on the panel X. `validation=(X, y)` is used instead of a held-out share."""
        y = self._checked_y(X, y)
        if validation is not None and (len(validation) != 2 or np.size(y) != len(y)):
            raise ValueError("validation must be a pair (X, y), and y must have one column.")
        # sktime's fit first clears every attribute that has no double underscore in its name.
        self.__validation = validation
        try:
            return super().fit(X, y)
        finally:
            del self.__validation

    def sample_paths(self, X: Any, n_paths: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Times (steps + 1,), and the latent z at them: (paths, series, steps + 1, hidden).

        Times count from each series' first row, in seconds for dates. z is NaN past a series' end.
        """
        self._check_has_network()
        n_paths = self.n_paths if n_paths is None else n_paths
        options.check({"n_paths": n_paths, "device": self.device})
        panel = self._screened(Panel.read(X))
        if isinstance(self.network_, Ensemble):
            ensemble = self.network_.to(self.device)
            z, ends = ensemble.sample_paths(panel, n_paths, self.hidden_channels)
        else:
            z, ends = self._network_paths(panel, n_paths)
        z[:, torch.arange(z.shape[2]) > ends[:, None]] = torch.nan
        return np.arange(z.shape[2]) * self._encoder.spacing, z.numpy()

    def _check_has_network(self) -> None:
        """sktime itself deals with these two kinds of y, and does not call `_fit`."""
        self.check_is_fitted()
        if self._is_vectorized:
            raise ValueError("y had several columns, each with its own model. Fit one at a time.")
        if not hasattr(self, "network_"):
            raise ValueError("y had only one class, so no model was trained. Give two or more.")

    def _chosen_architecture(self) -> str:
        if self.architecture == "paper" or (self.architecture == "auto" and self.model):
            return "paper"
        # A subclass may have options of its own.
        for name, default in SupervisedSDE.get_param_defaults().items():
            if name not in _SHARED_OPTIONS and getattr(self, name) != default:
                raise ValueError(
                    f"{name} is an option of the paper's architecture, which the ensemble would "
                    'ignore. Leave it out, or name a model= or architecture="paper" for that one.'
                )
        return "ensemble"

    def _fit(self, X: Panel, y: np.ndarray) -> Self:
        # A batch of one has no spread to standardise by.
        options.check(self.get_params(deep=False), batch_size=options.integer(2, 10**9))
        self._seed = as_seed(self.random_state)
        self.architecture_ = self._chosen_architecture()
        training, validation = self._split(X, y)
        self._fit_encoder(training[0])
        self._bounds = Bounds.fit(training[0])
        self.static_channels_ = [X.channel_name(place) for place in np.flatnonzero(X.is_static())]
        warn_of_empty_series(X, "it teaches next to nothing")
        training = self._bounds.clipped(training[0]), training[1]
        if validation:
            validation = self._screened(validation[0]), validation[1]
        self._fit_targets(training[1])
        if self.architecture_ == "paper":
            self._train_network(training, validation)
            self._calibrate_network(training, validation)
            return self
        self.network_, readout, tuning = Ensemble.fit(
            self._encoder,
            (training[0], self._readout_targets(training[1])),
            validation and (validation[0], self._readout_targets(validation[1])),
            seed=self._seed,
            device=self.device,
            verbose=self.verbose,
        )
        self.history_ = readout.history
        self._calibrate_ensemble(readout.held_out, training, tuning)
        return self

    def _fit_encoder(self, X: Panel) -> None:
        encoder = Encoder.fit(
            X,
            max_steps=self.max_steps,
            horizon=self.horizon,
            interpolation=self.interpolation,
            intensity=self.intensity,
        )
        if self.architecture_ == "ensemble":
            encoder = encoder.at_full_resolution(X, MOST_POINTS)
        # A CDE follows the path's slope, which is wild between readings that are close together.
        if self.model != "cde":
            encoder = encoder.keeping_own_times(X)
        self._encoder = encoder.deaf_to_flat_channels(X)
        self._encoder.refuse_squeezed(X)

    def _split(self, X: Panel, y: np.ndarray) -> tuple[Part, Part | None]:
        if self.__validation is not None:
            held_X, held_y = self.__validation
            held_X, held_y = Panel.read(held_X), np.asarray(self._checked_y(held_X, held_y))
            if len(held_X) != len(held_y):
                raise ValueError(
                    f"validation has {len(held_X)} series but {len(held_y)} values of y."
                )
            return (X, y), (held_X, held_y)
        strata = self._strata(y)
        # Every class keeps a series to train on.
        order = np.random.default_rng(self._seed).permutation(len(y))
        spare = np.delete(order, np.unique(strata[order], return_index=True)[1])
        count = min(round(self.validation_fraction * len(y)), len(spare))
        if self.architecture_ == "ensemble" or self.patience is None or not count:
            return (X, y), None
        drawing = {"replace": False, "stratify": strata[spare], "random_state": self._seed}
        held = np.sort(resample(spare, n_samples=count, **drawing))
        kept = np.setdiff1d(np.arange(len(y)), held)
        return (X.take(kept), y[kept]), (X.take(held), y[held])

    def _screened(self, X: Panel) -> Panel:
        """New data, in the channels' order of training."""
        X = self._encoder.ordered(X)
        if X.clock == self._encoder.clock == "numbers":
            self._bounds.check_time_unit(X, spans_matter=True)
        self._encoder.places(X)
        warn_of_empty_series(X, "its prediction is only a guess")
        return self._bounds.clipped(X)

    def _outputs(self, X: Panel) -> Tensor:
        """(paths, series, outputs). The ensemble's paths are already joined, so it has one."""
        options.check({"n_paths": self.n_paths, "device": self.device})
        X = self._screened(X)
        if isinstance(self.network_, Ensemble):
            outputs = self.network_.to(self.device)(X)[None]
        else:
            outputs = self._network_outputs(X)
        if lost := int((~outputs.isfinite().all(2).all(0)).sum()):
            warnings.warn(
                f"The solution blew up for {lost} of {len(X)} series, whose predictions mean "
                "nothing. Check their lengths, or train with a lower horizon or model='lsde'.",
                RuntimeWarning,
                stacklevel=2,
            )
        return outputs

    def _export(self) -> dict[str, Any]:
        self._check_has_network()
        if isinstance(self.network_, Ensemble):
            network = {"ensemble": self.network_.export()}
        else:
            network = {"weights": dict(self.network_.state_dict())}
        return super()._export() | {"static_channels": self.static_channels_} | network

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        self.static_channels_ = state["static_channels"]
        self.architecture_ = "ensemble" if "ensemble" in state else "paper"
        if self.architecture_ == "ensemble":
            self.network_ = Ensemble.restore(self._encoder, state["ensemble"])
        else:
            self._build()
            self.network_.load_state_dict(state["weights"])
        self._y_metadata, self._y_inner_mtype = {"is_univariate": True}, "numpy1D"
        self._is_fitted = True

    def _strata(self, y: np.ndarray) -> np.ndarray:
        """Groups that the held-out series are drawn from in proportion."""
        raise NotImplementedError

    def _fit_targets(self, y: np.ndarray) -> None:
        raise NotImplementedError

    def _readout_targets(self, y: np.ndarray) -> Tensor:
        """What the ensemble's readout predicts: (series, outputs)."""
        raise NotImplementedError

    def _calibrate_ensemble(self, held_out: Tensor, training: Part, rows: np.ndarray) -> None:
        """`held_out` has the readout's answer for each of `rows`, had that row been left out."""
        raise NotImplementedError

    def _calibrate_network(self, training: Part, validation: Part | None) -> None:
        """The classifier's network needs nothing more."""

    @classmethod
    def get_test_params(cls, parameter_set: str = "default") -> list[dict[str, Any]]:
        """Small settings for sktime's check_estimator."""
        small = {"model": "lnsde", "hidden_channels": 4, "max_epochs": 1, "max_steps": 8}
        small |= {"n_paths": 2}
        return [small, {**small, "model": "gsde", "interpolation": "causal", "intensity": True}]
