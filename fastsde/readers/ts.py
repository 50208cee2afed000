"""sktime's .ts format.

sktime's own reader skips unknown tags, checks no row against the header, lower-cases labels and
takes fractional time stamps for dates.
"""

import dataclasses
import re

import pandas as pd

from fastsde.readers import archives, panel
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


def read(text: bytes, options: Options) -> panel.Data:
    header, lines = archives.sections(text, ("@problemName", *_FLAGS, *_COUNTS), "#%")
    says = {tag: _value(*line) for line in header if (tag := line[1]) != "@problemName"}
    if not {"@classLabel", "@targetLabel"} & says.keys():
        raise ValueError("its header needs @classLabel or @targetLabel, true or false.")
    is_stamped, is_target = says.get("@timeStamps"), bool(says.get("@targetLabel"))
    has_label = is_target or bool(says.get("@classLabel"))
    # Dates hold colons too, but only inside brackets.
    rows = {n: re.split(r":(?![^()]*\))" if is_stamped else ":", line) for n, line in lines.items()}
    count = 1 if says.get("@univariate") else says.get("@dimensions", says.get("@dimension"))
    # sktime's writers end each channel with a colon, even where no label follows.
    is_spare = len(next(iter(rows.values()))) > count + has_label if count else not has_label
    if is_spare and all(len(row) > 1 and not row[-1].strip() for row in rows.values()):
        rows = {line: row[:-1] for line, row in rows.items()}
    labels = None
    if has_label:
        if bare := [line for line, row in rows.items() if len(row) < 2]:
            raise ValueError(f"line {bare[0]} has no ':' and label, which the header promises.")
        options = dataclasses.replace(options, regression=options.regression or is_target)
        texts = pd.Series({line: row.pop().strip() for line, row in rows.items()}, dtype=TEXT)
        classes = [n for _, tag, rest in header if tag == "@classLabel" for n in rest.split()[1:]]
        labels = to_labels(texts, ".", options, classes)
    _check_rows(rows, says, count)
    if is_stamped:
        X = _stamped(rows, options)
    else:
        X = archives.to_frame(archives.to_series(rows, options), options, None)
    return X, complete(labels, "line", options)


def _value(line: int, tag: str, rest: str) -> int:
    word = "".join(rest.split()[:1]).casefold()
    if not re.fullmatch("true|false" if tag in _FLAGS else "-?[0-9]{1,18}", word):
        kind = "true or false" if tag in _FLAGS else "a count"
        raise ValueError(f"line {line}: {tag} is {shown(word)}, not {kind}.")
    return word == "true" if tag in _FLAGS else int(word)


def _check_rows(rows: Rows, says: dict[str, int], count: int | None) -> None:
    mark = "(" if says.get("@timeStamps") else ","
    stated = max(says.get("@seriesLength", 0), 0) * says.get("@equalLength", True)
    length, rule = stated, f"@seriesLength {stated}" if stated else "@equalLength true"
    for line, row in rows.items():
        sizes = [text.count(mark) + (mark == ",") if text.strip() else 0 for text in row]
        length = length or sizes[0] * says.get("@equalLength", False)
        faults = [
            f"{n} values, but the header says {rule}" for n in sizes if length and n != length
        ]
        if count and len(row) != count:
            tag = "@univariate true" if says.get("@univariate") else f"@dimensions {count}"
            faults.insert(0, f"{len(row)} channels, but the header says {tag}")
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
    names, channels = panel.channel_names(archives.channel_count(rows)), table["channel"].to_numpy()
    wanted = panel.chosen(names, options.channels, options.ignore)
    readings = {name: values[channels == names.index(name)] for name in wanted}
    return panel.from_readings(index, table.index, readings, options)
