"""What one step ahead means for a time index."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset

from fastsde.estimators.common.readings import typical_gap

# The same day of each month, for which pandas has no name.
_MONTHS = " months"


class Cadence(NamedTuple):
    # "integers", "floats", "durations", "periods of M", "dates" or "dates with a time zone".
    kind: str
    # A number, which is seconds for dates and durations, or a calendar frequency such as "MS".
    step: float | str

    @staticmethod
    def of(series: np.ndarray, times: pd.Index) -> "Cadence":
        """Integers and periods count by one, as in sktime. Others go by their frequency or gaps."""
        kind = kind_of(times)
        if kind == "integers":
            return Cadence(kind, 1)
        if isinstance(times, pd.PeriodIndex):
            return Cadence(kind, times.freq.n)
        if kind.startswith("dates"):
            longest = times[series == np.bincount(series).argmax()] if series[-1] else times
            if frequency := _calendar_frequency(longest):
                return Cadence(kind, frequency)
        return Cadence(kind, typical_gap(series, Cadence(kind, 1).in_steps(times)))

    def check(self, times: pd.Index) -> None:
        if kind_of(times) != self.kind:
            raise ValueError(
                f"The times are {kind_of(times)}, but the training data had {self.kind}. "
                "Give times in the same way."
            )

    def in_steps(self, times: pd.Index) -> np.ndarray:
        """Times in steps. Only differences within one call have a meaning."""
        self.check(times)
        if isinstance(self.step, str):
            step = _offset(self.step)
            wall = times.tz_localize(None)
            start = wall.min()
            grid = pd.date_range(start - step, wall.max() + step + step, freq=step)
            return np.interp(_seconds(wall - start), _seconds(grid - start), np.arange(len(grid)))
        if times.dtype.kind in "mM":
            return _seconds(times - times.min()) / self.step
        numbers = times.asi8 if isinstance(times, pd.PeriodIndex) else times.to_numpy()
        return (numbers - numbers.min()) / self.step

    def after(self, times: pd.Index, steps: int) -> pd.Index:
        if isinstance(times, pd.PeriodIndex) or self.kind == "integers":
            return times + steps
        if isinstance(self.step, str):
            wall = times.tz_localize(None) + steps * _offset(self.step)
            is_summer = np.ones(len(wall), bool)
            return wall.tz_localize(times.tz, ambiguous=is_summer, nonexistent="shift_forward")
        if self.kind == "floats":
            return times + steps * self.step
        return times + steps * pd.Timedelta(round(self.step * 1e6), "us")


def kind_of(times: pd.Index) -> str:
    if isinstance(times, pd.PeriodIndex):
        return f"periods of {times.freqstr}"
    if times.hasnans:
        raise ValueError("A row's time is missing. Remove that row.")
    if getattr(times, "tz", None) is not None:
        return "dates with a time zone"
    kinds = {"i": "integers", "u": "integers", "f": "floats", "m": "durations", "M": "dates"}
    if times.dtype.kind not in kinds:
        raise TypeError(
            f"A time such as {times[0]!r} must be a number, date, period or duration. "
            "Convert the times with pd.to_numeric or pd.to_datetime."
        )
    return kinds[times.dtype.kind]


def _calendar_frequency(times: pd.DatetimeIndex) -> str | None:
    """Days, business days, months and the like, whose length in seconds varies."""
    wall = pd.DatetimeIndex(times.tz_localize(None).unique().sort_values(), freq=None)
    if len(wall) > 2 and (frequency := pd.infer_freq(wall)):
        step = to_offset(frequency)
        if isinstance(step, pd.offsets.Week):
            return f"{7 * step.n}D"
        is_fixed = isinstance(step, pd.offsets.Tick) and not isinstance(step, pd.offsets.Day)
        return None if is_fixed else step.freqstr
    # Some rows are absent.
    if len(wall) < 2 or len(set(wall.time)) > 1:
        return None
    one_series = np.zeros(len(wall))
    if wall.is_month_end.all() or wall.day.nunique() == 1:
        months = typical_gap(one_series, (12 * wall.year + wall.month).to_numpy())
        return f"{months:.0f}{'ME' if wall.is_month_end.all() else _MONTHS}"
    days = typical_gap(one_series, (wall - wall[0]).days.to_numpy())
    return "B" if days == 1 and len(wall) > 10 and wall.day_of_week.max() < 5 else f"{days:.0f}D"


def _offset(frequency: str) -> pd.DateOffset:
    if frequency.endswith(_MONTHS):
        return pd.DateOffset(months=int(frequency.removesuffix(_MONTHS)))
    return to_offset(frequency)


def _seconds(durations: Any) -> np.ndarray:
    return np.asarray(durations / pd.Timedelta(seconds=1))
