"""Classifies whole series."""

from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from sktime.classification.base import BaseClassifier
from torch import Tensor

from fastsde.estimators.panel import Panel
from fastsde.estimators.supervised import SupervisedSDE


class NeuralSDEClassifier(SupervisedSDE, BaseClassifier):
    """Classifies series that may have gaps, unequal lengths and uneven time stamps.

    A neural SDE runs along each series, and a small network reads its final state. Probabilities
    are averaged over `n_paths` sample paths. docs/estimators.md lists the options.

    Examples
    --------
    >>> import numpy as np
    >>> from fastsde.estimators import NeuralSDEClassifier
    >>> X = np.array([[0, 1, np.nan, 3], [3, np.nan, 1, 0]])
    >>> classifier = NeuralSDEClassifier(random_state=0, max_epochs=20)
    >>> classifier.fit(X, ["up", "down"]).predict(X).tolist()
    ['up', 'down']
    """

    _tags: ClassVar[dict[str, Any]] = {"capability:predict_proba": True}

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
        return torch.nn.functional.cross_entropy(outputs, targets, label_smoothing=self._smoothing)

    def _export(self) -> dict[str, Any]:
        return {**super()._export(), "classes": self.classes_}

    def _restore(self, state: dict[str, Any]) -> None:
        self.classes_, self.n_classes_ = state["classes"], len(state["classes"])
        self._class_dictionary = {label: place for place, label in enumerate(self.classes_)}
        super()._restore(state)
