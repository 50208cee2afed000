"""A long table in a Parquet file. Its rows stand for lines, and are counted from 1."""

import unicodedata
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from fastsde.readers.columns import check_names
from fastsde.readers.long_table import from_cells
from fastsde.readers.options import Options
from fastsde.readers.panel import Contents
from fastsde.readers.text import TEXT, check_size, check_skipped, without_blank_rows


def read_parquet(path: Path, options: Options) -> Contents:
    with path.open("rb") as file:
        try:
            source = pyarrow.parquet.ParquetFile(file, page_checksum_verification=True)
            check_size(source.metadata.num_rows, source.metadata.num_columns)
            frame = source.read().to_pandas()
        except (pa.ArrowException, OSError):
            raise ValueError("it is not a Parquet file, or it is cut short or damaged.") from None
    if isinstance(frame.index, pd.DatetimeIndex | pd.PeriodIndex):
        frame = frame.rename_axis(frame.index.name or "time")
    named = [name for name in frame.index.names if name is not None and name not in frame]
    frame = frame.reset_index(named) if named else frame
    names = [unicodedata.normalize("NFC", str(name).strip()) for name in frame.columns]
    check_names(pd.Series(names))
    check_skipped(options, len(frame))
    frame = frame.set_axis(names, axis=1).set_axis(pd.RangeIndex(1, len(frame) + 1))
    table = pd.DataFrame({name: _cells(column) for name, column in frame.items()})
    table = without_blank_rows(table.drop(index=list(options.skip_lines)))
    if table.empty:
        raise ValueError("it has no rows.")
    return from_cells(table, ",", options, frame)


def _cells(column: pd.Series) -> pd.Series:
    """Floats as they are, and all else as the text that a CSV would have."""
    if column.dtype.kind == "f":
        return column.astype(pd.ArrowDtype(pa.float64()))
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.start_time
    if column.dtype.kind in "iu":
        cells = pa.array(column).cast(pa.string())
    else:
        cells = pa.array(column.astype("string")).cast(pa.string())
        cells = pc.utf8_normalize(pc.utf8_trim_whitespace(cells), "NFC")
    return pd.Series(cells.fill_null(""), column.index, TEXT)
