"""Training an estimator as the options say, and scoring it."""

import argparse
import warnings
from typing import Any

import numpy as np

from fastsde.commands.arguments import TRAINING, given
from fastsde.commands.data import Examples
from fastsde.estimators import NeuralSDEClassifier, NeuralSDERegressor
from fastsde.readers.labels import label_key
from fastsde.readers.text import listed


def fit(
    examples: Examples, arguments: argparse.Namespace, model: str, seed: int, verbose: bool
) -> Any:
    kind = NeuralSDERegressor if examples.is_regression else NeuralSDEClassifier
    options = given(arguments, TRAINING)
    estimator = kind(model, seed, device=arguments.device, verbose=verbose, **options)
    estimator.fit(*examples)
    if not np.isfinite(estimator.history_["train_loss"]).any():
        raise ValueError("Training diverged. Pass a smaller --learning-rate.")
    return estimator


def metric(examples: Examples) -> str:
    return "RMSE" if examples.is_regression else "accuracy"


def score(estimator: Any, examples: Examples, predictions: np.ndarray | None = None) -> float:
    predictions = estimator.predict(examples.X) if predictions is None else predictions
    if isinstance(estimator, NeuralSDERegressor):
        return float(np.sqrt(np.mean((predictions - examples.y) ** 2)))
    classes = [str(name) for name in estimator.classes_]
    # One file may write a class as 1.0 and another as 1.
    numeric = {label_key(name): name for name in classes if name.lstrip("+-")[:1].isdigit()}
    labels = [str(label) for label in examples.y]
    labels = [each if each in classes else numeric.get(label_key(each), each) for each in labels]
    if unknown := sorted(set(labels) - set(classes)):
        warnings.warn(
            f"The labels {listed(unknown)} count as mistakes: the model knows only "
            f"{listed(classes)}.",
            stacklevel=1,
        )
    return float(np.mean(np.asarray(predictions).astype(str) == labels))


def figure(value: float, examples: Examples) -> str:
    return f"{value:.4g}" if examples.is_regression else f"{value:.3f}"
