"""Predicts a number for each whole series."""

from typing import Any

import numpy as np
import torch
from sktime.regression.base import BaseRegressor
from torch import Tensor

from fastsde.estimators.encoding import moments
from fastsde.estimators.panel import Panel
from fastsde.estimators.supervised import SupervisedSDE


class NeuralSDERegressor(SupervisedSDE, BaseRegressor):
    """Predicts a number from series that may have gaps, unequal lengths and uneven time stamps.

    It is NeuralSDEClassifier with a squared error on the standardised target, and has the same
    options. Predictions are averaged over `n_paths` sample paths.

    Examples
    --------
    >>> import numpy as np
    >>> from fastsde.estimators import NeuralSDERegressor
    >>> X = np.array([[0, 1, np.nan, 3], [3, np.nan, 1, 0]])
    >>> regressor = NeuralSDERegressor(random_state=0, max_epochs=20)
    >>> np.sign(regressor.fit(X, [1.0, -1.0]).predict(X)).tolist()
    [1.0, -1.0]
    """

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

    def _output_count(self) -> int:
        return 1

    def _loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return torch.nn.functional.mse_loss(outputs, targets)

    def _export(self) -> dict[str, Any]:
        return {**super()._export(), "y_mean": self._y_mean, "y_scale": self._y_scale}

    def _restore(self, state: dict[str, Any]) -> None:
        self._y_mean, self._y_scale = state["y_mean"], state["y_scale"]
        super()._restore(state)
