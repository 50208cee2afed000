"""A long table's channels: its columns, their categories, and the variables in its rows."""

import dataclasses
import warnings
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from fastsde.readers import columns, panel
from fastsde.readers.labels import folded, label_key, one_spelling, without_gaps
from fastsde.readers.options import Options
from fastsde.readers.quantities import to_quantities
from fastsde.readers.text import as_text, check_size, is_blank, listed, shown

MAX_LEVELS = 100


def channels_to_read(
    table: pd.DataFrame,
    others: list[str],
    indicators: dict[str, np.ndarray],
    variables: pd.Series | None,
    options: Options,
) -> list[str]:
    """The names of the channels to read, in order."""
    sources = [panel.find(name, others) for name in options.categories if _is_among(name, others)]
    made = list(indicators)
    if variables is not None:
        # In the order of their first rows, as the columns of the table that was melted.
        made = [*variables.dropna().unique(), *made]
    if twins := set(made) & set(others):
        raise ValueError(f"{listed(twins)} names both a column and a variable. Rename one of them.")
    # Where the channels are listed, a column to ignore need not be there.
    names = [*others, *made]
    ignore = [name for name in options.ignore if not options.channels or _is_among(name, names)]
    ignored = {panel.find(name, names) for name in ignore}
    plain = [name for name in others if name not in ignored and name not in sources]
    kept = columns.without_row_numbers(table, plain + made, options)
    wanted = []
    for name in options.channels:
        if _is_among(name, sources):
            wanted += levels_of(name, indicators)
        else:
            wanted.append(name)
    absent = [name for name in wanted if not _is_among(name, names)]
    if variables is not None and 0 < len(absent) < len(wanted):
        warnings.warn(f"No row has a reading of {listed(absent)}.", stacklevel=1)
        kept += absent
    kept += [name for name in ignored if name not in kept]
    return panel.chosen(kept, dataclasses.replace(options, channels=wanted, ignore=ignore))


def levels_of(column: str, channels: Iterable[str]) -> list[str]:
    """The channels that a column of categories became."""
    return [name for name in channels if folded(name).startswith(f"{folded(column)}=")]


def _is_among(name: str, names: Sequence[str]) -> bool:
    return name in names or folded(name) in map(folded, names)


def indicator_channels(
    table: pd.DataFrame, others: list[str], options: Options
) -> dict[str, np.ndarray]:
    """A channel of 0 and 1, such as `sex=F`, for each level of each column of categories."""
    indicators: dict[str, np.ndarray] = {}
    for given in options.categories:
        cells = as_text(table[panel.find(given, others)])
        levels = one_spelling(without_gaps(cells, options), "categories", label_key, options).cat
        if len(levels.categories) > MAX_LEVELS:
            raise ValueError(
                f"the column {shown(cells.name)} has {len(levels.categories):,} different values, "
                f"and the limit for categories is {MAX_LEVELS}. Group them, or --ignore it."
            )
        check_size(len(table), len(indicators) + len(levels.categories))
        codes = {f"{cells.name}={level}": code for code, level in enumerate(levels.categories)}
        # A model's levels need not all occur in new data, which in turn may have others.
        known = levels_of(given, options.channels)
        if known and (new := [name for name in codes if not _is_among(name, known)]):
            warnings.warn(f"{listed(new)} is none of {listed(known)}.", stacklevel=1)
        codes |= {name: -2 for name in known if not _is_among(name, list(codes))}
        for name, code in codes.items():
            indicators[name] = np.where(levels.codes < 0, np.nan, levels.codes == code)
    return indicators


def row_variables(names: pd.Series, values: pd.Series, options: Options) -> pd.Series:
    """What each row is a reading of. One with neither a name nor a value only marks a time."""
    names = as_text(names)
    if (nameless := is_blank(names) & ~is_blank(values)).any():
        line = names.index[nameless.argmax()]
        raise ValueError(
            f"line {line} does not say what its value is of. Fill {shown(names.name)} in, or pass "
            f"--skip-lines {line}."
        )
    names = names.astype("category")
    names = names.cat.remove_categories(list({""} & set(names.cat.categories)))
    return one_spelling(names, "variables", label_key, options)


def pivot(
    values: dict[str, np.ndarray],
    variables: pd.Series,
    cells: pd.Series,
    index: pd.MultiIndex,
    decimal: str,
    options: Options,
) -> pd.DataFrame:
    """A column for each variable, beside the `values` of the table's own columns."""
    _, firsts, rows = np.unique(panel.row_keys(index), return_index=True, return_inverse=True)
    groups = pd.Series(np.arange(len(cells))).groupby(variables.array, observed=True).indices
    check_size(len(firsts), len(groups) + len(values))
    readings = {name: (np.arange(len(cells)), column) for name, column in values.items()}
    for name, places in groups.items():
        what = f"variable {shown(name)}"
        readings[name] = places, to_quantities(cells.iloc[places], decimal, options, what)
    wide = {}
    for name, (places, numbers) in readings.items():
        places, numbers = places[~np.isnan(numbers)], numbers[~np.isnan(numbers)]
        wide[name] = column = np.full(len(firsts), np.nan)
        column[rows[places]] = numbers
        # The same reading twice is no conflict: a column such as an age repeats on every row.
        if (column[rows[places]] != numbers).any():
            part = pd.DataFrame({name: numbers}, index[places])
            if options.repeated_times is None:
                differs = ~pd.MultiIndex.from_arrays([rows[places], numbers]).duplicated()
                part, places = part[differs], places[differs]
            hint = f" Both are readings of {shown(name)}."
            part = panel.one_row_per_time(part, cells.index[places], options, hint)
            column[np.unique(rows[places])] = part[name]
    return pd.DataFrame(wide, index[firsts], copy=False)
