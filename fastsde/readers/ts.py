"""sktime's .ts format.

sktime's own reader skips unknown tags, checks no row against the header, lower-cases labels and
takes fractional time stamps for dates.
"""

import dataclasses
import re

import pandas as pd

from fastsde.readers import panel, tagged
from fastsde.readers.cells import TEXT
from fastsde.readers.labels import complete, to_labels
from fastsde.readers.numbers import to_numbers
from fastsde.readers.options import Options
from fastsde.readers.times import to_times
from fastsde.readers.wording import shown

_FLAGS = ("@timeStamps", "@missing", "@univariate", "@equalLength", "@classLabel", "@targetLabel")
_COUNTS = ("@dimensions", "@dimension", "@seriesLength")
_PAIR = re.compile(r"\(([^()]*),([^(),]*)\)")

Rows = dict[int, list[str]]


def read_ts(text: bytes, options: Options) -> panel.Data:
    header, lines = tagged.sections(text, ("@problemName", *_FLAGS, *_COUNTS), "#%")
    says = {tag: _value(*line) for line in header if (tag := line[1]) != "@problemName"}
    if not {"@classLabel", "@targetLabel"} & says.keys():
        raise ValueError("its header needs @classLabel or @targetLabel, true or false.")
    is_stamped, has_label = (
        says.get("@timeStamps"),
        says.get("@classLabel") or says.get("@targetLabel"),
    )
    # Dates hold colons too, but only inside brackets.
    rows = {n: re.split(r":(?![^()]*\))" if is_stamped else ":", line) for n, line in lines.items()}
    count = 1 if says.get("@univariate") else says.get("@dimensions", says.get("@dimension"))
    # sktime's writers end each channel with a colon, even where no label follows.
    if all(len(row) > 1 and not row[-1].strip() for row in rows.values()):
        fields = len(next(iter(rows.values()))) - bool(has_label)
        rows = (
            {n: row[:-1] for n, row in rows.items()}
            if fields > (count or fields - (not has_label))
            else rows
        )
    labels = None
    if has_label:
        if bare := [line for line, row in rows.items() if len(row) < 2]:
            raise ValueError(f"line {bare[0]} has no ':' and label, which the header promises.")
        if says.get("@targetLabel"):
            options = dataclasses.replace(options, regression=True)
        texts = pd.Series({line: row.pop().strip() for line, row in rows.items()}, dtype=TEXT)
        classes = [n for _, tag, rest in header if tag == "@classLabel" for n in rest.split()[1:]]
        labels = to_labels(texts, ".", options, classes)
    _check_rows(rows, says, count)
    if is_stamped:
        X = _stamped(rows, options)
    else:
        X = panel.from_arrays(panel.unpadded(tagged.to_series(rows, options)), options)
    return X, complete(labels, "line", options)


def _value(line: int, tag: str, rest: str) -> int:
    word = "".join(rest.split()[:1]).casefold()
    if not re.fullmatch("true|false" if tag in _FLAGS else "-?[0-9]{1,18}", word):
        kind = "true or false" if tag in _FLAGS else "a count"
        raise ValueError(f"line {line}: {tag} is {shown(word)}, not {kind}.")
    return word == "true" if tag in _FLAGS else int(word)


def _check_rows(rows: Rows, says: dict[str, int], count: int | None) -> None:
    def length(channel: str) -> int:
        if says.get("@timeStamps"):
            return channel.count("(")
        return channel.count(",") + 1 if channel.strip() else 0

    first, row = next(iter(rows.items()))
    tag = "@univariate true" if says.get("@univariate") else f"@dimensions {count}"
    counts = {f"the header says {tag}": count, f"line {first} has {len(row)}": len(row)}
    lengths = {}
    if (stated := says.get("@seriesLength", 0)) > 0 and says.get("@equalLength", True):
        lengths[f"the header says @seriesLength {stated}"] = stated
    elif says.get("@equalLength"):
        lengths[f"it says @equalLength true and line {first} has {length(row[0])}"] = length(row[0])
    for line, row in rows.items():
        sizes = [length(channel) for channel in row]
        faults = [
            f"{len(row)} channels, but {why}" for why, n in counts.items() if n and n != len(row)
        ]
        faults += [f"{m} values, but {why}" for why, n in lengths.items() for m in sizes if m != n]
        if says.get("@missing") is False and re.search(r"\?|nan", "".join(row).casefold()):
            faults.append("a gap, but the header says @missing false")
        if faults:
            raise ValueError(f"line {line} has {faults[0]}. Correct one of them.")
        if not any(sizes):
            raise ValueError(f"line {line} has no values. Remove it, or pass --skip-lines {line}.")


def _stamped(rows: Rows, options: Options) -> pd.DataFrame:
    records = []
    for series, (line, row) in enumerate(rows.items()):
        for channel, text in enumerate(row):
            if rest := _PAIR.sub("", text).strip(", \t"):
                raise ValueError(
                    f"line {line} has {shown(rest)} outside any (time,value) pair, but the header "
                    "says @timeStamps true. Correct one of them."
                )
            records += [(line, series, channel, *map(str.strip, p)) for p in _PAIR.findall(text)]
    table = pd.DataFrame(records, columns=["line", "series", "channel", "time", "value"])
    table = table.set_index("line").astype({"time": TEXT, "value": TEXT})
    index = panel.index_of(pd.Categorical(table["series"]), to_times(table["time"], ".", options))
    values = pd.Series(to_numbers(table["value"], ".", options))
    names, channels = panel.channel_names(len(row)), table["channel"].to_numpy()
    wanted = panel.chosen(names, options.channels, options.ignore)
    readings = {name: values[channels == names.index(name)] for name in wanted}
    return panel.from_readings(index, table.index, readings, options)
