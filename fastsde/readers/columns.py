"""A table's header, and what each of its columns is for."""

import io
import itertools
import re
import warnings

import pandas as pd

from fastsde.readers import panel
from fastsde.readers.cells import TEXT, as_text, is_blank
from fastsde.readers.dates import is_date
from fastsde.readers.disguises import is_count
from fastsde.readers.numbers import is_number
from fastsde.readers.options import Options
from fastsde.readers.quantities import is_text
from fastsde.readers.wording import folded, is_among, listed, shown

_SUBJECTS = ("series", "instance", "case", "subject", "patient", "record")
# Matched whatever their case, spaces and underscores. "y" is too often a channel to be a label.
ROLES = {
    "series": ("id", "uniqueid", *_SUBJECTS, *(f"{name}id" for name in _SUBJECTS)),
    "time": ("time", "t", "date", "datetime", "timestamp", "step"),
    "label": ("label", "class", "target"),
    "variable": (
        *("variable", "parameter", "channel", "measurement", "feature"),
        *("sensor", "signal", "metric", "kind", "name"),
    ),
    "value": ("value", "reading", "result"),
}
Roles = dict[str, list[str]]
SEPARATORS = ",;\t|"
MAX_TITLE_LINES = 50
_CALENDAR = {"year": "", "month": "-", "day": "-", "hour": " ", "minute": ":"}


def find_header(text: bytes, options: Options) -> tuple[str, int]:
    """The line that names the series and time columns, or else the first of the widest lines."""
    scores = {}
    for start, line in enumerate(itertools.islice(io.BytesIO(text), MAX_TITLE_LINES)):
        line = re.sub(rb'".*?"', lambda cell: re.sub(rb"[,;|]", b" ", cell[0]), line[:2000])
        for separator in options.separator or SEPARATORS:
            names = [name.strip(' "\t\n') for name in line.decode(errors="ignore").split(separator)]
            found = sum(bool(candidates(role, names, options)) for role in ("series", "time"))
            if found == 2:
                return separator, start
            is_wide = len(names) >= 3 - options.unlabelled
            scores[separator, start] = (is_wide, found, min(sum(map(bool, names[1:])), 50))
    return max(scores, key=scores.__getitem__)


def named_columns(table: pd.DataFrame, widths: pd.Series, options: Options) -> pd.DataFrame:
    """The rows below the first, which names their columns."""
    if len(table) < 2:
        raise ValueError("it has no rows below a line of column names.")
    names, rows, room = table.iloc[0].astype(object), table.iloc[1:], widths.iloc[0]
    # R's write.table leaves the cell above the row numbers out.
    is_shifted = table.shape[1] == room + 1 and (widths.iloc[1:] == room + 1).all()
    if is_shifted and not is_blank(rows[room]).all() and rows[0].is_unique and is_count(rows[0]):
        names, room = names.shift(fill_value=""), room + 1
    # pandas gives an index no name.
    if not (names[0] or candidates("time", list(names), options)):
        dated = [column for column in rows.columns[:50] if _has_dates(rows[column])]
        needs_ids = not (dated or candidates("series", list(names), options))
        names[0] = "time" if 0 in dated else "series" * (needs_ids and is_text(rows[0], options))
    names = names[names != ""]
    misfits = widths.iloc[1:] <= names.index[-1]
    for _, cells in rows.iloc[:, room:].items():
        misfits |= ~is_blank(cells)
    if misfits.any():
        line = misfits.idxmax()
        raise ValueError(
            f"line {line} has {widths[line]} cells, but the header has {names.index[-1] + 1}. "
            f"Correct it (put quotes around a separator in a cell), or pass --skip-lines {line}."
        )
    for column, cells in rows.drop(columns=names.index).items():
        if options.channels or is_blank(cells).all():
            continue
        if column >= names.index[0] or not is_count(cells):
            raise ValueError(
                f"column {column + 1} has values but no name. Name it, or list those to read "
                "with --channels."
            )
        warnings.warn(f"Column {column + 1} only numbers the rows, and is left out.", stacklevel=1)
    return rows[names.index].set_axis(list(names), axis=1)


def with_joined_times(table: pd.DataFrame, options: Options) -> pd.DataFrame:
    """A date and a time of day, or a year, a month and so on, become one column."""
    names = [] if options.time_column else unclaimed(list(table), options)
    found = candidates("time", names, options)
    marks = {"date": "", "time": " "} if found else _CALENDAR
    parts = [panel.find(n, names) for n in itertools.takewhile(lambda n: is_among(n, names), marks)]
    dated = [name for name in names[:50] if len(parts) > 1 and _has_dates(table[name])]
    has_clock = dated and dated[0] == parts[0] and ":" in str(table[parts[1]].iloc[0])[:3]
    if not (has_clock if found else len(parts) > 1 and not dated):
        return table
    times = as_text(table[parts[0]])
    for part, mark in zip(parts[1:], list(marks.values())[1:], strict=False):
        times = times + mark + as_text(table[part])
    return table.drop(columns=parts).assign(time=times + ":00" * (len(parts) == 4))


def find_roles(table: pd.DataFrame, options: Options) -> Roles:
    """The columns that could have each role."""
    names = list(table.columns)
    found = {role: candidates(role, names, options) for role in ROLES}
    if not found["time"] and not options.time_column:
        found["time"] = [name for name in unclaimed(names, options)[:50] if _has_dates(table[name])]
    if options.unlabelled and not options.label_column:
        # What is to be forecast is often called the target.
        found["label"] = [name for name in found["label"] if folded(name) != "target"]
    if not options.variable_column:
        # Where every listed channel is a column, what the other columns hold does not matter.
        are_columns = options.channels and all(is_among(name, names) for name in options.channels)
        texts = (name for name in found["variable"] if is_text(table[name], options))
        found["variable"] = [] if are_columns else list(texts)
    return found


def settle_roles(found: Roles, names: list[str], options: Options) -> dict[str, str]:
    """The column that has each role, of those that a long table fills."""
    if len(names) < 2 or (not any(found.values()) and any(map(is_number, names))):
        raise ValueError(
            f"it starts with {listed(names, 4)}, not the names of its columns. Add them, or pass "
            "--separator if it is none of , ; | and tab. (The UCR archive's rows need no names in "
            "a .tsv file: pass --skip-lines for what stands above them.)"
        )
    needed = {role for role in ROLES if getattr(options, f"{role}_column") and role != "label"}
    needed |= {"time"} if options.unlabelled else {"series", "time"}
    needed |= {"label"} if options.require_labels else set()
    if needed & {"variable", "value"} or (found["variable"] and found["value"]):
        needed |= {"variable", "value"}
    else:
        found = found | {"variable": [], "value": []}
    for role, columns in found.items():
        if len(columns) > 1:
            raise ValueError(
                f"each of {listed(columns)} could be the {role} column. Pass --{role}-column NAME."
            )
        if role in needed and not columns:
            given = getattr(options, f"{role}_column")
            wide = " If it has a column for each time, name those by date, or t1, t2 and so on."
            raise ValueError(
                f"it has no {role} column{f' {shown(given)}' if given else ''} among "
                f"{listed(names, 20)}. Pass --{role}-column NAME.{wide * (not found['time'])}"
            )
    roles = {role: columns[0] for role, columns in found.items() if columns}
    if len(set(roles.values())) < len(roles):
        raise ValueError(f"the {', '.join(roles)} columns must all be different ones.")
    return roles


def candidates(role: str, names: list[str], options: Options) -> list[str]:
    if (given := getattr(options, f"{role}_column")) is not None:
        return [given] if given in names else [name for name in names if is_among(name, [given])]
    return [n for n in unclaimed(names, options) if re.sub(r"[ _.-]", "", folded(n)) in ROLES[role]]


def unclaimed(names: list[str], options: Options) -> list[str]:
    """Those that no option names."""
    taken = [getattr(options, f"{role}_column") for role in ROLES]
    taken = [*filter(None, taken), *options.channels, *options.ignore, *options.categories]
    return [name for name in names if not is_among(name, taken)]


def _has_dates(cells: pd.Series) -> bool:
    return cells.dtype.kind == "M" or (cells.dtype == TEXT and is_date(cells.iloc[0]))
