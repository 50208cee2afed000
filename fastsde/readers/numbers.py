"""Numbers as people write them: either decimal mark, grouped thousands, words for a gap."""

import contextlib
import math
import re
import shlex
import unicodedata
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fastsde.readers.cells import TEXT, as_text, distinct
from fastsde.readers.options import Options
from fastsde.readers.wording import shown

# "None" and "-" can name a class, so they are gaps among numbers only.
GAPS = frozenset({"", "?", "na", "n/a", "n.a.", "nan", "null", "#n/a", "#na", "<na>", "\\n"})
NUMERIC_GAPS = GAPS | {"none", "nil", "missing", "-nan", "nat", "-", "--", ".", "\u2013", "\u2014"}
_USUAL_GAPS = ["NaN", *(case(gap) for gap in NUMERIC_GAPS for case in (str, str.upper, str.title))]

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
    texts, doubtful = [cells for _, cells in table.items() if cells.dtype == TEXT], []
    # The first rows nearly always settle it.
    for cells in (*(cells.iloc[:200] for cells in texts), *texts):
        for line, text in cells[cells.str.contains("[.,]")].drop_duplicates().items():
            point, comma = number(text, "."), number(text, ",")
            if (point is None) != (comma is None):
                return "." if comma is None else ","
            if point != comma:
                doubtful.append((line, text))
    # Where commas part the cells, nobody groups thousands with points.
    if not doubtful or (separator == "," and any("." in text for _, text in doubtful)):
        return "."
    line, text = min(doubtful)
    raise ValueError(
        f"{shown(text)} on line {line} is ambiguous. Pass --decimal . to read it as "
        f"{number(text, '.'):g}, or --decimal , for {number(text, ','):g}."
    )


def to_numbers(cells: pd.Series, decimal: str, options: Options, place: str = "") -> np.ndarray:
    """Floats, with NaN for the gaps."""
    if (values := plain_numbers(cells, decimal, options.na_values)) is not None:
        return values
    codes, firsts = distinct(cells)
    texts = as_text(firsts).items()
    found = [np.nan if is_gap(t, options) else _number(t, n, decimal, place) for n, t in texts]
    return _without(np.array(found), options.na_values)[codes]


def plain_numbers(
    cells: pd.Series, decimal: str = ".", gaps: Sequence[str] = ()
) -> np.ndarray | None:
    """None unless each is a gap, or a finite number that is not in groups."""
    is_absent = cells.isin([*_USUAL_GAPS, *gaps]) if cells.dtype == TEXT else cells.isna()
    # Filtered, since older pyarrow's if_else damages the end of a sliced column of text.
    array = pa.array(cells).filter(pa.array(is_given := ~is_absent.to_numpy(bool)))
    if cells.dtype == TEXT and decimal == ",":  # and a point must then fail
        array = pc.replace_substring(pc.replace_substring(array, ".", "!"), ",", ".")
    with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        array[:100].cast(pa.float64(), safe=False)  # Arrow is slow to give up on a whole column.
        found = np.asarray(array if cells.dtype.kind == "f" else array.cast("float64", safe=False))
        if np.isfinite(found).all():
            values = np.full(len(cells), np.nan)
            values[is_given] = _without(found, gaps)
            return values
    return None


def _without(values: np.ndarray, gaps: Sequence[str]) -> np.ndarray:
    """If -999 is a gap, so is -999.0."""
    markers = np.array([number(text, ".") for text in gaps], values.dtype)
    return np.where(np.isin(values, markers), np.nan, values)


def _number(text: str, line: int, decimal: str, place: str) -> float:
    if (value := number(text, decimal)) is not None:
        return value
    word = shlex.quote(text) if text.isprintable() and len(text) <= 40 else "TEXT"
    fault = f"is not a finite number. Correct it, or pass --na-values={word} if it marks a gap"
    if is_number(text):
        fault = f"does not have the decimal mark {decimal!r}. Write all one way, or pass --decimal"
    raise ValueError(f"line {line}{place}: {shown(text)} {fault}, or --skip-lines {line}.")
