"""Noticing a column of series ids under another name, before its series are merged into one."""

import re

import numpy as np
import pandas as pd

from fastsde.readers.cells import distinct
from fastsde.readers.wording import shown

ID_NAME = re.compile(
    r".*[a-z]I[Dd]|(?i:.*[ _.-]id|id[ _.-].*|(store|shop|branch|item|product|sku|customer|user"
    r"|account|station|site|location|region|unit|device|machine|engine|sensor|run|trial"
    r"|participant)[ _.-]?(id|no|nr|num|nbr|number|code|key)?)"
)


def check_one_series(columns: pd.DataFrame, times: pd.Categorical, readings: pd.DataFrame) -> None:
    """`columns` are those that no option names. `readings` are the channels of the same rows."""
    for name, cells in columns.items():
        groups, firsts = distinct(cells)
        others = readings.drop(columns=name, errors="ignore")
        if 2 <= len(firsts) <= len(cells) / 2 and (
            ID_NAME.fullmatch(name) or _parts_series(groups, times, others)
        ):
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
