"""`fastsde robustness`: the paper's section 4.2, on any data."""

import argparse
from itertools import product
from pathlib import Path

import pandas as pd
from tqdm.auto import tqdm

from fastsde.commands import data, fitting, scores
from fastsde.commands.outputs import check_places, printable, still_free, write_table
from fastsde.commands.plots import draw_robustness


def run(arguments: argparse.Namespace) -> None:
    check_places(arguments, arguments.data, arguments.test)
    examples, own_test = data.read_to_learn(arguments)
    models, rates = list(dict.fromkeys(arguments.models)), sorted(set(arguments.rates))
    seeds = range(arguments.seed, arguments.seed + arguments.repeats)
    metric, rows = scores.metric(examples), []
    total = len(seeds) * len(rates) * len(models)
    with tqdm(desc="Training", total=total, unit="model", disable=arguments.quiet) as progress:
        for seed in seeds:
            training, test = examples, own_test
            if test is None:
                training, test = data.split_off_test(examples, arguments, seed)
            if test is None:
                raise ValueError("Scores need test data: pass a --test-fraction above 0.")
            for rate, model in product(rates, models):
                estimator = fitting.fit(training.thinned(rate, seed), arguments, model, seed, False)
                value = scores.score(estimator, test.thinned(rate, seed + 1))
                rows.append({"model": model, "dropped": rate, "seed": seed, metric: value})
                progress.update()

    runs = pd.DataFrame(rows)
    summary = runs.groupby(["dropped", "model"], sort=False)[metric].agg(["mean", "std"])
    cells = summary["mean"].map(lambda value: scores.figure(value, examples))
    title = f"{printable(Path(arguments.data).name)}: test {metric}"
    if len(seeds) > 1:
        cells += summary["std"].map(lambda value: f" +- {scores.figure(value, examples)}")
        title += f", mean and deviation of {len(seeds)} runs"
    table = cells.unstack("model")[models].rename(index=lambda rate: f"{100 * rate:g}%")
    print(title, table.reset_index().to_string(index=False), sep="\n")
    if arguments.output:
        write_table(runs, arguments.output)
    draw_robustness(summary, metric, title, path := still_free(arguments.plot))
    print(f"Saved the plot as {printable(path)}.")
