"""The form that every reader returns: sktime's pd-multiindex, and a label for each series."""

import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from fastsde.readers.labels import folded
from fastsde.readers.options import Options
from fastsde.readers.text import listed, shown

Data = tuple[pd.DataFrame, np.ndarray | None]
LEVELS = ["series", "time"]


class Contents(NamedTuple):
    """With `unlabelled`, a long table also gives what is needed to write it out again."""

    X: pd.DataFrame
    y: np.ndarray | None
    cells: pd.DataFrame | None = None  # the first row for each row of X, in the file's order
    roles: Mapping[str, str] = {}


def channel_names(count: int) -> list[str]:
    return [f"dim_{channel}" for channel in range(count)]


def from_arrays(series: Sequence[np.ndarray], options: Options) -> pd.DataFrame:
    """From (time, channel) arrays. Series and times are numbered from 0."""
    lengths = [len(values) for values in series]
    ids = np.repeat(np.arange(len(series)), lengths)
    times = np.concatenate([np.arange(length) for length in lengths])
    index = pd.MultiIndex.from_arrays([ids, times], names=LEVELS)
    names = channel_names(series[0].shape[1])
    return pd.DataFrame(np.concatenate(series), index, names)[chosen(names, options)]


def unpadded(series: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Each series up to its last reading. One with no reading stays as it is."""
    return [values[: len(values) - np.isnan(values[::-1]).all(1).argmin()] for values in series]


def unpadded_if_padded(series: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """For formats in which a gap at the end may as well be a missing value.

    It is padding if that made all series equally long, and the file has no other gap.
    """
    cut = unpadded(series)
    lengths = {len(values) for values in series}
    if len(lengths) > 1 or any(np.isnan(values).any() for values in cut):
        return series
    # A lone gap is no evidence.
    return cut if lengths.pop() - min(map(len, cut)) > 1 else series


def find(name: str, names: Sequence[str]) -> str:
    """The column that `name` means: spelt exactly so, or else in another letter case."""
    matches = [name] if name in names else [each for each in names if folded(each) == folded(name)]
    if len(matches) != 1:
        raise ValueError(
            f"it has no channel {shown(name)}, only {listed(names, 20)}. Add it (blank if it was "
            "not observed), or name those to read with --channels."
        )
    return matches[0]


def chosen(names: Sequence[str], options: Options) -> list[str]:
    """The channels that the caller wants."""
    wanted = [find(name, names) for name in options.channels] or names
    ignored = {find(name, names) for name in options.ignore}
    channels = [name for name in wanted if name not in ignored]
    if not channels:
        raise ValueError("it has no channel: no column is left for the measured values.")
    if len(set(channels)) < len(channels):
        raise ValueError(f"two of the channels {listed(options.channels)} are the same column.")
    return channels


def index_of(ids: pd.Categorical, times: pd.Categorical) -> pd.MultiIndex:
    """Both have sorted categories, so that the codes sort as the values do."""
    levels, codes = [ids.categories, times.categories], [ids.codes, times.codes]
    return pd.MultiIndex(levels, codes, names=LEVELS, verify_integrity=False)


def row_keys(index: pd.MultiIndex) -> np.ndarray:
    """A number for each row, which sorts by series and then by time."""
    return index.codes[0].astype(np.int64) * len(index.levels[1]) + index.codes[1]


def one_row_per_time(
    X: pd.DataFrame, lines: Sequence[int], options: Options, hint: str = ""
) -> pd.DataFrame:
    """Sorted by series and time. `lines` says where each row of `X` was read."""
    keys = row_keys(X.index)
    rises = np.count_nonzero(keys[1:] > keys[:-1]) + 1
    if rises == len(keys):
        return X
    # The stable sort is the quicker one where rows come in sorted runs.
    order = keys.argsort(kind="stable" if rises > 0.9 * len(keys) else None)
    if np.diff(keys[order]).all():
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            columns = pool.map(np.take, [X[name].to_numpy() for name in X], itertools.repeat(order))
            index = X.index.take(order)
        return pd.DataFrame(dict(zip(X, columns, strict=True)), index, copy=False)
    if options.repeated_times is None:
        row = pd.Index(keys).duplicated().argmax()
        (series, time), (first, second) = X.index[row], np.asarray(lines)[keys == keys[row]][:2]
        place = f"line {first}" if first == second else f"lines {first} and {second}"
        raise ValueError(
            f"series {shown(series)} has the time {time} twice, on {place}. Correct it, or pass "
            f"--repeated-times mean, first or last.{hint}"
        )
    return X.groupby(level=LEVELS).agg(options.repeated_times)
