"""Dates: the formats that a column could have. pandas parses them, and none is guessed."""

import itertools
import re

import numpy as np
import pandas as pd

from fastsde.readers.cells import TEXT
from fastsde.readers.numbers import is_number
from fastsde.readers.wording import shown

# What a piece of a date can only be, in the order of looking.
_PIECES = {
    r"\d\d?:\d\d?(?=.*[ap]m)": "%I:%M",
    r"(?<!%M)(?<!\d)\d\d?:\d\d?(?!\d)": "%H:%M",
    r"(?<=%M:)\d\d": "%S",
    r"(?<=%S[.,])\d+": "%f",
    r"[ap]m\b": "%p",
    r"(%[MSfp] ?)(z|[-+]\d\d:?\d\d)": r"\1%z",
    r"(?<!%)(mon|tue|wed|thu|fri|sat|sun)[a-z]*": "%a",
    r"(?<!%)(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*": "%b",
    r"\d{4}": "%Y",
    r"(q(?:tr|uarter)? ?)[1-4]|[1-4](?=q)": r"\1%q",
    r"(w(?:eek|k)? ?)\d\d?": r"\1%V",
}
_ORDERS = "dmY mdY Ymd dmy mdy ymd dbY dby bdY bdy Ybd mY Ym bY Yb by Yq qY qy YV VY YVu"
_ZONE = r":\d\d(?:\.\d+)? ?(?:Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)$"
_LAST_SHORT_YEAR = 2040


def is_date(text: str) -> bool:
    return not is_number(text) and any(_fits(text, form) for form in _formats(text))


def _fits(text: str, form: str) -> bool:
    return not parse(pd.Series([text], dtype=TEXT), form).hasnans


def have_zones(texts: pd.Series) -> np.ndarray:
    return texts.str.contains(_ZONE).to_numpy(bool)


def to_dates(texts: pd.Series, form: str | None) -> pd.DatetimeIndex:
    """In UTC if they have zones. A quarter, month or week is its first day."""
    if not form and texts.iloc[0].endswith(("UTC", "GMT")):
        texts = texts.str.replace(" ?(?:UTC|GMT)$", "Z", regex=True)
    if not form and re.fullmatch(r"[-\d]{10}/[-\d]{10}", texts.iloc[0]):  # pandas' weeks
        texts = texts.str.replace("/.*", "", regex=True)
    readings = {each: parse(texts, each) for each in ([form] if form else _formats(texts.iloc[0]))}
    whole = {each: dates for each, dates in readings.items() if not dates.hasnans}
    if not whole:
        best = min((dates.isna() for dates in readings.values()), key=np.sum, default=[True])
        line, text = texts.index[np.argmax(best)], texts.iloc[np.argmax(best)]
        raise ValueError(
            f"line {line}: the time {shown(text)} is no number, or no date in the column's format. "
            f"Correct it, or pass --date-format (such as '%d/%m/%Y %H:%M') or --skip-lines {line}."
        )
    (found, dates), *others = whole.items()
    # Jan-18, Jan-19 may as well be days, as a spreadsheet shows them.
    if not form and re.fullmatch(r"%[bB].?%y", found) and dates[:4].month.has_duplicates:
        others = [(found.replace("%y", "%d"), dates + pd.Timedelta(days=1))]
    for other_form, other in others:
        if len(differing := texts[dates != other]):
            raise ValueError(
                f"the date {shown(differing.iloc[0])} on line {differing.index[0]} is ambiguous. "
                f"Pass --date-format '{found}' or --date-format '{other_form}'."
            )
    if "%y" in found and np.ptp(dates.year) > 90:
        raise ValueError("its two-digit years could be of either century. Write them in full.")
    if 0 < len(local := texts[~have_zones(texts)]) < len(texts):
        raise ValueError(
            f"line {local.index[0]}: {shown(local.iloc[0])} has no time zone, but other times "
            "have one. Give all of them an offset, or none."
        )
    return dates


def _formats(example: str) -> list[str]:
    if re.match(r"\d{4}-\d\d-\d\d|\d{8}T", example) and _fits(example, "ISO8601"):
        return ["ISO8601"]
    form = example[:100].replace("%", "")
    for pattern, directive in _PIECES.items():
        form = re.sub(pattern, directive, form, count=1, flags=re.IGNORECASE)
    first, *rest = re.split(r"\d+", form)
    formats = []
    for fields in itertools.permutations("dmyu", len(rest)):
        each = first + "".join(f"%{field}{text}" for field, text in zip(fields, rest, strict=True))
        if "".join(re.findall("%([dmyuYbqV])", each)) in _ORDERS.split():
            names = itertools.product(("%a", "%A"), ("%b", "%B"))
            formats += [each.replace("%a", day).replace("%b", month) for day, month in names]
    return list(dict.fromkeys(formats))


def parse(texts: pd.Series, form: str) -> pd.DatetimeIndex:
    """NaT where one does not fit. %q is a quarter, and a week needs no weekday."""
    if re.fullmatch("(%.)+", form):  # a number may have lost its first zeros
        texts = texts.str.pad(packed_width(form), fillchar="0")
    if re.search("%[VWU]", form) and not re.search("%[uwaA]", form):
        texts, form = texts + " 1", form + " %u"
    usual = (form.replace("%Y", "%G") if "%V" in form else form).replace("%q", "%m")
    # pandas reads "now" and "today" under any format.
    words = np.where(texts.isin(["now", "today"]), None, texts.to_numpy(object))
    dates = pd.to_datetime(words, format=usual, errors="coerce", utc=True).tz_localize(None)
    if "%V" in form:  # pandas 2 takes a 53rd week that a year lacks for the next year's first
        is_53 = dates.strftime("%G %V").str.contains("53", na=False)
        dates = dates.where(is_53 | ~texts.str.contains(r"53(?:\D|$)").to_numpy(bool))
    if "%y" in form:
        dates = dates.where(~(dates.year > _LAST_SHORT_YEAR), dates - pd.DateOffset(years=100))
    if "%q" in form:
        months = dates.where(dates.month <= 4).to_numpy("M8[M]")
        dates = pd.DatetimeIndex(months + 2 * (months.astype(int) % 12))
    return dates.as_unit("us") if dates.unit == "s" else dates


def packed_width(form: str) -> int:
    return sum({"Y": 4, "G": 4, "j": 3, "f": 3, "q": 1}.get(letter, 2) for letter in form[1::2])
