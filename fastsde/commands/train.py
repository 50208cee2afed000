"""`fastsde train`."""

import argparse
import time
from pathlib import Path

import pandas as pd
from tqdm.auto import tqdm

from fastsde.commands import data, fitting, scores
from fastsde.commands.arguments import LASTING, SDES, given
from fastsde.commands.outputs import check_places, printable, still_free
from fastsde.estimators import save

# In the order of the paper's tables.
_TITLES = {
    "ode": "Neural ODE",
    "cde": "Neural CDE",
    "naive": "Neural SDE",
    "lsde": "Neural LSDE",
    "lnsde": "Neural LNSDE",
    "gsde": "Neural GSDE",
    "ensemble": "ensemble",
}


def run(arguments: argparse.Namespace) -> None:
    check_places(arguments, arguments.data, arguments.test)
    seed, rate, kind = arguments.seed, arguments.drop, arguments.model
    model = "the ensemble" if kind == "ensemble" else kind.upper()
    training, test = data.read_to_learn(arguments)
    if test is None:
        training, test = data.split_off_test(training, arguments, seed)
    if arguments.compare and test is None:
        raise ValueError("--compare needs test data. Pass --test DATA or --test-fraction 0.2.")
    training = training.thinned(rate, seed)
    name = printable(Path(arguments.data).name)
    print(f"{name}: {_describe(training)}.", flush=True)

    start = time.perf_counter()
    estimator = fitting.fit(training, arguments, kind, seed, not arguments.quiet)
    epochs, seconds = len(estimator.history_["train_loss"]), time.perf_counter() - start
    print(f"Trained {model}{f' for {epochs} epochs' * (kind != 'ensemble')} in {seconds:.1f} s.")
    if estimator.static_channels_:
        print(f"Static, with one value for each series: {_names(estimator.static_channels_)}.")
    path = still_free(arguments.output)
    save(estimator, path, metadata={"reading": given(arguments, LASTING)})
    print(f"Saved the model as {printable(path)}.")

    title = f"{name}: {model}" + (f", {rate:.0%} of the values dropped" if rate else "")
    if test is None:
        print("For a test score, pass --test DATA or --test-fraction 0.2.")
    else:
        test = test.thinned(rate, seed + 1)
        score, tables = scores.report(estimator, model, training, test)
        metric, value = scores.metric(test), scores.figure(score, test)
        dropped = f", with {rate:.0%} of the values dropped" if rate else ""
        print(f"Test {metric} on {len(test.y)} series{dropped}: {value}\n\n{tables}\n")
        title += f", test {metric} {value}"
        if arguments.compare:
            print(_comparison(training, test, arguments, (score, seconds)))
    if arguments.plot:
        from fastsde.commands.plots import draw_training

        draw_training(estimator, test or training, title, arguments.plot)
        print(f"Saved sample paths and learning curves as {printable(arguments.plot)}.")


def _comparison(
    training: data.Examples,
    test: data.Examples,
    arguments: argparse.Namespace,
    chosen: tuple[float, float],
) -> str:
    """The paper's models on the same series. `chosen` are the saved model's score and seconds."""
    results = {arguments.model: chosen}
    for model in tqdm(SDES, desc="Comparing", unit="model", disable=arguments.quiet):
        if model not in results:
            start = time.perf_counter()
            estimator = fitting.fit(training, arguments, model, arguments.seed, False)
            seconds = time.perf_counter() - start
            results[model] = scores.score(estimator, test), seconds
    rows = [
        (title, scores.figure(results[model][0], test), f"{results[model][1]:.1f}")
        for model, title in _TITLES.items()
        if model in results
    ]
    columns = ["model", f"test {scores.metric(test)}", "seconds to train"]
    return str(pd.DataFrame(rows, columns=columns).to_string(index=False))


def _describe(examples: data.Examples) -> str:
    lengths = examples.X.groupby(level=0).size()
    span = " to ".join(map(str, sorted({lengths.min(), lengths.max()})))
    task = "numeric targets" if examples.is_regression else f"{len(set(examples.y))} classes"
    return (
        f"{len(lengths)} training series of {span} times, {task}, "
        f"{examples.X.isna().mean(axis=None):.0%} missing. Channels: {_names(list(examples.X))}"
    )


def _names(channels: list[str]) -> str:
    names = [printable(name) for name in channels]
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if names[8:] else "")
