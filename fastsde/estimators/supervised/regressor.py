"""Predicts a number for each whole series."""

import warnings
from typing import Any

import numpy as np
import torch
from sktime.regression.base import BaseRegressor
from torch import Tensor

from fastsde.estimators.common import options
from fastsde.estimators.common.calibration import Calibration
from fastsde.estimators.common.encoding import moments
from fastsde.estimators.common.panel import Panel
from fastsde.estimators.supervised.base import SupervisedSDE
from fastsde.estimators.supervised.final_state import Part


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

    # For a model that was saved or pickled without it.
    _calibration: Calibration | None = None

    def predict_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """Lower and upper bounds (series, 2) that hold about `coverage` of the true values.

        All have one width, which comes from the errors on series that the fit had not seen.
        """
        self._check_has_network()
        options.check({"coverage": coverage}, coverage=options.SHARE)
        if self._calibration is None:
            raise ValueError("This regressor was saved without its errors. Fit it again.")
        if not self._calibration.is_held_out:
            warnings.warn(
                "No data was held out, so the intervals come from training errors and may be too "
                "narrow. Raise validation_fraction, or pass validation= to fit.",
                stacklevel=2,
            )
        sizes = self._calibration.quantiles(0.5 + np.array([-0.5, 0.5]) * coverage, [])
        return self._predict(Panel.read(X))[:, None] + sizes * self._y_scale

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

    def _calibrate_ensemble(self, held_out: Tensor, y: np.ndarray, rows: np.ndarray) -> None:
        self._keep_errors(held_out, y[rows], is_held_out=True)

    def _calibrate_network(self, training: Part, validation: Part | None) -> None:
        X, y = validation or training
        self._keep_errors(self._network_outputs(X).mean(0), y, is_held_out=validation is not None)

    def _keep_errors(self, outputs: Tensor, y: np.ndarray, is_held_out: bool) -> None:
        # A path that blew up has the largest error of all.
        errors = (outputs - self._targets(y)).nan_to_num(1e30, 1e30, 1e30).numpy()
        self._calibration = Calibration.fit(errors, [], len(y), is_held_out)

    def _output_count(self) -> int:
        return 1

    def _loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return torch.nn.functional.mse_loss(outputs, targets)

    def _export(self) -> dict[str, Any]:
        return {
            **super()._export(),
            "y_mean": self._y_mean,
            "y_scale": self._y_scale,
            "calibration": self._calibration and self._calibration._asdict(),
        }

    def _restore(self, state: dict[str, Any]) -> None:
        self._y_mean, self._y_scale = state["y_mean"], state["y_scale"]
        if state.get("calibration"):
            self._calibration = Calibration(**state["calibration"])
        super()._restore(state)
