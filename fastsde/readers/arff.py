"""Weka's .arff as the archives use it: an attribute to a time, relational for several channels.

sktime's reader skips the header and stumbles on comments and quotes, so pandas reads the rows.
"""

import dataclasses
import re
import shlex

import numpy as np
import pandas as pd

from fastsde.readers.labels import complete, to_labels
from fastsde.readers.long_table import ROLES
from fastsde.readers.numbers import to_numbers
from fastsde.readers.options import Options
from fastsde.readers.panel import Data, from_arrays
from fastsde.readers.text import read_table, shown, suggestion

_TAGS = ("@relation", "@attribute", "@end", "@data")
_NUMERIC = ("numeric", "real", "integer")
_ATTRIBUTE = re.compile(r"""@attribute\s+('[^']*'|"[^"]*"|[^\s{]+)\s*(\{.*\}|\w+)""", re.IGNORECASE)


def read_arff(lines: list[str], options: Options) -> Data:
    lines = ["" if line.lstrip().startswith("%") else line for line in lines]
    attributes, start = _header(lines)
    is_relational = attributes[0][1] == "relational"
    name, kind, length = *attributes[-1], len(attributes) - is_relational
    label_names = [options.label_column.casefold()] if options.label_column else ROLES["label"]
    has_label = kind not in _NUMERIC or name.casefold() in label_names
    has_label |= is_relational and _follows_end(lines[:start])
    length -= has_label
    for other, other_kind in attributes[is_relational:][:length]:
        if other_kind not in _NUMERIC:
            raise ValueError(
                f"the attribute {shown(other)} is not numeric. Only the last, the label, may be so."
            )
    if not length:
        raise ValueError("it has no numeric attributes.")
    if not has_label and options.require_labels:
        raise ValueError(
            f"it has no labels. If its last attribute is one, pass --label-column {shown(name)}."
        )

    series, texts = _rows(lines, start, length, is_relational, has_label, options)
    X = from_arrays(series, options)
    if not has_label:
        return X, None
    options = dataclasses.replace(options, regression=options.regression or kind in _NUMERIC)
    return X, complete(to_labels(texts, ".", options, _classes(kind)), "line", options)


def _header(lines: list[str]) -> tuple[list[tuple[str, str]], int]:
    """Each attribute's name and kind, and how many lines the header has."""
    attributes = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        tag = line.split()[0].casefold()
        if tag not in _TAGS:
            raise ValueError(
                f"line {number} starts with {shown(line.split()[0])}, but up to @data each line "
                f"must start with one of {', '.join(_TAGS)}.{suggestion(tag, _TAGS)}"
            )
        if tag == "@attribute":
            if not (match := _ATTRIBUTE.match(line.strip())):
                raise ValueError(f"line {number}: @attribute needs a name and a type.")
            kind = match[2] if match[2].startswith("{") else match[2].casefold()
            attributes.append((match[1].strip("'\""), kind))
        if tag == "@data" and attributes:
            return attributes, number
    raise ValueError("it needs @attribute lines and then @data.")


def _follows_end(header: list[str]) -> bool:
    tags = [line.split()[0].casefold() for line in header if line.strip()]
    return "@end" in tags and tags[-2] == "@attribute"


def _classes(kind: str) -> list[str]:
    if not kind.startswith("{"):
        return []
    words = shlex.shlex(kind[1:-1], posix=True)
    words.whitespace, words.whitespace_split, words.commenters = ",", True, ""
    try:
        return [word.strip() for word in words]
    except ValueError:
        raise ValueError(f"the list of classes {shown(kind)} has an unclosed quote.") from None


def _rows(
    lines: list[str],
    start: int,
    length: int,
    is_relational: bool,
    has_label: bool,
    options: Options,
) -> tuple[list[np.ndarray], pd.Series]:
    first = next((line.strip() for line in lines[start:] if line.strip()), None)
    if first is None:
        raise ValueError("it has no series after @data.")
    if first.startswith("{"):
        raise ValueError("its rows are sparse ({index value, ...}). Save it as a dense file.")
    if is_relational:
        # A whole series is one quoted cell, which can be longer than the csv module allows.
        parts = {
            number: re.fullmatch(r"""(['"])(.*?)\1\s*(?:,(.*))?""", line.strip())
            for number, line in enumerate(lines[start:], start + 1)
            if line.strip()
        }
        rows, texts = {}, {}
        for number, match in parts.items():
            if match is None or (match[3] is not None) != has_label:
                raise ValueError(
                    f"line {number} must be a series in quotes{', then a label' * has_label}, "
                    "as the header says."
                )
            rows[number] = [channel.split(",") for channel in match[2].split("\\n")]
            texts[number] = match[3] or ""
    else:
        table, widths = read_table(lines, ",", start=start, quote="'")
        cells = dict(zip(table.index, table.to_numpy().tolist(), strict=True))
        rows = {line: [row[: widths[line] - has_label]] for line, row in cells.items()}
        texts = {line: row[widths[line] - 1] for line, row in cells.items()}
    labels = pd.Series({line: text.strip().strip("'\"").strip() for line, text in texts.items()})
    return _values(rows, length, options), labels


def _values(rows: dict[int, list[list[str]]], length: int, options: Options) -> list[np.ndarray]:
    if not rows:
        raise ValueError("it has no series after @data.")
    first = next(iter(rows))
    for line, channels in rows.items():
        if len(channels) != len(rows[first]):
            raise ValueError(
                f"line {line} has {len(channels)} channels, "
                f"but line {first} has {len(rows[first])}."
            )
        for channel in channels:
            if len(channel) != length:
                raise ValueError(
                    f"line {line} has {len(channel)} values, but the header lists {length}. "
                    "Correct one of them; ? stands for a gap."
                )
    texts = [cell.strip() for row in rows.values() for channel in row for cell in channel]
    values = to_numbers(texts, np.repeat(list(rows), len(texts) // len(rows)), ".", options)
    return list(values.reshape(len(rows), -1, length).transpose(0, 2, 1))
