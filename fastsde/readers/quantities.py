"""A column of measurements as floats: numbers, True and False, or durations in seconds."""

import re

import numpy as np
import pandas as pd

from fastsde.readers.cells import TEXT, as_text, distinct, refuse_first
from fastsde.readers.numbers import is_gap, is_number, plain_numbers, to_numbers
from fastsde.readers.options import Options
from fastsde.readers.wording import shown

# Spreadsheets write them in their own language.
_TRUTHS = ["false true", "no yes", "f t", "n y", "falsch wahr", "faux vrai", "falso verdadero"]
_UNIT = "days?|d|hours?|hrs?|h|minutes?|mins?|seconds?|secs?|s|milliseconds?|ms"  # m may be metres
_SHORT_CLOCK = r"-?\d{1,6}:[0-5]\d"
# pandas makes a duration of almost anything: 15 hours of "1,5 h", for one.
_DURATION = (
    rf"(-?\d+ days?,? )?[-+]?\d{{1,6}}:[0-5]\d:[0-5]\d(\.\d+)?|{_SHORT_CLOCK}"
    rf"|-?(\d{{1,9}}(\.\d+)? ?({_UNIT}) ?)+"
    r"|-?P(\d+D|(\d+D)?T(\d+H|(\d+H)?\d+M|(\d+H)?(\d+M)?\d+(\.\d+)?S))"
)


def to_quantities(cells: pd.Series, decimal: str, options: Options, what: str) -> np.ndarray:
    """`what` names them in a message."""
    if cells.dtype.kind == "m":
        return pd.to_timedelta(cells.astype("m8[ns]").array).total_seconds().to_numpy()
    if (values := plain_numbers(cells, decimal, options.na_values)) is not None:
        return values
    texts = _spellings(cells, options)
    found = _truths(texts)
    if found is None and (durations := to_durations(texts, what, options)) is not None:
        found = durations.total_seconds()
    if found is None:
        return to_numbers(cells, decimal, options, f", {what}")
    return np.append(found, np.nan)[pd.Index(texts).get_indexer(pd.Index(as_text(cells)))]


def is_text(cells: pd.Series, options: Options) -> bool:
    """Whether it has words or dates, and nothing that could be a measurement."""
    if cells.dtype != TEXT or any(map(is_number, cells.iloc[:100])):
        return cells.dtype.kind == "M"
    texts = _spellings(cells, options)
    are_words = len(texts) and not any(is_number(text) or is_duration(text) for text in texts)
    return bool(are_words) and _truths(texts) is None


def _spellings(cells: pd.Series, options: Options) -> pd.Series:
    texts = as_text(distinct(cells)[1])
    return texts[[not is_gap(text, options) for text in texts.to_numpy(object)]]


def is_duration(text: str) -> bool:
    return bool(re.fullmatch(_DURATION, text))


def to_durations(texts: pd.Series, what: str, options: Options) -> pd.TimedeltaIndex | None:
    """None unless most are durations."""
    fits = texts.str.fullmatch(f"({_DURATION})").to_numpy(bool)
    if 2 * fits.sum() <= len(fits):
        return None
    is_short = texts.str.fullmatch(_SHORT_CLOCK).to_numpy(bool)
    if is_short.any() and not options.durations:
        line, text = next(iter(texts[is_short].items()))
        raise ValueError(
            f"line {line}, {what}: {shown(text)} could count hours or minutes. Pass --durations "
            "h:m for hours and minutes, or --durations m:s for minutes and seconds."
        )
    spelt = texts.str.replace("(hr|min|sec)s", r"\1", regex=True)
    spelt = spelt.str.replace(r"(\d) ?d(\d|\b)", r"\1D\2", regex=True)
    short = texts.str.replace(":", "min") + "s" if options.durations == "m:s" else texts + ":00"
    spelt = np.where(fits, spelt.where(~is_short, short).to_numpy(object), None)
    durations = pd.to_timedelta(spelt, errors="coerce")
    refuse_first(durations.isna(), texts, f"has no duration in the {what}, as the others have")
    return durations


def _truths(texts: pd.Series) -> np.ndarray | None:
    words = [text.casefold() for text in texts.iloc[:100]]
    for no, yes in map(str.split, _TRUTHS):
        meanings = {no: 0.0, yes: 1.0, "0": 0.0, "1": 1.0, "0.0": 0.0, "1.0": 1.0}
        if set(words) <= meanings.keys() and {no, yes} & set(words):
            return np.array([meanings[word] for word in words])
    return None
