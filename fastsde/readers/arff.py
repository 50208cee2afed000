"""Weka's .arff as the archives use it: an attribute to a time, relational for several channels.

No library reads all of it: sktime's reader skips the header and stumbles on comments and quotes,
SciPy's has no string labels, and scikit-learn's no relational attributes.
"""

import dataclasses
import re

import pandas as pd

from fastsde.readers import archives, panel
from fastsde.readers.cells import TEXT
from fastsde.readers.columns import candidates
from fastsde.readers.labels import complete, to_labels
from fastsde.readers.options import Options
from fastsde.readers.wording import shown

_NUMERIC = ("numeric", "real", "integer")
_QUOTED = "|".join(rf"{quote}(?:[^{quote}\\]++|\\.|{quote * 2})*+{quote}" for quote in "'\"")
_ATTRIBUTE = re.compile(rf"({_QUOTED}|[^\s{{]+)\s*(\{{(?:{_QUOTED}|[^}}])*+\}}|\{{.*\}}|\w+)")
_BETWEEN = re.compile(r"\s*,\s*|\s+")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", **{mark: mark for mark in "\\'\"%"}}


def read(text: bytes, options: Options) -> panel.Data:
    header, lines = archives.sections(text, ("@relation", "@attribute", "@end"), "%")
    attributes = [_attribute(line, rest) for line, tag, rest in header if tag == "@attribute"]
    name, kind = attributes[-1] if attributes else ("", "")
    is_relational = any(tag == "@end" for _, tag, _ in header)
    has_label = kind not in _NUMERIC or bool(candidates("label", [name], options))
    has_label |= is_relational and header[-1][1] == "@attribute"
    values = attributes[is_relational : len(attributes) - has_label]
    if not values or (texts := [other for other, its in values if its not in _NUMERIC]):
        what = f"the attribute {shown(texts[0])} is not" if values else "no attribute is"
        raise ValueError(f"{what} numeric. Only the last, the label, may be so.")
    if not has_label and options.require_labels:
        raise ValueError(f"it has no labels. If {shown(name)} is one, pass it as --label-column.")

    rows = {n: _row(n, line, len(values), is_relational, has_label) for n, line in lines.items()}
    series = archives.to_series({line: channels for line, (channels, _) in rows.items()}, options)
    X = archives.to_frame(series, options, None)
    if not has_label:
        return X, None
    options = dataclasses.replace(options, regression=options.regression or kind in _NUMERIC)
    classes = _classes(kind, {rest for _, rest in rows.values()})
    labels = {line: _label(line, rest, classes) for line, (_, rest) in rows.items()}
    labels = to_labels(pd.Series(labels, dtype=TEXT), ".", options, classes)
    return X, complete(labels, "line", options)


def _attribute(line: int, text: str) -> tuple[str, str]:
    if not (match := _ATTRIBUTE.match(text)):
        raise ValueError(f"line {line}: @attribute needs a name and a type.")
    return _unquoted(match[1]), match[2] if match[2].startswith("{") else match[2].casefold()


def _row(
    line: int, text: str, length: int, is_relational: bool, has_label: bool
) -> tuple[list[str], str]:
    """Each channel's values with commas between them, and the rest of the line."""
    if text.startswith("{"):
        raise ValueError("its rows are sparse ({index value, ...}). Save it as a dense file.")
    if not is_relational:
        cells = _BETWEEN.split(
            text if has_label else text.partition("%")[0].strip(), length * has_label
        )
        channels, rest = [cells], cells.pop() if has_label else ""
    elif (match := re.match(rf"({_QUOTED})\s*,?\s*(.*)", text)) and (match[2] or not has_label):
        parts = match[1][1:-1].replace("\\t", " ").split("\\n")
        channels, rest = [_BETWEEN.split(part.strip()) for part in parts], match[2]
    else:
        raise ValueError(f"line {line} must be a series in quotes{', then a label' * has_label}.")
    if odd := {len(cells) for cells in channels} - {length}:
        raise ValueError(
            f"line {line} has {min(odd)} values, but the header lists {length}. "
            "Correct one of them; ? stands for a gap."
        )
    return [",".join(cells).replace("'", "").replace('"', "") for cells in channels], rest


def _label(line: int, text: str, classes: list[str]) -> str:
    """People also write labels such as `very low` and `5%` with no quotes."""
    comment = "%" if classes else r"\s%"
    match = re.fullmatch(rf"({_QUOTED}|[^,]*?)\s*(?:,\s*)?(?:(?:{comment}|(?<=['\"\d])%).*)?", text)
    if text not in classes and not match:
        what = "a weight" if text.endswith("}") else "more cells than the header lists"
        raise ValueError(f"line {line} ends in {what}: {shown(text)}. Correct it.")
    return _unquoted(match[1]) if match and text not in classes else text


def _unquoted(cell: str) -> str:
    if not re.fullmatch(_QUOTED, cell):
        return cell.strip("'\"").strip()
    escapes = re.compile(rf"\\(.)|{cell[0] * 2}")
    return escapes.sub(lambda m: _ESCAPES.get(m[1], m[0]) if m[1] else cell[0], cell[1:-1]).strip()


def _classes(kind: str, labels: set[str]) -> list[str]:
    """Weka parts them by commas or by white space."""
    listing = kind[1:-1] if kind.startswith("{") else ""
    cells = list(filter(None, re.findall(rf"\s*({_QUOTED}|[^,]*?)\s*(?:,|$)", listing)))
    if len(cells) == 1 and cells[0] not in labels:
        cells = re.findall(rf"{_QUOTED}|\S+", listing)
    if any(cell[0] in "'\"" and not re.fullmatch(_QUOTED, cell) for cell in cells):
        raise ValueError(f"the list of classes {shown(kind)} has an unclosed quote.")
    return list(map(_unquoted, cells))
