"""The options of the commands that read data."""

import argparse
import importlib
import math
from collections.abc import Callable, Container
from importlib.util import find_spec
from pathlib import Path
from typing import Any

SDES = ("lsde", "lnsde", "gsde", "naive", "ode", "cde")
MODELS = ("ensemble", *SDES)
_EXTRA = ("sktime", "sklearn", "pandas", "pyarrow", "tqdm", "matplotlib")
_DATA = "an sktime data set's name, a .ts, .tsf, .tsv or .arff file, or a CSV or Parquet table"

# These very objects stand for a name that the user has not chosen.
DEFAULT_MODEL, DEFAULT_PICTURE = Path("model.npz"), Path("robustness.png")


def _ranged(kind: type, least: float, limit: float, rule: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if least <= (value := kind(text)) < limit:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {rule}")

    return parse


_share = _ranged(float, 0, 1, "a share from 0 to under 1, such as 0.5")
_count = _ranged(int, 1, 10**9, "a positive whole number")
_seed = _ranged(int, 0, 2**31, "a whole number from 0 to 2147483647")
_positive = _ranged(float, math.ulp(0), math.inf, "a positive number")
_coverage = _ranged(float, math.ulp(0), 1, "a share between 0 and 1, such as 0.9")
_LIST: dict[str, Any] = {"nargs": "+", "action": "extend"}

# Each is a parameter of the estimators, whose default holds where the option is not given.
_NETWORK: dict[str, dict[str, Any]] = {
    "hidden_channels": {"type": _count, "metavar": "N", "help": "the width of the state"},
    "num_layers": {"type": _count, "metavar": "N", "help": "the depth of the drift"},
    "learning_rate": {"type": _positive, "metavar": "RATE", "help": "Adam's step size"},
    "batch_size": {"type": _count, "metavar": "N", "help": "series in each update"},
    "max_epochs": {"type": _count, "metavar": "N", "help": "training may stop earlier"},
}
PAPER: dict[str, dict[str, Any]] = {
    **_NETWORK,
    "max_steps": {"type": _count, "metavar": "N", "help": "solver steps for the longest series"},
    "interpolation": {
        "choices": ("hermite", "natural", "linear", "causal"),
        "help": "how gaps are bridged",
    },
}
TRAINING: dict[str, dict[str, Any]] = {
    **PAPER,
    "intensity": {"action": "store_true", "help": "also learn from when values were observed"},
    "class_weight": {**_LIST, "metavar": "WEIGHT", "help": "balanced, or LABEL=NUMBER for each"},
}
WINDOWED: dict[str, dict[str, Any]] = {
    "model": {"choices": SDES, "help": "default: lnsde"},
    "window_length": {"type": _count, "metavar": "N", "help": "the steps that the SDE reads"},
    **_NETWORK,
}
# Each is a keyword of fastsde.readers.read.
READING: dict[str, dict[str, Any]] = {
    "series_column": {"metavar": "NAME", "help": "the column of series ids"},
    "time_column": {"metavar": "NAME", "help": "the column of times"},
    "label_column": {"metavar": "NAME", "help": "the column of labels or targets"},
    "variable_column": {"metavar": "NAME", "help": "with a row for each reading: what was read"},
    "value_column": {"metavar": "NAME", "help": "with a row for each reading: its value"},
    "categories": {**_LIST, "metavar": "NAME", "help": "columns of categories, such as a ward"},
    "channels": {**_LIST, "metavar": "NAME", "help": "the only channels to read"},
    "ignore": {**_LIST, "metavar": "NAME", "help": "columns to leave out"},
    "encoding": {"metavar": "NAME", "help": "such as cp1252 or utf-16 (default: UTF-8)"},
    "separator": {
        "type": lambda text: "\t" if text in ("tab", "\\t") else text,
        "metavar": "CHARACTER",
        "help": "what parts the cells (default: the header's comma, semicolon, tab or bar)",
    },
    "decimal": {"choices": (".", ","), "metavar": "MARK", "help": "the decimal mark: . or ,"},
    "date_format": {"metavar": "FORMAT", "help": "such as '%%d/%%m/%%Y %%H:%%M', or number"},
    "durations": {"choices": ("h:m", "m:s"), "help": "what a duration such as 1:30 counts"},
    "na_values": {**_LIST, "metavar": "TEXT", "help": "further marks for a gap, such as -999"},
    "real_values": {**_LIST, "type": float, "metavar": "NUMBER", "help": "a -999 that is no gap"},
    "skip_lines": {**_LIST, "type": _count, "metavar": "N", "help": "numbers of lines to skip"},
    "spellings": {"choices": ("keep", "merge"), "help": "for labels or ids such as Up and up"},
    "repeated_times": {"choices": ("mean", "first", "last"), "help": "for rows with one time"},
    "changing_labels": {"choices": ("first", "last"), "help": "for a series with several labels"},
}
# What a saved model remembers of those, for `predict`.
LASTING = (
    *(name for name in READING if name.endswith("_column")),
    *("categories", "durations", "na_values", "real_values"),
)


def given(arguments: argparse.Namespace, names: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in names}


def add_commands(commands: Any) -> None:
    for add in (_add_train, _add_predict, _add_forecast, _add_impute, _add_robustness):
        add(commands)


def _add_train(commands: Any) -> None:
    train = _command(commands, "train", "train a classifier or a regressor, and save it")
    _add_data_to_learn(train, test_fraction=0.0)
    _add_output(train, "the model's file (default: %(default)s)", DEFAULT_MODEL)
    train.add_argument(
        "--plot", type=Path, metavar="FILE", help="a picture of sample paths and learning curves"
    )
    train.add_argument("--model", choices=MODELS, default="ensemble", help="default: ensemble")
    train.add_argument(
        "--compare", action="store_true", help="also train and score each of the paper's models"
    )
    train.add_argument(
        "--drop", type=_share, default=0.0, metavar="SHARE", help="hide this share of the values"
    )
    _add_groups(train, training=TRAINING, reading=READING)


def _add_predict(commands: Any) -> None:
    predict = _command(commands, "predict", "write a saved model's predictions as CSV")
    predict.add_argument("model", type=Path, metavar="MODEL", help="a file from `fastsde train`")
    predict.add_argument("data", metavar="DATA", help=_DATA)
    _add_output(predict, "the predictions' file (default: standard output)")
    predict.add_argument(
        "--split", choices=("train", "test"), help="of a named data set (default: test)"
    )
    predict.add_argument(
        "--coverage", type=_coverage, metavar="SHARE", help="add a regressor's intervals"
    )
    _add_groups(predict, reading=READING)


def _add_forecast(commands: Any) -> None:
    forecast = _command(commands, "forecast", "write how each series goes on, with intervals")
    _add_file_to_file(forecast, "the forecasts")
    forecast.add_argument("--steps", type=_count, metavar="N", help="how many steps to forecast")
    forecast.add_argument(
        "--coverage", type=_coverage, default=0.9, metavar="SHARE", help="default: %(default)s"
    )
    forecast.add_argument(
        "--exogenous", **_LIST, default=[], metavar="NAME", help="channels known in advance"
    )
    _add_groups(forecast, training=WINDOWED, reading=READING)


def _add_impute(commands: Any) -> None:
    impute = _command(commands, "impute", "write a table again with its gaps filled")
    _add_file_to_file(impute, "the filled table")
    _add_groups(impute, training=WINDOWED, reading=READING)


def _add_robustness(commands: Any) -> None:
    robustness = _command(commands, "robustness", "train and test with more and more values hidden")
    _add_data_to_learn(robustness, test_fraction=0.15)
    _add_output(robustness, "a CSV file for the score of every run")
    robustness.add_argument(
        "--plot",
        type=Path,
        default=DEFAULT_PICTURE,
        metavar="FILE",
        help="default: %(default)s",
    )
    robustness.add_argument(
        "--models", nargs="+", choices=MODELS, default=["ensemble"], help="default: ensemble"
    )
    robustness.add_argument(
        "--rates",
        nargs="+",
        type=_share,
        default=[0.0, 0.3, 0.5, 0.7],
        metavar="SHARE",
        help="shares of the values to hide (default: 0 0.3 0.5 0.7)",
    )
    robustness.add_argument(
        "--repeats", type=_count, default=3, metavar="N", help="runs for each figure (default: 3)"
    )
    _add_groups(robustness, training=TRAINING, reading=READING)


def _command(commands: Any, name: str, summary: str) -> argparse.ArgumentParser:
    def load() -> Any:
        if not all(map(find_spec, _EXTRA)):
            raise ImportError("This command needs an extra: pip install 'fastsde[estimators]'")
        return importlib.import_module(f"fastsde.commands.{name}").run

    # An abbreviation that works today would break when an option is added.
    command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    command.add_argument("--device", default="cpu", help="such as cuda (default: cpu)")
    command.set_defaults(load=load)
    return command


def _add_output(command: argparse.ArgumentParser, text: str, default: Path | None = None) -> None:
    command.add_argument("-o", "--output", type=Path, default=default, metavar="FILE", help=text)


def _add_data_to_learn(command: argparse.ArgumentParser, test_fraction: float) -> None:
    command.add_argument("data", metavar="DATA", help=_DATA)
    command.add_argument("--regression", action="store_true", help="the labels are quantities")
    test = command.add_mutually_exclusive_group()
    test.add_argument("--test", metavar="DATA", help="test data (default: a named set's own)")
    test.add_argument(
        "--test-fraction",
        type=_share,
        metavar="SHARE",
        help=f"share of the series to test on (default for files: {test_fraction:g})",
    )
    command.set_defaults(usual_test_fraction=test_fraction)
    _add_seed_and_quiet(command)


def _add_file_to_file(command: argparse.ArgumentParser, result: str) -> None:
    command.add_argument("data", metavar="DATA", help=_DATA)
    _add_output(command, f"the file for {result} (default: standard output)")
    command.add_argument("--plot", type=Path, metavar="FILE", help=f"a picture of {result}")
    _add_seed_and_quiet(command)


def _add_seed_and_quiet(command: argparse.ArgumentParser) -> None:
    command.add_argument("--seed", type=_seed, default=0, metavar="N", help="default: 0")
    command.add_argument("--quiet", action="store_true", help="show no progress bar")


def _add_groups(command: argparse.ArgumentParser, **groups: dict[str, dict[str, Any]]) -> None:
    for title, options in groups.items():
        group = command.add_argument_group(title)
        for name, settings in options.items():
            group.add_argument(f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, **settings)
