"""Time stamps: numbers, dates or durations, never guessed where they can be read two ways."""

import contextlib

import numpy as np
import pandas as pd
import pyarrow as pa

from fastsde.readers import dates
from fastsde.readers.cells import TEXT, as_text, distinct, is_blank, refuse_first
from fastsde.readers.numbers import NUMERIC_GAPS, is_number, to_numbers
from fastsde.readers.options import Options
from fastsde.readers.quantities import is_duration, to_durations
from fastsde.readers.wording import shown

_PACKED = ("%Y%m", "%Y%m%d", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S")
_PERHAPS_PACKED = (
    "%Y%q",
    "%Y%V",
    "%Y%j",
    "%y%m%d",
    "%d%m%Y",
    "%m%d%Y",
    "%d%m%y",
    "%m%Y",
    "%H%M",
    "%H%M%S",
)
_MONTH_AND_YEAR = r"(0?[1-9]|1[012])\.(19|20)\d\d"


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
    if "date" in str(cells.name).casefold() and numbers.min() > 20_000 and numbers.max() < 60_000:
        return pd.to_datetime(numbers, unit="D", origin="1899-12-30").round("s")  # a spreadsheet's
    whole, point = numbers, ""
    if numbers.dtype.kind == "f":
        scales = [n for n in (10, 100) if abs(numbers * n - (numbers * n).round()).max() < 0.02]
        if not (scales and numbers.min() > 1600 and numbers.max() < 2100):
            return numbers
        whole, point = (numbers * scales[0]).round().astype(int), "."
    texts, width = pd.Series(whole, cells.index).astype(TEXT), len(str(whole.max()))
    for form in (*_PACKED, *_PERHAPS_PACKED):
        if dates.packed_width(form) - width not in (0, 1) or (point and "%Y" not in form):
            continue
        head = dates.parse(texts.iloc[:1000], form)
        # Seconds since 1970 start with 16 or 17 too.
        fits = np.mean((head.year >= (1600 if width < 9 else 1900)) & (head.year < 2100))
        if form in _PACKED and fits == 1:
            return dates.to_dates(texts, form)
        if form.startswith("%H"):  # Many counts fit a clock, but only a clock's step is then even.
            steps = [len(set(np.diff(np.sort(each)))) for each in (head.asi8, whole[:1000])]
            fits *= len(head) >= 10 and steps[0] == 1 < steps[1]
        if len(head) > 2 and fits >= (0.8 if form in _PACKED else 1):
            raise ValueError(
                f"times such as {shown(cells.iloc[0])} on line {cells.index[0]} look like packed "
                f"dates. Pass --date-format '{form.replace('%Y', '%Y' + point)}' or their own "
                "format, or --date-format number if they are plain numbers."
            )
    return numbers
