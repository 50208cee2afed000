"""From a file to lines, and from lines to a table of text whose index is the line number."""

import csv
import difflib
import io
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from fastsde.readers.options import Options

MAX_BYTES = 1024**3
MAX_CELLS = 200_000_000


def read_lines(path: Path, options: Options) -> list[str]:
    """The file's lines. Skipped ones are left blank, so that the others keep their numbers."""
    if (size := path.stat().st_size) > MAX_BYTES:
        raise ValueError(
            f"it has {size:,} bytes, and the limit is {MAX_BYTES:,}. Split it, or thin the series."
        )
    advice = "Pass --encoding (spreadsheets write cp1252 or utf-16), or save it as CSV UTF-8."
    try:
        text = path.read_text(encoding=options.encoding)
    except UnicodeError:
        raise ValueError(f"it is not {options.encoding} text. {advice}") from None
    except LookupError:
        raise ValueError(f"{options.encoding!r} is not a known encoding. {advice}") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"line {line} holds a NUL character, so it is not plain text. {advice}")
    # macOS writes an accent as a character of its own.
    lines = unicodedata.normalize("NFC", text).split("\n")
    for number in options.skip_lines:
        if not 1 <= number <= len(lines):
            raise ValueError(f"--skip-lines names line {number}, but it has {len(lines)} lines.")
        lines[number - 1] = ""
    if not any(line.strip() for line in lines):
        raise ValueError("it is empty.")
    return lines


def read_table(
    lines: Sequence[str], separator: str, *, start: int = 0, quote: str = '"'
) -> tuple[pd.DataFrame, pd.Series]:
    """The cells of each row from `lines[start]` on that is not blank, and how many each one has."""
    # pandas fills short rows in silently and forgets line numbers, so the rows are counted first.
    lines = lines[start:]
    rows = csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=True)
    numbers, widths = [start + 1], []
    try:
        for row in rows:
            widths.append(len(row))
            numbers.append(start + rows.line_num + 1)
        columns = max([1, *widths])
        if columns * len(widths) > MAX_CELLS:
            raise ValueError(
                f"{len(widths):,} rows of up to {columns:,} cells are over the limit of "
                f"{MAX_CELLS:,} cells. Split the file, or thin the series."
            )
        table = pd.read_csv(
            io.BytesIO("\n".join([*lines, ""]).encode()),
            sep=separator,
            quotechar=quote,
            skipinitialspace=True,
            names=range(columns),
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
        )
    except csv.Error:
        raise ValueError(
            f"line {numbers[-1]} has a cell of over {csv.field_size_limit():,} characters. "
            f"Close its quotation ({quote}), or pass the right --separator."
        ) from None
    except pd.errors.ParserError:
        raise ValueError(
            f"line {numbers[-2]} opens a quotation ({quote}) that is never closed."
        ) from None
    cells = np.frompyfunc(str.strip, 1, 1)(table.to_numpy())
    filled = (cells != "").any(axis=1)
    index = np.array(numbers[:-1])[filled]
    return pd.DataFrame(cells[filled], index, dtype=object), pd.Series(widths)[filled].set_axis(
        index
    )


def shown(value: object) -> str:
    """A user's text as it stands in a message: quoted, short and on one line."""
    text = str(value)
    return repr(text if len(text) <= 40 else text[:40] + "...")


def listed(values: Iterable[object], most: int = 8) -> str:
    texts = [shown(value) for value in values]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if texts[most:] else "")


def suggestion(word: str, known: Iterable[str]) -> str:
    spellings = {name.casefold(): name for name in known}
    close = difflib.get_close_matches(word.casefold(), spellings, n=1, cutoff=0.7)
    return f" Did you mean {spellings[close[0]]}?" if close else ""
