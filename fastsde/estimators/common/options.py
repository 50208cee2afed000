"""The rules for the estimators' options, which sktime's convention checks at fit."""

import math
from collections.abc import Callable, Collection, Mapping
from numbers import Integral, Real
from typing import Any

import torch

from fastsde.estimators.common.encoding import INTERPOLATIONS
from fastsde.estimators.common.networks import MODELS

Rule = tuple[Callable[[Any], bool], str]


def one_of(choices: Collection[str]) -> Rule:
    return lambda value: isinstance(value, str) and value in choices, f"one of {tuple(choices)}"


def integer(least: int, most: int) -> Rule:
    return (
        lambda value: isinstance(value, Integral) and least <= int(value) <= most,
        f"an integer from {least} to {most:,}",
    )


COUNT = integer(1, 10**9)
POSITIVE: Rule = lambda x: isinstance(x, Real) and 0 < float(x) < math.inf, "a positive number"
SHARE: Rule = lambda x: isinstance(x, Real) and 0 <= float(x) < 1, "at least 0 and less than 1"

RULES: dict[str, Rule] = {
    "architecture": one_of(("auto", "ensemble", "paper")),
    "class_weight": (
        lambda x: x is None or isinstance(x, Mapping) or (isinstance(x, str) and x == "balanced"),
        "None, 'balanced' or a dict from label to weight",
    ),
    "model": (lambda x: x is None or one_of(MODELS)[0](x), f"None or one of {tuple(MODELS)}"),
    "hidden_channels": integer(1, 8192),
    "num_layers": integer(1, 100),
    "model_options": (lambda x: x is None or isinstance(x, Mapping), "a dict or None"),
    "horizon": POSITIVE,
    "max_steps": integer(2, 100_000),
    "interpolation": one_of(INTERPOLATIONS),
    "dropout": SHARE,
    "learning_rate": POSITIVE,
    "last_layer_factor": POSITIVE,
    "batch_size": COUNT,
    "max_epochs": COUNT,
    "patience": (
        lambda x: x in ("auto", None) or COUNT[0](x),
        "'auto', None or a positive integer",
    ),
    "validation_fraction": SHARE,
    "n_paths": integer(1, 100_000),
}


def check(options: Mapping[str, Any], **more_rules: Rule) -> None:
    """Checks those of `options` that have a rule."""
    for name, (holds, rule) in {**RULES, **more_rules}.items():
        if name in options and not holds(options[name]):
            raise ValueError(f"{name} must be {rule}, not {options[name]!r}.")
    if "device" in options:
        try:
            torch.empty(0, device=options["device"])
        except (RuntimeError, AssertionError, TypeError, ImportError) as error:
            raise ValueError(
                f"device={options['device']!r} is not available here. Use device='cpu'."
            ) from error
