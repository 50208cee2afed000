"""Series on their own time stamps, with no grid that they share. Times are in grid spacings."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastsde.estimators.common.readings import ranges


class Stamped(NamedTuple):
    # (series, points, channels), with NaN where nothing was observed.
    values: Tensor
    # (series, points), in float64. After one more point past its last reading, a series repeats it.
    times: Tensor
    # (series,): how many points each has, without that one.
    ends: Tensor


def are_own(series: np.ndarray, time: np.ndarray) -> bool:
    """Whether the series have far more times among them than any one has."""
    return bool(len(np.unique(time)) > 2 * np.bincount(series).max())


@np.errstate(invalid="ignore")
def averaged(values: np.ndarray, firsts: np.ndarray) -> np.ndarray:
    """The mean of what was observed from each of the rows `firsts` up to the next."""
    counts = np.add.reduceat(~np.isnan(values), firsts, dtype=int)
    return np.add.reduceat(np.nan_to_num(values), firsts) / counts


def on_own_times(
    series: np.ndarray,
    time: np.ndarray,
    values: np.ndarray,
    *,
    most_rows: int,
    closest: float,
    longest: float = np.inf,
) -> Stamped:
    """Readings at one time are averaged, and a gap of over `longest` gets empty points.

    A time within `closest` of another is rounded to a multiple of that. A series of over
    `most_rows` rows has all its times rounded to whole numbers, which bounds its points.
    """
    time = np.where(np.bincount(series)[series] > most_rows, np.rint(time), time)
    is_close = np.r_[False, (np.diff(series) == 0) & (np.diff(time) <= closest), False]
    time = np.where(is_close[:-1] | is_close[1:], np.rint(time / closest) * closest, time)
    is_first = (np.diff(series, prepend=-1) > 0) | (np.diff(time, prepend=0) > 0)
    firsts = np.flatnonzero(is_first)
    series, time, values = series[firsts], time[firsts], averaged(values, firsts)

    # Each reading is followed by a gap, and a series' last one by a spacing.
    is_last = np.diff(series, append=-1) != 0
    gaps = np.where(is_last, 1, np.diff(time, append=0))
    counts = np.ceil(gaps / longest - 1e-6).clip(1).astype(int)
    reading, part = ranges(np.zeros_like(counts), counts)
    owner = series[reading]
    point, ends = np.arange(len(owner)) - owner.searchsorted(owner), np.bincount(owner)

    times = np.repeat(time[is_last, None] + 1, ends.max() + 1, 1)
    times[owner, point] = time[reading] + part * (gaps / counts)[reading]
    x = np.full((*times.shape, values.shape[1]), np.nan, np.float32)
    x[series, point[part == 0]] = values
    return Stamped(*map(torch.from_numpy, (x, times, ends)))


def at_whole_times(z: Tensor, times: Tensor, points: int) -> Tensor:
    """States (paths, series, own points, units), interpolated at the times 0, 1, ... `points`."""
    wanted = torch.arange(points + 1).to(times).minimum(times[:, -1:])
    after = torch.searchsorted(times, wanted).clamp(min=1)
    t0, t1, rows = times.gather(1, after - 1), times.gather(1, after), torch.arange(len(times))
    share = ((wanted - t0) / (t1 - t0)).to(z)[..., None]
    return z[:, rows[:, None], after - 1].lerp(z[:, rows[:, None], after], share)
