"""What the classifier and the regressor share: one answer for each whole series."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.model_selection import KFold
from sktime.base import BasePanelMixin
from torch import Tensor

from fastsde.estimators import options
from fastsde.estimators.base import SDEEstimator
from fastsde.estimators.encoding import Encoder, Paths
from fastsde.estimators.networks import FinalStateNetwork, Head, make_sde, widen_path_weights
from fastsde.estimators.panel import Panel
from fastsde.estimators.randomness import SharedBrownian, as_seed, next_seed, seeded_layers
from fastsde.estimators.training import Settings, train

_SERIES_AT_ONCE = 256
_STANDARDISING_SERIES = 64


class SupervisedSDE(SDEEstimator, BasePanelMixin):
    def __init__(
        self,
        model: str = "lnsde",
        random_state: Any = None,
        *,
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
        self.model = model
        self.random_state = random_state
        self.hidden_channels = hidden_channels
        self.num_layers = num_layers
        self.model_options = model_options
        self.method = method
        self.horizon = horizon
        self.max_steps = max_steps
        self.interpolation = interpolation
        self.intensity = intensity
        self.dropout = dropout
        self.learning_rate = learning_rate
        self.last_layer_factor = last_layer_factor
        self.batch_size = batch_size
        self.max_epochs = max_epochs
        self.patience = patience
        self.validation_fraction = validation_fraction
        self.n_paths = n_paths
        self.device = device
        self.verbose = verbose
        super().__init__()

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

    def score(self, X: Any, y: Any, *args: Any, **kwargs: Any) -> float:
        """sktime's: the accuracy of a classifier, and R^2 of a regressor."""
        return super().score(X, self._checked_y(X, y), *args, **kwargs)

    def sample_paths(self, X: Any, n_paths: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Times (steps + 1,), and the latent z at them: (paths, series, steps + 1, hidden).

        Times count from each series' first row, in seconds for dates. z is NaN past a series' end.
        """
        self._check_has_network()
        n_paths = self.n_paths if n_paths is None else n_paths
        options.check({"n_paths": n_paths, "device": self.device})
        coeffs, times, ends = self._encode(Panel.read(X))
        network, coeffs = self.network_.to(self.device), coeffs.to(self.device)
        with torch.no_grad():
            motions = self._brownian_motions(coeffs, n_paths)
            z = torch.stack([network.states(coeffs, times, bm=bm).cpu() for bm in motions])
        z[:, torch.arange(len(times)) > ends[:, None]] = torch.nan
        return np.arange(len(times)) * self._encoder.spacing, z.numpy()

    def _check_has_network(self) -> None:
        """sktime itself deals with these two kinds of y, and does not call `_fit`."""
        self.check_is_fitted()
        if self._is_vectorized:
            raise ValueError("y had several columns, each with its own model. Fit one at a time.")
        if not hasattr(self, "network_"):
            raise ValueError("y had only one class, so no model was trained. Give two or more.")

    def _checked_y(self, X: Any, y: Any) -> Any:
        frames = (pd.DataFrame, pd.Series)
        if isinstance(X, frames) and isinstance(y, frames) and X.index.nlevels == 2:
            ids, named = X.index.unique(0).tolist(), y.index.tolist()
            if ids != named and len(ids) == len(named) and set(ids) == set(named):
                raise ValueError(
                    "y's index has X's series ids in another order. Pass y.loc[X.index.unique(0)] "
                    "to match them by id, or y.to_numpy() to match them by position."
                )
        y = np.asarray(y) if isinstance(y, list | tuple | pd.Index | pd.Categorical) else y
        if np.ndim(y) == 0:
            raise TypeError(f"y must hold a value for each series, not be {y!r}.")
        if np.asarray(pd.isna(y)).any():
            raise ValueError("y has missing values. Remove those series from X and y.")
        return y

    def _check_input(self, X: Any, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        # sktime refuses times that are floats or unsorted, so it checks a stand-in of X's size.
        stand_in = np.zeros((len(Panel.read(X)), 1, 1))
        return super()._check_input(stand_in, y, *args, **kwargs)

    def _convert_X(self, X: Any, X_mtype: str) -> Panel:
        return Panel.read(X)

    def _fit_predict_boilerplate(
        self, X: Any, y: Any, cv: Any, change_state: bool, method: str, **unused: Any
    ) -> np.ndarray:
        """Serves fit_predict. sktime's own cuts folds only from the containers that it knows."""
        if cv is None:
            return getattr((self if change_state else self.clone()).fit(X, y), method)(X)
        if isinstance(cv, int):
            cv = KFold(cv, shuffle=True, random_state=as_seed(self.random_state))
        panel, y = Panel.read(X), np.asarray(self._checked_y(X, y))
        if change_state:
            self.fit(panel, y)
        classes = np.unique(y)
        is_proba = method == "predict_proba"
        pooled = np.zeros((len(y), len(classes))) if is_proba else np.zeros_like(y)
        is_predicted = np.zeros(len(y), bool)
        for fold in cv.split(y, y):
            kept, held = map(np.unique, fold)
            fitted = self.clone().fit(panel.take(kept), y[kept])
            place = np.ix_(held, classes.searchsorted(fitted.classes_)) if is_proba else held
            pooled[place], is_predicted[held] = getattr(fitted, method)(panel.take(held)), True
        if not is_predicted.all():
            pooled[~is_predicted] = -1
        return pooled

    def _fit(self, X: Panel, y: np.ndarray) -> Self:
        # A batch of one has no spread to standardise by.
        options.check(self.get_params(deep=False), batch_size=options.integer(2, 10**9))
        self._seed = as_seed(self.random_state)
        training, validation = self._split(X, y)
        self._encoder = Encoder.fit(
            training[0],
            max_steps=self.max_steps,
            horizon=self.horizon,
            interpolation=self.interpolation,
            intensity=self.intensity,
        ).deaf_to_flat_channels(training[0])
        self._encoder.warn_if_squeezed(training[0])
        self._fit_targets(training[1])
        self._build()
        examples = self._examples(*training)
        self.history_ = train(
            self.network_,
            self.network_.head.last,
            self._batch_loss,
            examples,
            validation and self._examples(*validation),
            Settings(*(getattr(self, name) for name in Settings._fields)),
            self._seed,
            self._standardising(*examples[:2]),
        )
        return self

    def _standardising(self, coeffs: Tensor, ends: Tensor) -> Callable[[], None]:
        """A function that measures z(T) on a fixed sample of the training series."""
        count = max(_STANDARDISING_SERIES, len(ends) // 10)
        rows = torch.from_numpy(np.random.default_rng(self._seed).permutation(len(ends))[:count])
        pieces = [(coeffs[piece], ends[piece]) for piece in rows.split(_SERIES_AT_ONCE)]

        @torch.no_grad()
        def measure() -> None:
            generator = torch.Generator().manual_seed(self._seed)
            z = [self._final_states(*piece, generator) for piece in pieces]
            self.network_.standardiser.measure(torch.cat(z))

        return measure

    def _split(self, X: Panel, y: np.ndarray) -> tuple[Any, Any]:
        if self.__validation is not None:
            held_X, held_y = self.__validation
            held_X, held_y = Panel.read(held_X), np.asarray(self._checked_y(held_X, held_y))
            if len(held_X) != len(held_y):
                raise ValueError(
                    f"validation has {len(held_X)} series but {len(held_y)} values of y."
                )
            return (X, y), (held_X, held_y)
        share = 0 if self.patience is None else self.validation_fraction
        held = hold_out(self._strata(y), share, self._seed)
        if not len(held):
            return (X, y), None
        kept = np.setdiff1d(np.arange(len(y)), held)
        return (X.take(kept), y[kept]), (X.take(held), y[held])

    def _build(self) -> None:
        with seeded_layers(self._seed):
            self.network_ = self._make_network().float().eval()

    def _make_network(self) -> Any:
        sde = make_sde(
            self.model,
            self._encoder.path_channels,
            self.hidden_channels,
            self.num_layers,
            self.model_options,
        )
        widen_path_weights(sde)
        head = Head(self.hidden_channels, self._output_count(), self.dropout)
        return FinalStateNetwork(sde, head, self.method)

    def _encode(self, X: Panel) -> Paths:
        return self._encoder.encode(X)

    def _examples(self, X: Panel, y: np.ndarray) -> list[Tensor]:
        coeffs, _, ends = self._encode(X)
        return [coeffs, ends, self._targets(y)]

    def _final_states(self, coeffs: Tensor, ends: Tensor, generator: torch.Generator) -> Tensor:
        times = torch.arange(coeffs.shape[1] + 1, dtype=coeffs.dtype) * self._encoder.dt
        coeffs, ends = coeffs.to(self.device), ends.to(self.device)
        return self.network_.final_states(coeffs, times, ends, seed=next_seed(generator))

    def _batch_loss(self, batch: Sequence[Tensor], generator: torch.Generator) -> Tensor:
        coeffs, ends, targets = batch
        z = self._final_states(coeffs, ends, generator)
        return self._loss(self.network_(z, generator), targets)

    @torch.no_grad()
    def _outputs(self, X: Panel) -> Tensor:
        """The head's output on each sample path: (paths, series, outputs)."""
        options.check({"n_paths": self.n_paths, "device": self.device})
        self._encoder.places(X)
        network, pieces = self.network_.to(self.device), []
        for start in range(0, len(X), _SERIES_AT_ONCE):
            coeffs, times, ends = self._encode(X.take(np.arange(start, start + _SERIES_AT_ONCE)))
            coeffs, ends = coeffs.to(self.device), ends.to(self.device)
            outputs = [
                network(network.final_states(coeffs, times, ends, bm=bm), torch.Generator())
                for bm in self._brownian_motions(coeffs, self.n_paths)
            ]
            pieces.append(torch.stack(outputs).cpu())
        joined = torch.cat(pieces, 1).double()
        if lost := int((~joined.isfinite().all(2).all(0)).sum()):
            warnings.warn(
                f"The solution blew up for {lost} of {len(X)} series, whose predictions mean "
                "nothing. Check their lengths, or train with a lower horizon or model='lsde'.",
                RuntimeWarning,
                stacklevel=2,
            )
        return joined

    def _brownian_motions(self, coeffs: Tensor, count: int) -> list[SharedBrownian]:
        shape = len(coeffs), len(self.network_.standardiser.mean)
        return [SharedBrownian(shape, coeffs.device, self._seed, path) for path in range(count)]

    def _export(self) -> dict[str, Any]:
        self._check_has_network()
        return {
            "seed": self._seed,
            "encoder": dataclasses.asdict(self._encoder),
            "weights": dict(self.network_.state_dict()),
            "history": self.history_,
        }

    def _restore(self, state: dict[str, Any]) -> None:
        self._seed, self.history_ = state["seed"], state["history"]
        self._encoder = Encoder(**state["encoder"])
        self._build()
        self.network_.load_state_dict(state["weights"])
        self._y_metadata, self._y_inner_mtype = {"is_univariate": True}, "numpy1D"
        self._is_fitted = True

    def _strata(self, y: np.ndarray) -> np.ndarray:
        """Groups that the held-out series are drawn from in proportion."""
        raise NotImplementedError

    def _fit_targets(self, y: np.ndarray) -> None:
        raise NotImplementedError

    def _targets(self, y: np.ndarray) -> Tensor:
        raise NotImplementedError

    def _output_count(self) -> int:
        raise NotImplementedError

    def _loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        raise NotImplementedError

    @classmethod
    def get_test_params(cls, parameter_set: str = "default") -> list[dict[str, Any]]:
        """Small settings for sktime's check_estimator."""
        small = {"hidden_channels": 4, "max_epochs": 1, "max_steps": 8, "n_paths": 2}
        return [small, {**small, "model": "gsde", "interpolation": "causal", "intensity": True}]


def hold_out(strata: np.ndarray, share: float, seed: int) -> np.ndarray:
    """Sorted positions of about `share` of each stratum. Every stratum keeps a member."""
    order = np.random.default_rng(seed).permutation(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    is_spare = np.r_[False, strata[order][1:] == strata[order][:-1]]
    spare = order[is_spare]
    count = min(round(share * len(strata)), len(spare))
    return np.sort(spare[((np.arange(count) + 0.5) * len(spare) / max(count, 1)).astype(int)])
