"""Choosing the reader for a file or a name."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fastsde.readers import arff, cells, columns, long_table, named, parquet, ts, tsf, ucr
from fastsde.readers.disguises import check_markers
from fastsde.readers.options import Options
from fastsde.readers.panel import Contents, Data
from fastsde.readers.text import UNPACKERS, read_text

PARQUET = (".parquet", ".pq")
_ARCHIVES = {".ts": ts.read, ".tsf": tsf.read, ".arff": arff.read, ".tsv": ucr.read}
_BINARY = (".xlsx", ".xls", ".ods", ".numbers", ".feather", ".zst", ".7z", ".tar", ".npy", ".pt")


def read(source: str | os.PathLike[str], *, split: str | None = None, **options: Any) -> Data:
    """Series and labels from an sktime data set's name, a table, or a .ts, .tsf, .tsv or .arff.

    X is a DataFrame with the sorted index (series, time), a float column for each channel and NaN
    for gaps. y has a label for each series, in that order: text, or floats with `regression=True`
    or where the file declares numeric targets. With `require_labels=False`, y is None unless every
    series has a label. With `unlabelled=True`, for forecasting and imputing, y is always None, and
    a table with no column of ids is one series.

    `split` is "train" or "test", for a named data set. The default is both, training series first.
    The other options are those of the commands (docs/command-line.md): `--date-format` is
    `date_format`, and options with several values take a list.
    """
    return read_contents(source, split, Options(**options))[:2]


def read_contents(source: str | os.PathLike[str], split: str | None, settings: Options) -> Contents:
    if is_file(source):
        if split is not None:
            raise ValueError(f"{source} is a file, and only a named data set has splits.")
        return _read_file(Path(source), settings, may_have_markers=True)
    if split not in (None, "train", "test"):
        raise ValueError(f"split is {split!r}, but must be 'train', 'test' or None.")
    files = named.data_set_files(os.fspath(source))
    if split is not None:
        return _read_file(files[split], settings)
    return Contents(*join(*(_read_file(path, settings)[:2] for path in files.values())))


def is_file(source: str | os.PathLike[str]) -> bool:
    """Whether `source` means a file rather than a data set's name."""
    return Path(source).is_file() or not (isinstance(source, str) and source.isalnum())


def join(first: Data, second: Data) -> Data:
    """The series of both, numbered from 0."""
    frames, count = [], 0
    for X, _ in (first, second):
        codes, ids = pd.factorize(X.index.get_level_values(0))
        levels = [codes + count, X.index.get_level_values(1)]
        frames.append(X.set_axis(pd.MultiIndex.from_arrays(levels, names=X.index.names)))
        count += len(ids)
    if first[1] is None or second[1] is None:
        return pd.concat(frames), None
    return pd.concat(frames), np.concatenate([first[1], second[1]])


def _read_file(path: Path, options: Options, may_have_markers: bool = False) -> Contents:
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        contents = _parse(path, options)
        if may_have_markers:
            check_markers(contents.X, contents.y, options)
        return contents
    except ValueError as cause:
        error = ValueError(f"{path}: {cause}")
        if " --" in str(cause):
            error.add_note("In Python, an option such as --date-format is read(date_format=...).")
        raise error from None


def _parse(path: Path, options: Options) -> Contents:
    suffix = (Path(path.stem) if path.suffix.casefold() in UNPACKERS else path).suffix.casefold()
    if not path.is_file():
        raise ValueError("it is a folder, a pipe or a device. Name a file.")
    if suffix in _BINARY:
        raise ValueError("only text and Parquet are read. Unpack it, or save it as CSV.")
    if suffix in PARQUET:
        return parquet.read(path, options)
    # The comments of the forecasting archive's files are not UTF-8.
    text = read_text(path, options, has_comments=suffix == ".tsf")
    if suffix in _ARCHIVES and (data := _ARCHIVES[suffix](text, options)):
        return Contents(data[0], None if options.unlabelled else data[1])
    separator, start = columns.find_header(text, options)
    table = columns.named_columns(*cells.read_table(text, separator, start), options)
    return long_table.from_cells(table, separator, options)
