"""Table 4: accuracy on the UCR and UEA archives at four missing rates."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from bench.paper import protocol, runner
from fastsde.readers import read
from fastsde.readers.sources import join

MODELS = ("gru", "naive", *protocol.STABLE)
IN_SKTIME = ("ArrowHead", "BasicMotions", "GunPoint", "JapaneseVowels")
IN_FOLDER = (
    *("ArticularyWordRecognition", "Car", "Coffee", "Epilepsy", "Herring", "Libras", "Lightning2"),
    *("NATOPS", "OliveOil", "RacketSports", "Rock", "SmoothSubspace", "ToeSegmentation1"),
    *("Trace", "Wine"),
)
# The best of 0.003, 0.01 and 0.03, on series that are in no test split.
GRU_LEARNING_RATE = 0.03


def main(arguments: Sequence[str] | None = None) -> None:
    parser = runner.parser(__doc__, data="holds NAME/NAME_TRAIN and _TEST, as .ts, .tsv or .arff")
    parser.add_argument("--sets", nargs="+", default=sorted(IN_SKTIME + IN_FOLDER))
    parser.add_argument("--models", nargs="+", choices=protocol.NAMES, default=MODELS)
    parser.add_argument("--rates", nargs="+", type=float, default=protocol.RATES)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--max-steps", type=int, default=50, help="a cap on the grid")
    parser.add_argument("--max-updates", type=int, default=150, help="a cap on each training")
    args = parser.parse_args(arguments)
    if absent := [name for name in args.sets if not has_set(args.data, name)]:
        parser.error(f"{args.data} lacks {', '.join(absent)}. Add them, or choose with --sets.")

    @functools.lru_cache(maxsize=1)
    def load(name: str) -> Any:
        return read_set(args.data, name)

    @functools.lru_cache(maxsize=1)
    def parts(name: str, rate: float, seed: int) -> list[protocol.Part]:
        return protocol.parts(*load(name), rate, seed)

    def work(
        name: str, rate: float, model: str, seed: int, max_steps: int, max_updates: int
    ) -> runner.Cell:
        training, validation, test = parts(name, rate, seed)
        classifier = protocol.make_classifier(model, seed, max_steps=max_steps)
        if model.endswith("gru"):
            classifier.set_params(learning_rate=GRU_LEARNING_RATE)
        batches = math.ceil(len(training[1]) / classifier.batch_size)
        classifier.set_params(max_epochs=math.ceil(max_updates / batches))
        return protocol.evaluate(classifier, training, validation, test)

    settings = {"max_steps": args.max_steps, "max_updates": args.max_updates}
    cells = [
        {"name": name, "rate": rate, "model": model, "seed": seed, **settings}
        for seed in range(args.seeds)
        for name in args.sets
        for rate in args.rates
        for model in args.models
    ]
    results = runner.run(args.results / "table4", cells, work)
    print("Mean accuracy (the mean of each set's standard deviation), and mean rank\n")
    print(runner.table(averages(results)))
    if 0.5 in args.rates:
        print("\nMean accuracy on each set at 50% missing\n")
        print(runner.table(by_set(results[results.rate == 0.5])))


def averages(results: pd.DataFrame) -> pd.DataFrame:
    each = results.groupby(["model", "rate", "name"], sort=False).accuracy.agg(["mean", "std"])
    each["rank"] = each["mean"].round(9).groupby(["rate", "name"]).rank(ascending=False)
    means = each.fillna({"std": 0}).groupby(["model", "rate"], sort=False).mean()
    text = means.apply(lambda row: "{mean:.3f} ({std:.3f}), {rank:.1f}".format(**row), axis=1)
    table = text.unstack().loc[results.model.unique()].rename_axis(index="Model")
    return table.rename(index=protocol.NAMES, columns="{:.0%} missing".format)


def by_set(results: pd.DataFrame) -> pd.DataFrame:
    table = results.pivot_table("accuracy", "name", "model", sort=False).rename_axis(index="Set")
    return table.rename(columns=protocol.NAMES).map("{:.2f}".format)


def has_set(folder: Path, name: str) -> bool:
    return name in IN_SKTIME or bool(split_files(folder, name))


def read_set(folder: Path, name: str) -> Any:
    """Its training and test series together."""
    files = split_files(folder, name)
    return join(*map(read, files)) if files else read(name)


def split_files(folder: Path, name: str) -> list[Path]:
    """The training file and the test file, if the folder has both."""
    for suffix in (".ts", ".tsv", ".arff"):
        pair = [folder / name / f"{name}_{split}{suffix}" for split in ("TRAIN", "TEST")]
        if all(file.is_file() for file in pair):
            return pair
    return []


if __name__ == "__main__":
    main()
