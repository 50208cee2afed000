"""The form that every reader returns: sktime's pd-multiindex, and a label for each series."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fastsde.readers.labels import folded
from fastsde.readers.options import Options
from fastsde.readers.text import listed, shown

Data = tuple[pd.DataFrame, np.ndarray | None]
LEVELS = ["series", "time"]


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


def one_row_per_time(X: pd.DataFrame, lines: Sequence[int], options: Options) -> pd.DataFrame:
    """Sorted by series and time. `lines` says where each row of `X` was read."""
    repeats = X.index.duplicated()
    if not repeats.any():
        return X.sort_index()
    if options.repeated_times is None:
        series, time = key = X.index[repeats.argmax()]
        first, second = np.asarray(lines)[X.index.isin([key])][:2]
        place = f"line {first}" if first == second else f"lines {first} and {second}"
        raise ValueError(
            f"series {shown(series)} has the time {time} twice, on {place}. Correct it, or pass "
            "--repeated-times mean, first or last."
        )
    return X.groupby(level=LEVELS).agg(options.repeated_times)
