"""A long table's header, and what each of its columns is for."""

import csv
import itertools
import re
import warnings

import numpy as np
import pandas as pd

from fastsde.readers.labels import folded
from fastsde.readers.numbers import is_number, plain_numbers
from fastsde.readers.options import Options
from fastsde.readers.quantities import is_text
from fastsde.readers.text import TEXT, each_line, is_blank, listed, shown
from fastsde.readers.times import is_date

_SUBJECTS = ("series", "instance", "case", "subject", "patient", "record")
# Matched whatever their case, spaces and underscores. "y" is too often a channel to be a label.
ROLES = {
    "series": ("id", *_SUBJECTS, *(f"{name}id" for name in _SUBJECTS)),
    "time": ("time", "t", "date", "datetime", "timestamp", "step"),
    "label": ("label", "class", "target"),
    "variable": (
        *("variable", "parameter", "channel", "measurement", "feature"),
        *("sensor", "signal", "metric", "kind", "name"),
    ),
    "value": ("value", "reading", "result"),
}
SEPARATORS = ",;\t|"
MAX_TITLE_LINES = 50
# What pandas, R, readr, Arrow and Spark call row numbers that they wrote or read back.
_ROW_NUMBERS = re.compile(
    r"(?i:unnamed: ?\d+(\.\d+)?|index|level_0|row[ _.]?(names?|number|no|id)?)"
    r"|\.\.\.\d+|X\.\d+|__index_level_\d+__|_c0|#"
)


def find_header(text: bytes, options: Options) -> tuple[int, str]:
    """The line that names the series and time columns, or else the first of the widest lines."""
    scores = {}
    for start, line in enumerate(itertools.islice(each_line(text), MAX_TITLE_LINES)):
        for separator in options.separator or SEPARATORS:
            cells = csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True)
            names = [name.strip() for name in next(cells)]
            found = sum(bool(_candidates(role, names, options)) for role in ("series", "time"))
            if found == 2:
                return start, separator
            is_words = not any(map(is_number, names))
            is_wide = len(names) >= _least_columns(options)
            scores[start, separator] = (is_wide, found, is_words * sum(map(bool, names)))
    return max(scores, key=scores.__getitem__)


def named_columns(table: pd.DataFrame, widths: pd.Series, options: Options) -> pd.DataFrame:
    """The rows below the first, which names their columns."""
    if len(table) < 2:
        raise ValueError("it has no rows below a line of column names.")
    names, rows, room = table.iloc[0].astype(object), table.iloc[1:], widths.iloc[0]
    # R's write.table leaves the cell above the row numbers out.
    is_shifted = table.shape[1] == room + 1 and (widths.iloc[1:] == room + 1).all()
    if is_shifted and not is_blank(rows[room]).all() and rows[0].is_unique and _counts(rows[0]):
        names, room = names.shift(fill_value=""), room + 1
    # pandas gives an index of dates no name.
    if not names[0] and not _candidates("time", list(names), options) and is_date(rows.iat[0, 0]):
        names[0] = "time"
    names = names[names != ""]
    least = _least_columns(options)
    if len(names) < least or sum(not is_number(name) for name in names) < 2:
        raise ValueError(
            f"line {table.index[0]} has {listed(names, 4)}, not the names of "
            f"{'a series id, ' * (least > 2)}a time and a channel. Add them, or pass --separator "
            "if it is none of , ; | and tab. "
            "(A UCR .tsv file has no names: pass --skip-lines for what stands above its rows.)"
        )
    width = names.index[-1] + 1
    misfits = widths.iloc[1:] < width
    for _, cells in rows.iloc[:, room:].items():
        misfits |= ~is_blank(cells)
    if misfits.any():
        line = misfits.idxmax()
        raise ValueError(
            f"line {line} has {widths[line]} cells, but the header has {width}. Correct it "
            f"(a cell that holds the separator needs quotes), or pass --skip-lines {line}."
        )
    check_names(names)
    for column, cells in rows.drop(columns=names.index).items():
        if options.channels or is_blank(cells).all():
            continue
        if column >= names.index[0] or not _counts(cells):
            raise ValueError(
                f"column {column + 1} has values but no name. Name it, or list those to read "
                "with --channels."
            )
        warnings.warn(f"Column {column + 1} only numbers the rows, and is left out.", stacklevel=1)
    return rows[names.index].set_axis(list(names), axis=1)


def check_names(names: pd.Series) -> None:
    if names.duplicated().any():
        twin = names[names.duplicated()].iloc[0]
        raise ValueError(f"two columns are named {shown(twin)}. Rename one of them.")


def find_roles(table: pd.DataFrame, options: Options) -> dict[str, str]:
    """The column that has each role, of those that this table fills."""
    names = list(table.columns)
    found = {role: _candidates(role, names, options) for role in ROLES}
    needed = {role for role in ROLES if getattr(options, f"{role}_column") and role != "label"}
    needed |= {"time"} if options.unlabelled else {"series", "time"}
    needed |= {"label"} if options.require_labels else set()
    if not found["time"] and not options.time_column:
        firsts = table.iloc[0].items()
        found["time"] = [name for name, cell in firsts if isinstance(cell, str) and is_date(cell)]
    if options.unlabelled and not options.label_column:
        # What is to be forecast is often called the target.
        found["label"] = [name for name in found["label"] if folded(name) != "target"]
    if not options.variable_column:
        # Where every listed channel is a column, what the other columns hold does not matter.
        is_wide = options.channels and {*map(folded, options.channels)} <= {*map(folded, names)}
        texts = (name for name in found["variable"] if is_text(table[name], options))
        found["variable"] = [] if is_wide else list(texts)
    if needed & {"variable", "value"} or (found["variable"] and found["value"]):
        needed |= {"variable", "value"}
    else:
        found["variable"] = found["value"] = []

    for role, columns in found.items():
        if len(columns) > 1:
            raise ValueError(
                f"each of {listed(columns)} could be the {role} column. Pass --{role}-column NAME."
            )
        if role in needed and not columns:
            given = getattr(options, f"{role}_column")
            raise ValueError(
                f"it has no {role} column{f' {shown(given)}' if given else ''} among "
                f"{listed(names, 20)}. Pass --{role}-column NAME."
            )
    roles = {role: columns[0] for role, columns in found.items() if columns}
    if len(set(roles.values())) < len(roles):
        raise ValueError(f"the {', '.join(roles)} columns must all be different ones.")
    return roles


def without_row_numbers(table: pd.DataFrame, names: list[str], options: Options) -> list[str]:
    """Row numbers give a sorted label away. Listed in `--channels`, they are read all the same."""
    if options.channels:
        return names
    numbering = [name for name in names if name in table and _numbers_rows(table, name)]
    if numbering == names:
        return names
    for name in numbering:
        warnings.warn(
            f"The column {shown(name)} only numbers the rows, and is left out. "
            "To read it, list it with the others in --channels.",
            stacklevel=1,
        )
    return [name for name in names if name not in numbering]


def _numbers_rows(table: pd.DataFrame, name: str) -> bool:
    cells = table[name]
    # R calls the unnamed first column X or V1, which elsewhere are fine names for a channel.
    if _ROW_NUMBERS.fullmatch(name) or (name in ("X", "V1") and name == table.columns[0]):
        return _counts(cells)
    # Under any other name, only a full count of many rows is beyond doubt.
    if len(cells) < 20 or not _counts(head := cells.iloc[:1000]):
        return False
    if head.astype(float).max() > len(cells) or not _counts(cells):
        return False
    values = np.sort(cells.astype(float))
    return bool(values[0] <= 1 and (np.diff(values) == 1).all())


def _counts(cells: pd.Series) -> bool:
    """Whole numbers that never repeat, or that rise by one and now and then start again."""
    if cells.dtype != TEXT or not cells.str.isdigit().all():
        return False
    if (values := plain_numbers(cells, ".", Options())) is None:
        return False
    steps = np.diff(values)
    return bool(2 * (steps == 1).sum() > len(steps) or pd.Index(values).is_unique)


def _candidates(role: str, names: list[str], options: Options) -> list[str]:
    if (given := getattr(options, f"{role}_column")) is not None:
        matches = [name for name in names if folded(name) == folded(given)]
        return [given] if given in matches else matches
    taken = [getattr(options, f"{other}_column") for other in ROLES]
    taken += [*options.channels, *options.ignore, *options.categories]
    taken_names = {folded(name) for name in taken if name}
    return [
        name
        for name in names
        if re.sub(r"[ _.-]", "", folded(name)) in ROLES[role] and folded(name) not in taken_names
    ]


def _least_columns(options: Options) -> int:
    return 2 if options.unlabelled else 3
