"""Finds the observations around any time, so that windows keep their real time stamps."""

from typing import NamedTuple

import numpy as np

# In steps. Times closer than this are the same time.
TOLERANCE = 1e-4


class Neighbour(NamedTuple):
    """An observation on one side of a time. Without one, the value is 0 and the distance inf."""

    value: np.ndarray
    distance: np.ndarray


class Readings:
    """Rows sorted by series and then by time, which is in steps from each series' start."""

    def __init__(self, series: np.ndarray, time: np.ndarray, values: np.ndarray) -> None:
        self.series, self.time, self.values = series, time, values
        # The first and last row of each row's series.
        self.first = np.searchsorted(series, series)
        self.last = np.searchsorted(series, series, "right") - 1
        spans = np.where(self.last == np.arange(len(time)), time + 1, 0)
        # All series end to end on one axis, to search them at once.
        self._axis = time + (spans.cumsum() - spans)
        self.seen = ~np.isnan(values)
        rows = np.arange(len(time), dtype=np.int32)[:, None]
        before = np.maximum.accumulate(np.where(self.seen, rows, -1))
        after = np.minimum.accumulate(np.where(self.seen, rows, len(time))[::-1])[::-1]
        # One more row answers for both -1 and len(time).
        self._before = np.pad(before, ((0, 1), (0, 0)), constant_values=-1)
        self._after = np.pad(after, ((0, 1), (0, 0)), constant_values=len(time))

    def __len__(self) -> int:
        return len(self.time)

    def row_at(self, origin: np.ndarray, offset: np.ndarray | float) -> np.ndarray:
        """The last row up to `offset` steps after row `origin`, or the one before its series."""
        row = np.searchsorted(self._axis, self._axis[origin] + offset + TOLERANCE) - 1
        return row.clip(self.first[origin] - 1, self.last[origin])

    def following(self, row: np.ndarray) -> np.ndarray:
        """For each channel, the first row from `row` on that observes it, in any series."""
        return self._after[row]

    def resample(
        self, origin: np.ndarray, offsets: np.ndarray, last: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Values (origins, offsets, channels) by linear interpolation, from rows up to `last`.

        Also how stale each is: 0 at an observation, and towards 1 far from any.
        """
        origin, last = origin[:, None], last[:, None]
        row = np.minimum(self.row_at(origin, offsets), last)
        time = (self.time[origin] + offsets)[..., None]
        limits = self.first[origin][..., None], last[..., None]
        channel = np.arange(self.values.shape[1])
        before = self._neighbour(self._before[row], channel, time, *limits)
        after = self._neighbour(self._after[row + 1], channel, time, *limits)
        return between(before, after), 1 - 1 / (1 + np.minimum(before.distance, after.distance))

    def around(self, row: np.ndarray, channel: np.ndarray, depth: int = 1) -> list[Neighbour]:
        """The `depth` nearest observations in other rows: before, after, before, after, ..."""
        where = channel, self.time[row], self.first[row], self.last[row]
        before, after, found = row, row, []
        for _ in range(depth):
            before = self._before[np.maximum(before - 1, -1), channel]
            after = self._after[np.minimum(after + 1, len(self)), channel]
            found += [self._neighbour(before, *where), self._neighbour(after, *where)]
        return found

    def _neighbour(
        self,
        row: np.ndarray,
        channel: np.ndarray,
        time: np.ndarray,
        first: np.ndarray,
        last: np.ndarray,
    ) -> Neighbour:
        exists = (first <= row) & (row <= last)
        row = row * exists
        value = np.where(exists, self.values[row, channel], 0)
        return Neighbour(value, np.where(exists, np.abs(self.time[row] - time), np.inf))


def between(before: Neighbour, after: Neighbour) -> np.ndarray:
    """The line between two neighbours, the only one that exists, or 0."""
    left, right = 1 / (before.distance + 1e-9), 1 / (after.distance + 1e-9)
    return (left * before.value + right * after.value) / (left + right + 1e-300)


def typical_gap(series: np.ndarray, time: np.ndarray) -> float:
    """The step of evenly spaced times from which some are absent, or else the median gap."""
    gaps = np.sort(np.diff(time)[np.diff(series) == 0])
    gaps = gaps[gaps > 0]
    if not len(gaps):
        return 1.0
    median, multiples = gaps[(len(gaps) - 1) // 2], gaps / gaps[0]
    is_even = median <= 4 * gaps[0] and np.abs(multiples - multiples.round()).max() < 1e-3
    return float(gaps[0] if is_even else median)


def ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All of each range(start, stop), joined: which range each number is from, and the numbers."""
    counts = stops - starts
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) + (stops - counts.cumsum())[owner]
