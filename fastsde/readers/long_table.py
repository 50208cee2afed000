"""A long table: a row for each series and time, or for each single reading."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa

from fastsde.readers import columns, panel
from fastsde.readers.channels import channels_to_read, indicator_channels, pivot, row_variables
from fastsde.readers.labels import complete, folded, one_spelling, to_labels
from fastsde.readers.numbers import decimal_mark, is_gap
from fastsde.readers.options import Options
from fastsde.readers.quantities import is_text, to_quantities
from fastsde.readers.text import TEXT, as_text, is_blank, read_table, shown
from fastsde.readers.times import are_numbers, to_times

LONE_SERIES = "1"


def read_long_table(text: bytes, options: Options) -> panel.Contents:
    start, separator = columns.find_header(text, options)
    table = columns.named_columns(*read_table(text, separator, start), options)
    return from_cells(table, separator, options)


def from_cells(
    table: pd.DataFrame, separator: str, options: Options, typed: pd.DataFrame | None = None
) -> panel.Contents:
    """`table` has line numbers for its index, and named columns of text or floats.

    `typed` is the same table in the file's own types, if it has such.
    """
    roles = columns.find_roles(table, options)
    X, index, decimal = _panel(table, roles, separator, options)
    if options.unlabelled:
        cells = table if typed is None else typed.loc[table.index]
        if "value" in roles:
            cells = cells[[roles[role] for role in ("series", "time", "label") if role in roles]]
        is_first = ~pd.Index(panel.row_keys(index)).duplicated()
        return panel.Contents(X, None, cells.set_axis(index)[is_first], roles)
    if "label" not in roles:
        return panel.Contents(X, None)
    cells = table[roles["label"]]
    labels = to_labels(cells if options.regression else as_text(cells), decimal, options)
    labels = _one_label_per_series(labels, index, options)
    return panel.Contents(X, complete(labels, "series", options))


def _panel(
    table: pd.DataFrame, roles: dict[str, str], separator: str, options: Options
) -> tuple[pd.DataFrame, pd.MultiIndex, str]:
    """The channels, the series and time of each of the table's rows, and its decimal mark."""
    texts = {role: as_text(table[roles[role]]) for role in ("series", "time") if role in roles}
    others = [name for name in table.columns if name not in roles.values()]
    indicators, variables = indicator_channels(table, others, options), None
    if "value" in roles:
        variables = row_variables(table[roles["variable"]], table[roles["value"]], options)
    channels = channels_to_read(table, others, indicators, variables, options)
    plain = [name for name in channels if name in others]
    for name in plain:
        _check_not_text(table[name], "series" not in roles, options)

    numeric = {
        "time": are_numbers(texts["time"], options),
        "value": True,
        "label": options.regression,
    }
    numbers = plain + [name for role, name in roles.items() if numeric.get(role)]
    decimal = decimal_mark(table[numbers], separator, options)
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        index_job = pool.submit(_index, texts.get("series"), texts["time"], decimal, options)
        jobs = {
            name: pool.submit(to_quantities, table[name], decimal, options, f"column {shown(name)}")
            for name in plain
        }
    index, values = index_job.result(), {name: job.result() for name, job in jobs.items()}
    values |= {name: indicators[name] for name in channels if name in indicators}
    if variables is None:
        X = pd.DataFrame(values, index, copy=False)
        X = panel.one_row_per_time(X, table.index, options, _hint(table, roles))
    else:
        wanted = variables.where(variables.isin(channels))
        X = pivot(values, wanted, table[roles["value"]], index, decimal, options)
    return X if list(X.columns) == channels else X.reindex(columns=channels), index, decimal


def _index(
    ids: pd.Series | None, stamps: pd.Series, decimal: str, options: Options
) -> pd.MultiIndex:
    if ids is None:
        ids = pd.Series(LONE_SERIES, stamps.index, TEXT)
    if (blank := is_blank(ids)).any():
        line = ids.index[blank.argmax()]
        raise ValueError(f"line {line} has no series id. Fill it in, or pass --skip-lines {line}.")
    series = one_spelling(ids, "series ids", folded, options).array
    times = to_times(stamps, decimal, options)
    index = panel.index_of(series, times)
    if times.categories.dtype.kind == "m" and ":" in stamps.iloc[0]:
        # Times of day would be sorted wrongly across midnight.
        seconds = pd.Series(times.categories.total_seconds()[times.codes])
        steps = seconds.groupby(series.codes).diff()
        if times.categories[-1] < pd.Timedelta(days=1) and (steps < -12 * 3600).any():
            line = stamps.index[steps.argmin()]
            raise ValueError(
                f"line {line} goes back to the time {shown(stamps[line])}. If that is past "
                "midnight, add the dates. If not, sort the rows or pass --date-format '%H:%M:%S'."
            )
    return index


def _hint(table: pd.DataFrame, roles: dict[str, str]) -> str:
    """What else a repeated time may mean."""
    if "series" not in roles:
        return " If it has several series, pass --series-column NAME."
    if table.shape[1] - len(roles) in (2, 3):
        return " If each row is one reading, pass --variable-column NAME --value-column NAME."
    return ""


def _check_not_text(cells: pd.Series, lacks_ids: bool, options: Options) -> None:
    if is_text(cells, options):
        line, text = next(each for each in cells.items() if not is_gap(each[1], options))
        name = shown(cells.name)
        raise ValueError(
            f"the column {name} holds no numbers: line {line} has {shown(text)}. Write it as plain "
            f"numbers, or pass --ignore {name}, --categories {name} or "
            f"--{'series' if lacks_ids else 'variable'}-column {name}."
        )


def _one_label_per_series(labels: pd.Series, index: pd.MultiIndex, options: Options) -> pd.Series:
    """A label may stand on every row of its series, or on some only."""
    labels = labels.astype("category")
    codes, names = labels.cat.codes.to_numpy(), labels.cat.categories
    series, rows = index.codes[0], np.flatnonzero(codes >= 0)
    chosen = np.full(len(index.levels[0]), -1)
    chosen[series[rows]] = codes[rows]
    if (chosen[series[rows]] != codes[rows]).any():
        rows = rows[panel.row_keys(index)[rows].argsort(kind="stable")]
        if options.changing_labels is None:
            name = series[rows][chosen[series[rows]] != codes[rows]][0]
            twins = labels.iloc[rows[series[rows] == name]].drop_duplicates()
            (line, first), (other_line, second), *_ = twins.items()
            raise ValueError(
                f"series {shown(index.levels[0][name])} has the label {shown(first)} on line "
                f"{line}, but {shown(second)} on line {other_line}. A series has one label: "
                "correct it, or pass --changing-labels first or last."
            )
        ends = pd.Series(codes[rows]).groupby(series[rows]).agg(options.changing_labels)
        chosen[ends.index] = ends
    return pd.Series(np.append(names.to_numpy(object), np.nan)[chosen], index.levels[0])
