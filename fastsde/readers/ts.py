"""sktime's .ts format.

sktime's own reader skips unknown tags, checks no row against the header, lower-cases labels and
takes fractional time stamps for dates.
"""

import dataclasses
import re

import numpy as np
import pandas as pd

from fastsde.readers import panel
from fastsde.readers.labels import complete, to_labels
from fastsde.readers.numbers import to_numbers
from fastsde.readers.options import Options
from fastsde.readers.text import TEXT, shown, split_cells, suggestion
from fastsde.readers.times import to_times

_FLAGS = ("@timeStamps", "@missing", "@univariate", "@equalLength", "@classLabel", "@targetLabel")
_COUNTS = ("@dimensions", "@dimension", "@seriesLength")
_TAGS = {tag.casefold(): tag for tag in ("@problemName", *_FLAGS, *_COUNTS, "@data")}
_PAIR = re.compile(r"\(([^()]*),([^(),]*)\)")
# Dates hold colons too, but only inside brackets.
_STAMPED_COLON = re.compile(r":(?![^()]*\))")

Rows = dict[int, list[str]]


@dataclasses.dataclass
class Header:
    flags: dict[str, bool] = dataclasses.field(default_factory=dict)
    counts: dict[str, int] = dataclasses.field(default_factory=dict)
    classes: list[str] = dataclasses.field(default_factory=list)
    lines: int = 0


def read_ts(lines: list[str], options: Options) -> panel.Data:
    header = _header(lines)
    is_stamped, is_target = header.flags.get("@timeStamps"), header.flags.get("@targetLabel", False)
    has_label = is_target or header.flags.get("@classLabel")
    rows = {
        number: _STAMPED_COLON.split(line.strip()) if is_stamped else line.strip().split(":")
        for number, line in enumerate(lines[header.lines :], header.lines + 1)
        if line.strip() and not line.lstrip().startswith(("#", "%"))
    }
    if not rows:
        raise ValueError("it has no series after @data.")
    # sktime's writers end each channel with a colon, even where no label follows.
    if all(len(row) > 1 and not row[-1].strip() for row in rows.values()):
        declared = [count for tag, count in header.counts.items() if tag != "@seriesLength"]
        fields = len(next(iter(rows.values()))) - bool(has_label)
        if fields > declared[0] if declared else not has_label:
            rows = {line: row[:-1] for line, row in rows.items()}
    labels = None
    if has_label:
        if bare := [line for line, row in rows.items() if len(row) < 2]:
            raise ValueError(f"line {bare[0]} has no ':' and label, which the header promises.")
        options = dataclasses.replace(options, regression=options.regression or is_target)
        texts = pd.Series({line: row.pop().strip() for line, row in rows.items()}, dtype=TEXT)
        labels = to_labels(texts, ".", options, header.classes)
    _check_shapes(rows, header)
    if is_stamped:
        X = _stamped(rows, options)
    else:
        X = panel.from_arrays(panel.unpadded_if_padded(_regular(rows, options)), options)
    return X, complete(labels, "line", options)


def _header(lines: list[str]) -> Header:
    header = Header()
    for header.lines, line in enumerate(lines, 1):
        if not line.strip() or line.lstrip().startswith(("#", "%")):
            continue
        word, *values = line.split()
        tag, value = _TAGS.get(word.casefold()), "".join(values[:1]).casefold()
        if tag is None and word.startswith("@"):
            raise ValueError(
                f"line {header.lines} has the unknown tag {shown(word)}."
                + (suggestion(word, _TAGS.values()) or f" Tags are {', '.join(_TAGS.values())}.")
            )
        if tag == "@data":
            if not {"@classLabel", "@targetLabel"} & header.flags.keys():
                raise ValueError("its header needs @classLabel or @targetLabel, true or false.")
            return header
        if tag in _FLAGS:
            if value not in ("true", "false"):
                raise ValueError(
                    f"line {header.lines}: {tag} is {shown(value)}, not true or false."
                )
            header.flags[tag] = value == "true"
        if tag in _COUNTS:
            if not re.fullmatch(r"-?[0-9]{1,18}", value):
                raise ValueError(f"line {header.lines}: {tag} is {shown(value)}, not a count.")
            header.counts[tag] = int(value)
        if tag == "@classLabel":
            header.classes = values[1:]
    raise ValueError("it has no line that says @data, which must stand before the series.")


def _check_shapes(rows: Rows, header: Header) -> None:
    def length(channel: str) -> int:
        if header.flags.get("@timeStamps"):
            return channel.count("(")
        return channel.count(",") + 1 if channel.strip() else 0

    first, row = next(iter(rows.items()))
    counts = [(len(row), f"line {first} has {len(row)}")]
    lengths = []
    for tag, count in header.counts.items():
        rule = (count, f"the header says {tag} {count}")
        if tag != "@seriesLength":
            counts.insert(0, rule)
        elif count > 0 and header.flags.get("@equalLength", True):
            lengths.append(rule)
    if header.flags.get("@univariate"):
        counts.insert(0, (1, "the header says @univariate true"))
    if header.flags.get("@equalLength"):
        rule_text = f"the header says @equalLength true and line {first} has {length(row[0])}"
        lengths.append((length(row[0]), rule_text))

    for line, row in rows.items():
        sizes = [length(channel) for channel in row]
        faults = [f"{len(row)} channels, but {why}" for count, why in counts if len(row) != count]
        faults += [f"{n} values, but {why}" for count, why in lengths for n in sizes if n != count]
        if header.flags.get("@missing") is False and re.search(r"\?|nan", "".join(row).casefold()):
            faults.append("a gap, but the header says @missing false")
        if faults:
            raise ValueError(f"line {line} has {faults[0]}. Correct one of them.")
        if not any(sizes):
            raise ValueError(f"line {line} has no values. Remove it, or pass --skip-lines {line}.")


def _regular(rows: Rows, options: Options) -> list[np.ndarray]:
    texts = [channel for row in rows.values() for channel in row]
    cells, sizes = split_cells(texts, [line for line, row in rows.items() for _ in row])
    channels = iter(np.split(to_numbers(cells, ".", options), sizes.cumsum()))
    series = [np.full((max(each), len(each)), np.nan) for each in sizes.reshape(len(rows), -1)]
    for array in series:
        for column, values in zip(array.T, channels, strict=False):
            column[: len(values)] = values
    return series


def _stamped(rows: Rows, options: Options) -> pd.DataFrame:
    records = []
    for series, (line, row) in enumerate(rows.items()):
        for channel, text in enumerate(row):
            if rest := _PAIR.sub("", text).strip(", \t"):
                raise ValueError(
                    f"line {line} has {shown(rest)} outside any (time,value) pair, but the header "
                    "says @timeStamps true. Correct one of them."
                )
            pairs = _PAIR.findall(text)
            records += [(line, series, channel, t.strip(), value.strip()) for t, value in pairs]
    table = pd.DataFrame(records, columns=["line", "series", "channel", "time", "value"])
    table = table.set_index("line").astype({"time": TEXT, "value": TEXT})
    table["time"] = np.asarray(to_times(table["time"], ".", options))
    table["value"] = to_numbers(table["value"], ".", options)
    names = panel.channel_names(len(row))
    columns = {
        names[channel]: panel.one_row_per_time(
            part.set_index(panel.LEVELS)[["value"]], part.index, options
        )["value"]
        for channel, part in table.groupby("channel")
    }
    return pd.DataFrame(columns).sort_index().reindex(columns=panel.chosen(names, options))
