"""Numbers as people write them: either decimal mark, grouped thousands, words for a gap."""

import math
import re
import shlex
import unicodedata
from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fastsde.readers.options import Options
from fastsde.readers.text import TEXT, shown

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
    table = table.loc[:, [kind == TEXT for kind in table.dtypes]]
    doubtful = []
    for text in _spellings(table):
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


def _spellings(table: pd.DataFrame) -> Iterator[str]:
    """The first rows' cells, which nearly always settle it, and then the others that might."""
    yield from table.iloc[:200].to_numpy(object).flat
    for _, column in table.iloc[200:].items():
        cells = pa.array(column)
        yield from cells.filter(pc.invert(pc.ascii_is_decimal(cells))).unique().to_pylist()


def to_numbers(texts: pd.Series, decimal: str, options: Options, place: str = "") -> np.ndarray:
    """Floats, with NaN for the gaps. `texts` has line numbers for its index."""
    if (values := plain_numbers(texts, decimal, options)) is not None:
        return values
    codes, spellings = pd.factorize(texts)
    values = np.full(len(spellings), np.nan)
    for code, text in enumerate(spellings.to_numpy(object)):
        if is_gap(text, options):
            continue
        if (value := number(text, decimal)) is None:
            line = texts.index[np.argmax(codes == code)]
            raise ValueError(f"line {line}{place}: {_not_a_number(text, line, decimal)}")
        values[code] = value
    return without_markers(values, options)[codes]


def plain_numbers(texts: pd.Series, decimal: str, options: Options) -> np.ndarray | None:
    """The quick way, which gives None unless all are gaps, or finite and not in groups."""
    cells = pa.array(texts)
    if texts.dtype.kind == "f":
        return _finite(cells, options)
    # Arrow is slow to give up on a column, and to look for many gaps. So the first rows go ahead.
    head, gaps = cells[:1000], [*_USUAL_GAPS, *options.na_values]
    if _cast(head, gaps, decimal, options) is None:
        return None
    seen = [text for text in head.unique().to_pylist() if text in gaps] or [""]
    values = _cast(cells, seen, decimal, options) if len(seen) == 1 else None
    return _cast(cells, gaps, decimal, options) if values is None else values


def _cast(cells: pa.Array, gaps: list[str], decimal: str, options: Options) -> np.ndarray | None:
    is_absent = pc.equal(cells, gaps[0]) if len(gaps) == 1 else pc.is_in(cells, pa.array(gaps))
    cells = pc.if_else(is_absent, None, cells)
    if decimal == ",":
        cells = pa.chunked_array(
            [_marks_swapped(part) for part in getattr(cells, "chunks", [cells])], pa.string()
        )
    try:
        return _finite(cells.cast(pa.float64()), options)
    except pa.ArrowInvalid:
        return None


def _marks_swapped(cells: pa.StringArray) -> pa.StringArray:
    """Points for commas, and commas for points, which then fail. Far quicker than replacing."""
    nulls, offsets, text = cells.buffers()
    swapped = pa.py_buffer(bytes(text or b"").translate(bytes.maketrans(b",.", b".,")))
    return pa.StringArray.from_buffers(len(cells), offsets, swapped, nulls, offset=cells.offset)


def _finite(cells: pa.Array, options: Options) -> np.ndarray | None:
    values = np.require(cells.to_numpy(zero_copy_only=False), requirements="W")
    if np.count_nonzero(np.isfinite(values)) + cells.null_count < len(values):
        return None
    return without_markers(values, options)


def without_markers(values: np.ndarray, options: Options) -> np.ndarray:
    """With `na_values=["-999"]`, -999.0 is a gap too."""
    markers = [value for text in options.na_values if (value := number(text, ".")) is not None]
    return np.where(np.isin(values, markers), np.nan, values) if markers else values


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
