"""A column of measurements as floats: numbers, True and False, or durations in seconds."""

import re
import warnings

import numpy as np
import pandas as pd

from fastsde.readers.numbers import is_gap, is_number, plain_numbers, to_numbers
from fastsde.readers.options import Options
from fastsde.readers.text import TEXT, as_text, shown

# Spreadsheets write them in their own language.
_TRUTHS = ["false true", "no yes", "f t", "n y", "falsch wahr", "faux vrai", "falso verdadero"]
_UNITS = {
    "D": "days?|d",
    "h": "hours?|hrs?|h",
    "min": "minutes?|mins?",  # "m" could be metres or months
    "s": "seconds?|secs?|s",
    "ms": "milliseconds?|ms",
}
_AMOUNT = r"\d{1,9}(\.\d+)?"
_SHORT_CLOCK = r"-?\d{1,6}:[0-5]\d"
# pandas makes a duration of almost anything: 15 hours of "1,5 h", for one.
_DURATION = (
    rf"(-?\d+ days?,? )?[-+]?\d{{1,6}}:[0-5]\d:[0-5]\d(\.\d+)?|{_SHORT_CLOCK}"
    rf"|-?({_AMOUNT} ?({'|'.join(_UNITS.values())}) ?)+"
    r"|-?P(\d+D|(\d+D)?T(\d+H|(\d+H)?\d+M|(\d+H)?(\d+M)?\d+(\.\d+)?S))"
)


def to_quantities(cells: pd.Series, decimal: str, options: Options, what: str) -> np.ndarray:
    """`cells` has line numbers for its index, and `what` names it in a message."""
    if (values := plain_numbers(cells, decimal, options)) is not None:
        return values
    cells = as_text(cells)
    spellings = cells.drop_duplicates()
    texts = spellings[[not is_gap(text, options) for text in spellings.to_numpy(object)]]
    found = _truths(texts)
    if found is None and (durations := to_durations(texts, what)) is not None:
        found = durations.total_seconds()
    if found is None:
        return to_numbers(cells, decimal, options, f", {what}")
    return np.append(found, np.nan)[pd.Index(texts).get_indexer(pd.Index(cells))]


def is_text(cells: pd.Series, options: Options) -> bool:
    """Whether it has words, and nothing that could be a measurement."""
    if cells.dtype != TEXT or any(map(is_number, cells.iloc[:100])):
        return False
    texts = [text for text in cells.unique().to_numpy(object) if not is_gap(text, options)]
    if not texts or any(is_number(text) or is_duration(text) for text in texts):
        return False
    return _truths(pd.Series(texts, dtype=TEXT)) is None


def is_duration(text: str) -> bool:
    return bool(re.fullmatch(_DURATION, text))


def to_durations(texts: pd.Series, what: str) -> pd.TimedeltaIndex | None:
    """None unless most are durations. `texts` has line numbers for its index."""
    fits = texts.str.fullmatch(f"({_DURATION})").to_numpy(bool)
    if 2 * fits.sum() <= len(fits):
        return None
    is_short = texts.str.fullmatch(_SHORT_CLOCK).to_numpy(bool)
    if is_short.any():
        line, text = next(iter(texts[is_short].items()))
        if (fits & ~is_short).any():
            raise ValueError(
                f"line {line}, {what}: {shown(text)} could be hours or minutes. Write all of its "
                "durations as hours:minutes:seconds."
            )
        warnings.warn(f"In the {what}, {shown(text)} is read as hours and minutes.", stacklevel=1)
    spelt = texts + ":00" if is_short.any() else texts
    for unit, words in _UNITS.items():
        spelt = spelt.str.replace(rf"(\d) ?(?:{words})(\d|\b)", rf"\1{unit}\2", regex=True)
    # pandas takes the minus of "-1 days +23:00:00" to be the days' alone only in that spelling.
    spelt = spelt.where(~texts.str.contains(":") | is_short, texts)
    durations = pd.to_timedelta(np.where(fits, spelt.to_numpy(object), None), errors="coerce")
    if durations.hasnans:
        line, text = next(iter(texts[durations.isna()].items()))
        raise ValueError(
            f"line {line}, {what}: {shown(text)} is no duration, as the others are. Correct it, "
            f"or pass --skip-lines {line}."
        )
    return durations


def _truths(texts: pd.Series) -> np.ndarray | None:
    if len(texts) > 20:
        return None
    words = [text.casefold() for text in texts]
    for no, yes in map(str.split, _TRUTHS):
        meanings = {no: 0.0, yes: 1.0, "0": 0.0, "1": 1.0, "0.0": 0.0, "1.0": 1.0}
        if set(words) <= meanings.keys() and {no, yes} & set(words):
            return np.array([meanings[word] for word in words])
    return None
