"""Classifies whole series."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from scipy import optimize, special
from sktime.classification.base import BaseClassifier
from torch import Tensor

from fastsde.estimators.common import options
from fastsde.estimators.common.panel import Panel
from fastsde.estimators.supervised.base import SupervisedSDE
from fastsde.estimators.supervised.final_state import Part

# What it costs, in log-likelihood, to shift a class's score by 1.
_SHIFT_COST = 10.0


class NeuralSDEClassifier(SupervisedSDE, BaseClassifier):
    """Classifies series that may have gaps, unequal lengths and uneven time stamps.

    Neural SDEs run along each series, and their final states are read out. By default they are
    an ensemble with a linear readout. With architecture="paper", or with a `model` named,
    one SDE is trained with a small network. docs/estimators.md lists the options.

    Examples
    --------
    >>> import numpy as np
    >>> from fastsde.estimators import NeuralSDEClassifier
    >>> X = np.array([[0, 1, np.nan, 3], [3, np.nan, 1, 0]])
    >>> classifier = NeuralSDEClassifier(random_state=0)
    >>> classifier.fit(X, ["up", "down"]).predict(X).tolist()
    ['up', 'down']
    """

    _tags: ClassVar[dict[str, Any]] = {"capability:predict_proba": True}

    # sktime reads the options from this signature, so it repeats the regressor's.
    def __init__(
        self,
        model: str | None = None,
        random_state: Any = None,
        *,
        architecture: str = "auto",
        class_weight: str | Mapping[Any, float] | None = None,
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
        super(SupervisedSDE, self).__init__(locals())

    def _predict_proba(self, X: Panel) -> np.ndarray:
        return self._outputs(X).softmax(-1).mean(0).numpy()

    def _single_class_y_pred(self, X: Any, method: str = "predict") -> np.ndarray:
        # sktime only counts the series, but cannot count a Panel's.
        return super()._single_class_y_pred(np.zeros((len(Panel.read(X)), 1, 1)), method)

    def _strata(self, y: np.ndarray) -> np.ndarray:
        return self._targets(y).numpy()

    def _fit_targets(self, y: np.ndarray) -> None:
        # On a small set, one confident mistake would rule the validation loss and stop training.
        # It fades with more data, so that rare classes keep their probabilities.
        self._smoothing = min(0.1, 10 / len(y))
        self._class_weights = None if self.class_weight is None else self._weights(y)

    def _weights(self, y: np.ndarray) -> Tensor:
        """Each class's weight, such that the mean weight of a series is 1."""
        counts = np.bincount(self._strata(y), minlength=len(self.classes_))
        weights = 1 / counts
        if isinstance(self.class_weight, Mapping):
            labels = self.classes_.tolist()
            # As in scikit-learn, since one fold of a cross-validation may lack a rare class.
            unknown = [label for label in self.class_weight if label not in labels]
            if unknown and any(label not in self.class_weight for label in labels):
                raise ValueError(f"class_weight names {unknown[0]!r}, but y has only {labels}.")
            for weight in self.class_weight.values():
                options.check(
                    {"Each class_weight": weight}, **{"Each class_weight": options.POSITIVE}
                )
            weights = np.array([self.class_weight.get(label, 1) for label in labels], float)
        return torch.from_numpy(weights * len(y) / (weights @ counts))

    def _readout_targets(self, y: np.ndarray) -> Tensor:
        return torch.eye(len(self.classes_), dtype=torch.float64)[self._targets(y)]

    def _calibrate_ensemble(self, held_out: Tensor, training: Part, rows: np.ndarray) -> None:
        """Turns the readout's scores into logits."""
        is_true = self._readout_targets(training[1][rows])
        slope, shifts = _logistic_map(held_out.numpy(), is_true.numpy())
        self.network_.weight *= slope
        self.network_.bias = slope * (self.network_.bias + torch.from_numpy(shifts))
        if self._class_weights is not None:
            # Bayes' rule, for data in which each class is that many times as common.
            self.network_.bias += self._class_weights.log()

    def _targets(self, y: np.ndarray) -> Tensor:
        y = y.reshape(len(y))
        places = pd.Index(self.classes_).get_indexer(y)
        if (places < 0).any():
            raise ValueError(
                f"validation has the label {y[places < 0].tolist()[0]!r}, which y lacks. "
                "Move one such series to the training data."
            )
        return torch.from_numpy(places)

    def _output_count(self) -> int:
        return len(self.classes_)

    def _loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        losses = torch.nn.functional.cross_entropy(
            outputs, targets, reduction="none", label_smoothing=self._smoothing
        )
        if self._class_weights is not None:
            losses = losses * self._class_weights.to(losses)[targets]
        return losses.mean()

    def _export(self) -> dict[str, Any]:
        return {**super()._export(), "classes": self.classes_}

    def _restore(self, state: dict[str, Any]) -> None:
        self.classes_, self.n_classes_ = state["classes"], len(state["classes"])
        self._class_dictionary = {label: place for place, label in enumerate(self.classes_)}
        super()._restore(state)


def _logistic_map(scores: np.ndarray, is_true: np.ndarray) -> tuple[float, np.ndarray]:
    """The slope and shifts with which softmax(slope * (scores + shifts)) fits the labels best."""
    # Platt's targets, which keep the slope finite where no series was mistaken.
    doubt = 2 / (len(scores) + 2)
    targets = (1 - doubt) * is_true + doubt / scores.shape[1]

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        slope, shifts = np.exp(parameters[0]), parameters[1:]
        logits = slope * (scores + shifts)
        logs = special.log_softmax(logits, 1)
        errors = np.exp(logs) - targets
        gradient = np.r_[(errors * logits).sum(), slope * errors.sum(0) + 2 * _SHIFT_COST * shifts]
        return _SHIFT_COST * shifts @ shifts - (targets * logs).sum(), gradient

    start = np.r_[1.0, np.zeros(scores.shape[1])]
    bounds = [(0, 6), *[(None, None)] * scores.shape[1]]
    best = optimize.minimize(loss, start, jac=True, bounds=bounds).x
    return float(np.exp(best[0])), best[1:]
