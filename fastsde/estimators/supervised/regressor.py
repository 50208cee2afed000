"""Predicts a number for each whole series."""

import copy
from typing import Any, ClassVar

import numpy as np
import torch
from sklearn.model_selection import KFold
from sktime.regression.base import BaseRegressor
from torch import Tensor

from fastsde.estimators.common import options
from fastsde.estimators.common.calibration import Calibration, Groupings
from fastsde.estimators.common.encoding import moments
from fastsde.estimators.common.panel import Panel
from fastsde.estimators.supervised.base import SupervisedSDE
from fastsde.estimators.supervised.final_state import Part

_FOLDS = 5


class NeuralSDERegressor(SupervisedSDE, BaseRegressor):
    """Predicts a number from series that may have gaps, unequal lengths and uneven time stamps.

    It is NeuralSDEClassifier with a squared error on the standardised target, and has the same
    options but for `class_weight`.

    Examples
    --------
    >>> import numpy as np
    >>> from fastsde.estimators import NeuralSDERegressor
    >>> X = np.array([[0, 1, np.nan, 3], [3, np.nan, 1, 0]])
    >>> regressor = NeuralSDERegressor(random_state=0)
    >>> np.sign(regressor.fit(X, [1.0, -1.0]).predict(X)).tolist()
    [1.0, -1.0]
    """

    _saved: ClassVar[dict[str, Any]] = SupervisedSDE._saved | {"calibration": Calibration}
    _saved |= dict.fromkeys(("y_mean", "y_scale", "edges"))

    def predict_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """Lower and upper bounds (series, 2) that hold about `coverage` of the true values.

        Widths come from the errors on like series that the fit had not seen.
        """
        self._check_has_network()
        options.check({"coverage": coverage}, coverage=options.SHARE)
        if self._calibration is None:
            raise ValueError("This regressor was saved without its errors. Fit it again.")
        panel, alpha = Panel.read(X), 0.5 + np.array([-0.5, 0.5]) * coverage
        mean = self._predict(panel)
        sizes = self._calibration.quantiles(alpha, self._groupings(panel, mean))
        return mean[:, None] + sizes * self._y_scale

    def _predict(self, X: Panel) -> np.ndarray:
        return self._outputs(X).mean(0)[:, 0].numpy() * self._y_scale + self._y_mean

    def _strata(self, y: np.ndarray) -> np.ndarray:
        return np.zeros(len(y))

    def _fit_targets(self, y: np.ndarray) -> None:
        self._y_mean, self._y_scale = (float(moment[0]) for moment in moments(y[:, None]))

    def _targets(self, y: np.ndarray) -> Tensor:
        y = y.astype(float).reshape(len(y), 1)
        if np.isinf(y).any():
            raise ValueError("y holds infinity. Remove those series from X and y.")
        return torch.from_numpy((y - self._y_mean) / self._y_scale).float()

    def _readout_targets(self, y: np.ndarray) -> Tensor:
        return self._targets(y).double()

    def _calibrate_ensemble(self, held_out: Tensor, training: Part, rows: np.ndarray) -> None:
        predicted = held_out[:, 0].numpy() * self._y_scale + self._y_mean
        self._keep_errors(training[0].take(rows), training[1][rows], predicted)

    def _calibrate_network(self, training: Part, validation: Part | None) -> None:
        X, y = validation or training
        if validation or len(y) == 1:
            self._keep_errors(X, y, self._predict(X))
            return
        # Nothing was held out, so copies are trained without each fold in turn.
        predicted = np.empty(len(y))
        folds = KFold(min(_FOLDS, len(y)), shuffle=True, random_state=self._seed)
        for kept, held in folds.split(y):
            fold = copy.copy(self)
            fold._train_network((X.take(kept), y[kept]), None)
            predicted[held] = fold._predict(X.take(held))
        self._keep_errors(X, y, predicted)

    def _keep_errors(self, X: Panel, y: np.ndarray, predicted: np.ndarray) -> None:
        # A path that blew up has the largest error of all.
        predicted = np.nan_to_num(predicted, nan=1e30, posinf=1e30, neginf=1e30)
        cuts = np.linspace(0, 1, np.clip(len(y) // 20, 2, 10) + 1)[1:-1]
        self._edges = [np.quantile(trait, cuts) for trait in _traits(X, predicted)]
        errors = (predicted - y.astype(float).ravel()) / self._y_scale
        self._calibration = Calibration.fit(errors, self._groupings(X, predicted), len(y), len(y))

    def _groupings(self, X: Panel, predicted: np.ndarray) -> Groupings:
        pairs = zip(self._edges, _traits(X, predicted), strict=False)
        return [(np.searchsorted(edges, trait), len(edges) + 1) for edges, trait in pairs]

    def _output_count(self) -> int:
        return 1

    def _loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return torch.nn.functional.mse_loss(outputs, targets)


def _traits(X: Panel, predicted: np.ndarray) -> list[np.ndarray]:
    """Large and small answers are calibrated apart, and so are long and short series."""
    return [predicted, np.bincount(X.series, np.isfinite(X.values).sum(1))]
