"""The form that every reader returns: sktime's pd-multiindex, and a label for each series."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from fastsde.readers.cells import check_size
from fastsde.readers.options import Options
from fastsde.readers.wording import folded, listed, shown

Data = tuple[pd.DataFrame, np.ndarray | None]
LEVELS = ["series", "time"]


class Contents(NamedTuple):
    """With `unlabelled`, a long table also gives what is needed to write it out again."""

    X: pd.DataFrame
    y: np.ndarray | None
    cells: pd.DataFrame | None = None  # the file's rows, indexed by their series and time
    roles: Mapping[str, str] = {}
    is_utc: bool = False


def channel_names(count: int) -> list[str]:
    return [f"dim_{channel}" for channel in range(count)]


def find(name: str, names: Sequence[str]) -> str:
    """The column that `name` means: spelt exactly so, or else in another letter case."""
    matches = [name] if name in names else [each for each in names if folded(each) == folded(name)]
    if len(matches) != 1:
        raise ValueError(
            f"it has no channel {shown(name)}, only {listed(names, 20)}. Add it (blank if it was "
            "not observed), or name those to read with --channels."
        )
    return matches[0]


def chosen(names: Sequence[str], wanted: Sequence[str], ignore: Sequence[str]) -> list[str]:
    ignored = {find(name, names) for name in ignore}
    channels = [n for n in [find(name, names) for name in wanted] or names if n not in ignored]
    if not channels:
        raise ValueError("it has no channel: no column is left for the measured values.")
    if len(set(channels)) < len(channels):
        raise ValueError(f"two of the channels {listed(wanted)} are the same column.")
    return channels


def index_of(ids: pd.Categorical, times: pd.Categorical) -> pd.MultiIndex:
    """Both have sorted categories, so that the codes sort as the values do."""
    levels, codes = [ids.categories, times.categories], [ids.codes, times.codes]
    return pd.MultiIndex(levels, codes, names=LEVELS, verify_integrity=False)


def row_keys(index: pd.MultiIndex) -> np.ndarray:
    """A number for each row, which sorts by series and then by time."""
    return index.codes[0].astype(np.int64) * len(index.levels[1]) + index.codes[1]


def from_readings(
    index: pd.MultiIndex, lines: pd.Index, readings: Mapping[str, pd.Series], options: Options
) -> pd.DataFrame:
    """A row for each series and time, sorted. A channel's readings are indexed by their row."""
    _, firsts, places = np.unique(row_keys(index), return_index=True, return_inverse=True)
    check_size(len(firsts), len(readings))
    columns = {name: np.full(len(firsts), np.nan) for name in readings}
    for name, column in columns.items():
        values = readings[name] if len(firsts) == len(index) else readings[name].dropna()
        column[at := places[values.index]] = values
        # The same reading twice is no conflict: a column such as an age repeats on every row.
        if len(firsts) < len(index) and (differs := column[at] != values.to_numpy()).any():
            if options.repeated_times is None:
                first, second, *_ = values[at == at[differs.argmax()]].drop_duplicates().index
                one, other, (series, time) = lines[first], lines[second], index[first]
                place = f"line {one}" if one == other else f"lines {one} and {other}"
                raise ValueError(
                    f"series {shown(series)} has the time {time} twice, on {place}, with two "
                    f"readings of {shown(name)}. Correct it, or pass --repeated-times mean, first "
                    "or last, or a --series-column or --variable-column that tells them apart."
                )
            merged = values.groupby(at).agg(options.repeated_times)
            column[merged.index] = merged
    return pd.DataFrame(columns, index[firsts], copy=False)
