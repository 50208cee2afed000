"""`fastsde predict`."""

import argparse
import sys

import pandas as pd

from fastsde.commands import data, scores
from fastsde.commands.arguments import READING, given
from fastsde.commands.outputs import check_places, natural, write_table
from fastsde.estimators import NeuralSDEClassifier, NeuralSDERegressor, load


def run(arguments: argparse.Namespace) -> None:
    estimator = load(arguments.model, device=arguments.device)
    if not isinstance(estimator, NeuralSDEClassifier | NeuralSDERegressor):
        raise ValueError(
            f"{arguments.model} holds a {type(estimator).__name__}, and this command takes a "
            "classifier or a regressor. Use it from Python: fastsde.estimators.load."
        )
    check_places(arguments, arguments.model, arguments.data)
    is_regression = isinstance(estimator, NeuralSDERegressor)
    if arguments.coverage and not is_regression:
        raise ValueError(f"--coverage is for a regressor, but {arguments.model} is a classifier.")
    remembered, options = estimator.metadata_.get("reading", {}), given(arguments, READING)
    for name in {"na_values", "real_values"} & remembered.keys() & options.keys():
        options[name] = [*remembered[name], *options[name]]
    options = remembered | options | {"regression": is_regression, "require_labels": False}
    examples = data.read_like(arguments.data, arguments.split, estimator._encoder.channels, options)

    table = pd.DataFrame({"series": examples.ids})
    if is_regression:
        table["prediction"] = estimator.predict(examples.X)
        if arguments.coverage:
            table[["lower", "upper"]] = estimator.predict_interval(examples.X, arguments.coverage)
    else:
        chances = estimator.predict_proba(examples.X)
        table["prediction"] = estimator.classes_[chances.argmax(1)]
        names = [f"p({name})" for name in estimator.classes_]
        table = table.join(pd.DataFrame(chances.round(6), columns=names))
    order = sorted(table.index, key=lambda row: natural(str(examples.ids[row])))
    write_table(table.loc[order], arguments.output)

    if examples.y is not None and examples.is_regression == is_regression:
        value = scores.score(estimator, examples, table["prediction"].to_numpy())
        print(
            f"Against the labels of these {len(table)} series, {scores.metric(examples)}: "
            f"{scores.figure(value, examples)}",
            file=sys.stderr,
        )
