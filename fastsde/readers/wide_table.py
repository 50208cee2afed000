"""A wide table: a row for each series, and a column for each time."""

import re

import numpy as np
import pandas as pd

from fastsde.readers.cells import TEXT, check_size, is_blank
from fastsde.readers.columns import Roles, unclaimed
from fastsde.readers.dates import is_date
from fastsde.readers.disguises import ID_NAME, is_count
from fastsde.readers.numbers import NUMERIC_GAPS, number
from fastsde.readers.options import Options
from fastsde.readers.quantities import is_duration, is_text
from fastsde.readers.wording import folded

_TIME_WORDS = ("t", "time", "step", "d", "day", "w", "week", "month", "year", "hour", "att")


def melted(table: pd.DataFrame, found: Roles, options: Options) -> pd.DataFrame | None:
    """As a long table, or None if it is not wide. `found` is given the new columns' roles."""
    names = [name for name in unclaimed(list(table), options) if [name] not in found.values()]
    first, ids = table.iloc[:, 0], found["series"]
    is_id = is_text(first, options) or (is_count(first) and ID_NAME.fullmatch(first.name))
    if not (ids or options.series_column) and first.name in names and first.is_unique and is_id:
        ids = [names.pop(0)]
    is_keyed = not table.duplicated(ids + found["variable"]).any() if ids else bool(found["label"])
    if len(stamps := _stamps(names, is_keyed)) < 3:
        return None
    check_size(len(table) * len(stamps), table.shape[1] - len(stamps) + 2)
    cells = table[stamps.index]
    if cells.dtypes.nunique() > 1:
        cells = cells.astype(TEXT).fillna("") if TEXT in [*cells.dtypes] else cells.astype(float)
    values = pd.concat([column for _, column in cells.items()])
    is_gap = values.str.lower().isin(NUMERIC_GAPS) if values.dtype == TEXT else is_blank(values)
    gaps = np.reshape(np.asarray(is_gap, bool), (len(stamps), -1))
    # Gaps that only ever end a row are padding, unless the times are dates.
    is_padded = (gaps[1:] >= gaps[:-1]).all() and gaps[-2].any() and not gaps[0].any()
    is_padded &= stamps["time"].str.fullmatch(r"\d{1,3}").any()
    kept = np.flatnonzero(~(gaps & is_padded))
    columns, rows = np.divmod(kept, len(table))
    new = {"date": stamps["time"].array[columns], "value": values.array[kept]}
    if stamps["variable"].nunique() > 1:
        new["variable"] = stamps["variable"].array[columns]
    if not (ids or options.series_column):
        new["series"] = pd.array(rows, "int64[pyarrow]")
    found |= {"series": ids} | {name.replace("date", "time"): [name] for name in new}
    return table.drop(columns=stamps.index).iloc[rows].assign(**new)


def _stamps(names: list[str], is_keyed: bool) -> pd.DataFrame:
    """The variable and time of each column that is a date, a number, or like t1 and pulse_1."""
    timed = [name for name in names if is_duration(name) or is_date(name)]
    numbers = pd.Series({name: number(name, ".") for name in names}, dtype=float).dropna()
    if not timed and is_keyed and (numbers.diff().gt(0).sum() + 1 == len(numbers)):
        timed = list(numbers.index)
    parts = {name: ("", name) for name in timed}
    if not parts:
        matches = (re.fullmatch(r"(\D+?)[ _.-]?(\d+)", name) for name in names)
        parts = {match[0]: (match[1], match[2]) for match in matches if match}
    stamps = pd.DataFrame(list(parts.values()), list(parts), ["variable", "time"], TEXT)
    stamps = stamps[stamps.groupby("variable")["time"].transform("size") >= 3]
    # Beside an unknown column, which may hold the times, s1 and s2 are rather channels.
    is_clear = bool(timed) or all(folded(word) in _TIME_WORDS for word in stamps["variable"])
    return stamps if is_clear or (is_keyed and len(stamps) == len(names)) else stamps.iloc[:0]
