"""A long table: a row for each series and time, with a column for each channel and the label."""

import csv
import dataclasses
import re

import numpy as np
import pandas as pd

from fastsde.readers import panel
from fastsde.readers.labels import complete, folded, one_spelling, to_labels
from fastsde.readers.numbers import decimal_mark, is_gap, is_number, to_numbers
from fastsde.readers.options import Options
from fastsde.readers.text import listed, read_table, shown
from fastsde.readers.times import are_numbers, to_times

_SUBJECTS = ("series", "instance", "case", "subject", "patient", "record")
# Matched whatever their case, spaces and underscores. "y" is too often a channel to be a label.
ROLES = {
    "series": ("id", *_SUBJECTS, *(f"{name}id" for name in _SUBJECTS)),
    "time": ("time", "t", "date", "datetime", "timestamp", "step"),
    "label": ("label", "class", "target"),
}
SEPARATORS = ",;\t|"
MAX_TITLE_LINES = 50


def read_long_table(lines: list[str], options: Options) -> panel.Data:
    start, separator = _find_header(lines, options)
    table = _named_columns(*read_table(lines, separator, start=start), options)
    roles = _roles(list(table.columns), options)
    others = [name for name in table.columns if name not in roles.values()]
    keys = {folded(name) for name in others}
    # Where the channels are listed, a column to ignore need not be there.
    ignored = [name for name in options.ignore if not options.channels or folded(name) in keys]
    channels = panel.chosen(others, dataclasses.replace(options, ignore=ignored))
    for name in channels:
        _check_not_text(table[name], options)

    ids, stamps = table[roles["series"]], table[roles["time"]]
    if (ids == "").any():
        line = (ids == "").idxmax()
        raise ValueError(f"line {line} has no series id. Fill it in, or pass --skip-lines {line}.")
    ids = one_spelling(ids, "series ids", folded, options)
    numeric = channels + [roles["time"]] * are_numbers(stamps, options)
    if options.regression and "label" in roles:
        numeric.append(roles["label"])
    decimal = decimal_mark(table[numeric], separator, options)
    times = to_times(stamps, decimal, options)
    values = {
        name: to_numbers(table[name], table.index, decimal, options, f", column {shown(name)}")
        for name in channels
    }
    index = pd.MultiIndex.from_arrays([pd.Index(ids, dtype=object), times], names=panel.LEVELS)
    X = panel.one_row_per_time(pd.DataFrame(values, index), table.index, options)
    if "label" not in roles:
        return X, None
    labels = to_labels(table[roles["label"]], decimal, options)
    return X, complete(_one_label_per_series(labels, index, options), "series", options)


def _candidates(role: str, names: list[str], options: Options) -> list[str]:
    if (given := getattr(options, f"{role}_column")) is not None:
        matches = [name for name in names if folded(name) == folded(given)]
        return [given] if given in matches else matches
    taken = (options.series_column, options.time_column, options.label_column)
    taken_names = {folded(name) for name in (*taken, *options.channels, *options.ignore) if name}
    return [
        name
        for name in names
        if re.sub(r"[ _.-]", "", folded(name)) in ROLES[role] and folded(name) not in taken_names
    ]


def _find_header(lines: list[str], options: Options) -> tuple[int, str]:
    """The line that names the series and time columns, or else the first of the widest lines."""
    scores = {}
    for start, line in enumerate(lines[:MAX_TITLE_LINES]):
        for separator in options.separator or SEPARATORS:
            cells = csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True)
            names = [name.strip() for name in next(cells)]
            found = sum(bool(_candidates(role, names, options)) for role in ("series", "time"))
            if found == 2:
                return start, separator
            is_words = not any(map(is_number, names))
            scores[start, separator] = (len(names) > 2, found, is_words * sum(map(bool, names)))
    return max(scores, key=scores.__getitem__)


def _named_columns(table: pd.DataFrame, widths: pd.Series, options: Options) -> pd.DataFrame:
    if len(table) < 2:
        raise ValueError("it has no rows below a line of column names.")
    names, rows = table.iloc[0], table.iloc[1:]
    names = names[names != ""]
    if len(names) < 3 or sum(not is_number(name) for name in names) < 2:
        raise ValueError(
            f"line {table.index[0]} has {listed(names, 4)}, not the names of a series id, a time "
            "and a channel. Add them, or pass --separator if it is none of , ; | and tab. "
            "(A UCR .tsv file has no names: pass --skip-lines for what stands above its rows.)"
        )
    width = names.index[-1] + 1
    misfits = (widths.iloc[1:] < width) | (rows.iloc[:, widths.iloc[0] :] != "").any(axis=1)
    if misfits.any():
        line = misfits.idxmax()
        raise ValueError(
            f"line {line} has {widths[line]} cells, but the header has {width}. Correct it "
            f"(a cell that holds the separator needs quotes), or pass --skip-lines {line}."
        )
    if names.duplicated().any():
        twin = names[names.duplicated()].iloc[0]
        raise ValueError(f"two columns are named {shown(twin)}. Rename one of them.")
    for column, cells in rows.drop(columns=names.index).items():
        # pandas and R write their row numbers first, under no name.
        is_row_number = column == 0 and cells.is_unique and cells.str.isdigit().all()
        if (cells != "").any() and not is_row_number and not options.channels:
            raise ValueError(
                f"column {column + 1} has values but no name. Name it, or list those to read "
                "with --channels."
            )
    return rows[names.index].set_axis(list(names), axis=1)


def _roles(names: list[str], options: Options) -> dict[str, str]:
    roles = {}
    for role in ROLES:
        found = _candidates(role, names, options)
        if len(found) > 1:
            raise ValueError(
                f"each of {listed(found)} could be the {role} column. Pass --{role}-column NAME."
            )
        if found:
            roles[role] = found[0]
        elif role != "label" or options.require_labels:
            given = getattr(options, f"{role}_column")
            raise ValueError(
                f"it has no {role} column{f' {shown(given)}' if given else ''} among "
                f"{listed(names, 20)}. Pass --{role}-column NAME."
            )
    if len(set(roles.values())) < len(roles):
        raise ValueError("the series, time and label columns must be three different ones.")
    return roles


def _check_not_text(cells: pd.Series, options: Options) -> None:
    if any(map(is_number, cells)):
        return
    if texts := [text for text in cells.unique() if not is_gap(text, options)]:
        raise ValueError(
            f"the column {shown(cells.name)} holds no numbers: line {(cells == texts[0]).idxmax()} "
            f"has {shown(texts[0])}. Write it as plain numbers, "
            f"or pass --ignore {shown(cells.name)}."
        )


def _one_label_per_series(labels: pd.Series, index: pd.MultiIndex, options: Options) -> pd.Series:
    """A label may stand on every row of its series, or on some only."""
    rows = pd.DataFrame({"label": labels.to_numpy(), "line": labels.index}, index)
    series = rows.sort_index(kind="stable").groupby(level="series")["label"]
    changes = series.nunique() > 1
    if changes.any() and options.changing_labels is None:
        name = changes.idxmax()
        first, second = np.asarray(rows.loc[name].dropna().drop_duplicates("label"))[:2]
        raise ValueError(
            f"series {shown(name)} has the label {shown(first[0])} on line {int(first[1])}, but "
            f"{shown(second[0])} on line {int(second[1])}. A series has one label: correct it, or "
            "pass --changing-labels first or last."
        )
    return series.agg(options.changing_labels or "first")
