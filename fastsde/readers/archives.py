"""What the archives' formats share: a header of tags, and a row to a series."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from fastsde.readers import panel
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


def channel_count(rows: dict[int, list[str]]) -> int:
    first, count = next((line, len(row)) for line, row in rows.items())
    for line, row in rows.items():
        if len(row) != count:
            raise ValueError(f"line {line} has {len(row)} channels, but line {first} has {count}.")
    return count


def to_series(rows: dict[int, list[str]], options: Options) -> list[np.ndarray]:
    """(time, channel) arrays, from each line's channels, which have commas between their values."""
    count = channel_count(rows)
    texts = [channel for row in rows.values() for channel in row]
    cells, sizes = split_cells(texts, np.repeat(list(rows), count))
    channels = iter(np.split(to_numbers(cells, ".", options), sizes.cumsum()))
    series = [np.full((max(each), count), np.nan) for each in sizes.reshape(-1, count)]
    for array in series:
        for column, values in zip(array.T, channels, strict=False):
            column[: len(values)] = values
    return series


def to_frame(series: list[np.ndarray], options: Options, is_padded: bool | None) -> pd.DataFrame:
    """From (time, channel) arrays. Series and times are numbered from 0."""
    cut = [values[: len(values) - np.isnan(values[::-1]).all(1).argmin()] for values in series]
    if is_padded is None:
        # It is if that made all equally long, and there is no other gap. A lone gap is no evidence.
        is_even = len(set(map(len, series))) == 1 and len(series[0]) - min(map(len, cut)) > 1
        is_padded = is_even and not any(np.isnan(values).any() for values in cut)
    names, series = panel.channel_names(series[0].shape[1]), cut if is_padded else series
    places = np.repeat(range(len(series)), list(map(len, series)))
    times = np.concatenate([np.arange(len(values)) for values in series])
    index = pd.MultiIndex.from_arrays([places, times], names=panel.LEVELS)
    X = pd.DataFrame(np.concatenate(series), index, names)
    return X[panel.chosen(names, options.channels, options.ignore)]
