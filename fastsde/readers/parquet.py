"""A table in a Parquet file. Its rows stand for lines, and are counted from 1."""

import unicodedata
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from fastsde.readers.cells import as_text, check_size, distinct, without_blank_rows
from fastsde.readers.long_table import from_cells
from fastsde.readers.options import Options
from fastsde.readers.panel import Contents


def read(path: Path, options: Options) -> Contents:
    with path.open("rb") as file:
        try:
            source = pyarrow.parquet.ParquetFile(file, page_checksum_verification=True)
            check_size(source.metadata.num_rows, source.metadata.num_columns)
            frame = source.read().to_pandas()
        except (pa.ArrowException, OSError):
            raise ValueError("it is not a Parquet file, or it is cut short or damaged.") from None
    if isinstance(frame.index, pd.DatetimeIndex | pd.PeriodIndex | pd.TimedeltaIndex):
        frame = frame.rename_axis(frame.index.name or "time")
    named = [name for name in frame.index.names if name is not None and name not in frame]
    frame = frame.reset_index(named) if named else frame
    options.check_skipped(len(frame))
    frame = frame.rename(columns=_plain).set_axis(range(1, len(frame) + 1))
    table = without_blank_rows(frame.apply(_cells).drop(index=list(options.skip_lines)))
    if table.empty:
        raise ValueError("it has no rows.")
    return from_cells(table, ",", options, frame.loc[table.index])


def _cells(column: pd.Series) -> pd.Series:
    """Numbers, truths, dates and durations keep their types. All else is text."""
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.start_time
    cells = pa.array(column)
    cells = cells.cast(cells.type.value_type) if pa.types.is_dictionary(cells.type) else cells
    typed = pd.Series(cells, column.index, pd.ArrowDtype(cells.type))
    if typed.dtype.kind in "fiubMm" or pa.types.is_decimal(cells.type):
        return typed
    codes, firsts = distinct(column.astype("string").fillna(""))
    return as_text(firsts.map(_plain)).iloc[codes].set_axis(column.index)


def _plain(text: object) -> str:
    return unicodedata.normalize("NFC", str(text).strip())
