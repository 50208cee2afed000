"""Training a classifier or a regressor as the options say."""

import argparse
from typing import Any

import numpy as np

from fastsde.commands.arguments import PAPER, SDES, TRAINING, given
from fastsde.commands.data import Examples
from fastsde.estimators import NeuralSDEClassifier, NeuralSDERegressor
from fastsde.readers.numbers import number
from fastsde.readers.wording import listed, shown


def fit(
    examples: Examples, arguments: argparse.Namespace, model: str, seed: int, verbose: bool
) -> Any:
    kind = NeuralSDERegressor if examples.is_regression else NeuralSDEClassifier
    options = given(arguments, TRAINING)
    if "class_weight" in options:
        options["class_weight"] = _class_weight(options["class_weight"], examples)
    if model in SDES:
        options |= {"model": model, "architecture": "paper"}
    elif getattr(arguments, "compare", False) or set(getattr(arguments, "models", ())) & set(SDES):
        # Those options are for the others that are compared.
        options = {name: value for name, value in options.items() if name not in PAPER}
    # The estimators cannot tell an option that is given at its default from one that is left out.
    elif ignored := [name for name in PAPER if name in options]:
        raise ValueError(
            f"--{ignored[0].replace('_', '-')} is an option of the paper's network, which the "
            f"ensemble would ignore. Leave it out, or pass --model{'s' * ('models' in arguments)} "
            f"with one of {', '.join(SDES)}."
        )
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
