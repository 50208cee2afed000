"""The Monash forecasting archive's .tsf: a row is a series' attributes, and then its values.

sktime's reader takes only a path, names no line in an error, and moves weekly dates to Sundays.
"""

import re

import numpy as np
import pandas as pd

from fastsde.readers import archives, panel
from fastsde.readers.cells import TEXT
from fastsde.readers.dates import to_dates
from fastsde.readers.labels import complete
from fastsde.readers.options import Options
from fastsde.readers.wording import shown

_TAGS = ("@relation", "@attribute", "@frequency", "@horizon", "@missing", "@equallength")
_MONTHS = {"monthly": 1, "quarterly": 3, "yearly": 12}
_STEPS = {"minutely": "1min", "half_hourly": "30min", "hourly": "1h", "daily": "1D", "weekly": "7D"}


def read(text: bytes, options: Options) -> panel.Data:
    header, lines = archives.sections(text, _TAGS, "#")
    kinds = [
        "".join(rest.casefold().split()[-1:]) for _, tag, rest in header if tag == "@attribute"
    ]
    frequency = next((rest.casefold() for _, tag, rest in header if tag == "@frequency"), None)
    rows = {number: line.split(":") for number, line in lines.items()}
    for line, row in rows.items():
        if len(row) != len(kinds) + 1:
            raise ValueError(
                f"line {line} has {len(row) - 1} colons, but a .tsf row has one after each of its "
                f"{len(kinds)} attributes. (It writes times as 2024-01-31 12-30-00.)"
            )
    series = archives.to_series({n: [row.pop().rstrip(",")] for n, row in rows.items()}, options)
    X = archives.to_frame(series, options, is_padded=False)
    places, times = (X.index.get_level_values(level).to_numpy() for level in (0, 1))
    cells = pd.DataFrame(rows.values(), list(rows)).map(str.strip)
    if "date" in kinds and frequency:
        starts = cells[kinds.index("date")].astype(TEXT)
        starts = to_dates(starts, options.date_format or "%Y-%m-%d %H-%M-%S").as_unit("us")
        times = _later(starts[places], times, frequency)
    names = cells.loc[:, [kind == "string" for kind in kinds]].to_numpy()
    # The first names that tell the series apart.
    for count in range(1, names.shape[1] + 1):
        if (ids := pd.Index(["/".join(row[:count]) for row in names], dtype=object)).is_unique:
            places = ids[places]
            break
    index = pd.MultiIndex.from_arrays([places, times], names=panel.LEVELS)
    return X.set_axis(index).sort_index(), complete(None, "line", options)


def _later(starts: pd.DatetimeIndex, steps: np.ndarray, frequency: str) -> np.ndarray:
    if frequency in _MONTHS:
        months = starts.to_numpy("M8[M]") + steps * np.timedelta64(_MONTHS[frequency], "M")
        lengths = ((months + np.timedelta64(1, "M")).astype("M8[D]") - months).astype(int)
        days = np.where(starts.is_month_end, lengths, np.minimum(starts.day, lengths))
        return months + (days - 1).astype("m8[D]") + (starts - starts.normalize()).to_numpy()
    step = _STEPS.get(frequency, frequency.replace("_", " "))
    if not (frequency in _STEPS or re.fullmatch(r"[1-9]\d{0,3} (second|minute|hour|day)s?", step)):
        known = ", ".join([*_STEPS, *_MONTHS])
        raise ValueError(f"its @frequency {shown(frequency)} is not like 10_minutes, nor {known}.")
    return starts.to_numpy() + steps * pd.Timedelta(step).to_timedelta64().astype("m8[us]")
