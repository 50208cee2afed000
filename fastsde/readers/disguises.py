"""Numbers that are no readings: row numbers, series ids and marks for a gap."""

import re

import numpy as np
import pandas as pd

from fastsde.readers.cells import distinct
from fastsde.readers.numbers import plain_numbers
from fastsde.readers.options import Options
from fastsde.readers.wording import shown

# What pandas, R, readr, Arrow and Spark call row numbers that they wrote or read back.
_ROW_NUMBERS = re.compile(
    r"(?i:unnamed: ?\d+(\.\d+)?|index|level_0|row[ _.]?(names?|number|no|id)?)"
    r"|\.\.\.\d+|X\.\d+|__index_level_\d+__|_c0|#"
)
ID_NAME = re.compile(
    r".*[a-z]I[Dd]|(?i:.*[ _.-]id|id[ _.-].*|(store|shop|branch|item|product|sku|customer|user"
    r"|account|station|site|location|region|unit|device|machine|engine|sensor|run|trial"
    r"|participant)[ _.-]?(id|no|nr|num|nbr|number|code|key)?)"
)
_NINES = [10**whole - part for whole in range(2, 11) for part in (1, 0.1, 0.01, 0.001)]
_LIMITS = [2**bits - less for bits in (15, 16, 31, 32) for less in (0, 1)]
# Those of well logs, climate models, netCDF and float32.
_FILLS = [999.25, 1e20, 1e30, 9.96921e36, np.finfo(np.float32).max]
_USUAL = np.array([*_NINES, 8888, *_LIMITS, *_FILLS], np.float32)


def numbers_rows(cells: pd.Series, is_first: bool) -> bool:
    # R calls the unnamed first column X or V1, which elsewhere are fine names for a channel.
    if _ROW_NUMBERS.fullmatch(cells.name) or (is_first and cells.name in ("X", "V1")):
        return is_count(cells)
    # Under any other name, only a full count of many rows is beyond doubt.
    values = plain_numbers(cells) if len(cells) >= 20 and is_count(cells.iloc[:100]) else None
    return values is not None and values.min() in (0, 1) and (np.diff(np.sort(values)) == 1).all()


def is_count(cells: pd.Series) -> bool:
    """Whole numbers that never repeat, or that rise by one and now and then start again."""
    values = None if cells.dtype.kind == "f" else plain_numbers(cells)
    if values is None or (abs(values).round() != values).any():
        return False
    return bool(2 * (np.diff(values) == 1).sum() >= len(values) or pd.Index(values).is_unique)


def check_one_series(columns: pd.DataFrame, times: pd.Categorical, readings: pd.DataFrame) -> None:
    """`columns` are those that no option names. `readings` are the channels of the same rows."""
    for name, cells in columns.items():
        (groups, firsts), others = distinct(cells), readings.drop(columns=name, errors="ignore")
        is_grouped = 2 <= len(firsts) <= len(cells) / 2
        if is_grouped and (ID_NAME.fullmatch(name) or _parts_series(groups, times, others)):
            raise ValueError(
                f"the column {shown(name)} looks like the ids of {len(firsts)} series. Pass "
                f"--series-column {shown(name)}. If it is all one series, list that column with "
                "the others in --channels, or --ignore it."
            )


def _parts_series(groups: np.ndarray, times: pd.Categorical, readings: pd.DataFrame) -> bool:
    steps = pd.Series(times.codes.astype(int))
    if (own := steps.groupby(groups).diff()).eq(0).mean() > 0.05:
        return False
    # Each group has each time once, or starts its times again.
    is_in_blocks = np.count_nonzero(np.diff(groups)) == groups.max()
    if steps.duplicated().mean() > 0.3 or (is_in_blocks and own.abs().median() > 1):
        return True
    # Or they take turns at uneven times, and their readings only make sense apart. A weekday can
    # do that too, but comes at even times. A count has values that are rare.
    gaps = pd.Series(times.categories).diff().value_counts(normalize=True)
    if np.bincount(groups).min() < 5 or (len(gaps) < 10 and gaps.iloc[0] > 0.3):
        return False
    readings, groups = readings.iloc[order := steps.argsort()], groups[order]
    apart, together = (each.diff().abs().mean() for each in (readings.groupby(groups), readings))
    return bool((apart < together / 4).any())


def check_markers(X: pd.DataFrame, y: np.ndarray | None, options: Options) -> None:
    for name, values in X.items():
        _check_ends(values.to_numpy(), f"the channel {shown(name)}", options)
    if y is not None and y.dtype.kind == "f":
        _check_ends(y, "the target", options)


def _check_ends(values: np.ndarray, what: str, options: Options) -> None:
    """Refuses the lowest or highest value if it looks like a marker, and stands apart."""
    with np.errstate(over="ignore"):
        rounded = values.astype(np.float32)
    ends = np.array([np.fmin.reduce(rounded), np.fmax.reduce(rounded)])
    recurs = np.array([np.count_nonzero(rounded == end) > 1 for end in ends])
    if not (np.isin(abs(ends), _USUAL) | recurs).any():
        return
    levels = np.unique(rounded[~np.isnan(rounded)])
    is_usual = np.isin(abs(levels), _USUAL)
    suspects, rest = levels[is_usual], levels[~is_usual].astype(float)
    if len(rest):
        beyond = np.maximum(rest[0] - suspects, suspects - rest[-1])
        is_far = beyond > 1.5 * max(np.ptp(rest), abs(rest).max())
        suspects = suspects[is_far | ((suspects < 0) & (rest[0] >= 0))]
    else:
        suspects = suspects[suspects <= -999]
    # Any negative whole number that recurs well below readings that have no sign, as -1 or -200.
    is_lone = len(levels) > 10 and recurs[0] and levels[0] < 0 <= levels[1]
    if is_lone and levels[0].is_integer() and np.ptp(levels[:2]) > 5 * np.median(np.diff(levels)):
        suspects = np.append(suspects, levels[0])
    if len(levels) > 10:  # And any end that recurs, and dwarfs all that lies between the ends.
        suspects = np.append(suspects, ends[recurs & (abs(ends) / 100 > abs(levels[1:-1]).max())])
    for marker in np.setdiff1d(suspects, np.array(options.real_values, np.float32)):
        value = values[np.nanargmin(abs(values - marker))].item()
        text = str(marker if abs(value) < 1e5 else value).removesuffix(".0")
        raise ValueError(
            f"{what} holds {text}, which stands apart from its readings as a mark for a gap does. "
            f"Pass --na-values={text} if it is one, or --real-values={text} if it was measured."
        )
