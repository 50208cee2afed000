"""Weka's .arff as the archives use it: an attribute to a time, relational for several channels.

No library reads all of it: sktime's reader skips the header and stumbles on comments and quotes,
SciPy's has no string labels, and scikit-learn's no relational attributes.
"""

import dataclasses
import re

import numpy as np
import pandas as pd

from fastsde.readers import panel
from fastsde.readers.columns import ROLES
from fastsde.readers.labels import complete, to_labels
from fastsde.readers.numbers import to_numbers
from fastsde.readers.options import Options
from fastsde.readers.text import TEXT, shown, split_cells, suggestion

_TAGS = ("@relation", "@attribute", "@end", "@data")
_NUMERIC = ("numeric", "real", "integer")
_QUOTED = "|".join(rf"{quote}(?:[^{quote}\\]++|\\.|{quote * 2})*+{quote}" for quote in "'\"")
_ATTRIBUTE = re.compile(
    rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(\{{(?:{_QUOTED}|[^}}])*+\}}|\{{.*\}}|\w+)",
    re.IGNORECASE,
)
# A cell and what ends it. Weka parts cells by commas or white space, but people also write labels
# such as `very low` and `5%` with no quotes, so commas alone are tried first.
_BY_COMMAS = re.compile(rf"\s*+(?:({_QUOTED})\s*+(,|%.*|$)|([^,]*?)\s*(,|(?<=\s)%.*|$))")
_AS_WEKA = re.compile(rf"({_QUOTED}|[^\s,%]+)|%.*")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", **{mark: mark for mark in "\\'\"%"}}


def read_arff(lines: list[str], options: Options) -> panel.Data:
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

    rows, texts = _rows(lines, start, length, is_relational, has_label, kind)
    X = panel.from_arrays(panel.unpadded_if_padded(_values(rows, length, options)), options)
    if not has_label:
        return X, None
    options = dataclasses.replace(options, regression=options.regression or kind in _NUMERIC)
    classes = _classes(kind, set(texts))
    if classes or kind in _NUMERIC:
        # Only the header can tell a comment that touches its label from a label with a % in it.
        texts = texts.where(texts.isin(classes), texts.str.replace(r"%.*", "", regex=True))
    return X, complete(to_labels(texts, ".", options, classes), "line", options)


def _header(lines: list[str]) -> tuple[list[tuple[str, str]], int]:
    """Each attribute's name and kind, and how many lines the header has."""
    attributes = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        tag = line.split()[0].partition("%")[0].casefold()
        if tag not in _TAGS:
            raise ValueError(
                f"line {number} starts with {shown(line.split()[0])}, but up to @data each line "
                f"must start with one of {', '.join(_TAGS)}.{suggestion(tag, _TAGS)}"
            )
        if tag == "@attribute":
            if not (match := _ATTRIBUTE.match(line.strip())):
                raise ValueError(f"line {number}: @attribute needs a name and a type.")
            kind = match[2] if match[2].startswith("{") else match[2].casefold()
            attributes.append((_unquoted(match[1]), kind))
        if tag == "@data" and attributes:
            return attributes, number
    raise ValueError("it needs @attribute lines and then @data.")


def _follows_end(header: list[str]) -> bool:
    tags = [line.split()[0].casefold() for line in header if line.strip()]
    return "@end" in tags and tags[-2] == "@attribute"


def _cells(text: str, count: int | None = None) -> list[str]:
    """With their quotes. Weka's reading is taken where it alone gives `count` cells."""
    cells = []
    for match in _BY_COMMAS.finditer(text):
        cells.append(match[1] or match[3])
        if "," not in (match[2], match[4]):
            break
    if count is None or len(cells) == count:
        return cells
    return words if len(words := _words(text)) == count else cells


def _words(text: str) -> list[str]:
    return list(filter(None, _AS_WEKA.findall(text)))


def _unquoted(cell: str) -> str:
    if not re.fullmatch(_QUOTED, cell):
        return cell.strip("'\"").strip()
    escapes = rf"\\(.)|{cell[0] * 2}"
    return re.sub(
        escapes, lambda m: _ESCAPES.get(m[1], m[0]) if m[1] else cell[0], cell[1:-1]
    ).strip()


def _classes(kind: str, labels: set[str]) -> list[str]:
    if not kind.startswith("{"):
        return []
    # No comment starts inside the braces.
    cells = re.findall(rf"\s*({_QUOTED}|[^,]*?)\s*(?:,|$)", kind[1:-1])
    if len(list(filter(None, cells))) == 1 and _unquoted(cells[0]) not in labels:
        cells = _words(kind[1:-1])
    if any(cell[:1] in ("'", '"') and not re.fullmatch(_QUOTED, cell) for cell in cells):
        raise ValueError(f"the list of classes {shown(kind)} has an unclosed quote.")
    return [_unquoted(cell) for cell in cells if cell]


def _rows(
    lines: list[str], start: int, length: int, is_relational: bool, has_label: bool, kind: str
) -> tuple[dict[int, list[str]], pd.Series]:
    """By line: each channel's values with commas between them, and the label."""
    rows, labels = {}, {}
    listed = {name.strip() for name in kind[1:-1].split(",") if not re.search("['\"]", name)}
    for number, line in enumerate(map(str.strip, lines[start:]), start + 1):
        if not line.strip(", \t"):
            continue
        if line.startswith("{"):
            raise ValueError("its rows are sparse ({index value, ...}). Save it as a dense file.")
        count = (1 if is_relational else length) + has_label
        # A last cell that the header lists as it stands has no comment in it.
        rest = line.rpartition(",")[0] if line.rpartition(",")[2].strip() in listed else line
        is_plain = line.count(",") == count - 1 and not re.search("['\"%]", rest)
        cells = line.split(",") if is_plain else _cells(line, count)
        # Weka lets a weight in braces end a row.
        if len(cells) == count + 1 and re.fullmatch(r"\{.*\}", cells[-1]):
            raise ValueError(f"line {number} ends in a weight, {shown(cells[-1])}. Remove it.")
        labels[number] = _unquoted(cells.pop().strip()) if has_label else ""
        if not is_relational:
            if any("," in cell for cell in cells if not is_plain):
                raise ValueError(f"line {number} has a comma in a number. Write 1234.5.")
            rows[number] = [",".join(cells).replace("'", "").replace('"', "")]
        elif len(cells) == 1 and re.fullmatch(_QUOTED, cells[0]):
            channels = cells[0][1:-1].replace("\\t", "\t").split("\\n")
            rows[number] = [each if "," in each else ",".join(each.split()) for each in channels]
        else:
            raise ValueError(
                f"line {number} must be a series in quotes{', then a label' * has_label}, "
                "as the header says."
            )
    if not rows:
        raise ValueError("it has no series after @data.")
    return rows, pd.Series(labels, dtype=TEXT)


def _values(rows: dict[int, list[str]], length: int, options: Options) -> list[np.ndarray]:
    first, count = next((line, len(channels)) for line, channels in rows.items())
    for line, channels in rows.items():
        if len(channels) != count:
            raise ValueError(
                f"line {line} has {len(channels)} channels, but line {first} has {count}."
            )
    lines = np.repeat(list(rows), count)
    cells, sizes = split_cells([channel for row in rows.values() for channel in row], lines)
    if (odd := sizes != length).any():
        raise ValueError(
            f"line {lines[odd][0]} has {sizes[odd][0]} values, but the header lists {length}. "
            "Correct one of them; ? stands for a gap."
        )
    return list(to_numbers(cells, ".", options).reshape(-1, count, length).transpose(0, 2, 1))
