"""The paper's studies on BasicMotions, which comes with sktime."""

import argparse
import functools
import itertools
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bench.paper import protocol, runner
from fastsde.files import replacing
from fastsde.models.naive import DIFFUSIONS
from fastsde.readers import read

MODELS = ("naive", *protocol.STABLE)
POINTS, EPOCHS = 100, 100


def headline(args: argparse.Namespace) -> str:
    """Accuracy at 50% missing with the default settings, and the time of 100 epochs."""
    cells = [{"model": model} for model in protocol.STABLE]
    results = _scores(args, cells, epochs=None)
    table = _summary(results, "model")[["Accuracy"]]
    if not args.untimed:
        table["Seconds for 100 epochs"] = _seconds(args, cells)
    return f"{runner.table(table)}\n\nMean accuracy: {results.accuracy.mean():.3f}"


def table5(args: argparse.Namespace) -> str:
    """With and without the control path, and with a network or an affine map for sigma."""
    cells = [
        {"model": model, "model_options": {"control": control, "affine_sigma": affine}}
        for model, control, affine in itertools.product(MODELS, (True, False), (False, True))
    ]
    results = _scores(args, cells)
    results["path"] = ["yes" if each["control"] else "no" for each in results.model_options]
    results["diffusion"] = [
        "affine" if each["affine_sigma"] else "network" for each in results.model_options
    ]
    return runner.table(_summary(results, "model", "path", "diffusion"))


def table7(args: argparse.Namespace) -> str:
    """The solve stops after 10, 50, 90 or all 100 points."""
    cells = [
        {"model": model, "depth": depth, "rate": rate}
        for model, depth, rate in itertools.product(MODELS, (10, 50, 90, POINTS), protocol.RATES)
    ]
    accuracy = _summary(_scores(args, cells), "model", "depth", "rate").Accuracy
    table = accuracy.unstack().loc[accuracy.index.droplevel("Rate").unique()]
    return runner.table(table.rename(columns="{:.0%} missing".format))


def table8(args: argparse.Namespace) -> str:
    """Three solvers."""
    cells = [
        {"model": model, "method": method}
        for model, method in itertools.product(MODELS, ("euler", "milstein", "srk"))
    ]
    table = _summary(_scores(args, cells), "model", "method")[["Accuracy"]]
    if not args.untimed:
        table["Seconds for 100 epochs"] = _seconds(args, cells)
    return runner.table(table)


def figure1(args: argparse.Namespace) -> str:
    """The naive SDE's test loss during training, with six diffusions."""
    epochs = args.max_epochs or EPOCHS
    cells = [
        {"diffusion": diffusion, "control": control, "seed": seed, "epochs": epochs}
        for seed, control, diffusion in itertools.product(
            range(args.seeds), (False, True), DIFFUSIONS
        )
    ]
    results = runner.run(args.results / "figure1", cells, _test_losses)
    figure = Figure(figsize=(10, 4), layout="constrained")
    rows: dict[str, dict[str, str]] = {diffusion: {} for diffusion in DIFFUSIONS}
    for axes, control in zip(figure.subplots(1, 2, sharey=True), (False, True), strict=True):
        title = "With the path" if control else "No path"
        for diffusion, runs in results[results.control == control].groupby("diffusion", sort=False):
            curves = np.array(runs.losses.tolist())
            # A path that has blown up gives NaN, which counts as the worst loss.
            median = np.median(np.where(np.isnan(curves), np.inf, curves), 0)
            axes.plot(np.arange(epochs) + 1, median, label=diffusion)
            rows[diffusion][f"{title}: lowest"] = f"{median.min():.2f}"
            rows[diffusion][f"{title}: last"] = f"{median[-1]:.2f}"
        axes.set(title=title, xlabel="Epoch")
    figure.supylabel(f"Test loss, median of {args.seeds} seeds")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", title="Diffusion")
    with replacing(picture := args.results / "figure1.png") as file:
        figure.savefig(file, format="png")
    return f"{runner.table(pd.DataFrame(rows).T.rename_axis('Diffusion'))}\n\nDrew {picture}."


STUDIES = {study.__name__: study for study in (headline, table5, table7, table8, figure1)}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = runner.parser(__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--max-epochs", type=int, help="for a quick trial")
    parser.add_argument("--untimed", action="store_true", help="for a machine that is busy")
    args = parser.parse_args(arguments)
    print(STUDIES[args.study](args))


def _scores(
    args: argparse.Namespace, cells: list[runner.Cell], epochs: int | None = EPOCHS
) -> pd.DataFrame:
    shared = {"rate": 0.5, "depth": POINTS}
    if max_epochs := args.max_epochs or epochs:
        shared["max_epochs"] = max_epochs
    seeded = [{**shared, **cell, "seed": seed} for seed in range(args.seeds) for cell in cells]
    return runner.run(args.results / "basic_motions", seeded, _score)


def _score(model: str, seed: int, rate: float, depth: int, **settings: Any) -> runner.Cell:
    classifier = protocol.make_classifier(model, seed, **settings)
    # The steps keep their size, so fewer of them end at an earlier time T.
    classifier.set_params(horizon=classifier.horizon * depth / POINTS)
    return protocol.evaluate(classifier, *_parts(rate, seed, depth))


def _seconds(args: argparse.Namespace, cells: list[runner.Cell]) -> list[str]:
    timed = [{**cell, "epochs": args.max_epochs or EPOCHS} for cell in cells]
    seconds = runner.run(args.results / "basic_motions_seconds", timed, _time).seconds
    return [f"{value:.1f}" for value in seconds]


def _time(model: str, epochs: int, **settings: Any) -> runner.Cell:
    """All of `fit`, with a validation after every epoch and no early stop."""
    training, validation, _ = _parts(0.5, 0)
    # The first fit of a process also imports parts of torch.
    for count in (1, epochs):
        classifier = protocol.make_classifier(
            model, 0, max_epochs=count, patience=count, **settings
        )
        start = time.perf_counter()
        classifier.fit(*training, validation=validation)
    return {"seconds": time.perf_counter() - start}


def _test_losses(seed: int, epochs: int, **options: Any) -> runner.Cell:
    training, _, test = _parts(0.5, seed)
    # With no patience, the loss that is watched chooses nothing.
    classifier = protocol.make_classifier(
        "naive", seed, model_options=options, max_epochs=epochs, patience=None
    )
    return {"losses": classifier.fit(*training, validation=test).history_["validation_loss"]}


def _summary(results: pd.DataFrame, *keys: str) -> pd.DataFrame:
    groups = results.replace({"model": protocol.NAMES}).groupby(list(keys), sort=False)
    return (
        groups[["accuracy", "loss"]]
        .agg(runner.spread)
        .rename(columns=str.title)
        .rename_axis(index=[key.title() for key in keys])
    )


@functools.cache
def _parts(rate: float, seed: int, depth: int = POINTS) -> list[protocol.Part]:
    X, y = _data()
    return protocol.parts(X.groupby(level=0).head(depth), y, rate, seed)


@functools.cache
def _data() -> Any:
    return read("BasicMotions")


if __name__ == "__main__":
    main()
