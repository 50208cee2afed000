"""Frames of one series or many: time is the index's last level, and the others name the series."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from fastsde.estimators.common.panel import Panel

MTYPES = ["pd.DataFrame", "pd-multiindex", "pd_multiindex_hier"]


def is_timed(data: Any) -> bool:
    """Whether `data` is such a frame, or a Series. A nested frame is not."""
    if not isinstance(data, pd.Series | pd.DataFrame):
        return False
    return not data.size or not isinstance(data.iloc[(0,) * data.ndim], pd.Series | np.ndarray)


def refuse_categories(frame: pd.DataFrame) -> None:
    for name, column in frame.items():
        has_objects = column.dtype.kind == "O" and column.notna().any()
        if has_objects and not is_numeric_dtype(column.infer_objects()):
            raise TypeError(f"Channel {name!r} of X is categorical. Encode it or remove it.")


def times(frame: pd.DataFrame) -> pd.Index:
    return frame.index.get_level_values(-1)


def series_numbers(frame: pd.DataFrame) -> np.ndarray:
    """Each row's series, counted in order of appearance."""
    if frame.index.nlevels == 1:
        return np.zeros(len(frame), int)
    levels = list(range(frame.index.nlevels - 1))
    return frame.groupby(level=levels, sort=False, dropna=False).ngroup().to_numpy()


def sorting(frame: pd.DataFrame) -> np.ndarray:
    """The positions of the rows, by series and then by time."""
    return np.lexsort((pd.factorize(times(frame), sort=True)[0], series_numbers(frame)))


def as_panel(frame: pd.DataFrame, in_steps: Callable[[pd.Index], Any] = pd.Index) -> Panel:
    """Its rows are in the order of `sorting`. `in_steps` may turn the times into numbers."""
    index = pd.MultiIndex.from_arrays([series_numbers(frame), in_steps(times(frame))])
    panel = Panel.read(frame.set_axis(index))
    return dataclasses.replace(panel, labels=frame.index[sorting(frame)])


def with_times(index: pd.Index, new: Any) -> pd.Index:
    """`index` with another last level."""
    if index.nlevels == 1:
        return pd.Index(new, name=index.name)
    keys = [index.get_level_values(level) for level in range(index.nlevels - 1)]
    return pd.MultiIndex.from_arrays([*keys, new], names=index.names)


def export(frame: pd.DataFrame) -> dict[str, Any]:
    """The frame as values that `saving` can write."""
    return {
        "levels": [_export(frame.index.get_level_values(i)) for i in range(frame.index.nlevels)],
        "names": list(frame.index.names),
        "columns": frame.columns.tolist(),
        "values": frame.to_numpy(float, na_value=np.nan),
    }


def restore(state: dict[str, Any]) -> pd.DataFrame:
    index = pd.MultiIndex.from_arrays(list(map(_restore, state["levels"])), names=state["names"])
    index = index if index.nlevels > 1 else index.get_level_values(0)
    return pd.DataFrame(state["values"], index, state["columns"])


def _export(level: pd.Index) -> dict[str, Any]:
    if isinstance(level, pd.PeriodIndex):
        return {"values": level.asi8, "period": level.freqstr}
    if isinstance(level, pd.DatetimeIndex) and level.tz is not None:
        # dateutil's zones have no name that pandas reads back, other than their file's.
        file = getattr(level.tz, "_filename", None)
        zone = f"dateutil/{file.rpartition('zoneinfo/')[2]}" if file else str(level.tz)
        return {"values": level.tz_convert(None).to_numpy(), "zone": zone}
    return {"values": level.to_numpy()}


def _restore(state: dict[str, Any]) -> pd.Index:
    if "period" in state:
        return pd.PeriodIndex.from_ordinals(state["values"], freq=state["period"])
    level = pd.Index(state["values"])
    return level.tz_localize("UTC").tz_convert(state["zone"]) if "zone" in state else level
