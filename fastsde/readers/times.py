"""Time stamps: numbers, dates or durations, never guessed where they can be read two ways."""

import contextlib
import re
from datetime import datetime
from itertools import product

import numpy as np
import pandas as pd
import pyarrow as pa

from fastsde.readers.numbers import NUMERIC_GAPS, is_number, to_numbers
from fastsde.readers.options import Options
from fastsde.readers.quantities import is_duration, to_durations
from fastsde.readers.text import shown

_ORDERS = ["dmY", "mdY", "Ymd", "dmy", "mdy", "ymd", "dbY", "dBY", "dby", "bdY", "BdY"]
_DAYS = [mark.join(f"%{part}" for part in order) for order, mark in product(_ORDERS, "/.- ")]
_DAYS += ["%b %d, %Y", "%B %d, %Y"]
_CLOCKS = ["", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p"]
_OFFSET = r":\d\d(?:\.\d+)? ?(?:Z|[-+]\d\d(?::?\d\d)?)$"


def are_numbers(texts: pd.Series, options: Options) -> bool:
    if options.date_format:
        return False
    spellings = pd.Series(texts.iloc[:10_000].unique()[:1000], dtype=object)
    is_compact = spellings.str.fullmatch(r"(19|20)\d{6}").all()
    if is_compact and _parse(spellings, "%Y%m%d").notna().all():
        return False
    return bool(spellings.map(is_number).mean() >= 0.5)


def is_date(text: str) -> bool:
    return not is_number(text) and any(
        _parse(pd.Series([text]), form).notna().all() for form in _formats(text)
    )


def have_offsets(texts: pd.Series) -> np.ndarray:
    return texts.str.contains(_OFFSET).to_numpy(bool)


def to_times(texts: pd.Series, decimal: str, options: Options) -> pd.Categorical:
    """With sorted categories. Dates with an offset are turned into UTC.

    `texts` has line numbers for its index.
    """
    if texts.iloc[:10_000].is_unique:  # Then a search for repeats would cost more than it saves.
        codes, first = np.arange(len(texts)), texts
    else:
        codes, spellings = pd.factorize(texts)
        # Codes are given out in order, so each one's first row is where their maximum rises.
        rows = np.searchsorted(np.maximum.accumulate(codes), np.arange(len(spellings)))
        first = pd.Series(spellings, texts.index[rows])
    short = first[first.str.len() <= max(map(len, NUMERIC_GAPS))]
    if (gaps := short.str.lower().isin(NUMERIC_GAPS)).any():
        line = gaps.idxmax()
        raise ValueError(f"line {line} has no time. Fill it in, or pass --skip-lines {line}.")
    times = None
    if are_numbers(first, options):
        times = _to_numbers(first, decimal)
    elif not options.date_format:
        is_elapsed = is_duration(first.iloc[0])
        times = to_durations(first, "time column") if is_elapsed else _plain_dates(first)
    times = np.asarray(_to_dates(first, options) if times is None else times)
    # NumPy sorts integers far faster than dates.
    keys = times if times.dtype.kind == "f" else times.view(np.int64)
    levels, ranks = np.unique(keys, return_inverse=True)
    return pd.Categorical.from_codes(ranks[codes], levels.view(times.dtype), validate=False)


def _plain_dates(texts: pd.Series) -> np.ndarray | None:
    """The quick way, which gives None unless all are ISO 8601's usual form."""
    cells = pa.array(texts)
    for kind in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
        with contextlib.suppress(pa.ArrowInvalid):
            cells[:100].cast(kind)
            return cells.cast(kind).to_numpy(zero_copy_only=False)
    return None


def _to_numbers(texts: pd.Series, decimal: str) -> np.ndarray:
    # Nanoseconds since 1970 do not survive a float.
    if all(each.str.fullmatch(r"-?[0-9]{1,19}").all() for each in (texts.iloc[:100], texts)):
        with contextlib.suppress(pa.ArrowInvalid):
            return pa.array(texts).cast(pa.int64()).to_numpy()
    values = to_numbers(texts, decimal, Options(), ", time")
    is_whole = (values % 1 == 0).all() and abs(values).max() < 2**53
    return values.astype(np.int64) if is_whole else values


def _to_dates(texts: pd.Series, options: Options) -> pd.Series:
    formats = [options.date_format] if options.date_format else _formats(texts.iloc[0])
    readings = {form: _parse(texts, form) for form in formats}
    whole = {form: dates for form, dates in readings.items() if dates.notna().all()}
    if not whole:
        best = max(readings.values(), key=lambda dates: dates.count())
        line, text = next(iter(texts[best.isna().to_numpy()].items()))
        raise ValueError(
            f"line {line}: the time {shown(text)} is no number, or no date in the column's format. "
            f"Correct it, or pass --date-format (such as '%d/%m/%Y %H:%M') or --skip-lines {line}."
        )
    (form, dates), *others = whole.items()
    for other_form, other in others:
        if len(differing := texts[(dates != other).to_numpy()]):
            raise ValueError(
                f"the date {shown(differing.iloc[0])} on line {differing.index[0]} is ambiguous. "
                f"Pass --date-format '{form}' or --date-format '{other_form}'."
            )
    local = texts[~have_offsets(texts)]
    if 0 < len(local) < len(texts):
        raise ValueError(
            f"line {local.index[0]}: {shown(local.iloc[0])} has no time zone, but other times "
            "have one. Give all of them an offset, or none."
        )
    return dates


def _formats(example: str) -> list[str]:
    if re.match(r"\d{4}", example) and _parse(pd.Series([example]), "ISO8601").notna().all():
        return ["ISO8601"]
    formats = []
    for day, clock in product(_DAYS, _CLOCKS):
        with contextlib.suppress(ValueError):
            datetime.strptime(example, day + clock)
            formats.append(day + clock)
    return formats or ["ISO8601"]


def _parse(texts: pd.Series, form: str) -> pd.Series:
    # pandas reads "now" and "today" under any format.
    words = np.where(texts.isin(["now", "today"]), None, texts.to_numpy(object))
    dates = pd.to_datetime(words, format=form, errors="coerce", utc=True, cache=False)
    return pd.Series(dates.tz_localize(None), texts.index)
