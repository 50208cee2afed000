"""Tables of cells. Their index is the line number, and a column is text or has a Parquet type.

Cells stay in Arrow's memory, since a Python object for each costs ten times the parsing.
"""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

MAX_CELLS = 200_000_000
TEXT = pd.ArrowDtype(pa.string())


def read_table(text: bytes, separator: str, start: int) -> tuple[pd.DataFrame, pd.Series]:
    """The cells of each row after `start` lines that is not blank, and how many each one has."""
    text, mark = text.split(b"\n", start)[-1] + b"\n\n", separator.encode()
    # Arrow takes one byte for a separator, and opens no quotation after a space.
    if len(mark) > 1 or mark == b" " or (b'"' in text and mark + b" " in text):
        pattern, mark = rb'(?m)("[^"]*")|^ +|(%s) *' % re.escape(mark), b"\x1f"
        text = re.sub(pattern, lambda found: found[1] or mark * bool(found[2]), text)
    count, width = text.count(b"\n"), re.sub(b'".*?"', b"", text[: text.index(b"\n")]).count(mark)
    table, misfits = _parse(text, mark, count, width + 1)
    widths = np.full(len(table) + len(misfits), width + 1)
    places = [row.number - 1 for row in misfits]
    # Only an open quotation keeps the last line from being a blank row.
    if last := misfits[-1].text + "\n" if len(widths) - 1 in places else "".join(table.iloc[-1]):
        line = start + count + 1 - last.count("\n")
        raise ValueError(f'line {line} opens a quotation (") that is never closed.')
    if misfits:
        widths[places] = [row.actual_columns for row in misfits]
        most = int(widths.max())
        rows = [row.text.encode() + mark * (most - row.actual_columns) + b"\n" for row in misfits]
        padded = _parse(b"".join(rows), mark, count, most)[0].set_axis(places)
        table = table.set_axis(np.delete(np.arange(len(widths)), places))
        table = pd.concat([table, padded]).sort_index().fillna("")
    heights = np.ones(len(table), int)
    if len(table) < count:
        heights += sum(np.asarray(pc.count_substring(pa.array(table[n]), "\n")) for n in table)
    lines = start + 1 + heights.cumsum() - heights
    if not text.isascii() or any(space in text for space in {b" ", b"\t", b'"'} - {mark}):
        table = table.apply(lambda cells: cells.str.strip())
    table = without_blank_rows(table.set_axis(lines))
    is_total = table[0].iloc[-50:].str.fullmatch("(?i)(grand )?totals?").to_numpy(bool)
    refuse_first(is_total & (not is_total[:-1].any()), table[0].iloc[-50:], "holds totals")
    return table, pd.Series(widths, lines)[table.index]


def _parse(text: bytes, mark: bytes, count: int, width: int) -> tuple[pd.DataFrame, list[Any]]:
    """The rows that have `width` cells, and Arrow's records of the others."""
    check_size(count, width)
    names, misfits = list(map(str, range(width))), []

    def set_aside(row: Any) -> str:
        misfits.append(row)
        return "skip"

    table = csv.read_csv(
        pa.BufferReader(text),
        # Only a single thread numbers the rows.
        csv.ReadOptions(column_names=names, use_threads=False, block_size=len(text) + 1),
        csv.ParseOptions(
            delimiter=mark.decode(), ignore_empty_lines=False, invalid_row_handler=set_aside
        ),
        csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )
    return table.to_pandas(types_mapper=pd.ArrowDtype).rename(columns=int), misfits


def split_cells(texts: list[str], lines: Iterable[int]) -> tuple[pd.Series, np.ndarray]:
    """All the cells of texts with commas between them, and how many each text has."""
    rows = pc.split_pattern(pa.array(texts, pa.string()), ",")
    sizes = pc.list_value_length(rows).to_numpy()
    cells = pc.utf8_trim_whitespace(pc.list_flatten(rows))
    return pd.Series(cells, np.repeat(list(lines), sizes), TEXT), sizes


def check_size(rows: int, columns: int) -> None:
    if rows * columns > MAX_CELLS:
        raise ValueError(
            f"{rows:,} rows of up to {columns:,} cells are over the limit of {MAX_CELLS:,} cells. "
            "Split the file, or thin the series."
        )


def is_blank(cells: pd.Series) -> np.ndarray:
    return (cells == "" if cells.dtype == TEXT else cells.isna()).to_numpy(bool)


def refuse_first(faults: np.ndarray, cells: pd.Series, fault: str) -> None:
    if faults.any():
        line = cells.index[faults.argmax()]
        raise ValueError(f"line {line} {fault}. Correct it, or pass --skip-lines {line}.")


def without_blank_rows(table: pd.DataFrame) -> pd.DataFrame:
    is_empty = np.logical_and.reduce([is_blank(cells) for _, cells in table.items()])
    count = len(table) - is_empty.sum()
    # Mostly only the last rows are, and a slice copies nothing.
    return table[~is_empty] if is_empty[:count].any() else table.iloc[:count]


def distinct(cells: pd.Series) -> tuple[np.ndarray, pd.Series]:
    """Each cell's place among the different ones, and the first cell of each kind."""
    codes, found = pd.factorize(cells, use_na_sentinel=False)
    if len(found) == len(cells):
        return codes, cells
    # Codes are given out in order, so each one's first row is where their maximum rises.
    return codes, cells.iloc[np.searchsorted(np.maximum.accumulate(codes), range(len(found)))]


def as_text(cells: pd.Series) -> pd.Series:
    """For what is text whatever its type, such as an id."""
    return (cells.astype("string") if cells.dtype.kind == "b" else cells).astype(TEXT).fillna("")
