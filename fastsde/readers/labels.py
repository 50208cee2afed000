"""Labels and series ids. They stay text, and near twins are neither merged nor split silently."""

from collections.abc import Callable, Collection

import numpy as np
import pandas as pd

from fastsde.readers.cells import as_text, distinct
from fastsde.readers.numbers import GAPS, is_gap, number
from fastsde.readers.options import Options
from fastsde.readers.quantities import to_quantities
from fastsde.readers.wording import folded, listed, shown


def label_key(text: str) -> str:
    """The same for Up, up and Up., and for 1 and 1.0."""
    value = number(text, ".")
    return folded(text).rstrip(".") if value is None or abs(value) > 2**53 else repr(value)


def to_categories(
    cells: pd.Series,
    what: str,
    options: Options,
    key: Callable[[str], str] = label_key,
    is_absent: Callable[[str], bool] | None = None,
) -> pd.Series:
    """In sorted order, with NaN for the gaps. Merged twins take their most common spelling."""
    codes, firsts = distinct(cells)
    texts, usual = as_text(firsts).to_numpy(object), np.full(len(firsts), None)
    twins: dict[str, int] = {}
    for code in np.lexsort((texts, -np.bincount(codes))):
        text = texts[code]
        if is_absent(text) if is_absent else is_gap(text, options, GAPS):
            continue
        twin = twins.setdefault(text if options.spellings == "keep" else key(text), code)
        usual[code] = texts[twin]
        if twin != code and options.spellings is None:
            raise ValueError(
                f"the {what} {shown(texts[twin])} (line {firsts.index[twin]}) and {shown(text)} "
                f"(line {firsts.index[code]}) differ only in how they are written. Pass "
                "--spellings merge if they are the same, or --spellings keep if they are not."
            )
    ranks, names = pd.factorize(usual, sort=True)
    names = pd.Index(names, dtype=object)
    return pd.Series(pd.Categorical.from_codes(ranks[codes], names), cells.index)


def to_labels(
    cells: pd.Series, decimal: str, options: Options, declared: Collection[str] = ()
) -> pd.Series:
    """Categories, or floats for regression, with NaN for gaps. A header gave the `declared`."""
    if options.regression:
        return pd.Series(to_quantities(cells, decimal, options, "target"), cells.index)

    def is_absent(text: str) -> bool:
        return is_gap(text, options, GAPS) and text not in declared

    # A header that lists both Up and up has said that they differ.
    differ = declared and not options.spellings and all(c in declared for c in cells.unique())
    labels = to_categories(cells, "labels", options, str if differ else label_key, is_absent)
    keys = set(map(label_key, declared))
    for line, text in labels.dropna().drop_duplicates().items() if declared else ():
        if label_key(text) not in keys:
            raise ValueError(
                f"line {line} has the label {shown(text)}, but the header lists only "
                f"{listed(declared)}. Correct one of them."
            )
    return labels


def complete(labels: pd.Series | None, what: str, options: Options) -> np.ndarray | None:
    """One label to a series, or None where some are lacking and need not be there."""
    if labels is not None and labels.notna().all():
        return labels.to_numpy(object).astype(float if options.regression else str)
    if not options.require_labels:
        return None
    if labels is None:
        raise ValueError("it has no labels, and training needs one for each series.")
    name = labels.index[labels.isna()].tolist()[0]
    raise ValueError(f"{what} {name!r} has no label (a blank, ? or NA is none). Add it.")
