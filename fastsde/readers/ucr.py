"""The UCR archive's .tsv: a row is a label, then the values of one series."""

import numpy as np

from fastsde.readers.labels import complete, to_labels
from fastsde.readers.numbers import decimal_mark, is_gap, is_number, to_numbers
from fastsde.readers.options import Options
from fastsde.readers.panel import Data, from_arrays
from fastsde.readers.text import read_table


def ucr_separator(lines: list[str], options: Options) -> str | None:
    """What parts the first line's values. None if it has none, as in a long table's header."""
    first = next(line for line in lines if line.strip())
    for separator in options.separator or "\t;,":
        cells = [cell.strip(' "') for cell in first.rstrip().split(separator)[1:]]
        values = [is_number(cell) or is_gap(cell, options) for cell in cells if cell]
        if 2 * sum(values) > len(values):
            return separator
    return None


def read_ucr(lines: list[str], separator: str, options: Options) -> Data:
    table, widths = read_table(lines, separator)
    if len(odd := widths[widths != widths.iloc[0]]):
        raise ValueError(
            f"line {odd.index[0]} has {odd.iloc[0]} cells, but line {widths.index[0]} has "
            f"{widths.iloc[0]}. Fill shorter series up with NaN."
        )
    table = table.loc[:, : np.flatnonzero((table != "").any())[-1]]
    cells = table.iloc[:, 1:]
    # The archive's numbers have points, so only commas raise the question.
    has_commas = "," in "".join(cells.to_numpy().ravel())
    decimal = decimal_mark(cells, separator, options) if has_commas else options.decimal or "."
    values = to_numbers(
        cells.to_numpy().ravel(), cells.index.repeat(cells.shape[1]), decimal, options
    )
    X = from_arrays(list(values.reshape(*cells.shape, 1)), options)
    return X, complete(to_labels(table[0], decimal, options), "line", options)
