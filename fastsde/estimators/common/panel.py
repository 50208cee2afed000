"""Many time series in one shape, whichever of sktime's containers they came in."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
from sktime.datatypes import convert_to

from fastsde.estimators.common.readings import ranges


@dataclasses.dataclass(frozen=True)
class Panel:
    """The rows of all series, sorted by series and then by time."""

    # (rows,): which series each row belongs to, counted from 0 in order of appearance.
    series: np.ndarray
    # (rows,): the time since that series' first row. Dates and durations are in seconds.
    elapsed: np.ndarray
    # (rows, channels), with NaN where nothing was observed.
    values: np.ndarray
    # None where the channels are only numbered.
    channels: list[Hashable] | None
    # "numbers", or "dates" for dates and durations.
    clock: str
    # (rows,): the user's own name for each row, which ends with its time.
    labels: pd.Index

    def __len__(self) -> int:
        return int(self.series[-1]) + 1

    @property
    def lasts(self) -> np.ndarray:
        """Each series' last row."""
        return np.flatnonzero(np.diff(self.series, append=-1))

    @staticmethod
    def read(X: Any) -> "Panel":
        """From an array (series, [channels,] time), or anything that `as_frame` takes."""
        if isinstance(X, Panel):
            return X
        frame = as_frame(X)
        if frame.size == 0:
            raise ValueError("X is empty. It needs at least one series, time and channel.")
        series = pd.factorize(frame.index.get_level_values(0), use_na_sentinel=False)[0]
        stamps, clock = _stamps(frame.index.get_level_values(1))
        order = np.lexsort((stamps, series))
        series, stamps = series[order], stamps[order]
        # Subtracted before any rounding: float64 cannot hold a date in nanoseconds.
        elapsed = stamps - stamps[np.searchsorted(series, series)]
        if clock == "dates":
            elapsed = elapsed / np.timedelta64(1, "s")
        names = frame.columns.tolist()
        channels = None if names == list(range(len(names))) else names
        values = _numbers(frame)[order]
        return Panel(series, elapsed.astype(float), values, channels, clock, frame.index[order])

    def take(self, chosen: np.ndarray) -> "Panel":
        """The series at these positions."""
        series, rows = ranges(*(self.series.searchsorted(chosen, end) for end in ("left", "right")))
        return dataclasses.replace(
            self,
            series=series,
            elapsed=self.elapsed[rows],
            values=self.values[rows],
            labels=self.labels[rows],
        )

    def without(self, is_held: np.ndarray) -> "Panel":
        """With NaN in the held rows, but for channels that vary nowhere else."""
        kept = np.where(is_held[:, None], np.nan, self.values)
        varies = np.fmax.reduce(kept) > np.fmin.reduce(kept)
        return dataclasses.replace(self, values=np.where(varies, kept, self.values))

    def is_static(self) -> np.ndarray:
        """For each channel, whether it differs between series but never within one."""
        firsts = np.flatnonzero(np.diff(self.series, prepend=-1))
        low, high = (extreme.reduceat(self.values, firsts) for extreme in (np.fmin, np.fmax))
        return ~(high > low).any(0) & (np.fmax.reduce(high) > np.fmin.reduce(low))

    def channel_name(self, channel: int | np.integer) -> Hashable:
        return self.channels[channel] if self.channels else int(channel)

    def series_name(self, row: int | np.integer) -> Hashable:
        """The name of the series that this row belongs to. A lone series is 0."""
        keys = self.labels[[row]].droplevel(-1).tolist() if self.labels.nlevels > 1 else [0]
        return keys[0]

    def cell_name(self, row: int, channel: int) -> str:
        series = f" of series {self.series_name(row)!r}" if self.labels.nlevels > 1 else ""
        time = self.labels.get_level_values(-1)[row]
        return f"channel {self.channel_name(channel)!r}{series} at time {time}"


def as_frame(X: Any) -> pd.DataFrame:
    """Any of sktime's panels as a frame indexed by (series, time). Times may be floats."""
    if isinstance(X, np.ndarray) and X.ndim in (2, 3):
        cube = X[:, None] if X.ndim == 2 else X
        index = pd.MultiIndex.from_product([range(len(cube)), range(cube.shape[2])])
        return pd.DataFrame(cube.transpose(0, 2, 1).reshape(len(index), cube.shape[1]), index)
    if isinstance(X, pd.DataFrame | pd.Series) and X.index.nlevels == 2:
        return pd.DataFrame(X)
    if isinstance(X, pd.DataFrame) and X.size and isinstance(X.iat[0, 0], pd.Series | np.ndarray):
        # Each channel of a nested frame may have its own times.
        X = [
            pd.concat(map(pd.Series, cells), axis=1, keys=X.columns, sort=True)
            for cells in X.to_numpy()
        ]
    if isinstance(X, list) and X and all(isinstance(one, pd.DataFrame) for one in X):
        if empty := [place for place, one in enumerate(X) if not len(one)]:
            raise ValueError(
                f"Series {empty[0]} of X has no rows. Remove it, or give it one of NaN."
            )
        return pd.concat(X, keys=range(len(X)))
    try:
        return convert_to(X, "pd-multiindex", as_scitype="Panel")
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"X is a {type(X).__name__} of shape {getattr(X, 'shape', 'unknown')}, which is no "
            "panel. Pass an array (series, channels, time), a DataFrame indexed by (series, time) "
            "or a list of DataFrames indexed by time."
        ) from error


def _stamps(index: pd.Index) -> tuple[np.ndarray, str]:
    if index.dtype == object:
        index = index.infer_objects()
    if index.inferred_type == "date":
        index = pd.DatetimeIndex(index)
    if isinstance(index, pd.PeriodIndex):
        index = index.to_timestamp()
    if isinstance(index, pd.DatetimeIndex) and index.tz is not None:
        index = index.tz_convert(None)
    if index.dtype.kind not in "iufmM":
        raise TypeError(
            f"X has times such as {index[0]!r}, but times must be numbers, dates or durations. "
            "Convert them with pd.to_numeric or pd.to_datetime."
        )
    if index.hasnans or not np.isfinite(index.to_numpy()).all():
        raise ValueError("X has a row whose time is missing or infinite. Remove that row.")
    return index.to_numpy(), "dates" if index.dtype.kind in "mM" else "numbers"


def _numbers(frame: pd.DataFrame) -> np.ndarray:
    values = np.empty(frame.shape)
    for place, (name, column) in enumerate(frame.items()):
        try:
            if column.dtype.kind in "cmM":
                raise TypeError(f"it holds {column.dtype}")
            values[:, place] = column.to_numpy(float, na_value=np.nan)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"Channel {name!r} of X must hold real numbers ({error}). Encode it or remove it."
            ) from error
        if np.isinf(values[:, place]).any():
            raise ValueError(f"Channel {name!r} of X holds infinity. Use NaN for a missing value.")
    return values
