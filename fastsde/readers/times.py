"""Time stamps: whole numbers, fractions or dates, never guessed where they can be read two ways."""

import contextlib
import re
from datetime import datetime
from itertools import product

import numpy as np
import pandas as pd

from fastsde.readers.numbers import NUMERIC_GAPS, is_number, to_numbers
from fastsde.readers.options import Options
from fastsde.readers.text import shown

_ORDERS = ["dmY", "mdY", "Ymd", "dmy", "mdy", "ymd", "dbY", "dBY", "dby", "bdY", "BdY"]
_DAYS = [mark.join(f"%{part}" for part in order) for order, mark in product(_ORDERS, "/.- ")]
_DAYS += ["%b %d, %Y", "%B %d, %Y"]
_CLOCKS = ["", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p"]
_OFFSET = re.compile(r":\d\d(\.\d+)? ?(Z|[-+]\d\d(:?\d\d)?)$")


def are_numbers(texts: pd.Series, options: Options) -> bool:
    if options.date_format:
        return False
    spellings = pd.Series(texts.unique()[:1000], dtype=object)
    is_compact = spellings.str.fullmatch(r"(19|20)\d{6}").all()
    if is_compact and _parse(spellings, "%Y%m%d").notna().all():
        return False
    return bool(spellings.map(is_number).mean() >= 0.5)


def to_times(texts: pd.Series, decimal: str, options: Options) -> pd.Index:
    """`texts` has line numbers for its index. Dates with an offset are turned into UTC."""
    codes, _ = pd.factorize(texts)
    first = texts.drop_duplicates()
    for line, text in first.items():
        if text.casefold() in NUMERIC_GAPS:
            raise ValueError(f"line {line} has no time. Fill it in, or pass --skip-lines {line}.")
    if not are_numbers(first, options):
        return pd.DatetimeIndex(_to_dates(first, options))[codes]
    # Nanoseconds since 1970 do not survive a float.
    if first.str.fullmatch(r"-?[0-9]{1,19}").all():
        with contextlib.suppress(OverflowError):
            return pd.Index(np.array([int(text) for text in first], np.int64))[codes]
    values = to_numbers(first, first.index, decimal, Options(), ", time")
    is_whole = (values % 1 == 0).all() and abs(values).max() < 2**53
    return pd.Index(values.astype(np.int64) if is_whole else values)[codes]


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
    local = texts[[not _OFFSET.search(text) for text in texts]]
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
    texts = texts.mask(texts.isin(["now", "today"]))
    return pd.to_datetime(texts, format=form, errors="coerce", utc=True).dt.tz_localize(None)
