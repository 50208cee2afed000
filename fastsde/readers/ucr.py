"""The UCR archive's .tsv: a row is a label, then the values of one series."""

import io

import pandas as pd

from fastsde.readers.archives import to_frame
from fastsde.readers.cells import is_blank, read_table
from fastsde.readers.columns import candidates
from fastsde.readers.labels import complete, to_labels
from fastsde.readers.numbers import decimal_mark, is_gap, is_number, to_numbers
from fastsde.readers.options import Options
from fastsde.readers.panel import Data


def read(text: bytes, options: Options) -> Data | None:
    """None if the first line is a header, rather than values."""
    start, first = next(each for each in enumerate(io.BytesIO(text)) if each[1].strip())
    for separator in options.separator or "\t;,":
        names = [cell.strip(' "') for cell in first.decode().rstrip().split(separator)]
        fit = [is_number(cell) or is_gap(cell, options) for cell in names[1:] if cell]
        has_names = any(candidates(role, names, options) for role in ("series", "time", "label"))
        if 2 * sum(fit) > len(fit) and not has_names:
            break
    else:
        return None
    table, widths = read_table(text, separator, start)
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
    X = to_frame(list(values), options, is_padded=True)
    return X, complete(to_labels(table[0], decimal, options), "line", options)
