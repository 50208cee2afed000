"""From a file to text, and from text to a table of cells whose index is the line number.

Cells stay in Arrow's memory, since a Python object for each costs ten times the parsing.
"""

import bz2
import csv
import difflib
import gzip
import io
import itertools
import lzma
import re
import unicodedata
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fastsde.readers.options import Options

MAX_BYTES = 1024**3
MAX_CELLS = 200_000_000
TEXT = pd.ArrowDtype(pa.string())


def _open_zip(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        # macOS adds a folder of its own.
        names = [name for name in archive.namelist() if not re.search("^__MACOSX/|/$", name)]
        if len(names) != 1:
            raise ValueError(f"it holds {len(names)} files. Unpack it, and name one of them.")
        return archive.open(names[0])


UNPACKERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip,
}


def read_text(path: Path, options: Options) -> bytes:
    """As UTF-8 with plain line ends. Skipped lines are left blank, to keep the numbering."""
    text = _read_bytes(path)
    advice = "Pass --encoding (spreadsheets write cp1252 or utf-16), or save it as CSV UTF-8."
    try:
        if options.encoding != Options.encoding or not text.isascii():
            # macOS writes an accent as a character of its own.
            text = unicodedata.normalize("NFC", text.decode(options.encoding)).encode()
    except UnicodeError:
        raise ValueError(f"it is not {options.encoding} text. {advice}") from None
    except LookupError:
        raise ValueError(f"{options.encoding!r} is not a known encoding. {advice}") from None
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if b"\0" in text:
        line = text.count(b"\n", 0, text.index(b"\0")) + 1
        raise ValueError(f"line {line} holds a NUL character, so it is not plain text. {advice}")
    if options.skip_lines:
        check_skipped(options, text.count(b"\n") + 1)
        lines = text.split(b"\n", max(options.skip_lines))
        for number in options.skip_lines:
            lines[number - 1] = b""
        text = b"\n".join(lines)
    if not any(map(str.strip, each_line(text))):
        raise ValueError("it is empty.")
    return text


def _read_bytes(path: Path) -> bytes:
    if unpack := UNPACKERS.get(path.suffix.casefold()):
        try:
            with unpack(path) as file:
                # In pieces, or the limit itself would be allocated.
                pieces = iter(lambda: file.read(2**20), b"")
                contents = b"".join(itertools.islice(pieces, MAX_BYTES // 2**20 + 1))
        except (ValueError, PermissionError):
            raise
        except Exception as error:  # each codec has its own kinds
            raise ValueError(f"it cannot be unpacked ({error}). Copy or pack it again.") from None
    else:
        contents = path.read_bytes() if path.stat().st_size <= MAX_BYTES else b""
    if max(len(contents), path.stat().st_size) > MAX_BYTES:
        raise ValueError(
            f"it is too large: the limit is {MAX_BYTES:,} bytes of text. Split it, or thin the "
            "series."
        )
    return contents


def check_skipped(options: Options, count: int) -> None:
    for number in options.skip_lines:
        if not 1 <= number <= count:
            raise ValueError(f"--skip-lines names line {number}, but it has {count} lines.")


def check_size(rows: int, columns: int) -> None:
    if rows * columns > MAX_CELLS:
        raise ValueError(
            f"{rows:,} rows of up to {columns:,} cells are over the limit of {MAX_CELLS:,} cells. "
            "Split the file, or thin the series."
        )


def each_line(text: bytes) -> Iterator[str]:
    """Lazily, and with their line ends."""
    return map(bytes.decode, io.BytesIO(text))


def read_table(text: bytes, separator: str, start: int = 0) -> tuple[pd.DataFrame, pd.Series]:
    """The cells of each row after `start` lines that is not blank, and how many each one has."""
    text = text[sum(map(len, itertools.islice(io.BytesIO(text), start))) :]
    columns, widths, lines = _even_rows(text, separator) or _any_rows(text, separator, start)
    if not text.isascii():
        columns = [pc.utf8_trim_whitespace(column) for column in columns]
    elif any(mark.encode() in text for mark in ' \t\v\f"' if mark != separator):
        columns = [pc.ascii_trim_whitespace(column) for column in columns]
    table = pd.DataFrame(dict(enumerate(map(pd.arrays.ArrowExtensionArray, columns))), copy=False)
    table.index = pd.Index(start + lines, copy=False)
    kept = without_blank_rows(table)
    return kept, pd.Series(widths, table.index, copy=False).reindex(kept.index)


Rows = tuple[list[pa.ChunkedArray], np.ndarray, np.ndarray]  # columns, widths, line numbers


def _even_rows(text: bytes, separator: str) -> Rows | None:
    """By Arrow's parser, if all rows are as wide as the first."""
    has_quotes = b'"' in text
    if not separator.isascii() or separator == " ":
        return None
    # Arrow opens no quotation after a space.
    if has_quotes and b" " in text and re.search(rb' "', text):
        return None
    text += b"" if text.endswith(b"\n") else b"\n"
    parts = np.array_split(np.frombuffer(text, np.uint8), len(text) // 2**18 + 1)
    count = sum(np.count_nonzero(part == ord("\n")) for part in parts)
    try:
        width = len(next(filter(None, csv.reader(each_line(text), delimiter=separator)), [""]))
        if count * width > MAX_CELLS:
            return None
        names = list(map(str, range(width)))
        table = pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=separator, newlines_in_values=has_quotes, ignore_empty_lines=False
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), check_utf8=False
            ),
        )
    except (csv.Error, pa.ArrowInvalid):
        return None
    heights = np.ones(len(table), int)
    # A quotation that is never closed takes in the last line end, which is then counted twice.
    if len(table) != count or table.columns[-1][-1].as_py().endswith("\n"):
        heights += sum(pc.count_substring(column, "\n").to_numpy() for column in table.columns)
    if heights.sum() != count:
        return None
    return table.columns, np.full(len(table), width), heights.cumsum() - heights + 1


def _any_rows(text: bytes, separator: str, start: int) -> Rows:
    """By the csv module, which is slower but tells each row's line and width."""
    lines = itertools.chain(each_line(text), ["\n"] * 2)
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    numbers, widths, cells, chunks = [1], [], [], []
    try:
        for row in rows:
            numbers.append(rows.line_num + 1)
            widths.append(len(row))
            cells += row
            if len(cells) > 100_000:
                chunks.append(pa.array(cells, pa.string()))
                cells.clear()
    except csv.Error:
        raise ValueError(
            f"line {start + numbers[-1]} has a cell of over {csv.field_size_limit():,} characters. "
            'Close its quotation ("), or pass the right --separator.'
        ) from None
    if widths[-1]:
        raise ValueError(f'line {start + numbers[-2]} opens a quotation (") that is never closed.')
    sizes = np.array(widths)
    check_size(int(np.count_nonzero(sizes)), sizes.max())
    flat = pa.chunked_array([pa.concat_arrays([*chunks, pa.array([*cells, ""], pa.string())])])
    sizes, numbered = sizes[sizes > 0], np.array(numbers[:-1])[sizes > 0]
    starts = sizes.cumsum() - sizes
    places = (np.where(n < sizes, starts + n, len(flat) - 1) for n in range(sizes.max(initial=1)))
    return [flat.take(each) for each in places], sizes, numbered


def without_blank_rows(table: pd.DataFrame) -> pd.DataFrame:
    # One end or the other nearly always has a column that is never blank.
    blank = np.flatnonzero(is_blank(table.iloc[:, -1]))
    for _, cells in table.items():
        if not len(blank):
            return table
        blank = blank[is_blank(cells)[blank]]
    if not len(blank) or blank[0] == len(table) - len(blank):
        return table.iloc[: len(table) - len(blank)]  # a slice copies nothing
    return table.drop(index=table.index[blank])


def factorize(cells: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """As pandas does, but looking a run of one id or label up only once."""
    if cells.dtype != TEXT or len(cells) < 2:
        return pd.factorize(cells)
    texts = pa.array(cells)
    changes = pc.not_equal(texts[1:], texts[:-1]).to_numpy(zero_copy_only=False)
    if changes.mean() > 0.5:
        return pd.factorize(cells)
    starts = np.append(True, changes)
    codes, found = pd.factorize(pd.Series(texts.filter(starts), dtype=TEXT))
    return codes.repeat(np.diff(np.flatnonzero(starts), append=len(cells))), found


def as_text(cells: pd.Series) -> pd.Series:
    return cells if cells.dtype == TEXT else cells.astype(TEXT).fillna("")


def is_blank(cells: pd.Series) -> np.ndarray:
    return (cells == "" if cells.dtype == TEXT else cells.isna()).to_numpy(bool)


def split_cells(texts: list[str], lines: Iterable[int]) -> tuple[pd.Series, np.ndarray]:
    """All the cells of texts with commas between them, and how many each text has."""
    rows = pc.split_pattern(pa.array(texts, pa.string()), ",")
    sizes = pc.list_value_length(rows).to_numpy()
    cells = pc.utf8_trim_whitespace(pc.list_flatten(rows))
    return pd.Series(cells, np.repeat(list(lines), sizes), TEXT), sizes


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
