"""What .ts, .tsf and .arff files share: lines that start with a tag, and then a row to a series."""

import re
from collections.abc import Sequence

import numpy as np

from fastsde.readers.cells import split_cells
from fastsde.readers.numbers import to_numbers
from fastsde.readers.options import Options
from fastsde.readers.wording import shown, suggestion

Header = list[tuple[int, str, str]]  # each line's number, its tag, and the rest of it


def sections(text: bytes, tags: Sequence[str], comments: str) -> tuple[Header, dict[int, str]]:
    """The lines before @data, and those after it by number."""
    numbered = enumerate(map(str.strip, text.decode().split("\n")), 1)
    lines = ((n, line) for n, line in numbered if line.strip(",") and line[0] not in comments)
    spellings = {tag.casefold(): tag for tag in (*tags, "@data")}
    header: Header = []
    for number, line in lines:
        word = re.split(r"[\s%]", line)[0]
        if (tag := spellings.get(word.casefold())) == "@data":
            if rows := dict(lines):
                return header, rows
            raise ValueError("it has no series after @data.")
        if tag:
            header.append((number, tag, line[len(word) :].strip()))
        elif word.startswith("@"):
            known = suggestion(word, spellings.values()) or f" Tags are {', '.join(tags)}."
            raise ValueError(f"line {number} has the unknown tag {shown(word)}.{known}")
    raise ValueError("it has no line that says @data, which must stand before the series.")


def to_series(rows: dict[int, list[str]], options: Options) -> list[np.ndarray]:
    """(time, channel) arrays, from each line's channels, which have commas between their values."""
    first, count = next((line, len(row)) for line, row in rows.items())
    for line, row in rows.items():
        if len(row) != count:
            raise ValueError(f"line {line} has {len(row)} channels, but line {first} has {count}.")
    texts = [channel for row in rows.values() for channel in row]
    cells, sizes = split_cells(texts, np.repeat(list(rows), count))
    channels = iter(np.split(to_numbers(cells, ".", options), sizes.cumsum()))
    series = [np.full((max(each), count), np.nan) for each in sizes.reshape(-1, count)]
    for array in series:
        for column, values in zip(array.T, channels, strict=False):
            column[: len(values)] = values
    return series
