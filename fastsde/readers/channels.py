"""A long table's channels: which of them to read, and those that categories become."""

import warnings
from collections.abc import Iterable

import numpy as np
import pandas as pd

from fastsde.readers import panel
from fastsde.readers.cells import check_size
from fastsde.readers.disguises import numbers_rows
from fastsde.readers.labels import to_categories
from fastsde.readers.options import Options
from fastsde.readers.wording import folded, is_among, listed, shown

MAX_LEVELS = 100


def channels_to_read(
    table: pd.DataFrame, others: list[str], variables: list[str], made: list[str], options: Options
) -> list[str]:
    """In order, from the `others` columns, the `variables`, and the levels `made` of categories."""
    if twins := {*variables, *made} & set(others):
        raise ValueError(f"{listed(twins)} names both a column and a variable. Rename one of them.")
    names = [n for n in others if not is_among(n, options.categories)] + variables + made
    if not options.channels:
        ignored = {panel.find(name, others + variables + made) for name in options.ignore}
        names = [name for name in names if name not in ignored]
        numbering = [
            n for n in names if n in table and numbers_rows(table[n], n == table.columns[0])
        ]
        # Row numbers give a sorted label away.
        for name in numbering if numbering != names else ():
            names.remove(name)
            warnings.warn(
                f"The column {shown(name)} only numbers the rows, and is left out. "
                "To read it, list it with the others in --channels.",
                stacklevel=1,
            )
        return panel.chosen(names, (), ())
    wanted = [each for name in options.channels for each in levels_of(name, made) or [name]]
    absent = [name for name in wanted if not is_among(name, names)]
    if variables and 0 < len(absent) < len(wanted):
        warnings.warn(f"No row has a reading of {listed(absent)}.", stacklevel=1)
        names += absent
    return panel.chosen(names, wanted, [name for name in options.ignore if is_among(name, names)])


def levels_of(column: str, channels: Iterable[str]) -> list[str]:
    """The channels that a column of categories became."""
    return [name for name in channels if folded(name).startswith(f"{folded(column)}=")]


def indicator_channels(
    table: pd.DataFrame, others: list[str], options: Options
) -> dict[str, np.ndarray]:
    """A channel of 0 and 1, such as `sex=F`, for each level of each column of categories."""
    indicators: dict[str, np.ndarray] = {}
    for given in options.categories:
        cells = table[panel.find(given, others)]
        levels = to_categories(cells, "categories", options).cat
        if len(levels.categories) > MAX_LEVELS:
            raise ValueError(
                f"the column {shown(cells.name)} has {len(levels.categories):,} different values, "
                f"and the limit for categories is {MAX_LEVELS}. Group them, or --ignore it."
            )
        check_size(len(table), len(indicators) + len(levels.categories))
        codes = {f"{cells.name}={level}": code for code, level in enumerate(levels.categories)}
        # A model's levels need not all occur in new data, which in turn may have others.
        known = levels_of(given, options.channels)
        if known and (new := [name for name in codes if not is_among(name, known)]):
            warnings.warn(f"{listed(new)} is none of {listed(known)}.", stacklevel=1)
        codes |= {name: -2 for name in known if not is_among(name, codes)}
        for name, code in codes.items():
            indicators[name] = np.where(levels.codes < 0, np.nan, levels.codes == code)
    return indicators
