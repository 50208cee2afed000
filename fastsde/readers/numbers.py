"""Numbers as people write them: either decimal mark, grouped thousands, words for a gap."""

import math
import re
import shlex
import unicodedata
from collections.abc import Iterable

import numpy as np
import pandas as pd

from fastsde.readers.options import Options
from fastsde.readers.text import shown

# "None" and "-" can name a class, so they are gaps among numbers only.
GAPS = frozenset({"", "?", "na", "n/a", "n.a.", "nan", "null", "#n/a", "#na", "<na>", "\\n"})
NUMERIC_GAPS = GAPS | {"none", "nil", "missing", "-nan", "-", "--", ".", "\u2013", "\u2014"}

_PATTERNS = {
    decimal: re.compile(
        rf"[-+]?(?=[{decimal}]?\d)(\d*|[1-9]\d{{0,2}}(?:[{group} '\u2019]\d{{3}})+)"
        rf"([{decimal}]\d*)?(e[-+]?\d+)?",
        re.IGNORECASE,
    )
    for decimal, group in (".,", ",.")
}
_UNGROUP = {".": str.maketrans("", "", ", '\u2019"), ",": str.maketrans(",", ".", ". '\u2019")}


def number(text: str, decimal: str) -> float | None:
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
    if not _PATTERNS[decimal].fullmatch(text):
        return None
    value = float(text.translate(_UNGROUP[decimal]))
    return value if math.isfinite(value) else None


def is_number(text: str) -> bool:
    return number(text, ".") is not None or number(text, ",") is not None


def is_gap(text: str, options: Options, gaps: frozenset[str] = NUMERIC_GAPS) -> bool:
    return text.casefold() in gaps or text in options.na_values


def decimal_mark(table: pd.DataFrame, separator: str, options: Options) -> str:
    """The mark that the table's numbers show. One such as 1,234 shows nothing."""
    if options.decimal:
        return options.decimal
    doubtful = []
    for text in table.to_numpy().flat:
        if "." not in text and "," not in text:
            continue
        point, comma = number(text, "."), number(text, ",")
        if (point is None) != (comma is None):
            return "." if comma is None else ","
        if point != comma:
            doubtful.append(text)
    # Where commas part the cells, nobody groups thousands with points.
    if not doubtful or (separator == "," and any("." in text for text in doubtful)):
        return "."
    text = doubtful[0]
    raise ValueError(
        f"{shown(text)} on line {(table == text).any(axis=1).idxmax()} is ambiguous. Pass "
        f"--decimal . to read it as {number(text, '.'):g}, "
        f"or --decimal , for {number(text, ','):g}."
    )


def to_numbers(
    texts: Iterable[str], lines: Iterable[int], decimal: str, options: Options, place: str = ""
) -> np.ndarray:
    """Floats, with NaN for the gaps."""
    codes, spellings = pd.factorize(np.asarray(texts, dtype=object))
    values = np.full(len(spellings), np.nan)
    codes_left = np.flatnonzero([not is_gap(text, options) for text in spellings])
    if (plain := _plain_numbers(spellings[codes_left], decimal)) is not None:
        values[codes_left] = plain
        return without_markers(values, options)[codes]
    for code, text in zip(codes_left, spellings[codes_left], strict=True):
        if (value := number(text, decimal)) is None:
            line = np.asarray(lines)[np.argmax(codes == code)]
            raise ValueError(f"line {line}{place}: {_not_a_number(text, line, decimal)}")
        values[code] = value
    return without_markers(values, options)[codes]


def without_markers(values: np.ndarray, options: Options) -> np.ndarray:
    """With `na_values=["-999"]`, -999.0 is a gap too."""
    markers = [value for text in options.na_values if (value := number(text, ".")) is not None]
    return np.where(np.isin(values, markers), np.nan, values)


def _plain_numbers(texts: np.ndarray, decimal: str) -> np.ndarray | None:
    """The quick way, which gives None unless all are finite and have no groups of thousands."""
    if not re.fullmatch(rf"[-+0-9eE{decimal}]*", "".join(texts)):
        return None
    try:
        values = np.array([float(text.replace(",", ".")) for text in texts])
    except ValueError:
        return None
    return values if np.isfinite(values).all() else None


def _not_a_number(text: str, line: int, decimal: str) -> str:
    if is_number(text):
        other = "," if decimal == "." else "."
        return (
            f"{shown(text)} does not have the decimal mark {decimal!r}. Write all numbers one way, "
            f"and pass --decimal {other} if it is this one."
        )
    word = shlex.quote(text) if text.isprintable() and len(text) <= 40 else "TEXT"
    return (
        f"{shown(text)} is not a finite number. Correct it, or pass --na-values={word} if it "
        f"marks a gap, or --skip-lines {line}."
    )
