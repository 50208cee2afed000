"""The UCR archive's .tsv: a row is a label, then the values of one series."""

import pandas as pd

from fastsde.readers.labels import complete, to_labels
from fastsde.readers.numbers import decimal_mark, is_gap, is_number, to_numbers
from fastsde.readers.options import Options
from fastsde.readers.panel import Data, from_arrays, unpadded
from fastsde.readers.text import each_line, is_blank, read_table


def ucr_separator(text: bytes, options: Options) -> str | None:
    """What parts the first line's values. None if it has none, as in a long table's header."""
    first = next(line for line in each_line(text) if line.strip())
    for separator in options.separator or "\t;,":
        cells = [cell.strip(' "') for cell in first.rstrip().split(separator)[1:]]
        values = [is_number(cell) or is_gap(cell, options) for cell in cells if cell]
        if 2 * sum(values) > len(values):
            return separator
    return None


def read_ucr(text: bytes, separator: str, options: Options) -> Data:
    table, widths = read_table(text, separator)
    if len(odd := widths[widths != widths.iloc[0]]):
        raise ValueError(
            f"line {odd.index[0]} has {odd.iloc[0]} cells, but line {widths.index[0]} has "
            f"{widths.iloc[0]}. Fill shorter series up with NaN."
        )
    columns = [cells for _, cells in table.items()]
    while len(columns) > 2 and is_blank(columns[-1]).all():
        columns.pop()
    cells = pd.concat(columns[1:]).sort_index(kind="stable")
    # The archive's numbers have points, so only commas raise the question.
    decimal = options.decimal or "."
    if b"," in text and cells.str.contains(",", regex=False).any():
        decimal = decimal_mark(cells.to_frame(), separator, options)
    values = to_numbers(cells, decimal, options).reshape(len(table), -1, 1)
    # The format has no other way to say that a series is shorter.
    X = from_arrays(unpadded(list(values)), options)
    return X, complete(to_labels(table[0], decimal, options), "line", options)
