"""Table 2: AUROC on the PhysioNet 2019 sepsis records, with and without observation intensity."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from bench.paper import protocol, runner
from fastsde.estimators import NeuralSDEClassifier
from fastsde.estimators.common.panel import Panel

HOURS = 72
NAMES = protocol.NAMES | {"ensemble": "The default ensemble"}
CLOCK, LABEL = "ICULOS", "SepsisLabel"


def read_records(files: Sequence[Path]) -> tuple[pd.DataFrame, np.ndarray]:
    """Each stay's first three days, and whether sepsis is marked in them (Kidger et al., 2020).

    Age and the other fixed facts are constant channels. Stays under three hours are left out.
    """
    stays = []
    for file in files:
        record = pd.read_csv(file, sep="|")
        if not {CLOCK, LABEL} <= set(record.columns):
            raise ValueError(f"{file} is no record of the challenge: it lacks {CLOCK} or {LABEL}.")
        record = record[record[CLOCK] <= HOURS].set_index(CLOCK)
        if len(record) and record.index.max() >= 3:
            stays.append(record.reindex(range(1, record.index.max() + 1)))
    X = pd.concat(stays, keys=range(len(stays)))
    return X.drop(columns=LABEL), X[LABEL].groupby(level=0).max().to_numpy(int)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = runner.parser(__doc__, data="holds the challenge's .psv records, at any depth")
    parser.add_argument("--models", nargs="+", choices=NAMES, default=[*NAMES])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--max-epochs", type=int, default=200)
    args = parser.parse_args(arguments)
    if not (files := sorted(args.data.rglob("*.psv"))):
        parser.error(f"{args.data} holds no .psv records.")

    @functools.cache
    def load() -> tuple[Panel, np.ndarray]:
        X, y = read_records(files)
        return Panel.read(X), y

    def work(data: Any, model: str, seed: int, **settings: Any) -> runner.Cell:
        panel, y = load()
        training, validation, test = protocol.parts_of(panel, y, seed)
        if model == "ensemble":
            classifier = NeuralSDEClassifier(random_state=seed, intensity=settings["intensity"])
        else:
            classifier = protocol.make_classifier(model, seed, **settings)
        classifier.fit(*training, validation=validation)
        return {
            "auroc": float(roc_auc_score(test[1], classifier.predict_proba(test[0])[:, 1])),
            "length_auroc": float(roc_auc_score(test[1], np.bincount(test[0].series))),
            "epochs": len(classifier.history_["train_loss"]),
            "stays": len(y),
            "septic": int(y.sum()),
        }

    settings = {"max_steps": HOURS, "batch_size": args.batch_size, "max_epochs": args.max_epochs}
    settings["data"] = [str(args.data.resolve()), len(files)]
    cells = [
        {"model": model, "intensity": intensity, "seed": seed, **settings}
        for seed in range(args.seeds)
        for model in args.models
        for intensity in (True, False)
    ]
    results = runner.run(args.results / "sepsis", cells, work)
    table = results.groupby(["model", "intensity"]).auroc.agg(runner.spread).unstack()
    table = table.reindex(index=args.models, columns=[True, False]).rename(index=NAMES)
    table = table.set_axis(["With intensity", "Without"], axis=1).rename_axis("Model")
    print(f"Test AUROC, with {results.stays[0]:,} stays in all, {results.septic[0]:,} septic\n")
    print(runner.table(table))
    by_shortness = 1 - results.groupby("seed").length_auroc.first()
    print(f"\nThe shortness of the record alone: {runner.spread(by_shortness)}")


if __name__ == "__main__":
    main()
