"""Time stamps: numbers, dates or durations, never guessed where they can be read two ways."""

import contextlib
import itertools
import re

import numpy as np
import pandas as pd
import pyarrow as pa

from fastsde.readers import dates
from fastsde.readers.cells import TEXT, as_text, distinct, is_blank, refuse_first
from fastsde.readers.numbers import NUMERIC_GAPS, is_number, to_numbers
from fastsde.readers.options import Options
from fastsde.readers.quantities import is_duration, to_durations
from fastsde.readers.wording import shown

_PACKED = ("%Y%m", "%Y%m%d", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S", "%Y%m%d%H%M%S%f")
_PERHAPS_PACKED = ("%Y%q", "%Y%V", "%Y%j", "%y%m%d", "%d%m%Y", "%m%d%Y", "%d%m%y", "%m%Y")
# Many counts fit these. They are suspect only if they step evenly as dates, and not as numbers.
_CLOCKS = ("%H%M", "%H%M%S", "%y%m%d%H", "%y%m%d%H%M", "%y%m%d%H%M%S", "%d%m%Y%H", "%m%d%Y%H")
_PACKED_IF_EVEN = (*_CLOCKS, "%y%m", "%m%y", "%m%d", "%m%d%y", "%y%j")
_MONTH_AND_YEAR = r"(0?[1-9]|1[012])\.(19|20)\d\d"
_YEAR_AND_NUMBER = r"\d{4}[-_/:. HST]*\d\d?|[HST]?\d\d?[-_/:. HST]+\d{4}"


def are_numbers(cells: pd.Series, options: Options) -> bool:
    if options.date_format or cells.dtype != TEXT:
        return options.date_format in (None, "number") and cells.dtype.kind not in "Mm"
    texts = pd.Series(cells.iloc[:10_000].unique()[:100])
    return texts.map(is_number).mean() >= 0.5 and not texts.str.fullmatch(_MONTH_AND_YEAR).all()


def to_times(cells: pd.Series, decimal: str, options: Options) -> pd.Categorical:
    """With sorted categories."""
    codes, firsts = distinct(cells)
    is_absent = firsts.str.lower().isin(NUMERIC_GAPS) if firsts.dtype == TEXT else is_blank(firsts)
    refuse_first(np.asarray(is_absent), firsts, "has no time")
    times = None
    if cells.dtype.kind in "Mm":
        times = pa.array(firsts).to_numpy(zero_copy_only=False)
    elif are_numbers(firsts, options):
        times = _to_numbers(firsts, decimal)
        times = times if options.date_format else _unpacked(times, firsts)
    elif not options.date_format and is_duration(firsts.iloc[0]):
        times = to_durations(firsts, "time column", options)
    times = dates.to_dates(as_text(firsts), options.date_format) if times is None else times
    if isinstance(times, pd.DatetimeIndex) and not options.date_format:
        _check_months(times, str(firsts.iloc[0]))
    ranks, levels = pd.factorize(pd.Index(times), sort=True)
    return pd.Categorical.from_codes(ranks[codes], levels, validate=False)


def _to_numbers(cells: pd.Series, decimal: str) -> np.ndarray:
    # Nanoseconds since 1970 do not survive a float.
    if cells.dtype != TEXT or cells.str.fullmatch(r"-?[0-9]{1,19}").all():
        with contextlib.suppress(pa.ArrowInvalid):
            return pa.array(cells).cast(pa.int64()).to_numpy()
    values = to_numbers(cells, decimal, Options(), ", time")
    is_whole = (values % 1 == 0).all() and abs(values).max() < 2**53
    return values.astype(np.int64) if is_whole else values


def _unpacked(numbers: np.ndarray, cells: pd.Series) -> np.ndarray | pd.DatetimeIndex:
    """Dates if they are packed, as 202012 and 2020.12 are, or serial. Else the numbers."""
    is_serial = (
        "date" in str(cells.name).casefold() and 20e3 < numbers.min() <= numbers.max() < 60e3
    )
    whole, point = numbers, ""
    if numbers.dtype.kind == "f":
        # The point follows a year, or a day.
        for day, scale in itertools.product((1, 10**4), (10**4, 100, 10)):
            is_dated = (
                1600 * day < numbers.min() <= numbers.max() < 2100 * day and scale <= 100 * day
            )
            if is_dated and abs(numbers * scale - (numbers * scale).round()).max() < 0.02:
                whole, point = (numbers * scale).round().astype(int), "."
    elif 19_000 < numbers.min() < 21_000 and 190_000 < numbers.max() < 210_000:
        whole = np.where(numbers < 10**5, numbers // 10 * 100 + numbers % 10, numbers)  # as 20209
    width = len(str(whole.max())) if whole.dtype.kind == "i" else 0
    texts = pd.Series(whole, cells.index).astype(TEXT)
    for form in (*_PACKED, *_PERHAPS_PACKED * (not is_serial), *_PACKED_IF_EVEN):
        if dates.packed_width(form) - width not in (0, 1) or (point and "%Y" not in form):
            continue
        head = dates.parse(texts.iloc[:1000], form)
        # Seconds since 1970 start with 16 or 17 too.
        fits = np.mean((head.year >= (1600 if width < 9 else 1900)) & (head.year < 2100))
        if form in _PACKED and fits == 1:
            return dates.to_dates(texts, form)
        if form in _PACKED_IF_EVEN:
            fits *= len(head) >= 10 and _is_even(head.asi8) and not _is_even(whole[:1000])
        if len(head) > 2 and fits >= (0.8 if form in _PACKED else 1):
            form = re.sub("^(%Y%m%d|%Y)", rf"\1{point}", form)
            raise ValueError(
                f"times such as {shown(cells.iloc[0])} on line {cells.index[0]} look like packed "
                f"dates. Pass --date-format '{form}' or their own format, or --date-format number "
                "if they are plain numbers."
            )
    if is_serial:
        return pd.to_datetime(numbers, unit="D", origin="1899-12-30").round("s")  # a spreadsheet's
    return numbers


def _is_even(times: np.ndarray) -> bool:
    """To within what months differ by."""
    steps = np.diff(np.sort(times).astype(float))
    return bool(steps.max() <= 31 / 28 * steps.min() * 1.001)


def _check_months(times: pd.DatetimeIndex, text: str) -> None:
    """The number beside a year may also count quarters or halves, or be the next year."""
    if re.fullmatch(_YEAR_AND_NUMBER, text) and times.year.nunique() > 1:
        is_fiscal = len(times) > 2 and (times.month == (times.year + 1) % 100).all()
        if is_fiscal or set(times.month) in ({1, 2}, {1, 2, 3, 4}):
            raise ValueError(
                f"times such as {shown(text)} may be no months. Pass --date-format, as in '%Y-%m' "
                "for months or '%Y-%q' for quarters. Write half years and fiscal years as dates."
            )
