"""Training a classifier or a regressor as the options say."""

import argparse
from typing import Any

import numpy as np

from fastsde.commands.arguments import PAPER, SDES, TRAINING, given
from fastsde.commands.data import Examples
from fastsde.estimators import NeuralSDEClassifier, NeuralSDERegressor
from fastsde.readers.numbers import number
from fastsde.readers.text import listed, shown


def models(named: list[str] | None, arguments: argparse.Namespace) -> list[str]:
    """An option of the paper's network asks for that network, even at its default value."""
    options = list(given(arguments, PAPER))
    if not named:
        return ["lnsde" if options else "ensemble"]
    if options and not set(named) & set(SDES):
        raise ValueError(
            f"--{options[0].replace('_', '-')} does not apply to the ensemble. Leave it out, or "
            f"choose one of {', '.join(SDES)}."
        )
    return list(dict.fromkeys(named))


def fit(
    examples: Examples, arguments: argparse.Namespace, model: str, seed: int, verbose: bool
) -> Any:
    kind = NeuralSDERegressor if examples.is_regression else NeuralSDEClassifier
    options = given(arguments, TRAINING)
    if "class_weight" in options:
        options["class_weight"] = _class_weight(options["class_weight"], examples)
    if model == "ensemble":
        options = {name: value for name, value in options.items() if name not in PAPER}
    else:
        options |= {"model": model, "architecture": "paper"}
    estimator = kind(random_state=seed, device=arguments.device, verbose=verbose, **options)
    return converged(estimator.fit(*examples))


def converged(estimator: Any) -> Any:
    losses = estimator.history_["train_loss"]
    if len(losses) and not np.isfinite(losses).any():
        raise ValueError("Training diverged. Pass a smaller --learning-rate.")
    return estimator


def _class_weight(words: list[str], examples: Examples) -> str | dict[str, float]:
    if examples.is_regression:
        raise ValueError("--class-weight is for classes, but these labels are quantities.")
    if words == ["balanced"]:
        return "balanced"
    weights, classes = {}, np.unique(examples.y).tolist()
    for word in words:
        label, _, text = word.rpartition("=")
        weight = number(text, ".") if "," not in text else None
        if label not in classes or weight is None or weight <= 0:
            raise ValueError(
                f"--class-weight takes balanced, or LABEL=NUMBER with a number above 0, but not "
                f"{shown(word)}. The labels are {listed(classes)}."
            )
        weights[label] = weight
    return weights
