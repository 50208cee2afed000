"""Which windows a forecaster learns from, and what each must predict."""

from typing import NamedTuple

import numpy as np

from fastsde.estimators.common.readings import TOLERANCE, Readings, ranges


class History(NamedTuple):
    """The series to forecast, and the exogenous channels at the same rows. There may be none."""

    readings: Readings
    drivers: Readings

    def past(self, origins: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Values and staleness (windows, length, channels), up to the rows `origins`."""
        return self.readings.resample(origins, np.arange(1 - length, 1), origins)

    def driving(self, origins: np.ndarray, length: int, steps: int) -> np.ndarray:
        """(windows, length + steps, exogenous channels): these are known ahead."""
        offsets = np.arange(1 - length, steps + 1)
        return self.drivers.resample(origins, offsets, self.drivers.last[origins])[0]


class ScoredWindows(NamedTuple):
    """Windows that end at the rows `origins`, and are scored on the targets within `steps`."""

    history: History
    origins: np.ndarray
    is_target: np.ndarray
    length: int
    steps: int

    @staticmethod
    def find(
        history: History, is_target: np.ndarray, length: int, steps: int
    ) -> "ScoredWindows | None":
        readings = history.readings
        is_target = is_target & readings.seen.any(1)
        rows, count = np.arange(len(readings)), is_target.cumsum()
        has_target = count[readings.row_at(rows, steps)] > count[readings.row_at(rows, 0)]
        # Forecasts are mostly made from full windows, so a series' first rows teach little.
        warm_up = np.minimum(length - 1, readings.time[readings.last] // 4)
        origins = rows[has_target & (readings.time >= warm_up)]
        return ScoredWindows(history, origins, is_target, length, steps) if len(origins) else None

    def some(self, most: int) -> "ScoredWindows":
        """An even selection."""
        count = min(len(self.origins), most)
        return self._replace(origins=self.origins[np.arange(count) * len(self.origins) // count])

    def answers(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows that the windows predict: their windows, their leads and the rows."""
        readings, origins = self.history.readings, self.origins
        window, row = ranges(*(readings.row_at(origins, lead) + 1 for lead in (0, self.steps)))
        window, row = window[self.is_target[row]], row[self.is_target[row]]
        return window, readings.time[row] - readings.time[origins[window]], row

    def with_whole_future(self, most: int) -> tuple[np.ndarray, np.ndarray]:
        """At most so many origins whose targets reach furthest, and (origins, steps, channels)."""
        readings, rows = self.history.readings, np.arange(len(self.is_target))
        last = np.maximum.accumulate(np.where(self.is_target, rows, 0))[readings.last]
        room = (readings.time[last] - readings.time)[self.origins]
        is_whole = room >= min(self.steps, room.max()) - TOLERANCE
        origins = self._replace(origins=self.origins[is_whole]).some(most).origins
        return origins, readings.resample(origins, np.arange(1, self.steps + 1), last[origins])[0]
