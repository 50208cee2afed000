"""A long table: a row for each series and time, or for each single reading."""

import numpy as np
import pandas as pd

from fastsde.readers import columns, panel
from fastsde.readers.cells import TEXT, as_text, is_blank, refuse_first
from fastsde.readers.channels import channels_to_read, indicator_channels
from fastsde.readers.dates import have_zones
from fastsde.readers.disguises import check_one_series
from fastsde.readers.labels import complete, to_categories, to_labels
from fastsde.readers.numbers import decimal_mark, is_gap
from fastsde.readers.options import Options
from fastsde.readers.quantities import is_text, to_quantities
from fastsde.readers.times import are_numbers, to_times
from fastsde.readers.wide_table import melted
from fastsde.readers.wording import folded, shown


def from_cells(
    table: pd.DataFrame, separator: str, options: Options, original: pd.DataFrame | None = None
) -> panel.Contents:
    """`original` is the same table in the file's own types, if it has such."""
    original = table if original is None else original
    if (names := table.columns).has_duplicates:
        twin = names[names.duplicated()][0]
        raise ValueError(f"two columns are named {shown(twin)}. Rename one, or add a header.")
    found = columns.find_roles(table := columns.with_joined_times(table, options), options)
    long = None if found["time"] or options.time_column else melted(table, found, options)
    table = table if long is None else long
    roles = columns.settle_roles(found, list(names), options)
    X, index, decimal = _panel(table, roles, separator, options)
    if options.unlabelled:
        is_utc = bool(have_zones(as_text(table[roles["time"]].iloc[:1]))[0])
        cells = original.set_axis(index) if long is None else None
        return panel.Contents(X, None, cells, roles, is_utc)
    if "label" not in roles:
        return panel.Contents(X, None)
    labels = _one_to_a_series(to_labels(table[roles["label"]], decimal, options), index, options)
    return panel.Contents(X, complete(labels, "series", options))


def _panel(
    table: pd.DataFrame, roles: dict[str, str], separator: str, options: Options
) -> tuple[pd.DataFrame, pd.MultiIndex, str]:
    """The channels, the series and time of each of the table's rows, and its decimal mark."""
    cells = {role: table[name] for role, name in roles.items()}
    others = [name for name in table if name not in roles.values()]
    indicators, rows = indicator_channels(table, others, options), {}
    if "value" in roles:
        # A row with neither a variable nor a value only marks a time.
        is_nameless = is_blank(cells["variable"]) & ~is_blank(cells["value"])
        refuse_first(is_nameless, cells["value"], "does not say what its value is of")
        variables = to_categories(cells["variable"], "variables", options, is_absent="".__eq__)
        groups = variables.groupby(variables.array, observed=True).indices
        rows = {name: groups[name] for name in variables.dropna().unique()}
    channels = channels_to_read(table, others, list(rows), list(indicators), options)
    plain = [name for name in channels if name in others]
    for name in plain:
        _check_not_text(table[name], "series" not in roles, options)

    numeric = {"time": are_numbers(cells["time"], options), "label": options.regression}
    numbers = plain + [name for role, name in roles.items() if numeric.get(role, role == "value")]
    decimal = decimal_mark(table[numbers], separator, options)
    ids = cells.get("series", pd.Series("1", table.index, TEXT))
    refuse_first(is_blank(ids), ids, "has no series id")
    ids = to_categories(ids, "series ids", options, folded, "".__eq__).array
    index = panel.index_of(ids, times := to_times(cells["time"], decimal, options))
    _check_midnight(index, cells["time"])
    readings = {name: pd.Series(indicators.get(name, []), dtype=float) for name in channels}
    for name in filter(lambda name: name in rows or name in plain, channels):
        part = cells["value"].iloc[rows[name]] if name in rows else table[name]
        what = f"{'variable' if name in rows else 'column'} {shown(name)}"
        readings[name] = pd.Series(to_quantities(part, decimal, options, what), rows.get(name))
    if "series" not in roles:
        at = max(rows.values(), key=len, default=np.arange(len(table)))
        free = table[columns.unclaimed(others, options)].iloc[at]
        check_one_series(free, times[at], pd.DataFrame(readings, at))
    return panel.from_readings(index, table.index, readings, options), index, decimal


def _check_midnight(index: pd.MultiIndex, stamps: pd.Series) -> None:
    """Times of day would be sorted wrongly across it."""
    times = index.levels[1]
    if times.dtype.kind == "m" and stamps.dtype == TEXT and times[-1] < pd.Timedelta(days=1):
        steps = pd.Series(times.total_seconds()[index.codes[1]]).groupby(index.codes[0]).diff()
        if (steps < -12 * 3600).any() and ":" in (stamp := stamps.iloc[row := steps.argmin()]):
            raise ValueError(
                f"line {stamps.index[row]} goes back to the time {shown(stamp)}. If that is past "
                "midnight, add the dates. If not, sort the rows or pass --date-format '%H:%M:%S'."
            )


def _check_not_text(cells: pd.Series, lacks_ids: bool, options: Options) -> None:
    if is_text(cells, options):
        line, text = next(each for each in as_text(cells).items() if not is_gap(each[1], options))
        name = shown(cells.name)
        raise ValueError(
            f"the column {name} holds no numbers: line {line} has {shown(text)}. Write it as plain "
            f"numbers, or pass --ignore {name}, --categories {name} or "
            f"--{'series' if lacks_ids else 'variable'}-column {name}."
        )


def _one_to_a_series(labels: pd.Series, index: pd.MultiIndex, options: Options) -> pd.Series:
    """A label may stand on every row of its series, or on some only."""
    rows = labels.to_frame("label").assign(series=index.codes[0], time=index.codes[1]).dropna()
    firsts = rows.drop_duplicates(["series", "label"])
    if not firsts["series"].is_unique:
        rows = rows.sort_values(["series", "time"])
        if options.changing_labels is None:
            code = firsts["series"][firsts["series"].duplicated()].iloc[0]
            twins = rows["label"][rows["series"] == code].drop_duplicates()
            (line, first), (other_line, second), *_ = twins.items()
            raise ValueError(
                f"series {shown(index.levels[0][code])} has the label {shown(first)} on line "
                f"{line}, but {shown(second)} on line {other_line}. A series has one label: "
                "correct it, or pass --changing-labels first or last."
            )
        firsts = rows.drop_duplicates("series", keep=options.changing_labels)
    return firsts["label"].set_axis(index.levels[0][firsts["series"]]).reindex(index.levels[0])
