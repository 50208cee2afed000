"""Reading, matching and splitting the data that a command names."""

import argparse
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

from fastsde.commands.arguments import READING, given
from fastsde.estimators import drop
from fastsde.readers import read
from fastsde.readers.channels import levels_of
from fastsde.readers.numbers import is_number, number
from fastsde.readers.options import Options
from fastsde.readers.panel import Contents, channel_names
from fastsde.readers.sources import is_file, read_contents
from fastsde.readers.wording import folded, listed


class Examples(NamedTuple):
    X: pd.DataFrame
    y: Any

    @property
    def ids(self) -> pd.Index:
        return self.X.index.unique(0)

    @property
    def is_regression(self) -> bool:
        return bool(self.y.dtype.kind == "f")

    def take(self, positions: np.ndarray) -> "Examples":
        """The series at these positions, which must increase."""
        return Examples(self.X[self.X.index.isin(self.ids[positions], level=0)], self.y[positions])

    def thinned(self, rate: float, seed: int) -> "Examples":
        return Examples(drop(self.X, rate, seed), self.y) if rate else self


def read_to_learn(arguments: argparse.Namespace) -> tuple[Examples, Examples | None]:
    """The training data, and the test data if that is not to be held out of it."""
    options = {**given(arguments, READING), "regression": arguments.regression}
    is_split = not is_file(arguments.data) and arguments.test_fraction is None
    examples = Examples(*read(arguments.data, split="train" if is_split else None, **options))
    _check_learnable(examples, arguments.data)
    source = arguments.test or (arguments.data if is_split else None)
    if source is None:
        return examples, None
    options["regression"] = examples.is_regression
    test = read_like(source, None, list(examples.X.columns), options)
    kinds = {each.X.index.dtypes.iloc[1].kind for each in (examples, test)}
    if len(kinds) > 1 and kinds & set("Mm"):
        what = "dates" if "M" in kinds else "durations"
        raise ValueError(f"Only one of {arguments.data} and {source} has {what} for times.")
    if test.is_regression != examples.is_regression:
        raise ValueError(f"{source} has numeric targets, but {arguments.data} has classes.")
    return examples, test


def read_unlabelled(arguments: argparse.Namespace) -> Contents:
    options = Options(**given(arguments, READING), unlabelled=True)
    contents = read_contents(arguments.data, None, options)
    if contents.X.isna().all(axis=None):
        raise ValueError(f"{arguments.data}: every value is missing, so there is nothing to learn.")
    if contents.cells is None:
        return contents._replace(roles={"series": "series", "time": "time"})
    return contents


def read_like(
    source: str, split: str | None, channels: Sequence[Any] | None, options: dict[str, Any]
) -> Examples:
    """With a model's channels, found by name. Other `--channels` stand for the rest, in order."""
    split = split or (None if is_file(source) else "test")
    if channels is None:
        return Examples(*read(source, split=split, **options))
    names, chosen = [str(name) for name in channels], options.get("channels")
    # Numbered channels say nothing of what they measure, so one too many is a wrong file.
    if not chosen and names != channel_names(len(names)):
        options = {**options, "channels": names}
    elif chosen:
        # A column of categories stands for the model's levels, whichever of them it has.
        levels = {folded(name): levels_of(name, names) for name in options.get("categories", ())}
        wanted = [each for name in chosen for each in levels.get(folded(name)) or [name]]
        options = {**options, "channels": wanted}
    X, y = read(source, split=split, **options)
    columns = {folded(name): name for name in X.columns}
    found = {name: name if name in X else columns.get(folded(name)) for name in names}
    spare = [name for name in X.columns if name not in found.values()]
    if len(X.columns) != len(names) or (spare and not chosen):
        raise ValueError(
            f"{source} has the channels {listed(X.columns)}, but the model's are {listed(names)}. "
            "Pass --channels with a column for each of the model's, in its order."
        )
    X = X[[found[name] or spare.pop(0) for name in names]]
    return Examples(X.set_axis(list(channels), axis=1), y)


def split_off_test(
    examples: Examples, arguments: argparse.Namespace, seed: int
) -> tuple[Examples, Examples | None]:
    share = arguments.test_fraction
    share = arguments.usual_test_fraction if share is None else share
    if not share:
        return examples, None
    count = len(examples.y)
    strata = np.zeros(count, int) if examples.is_regression else pd.factorize(examples.y)[0]
    # A class's only series is needed for training.
    spare, size = np.flatnonzero(np.bincount(strata)[strata] > 1), round(share * count)
    if not 0 < size < len(spare):
        raise ValueError(
            f"{count} series are too few to hold {share:.0%} out for testing. "
            "Pass --test DATA, or another --test-fraction."
        )
    has_room = len(set(strata[spare])) <= min(size, len(spare) - size)
    options = {"test_size": size, "stratify": strata[spare] if has_room else None}
    held = np.sort(train_test_split(spare, random_state=seed % 2**32, **options)[1])
    return examples.take(np.setdiff1d(np.arange(count), held)), examples.take(held)


def _check_learnable(examples: Examples, source: str) -> None:
    values = np.unique(examples.y)
    if len(values) < 2:
        raise ValueError(
            f"{source}: every series has the label {listed(values)}, so there is nothing to learn."
        )
    if examples.X.isna().all(axis=None):
        raise ValueError(f"{source}: every value is missing, so there is nothing to learn from.")
    if examples.is_regression or len(values) <= max(2, len(examples.y) / 2):
        return
    if all(map(is_number, values)):
        fact = (
            f"{source}: its {len(examples.y)} series have {len(values)} different numeric labels."
        )
        if any((number(text, ".") or number(text, ",") or 0) % 1 for text in values):
            raise ValueError(f"{fact} Pass --regression, or give the classes names.")
        warnings.warn(f"{fact} Pass --regression if they are quantities.", stacklevel=1)
