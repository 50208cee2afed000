"""Labels and series ids. They stay text, and near twins are neither merged nor split silently."""

import unicodedata
from collections.abc import Callable, Collection

import numpy as np
import pandas as pd

from fastsde.readers.numbers import GAPS, is_gap, number, to_numbers
from fastsde.readers.options import Options
from fastsde.readers.text import listed, shown


def folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def label_key(text: str) -> str:
    """The same for Up, up and Up., and for 1 and 1.0."""
    value = number(text, ".")
    return folded(text).rstrip(".") if value is None or abs(value) > 2**53 else repr(value)


def one_spelling(
    texts: pd.Series, what: str, key: Callable[[str], str], options: Options
) -> pd.Series:
    """`texts` has line numbers for its index. Merged twins take their most common spelling."""
    if options.spellings == "keep":
        return texts
    counts = texts.value_counts().sort_index().sort_values(ascending=False, kind="stable")
    usual: dict[str, str] = {}
    for text in counts.index:
        twin = usual.setdefault(key(text), text)
        if twin != text and options.spellings is None:
            raise ValueError(
                f"the {what} {shown(twin)} (line {(texts == twin).idxmax()}) and {shown(text)} "
                f"(line {(texts == text).idxmax()}) differ only in how they are written. Pass "
                "--spellings merge if they are the same, or --spellings keep if they are not."
            )
    return texts.map({text: usual[key(text)] for text in counts.index})


def to_labels(
    texts: pd.Series, decimal: str, options: Options, declared: Collection[str] = ()
) -> pd.Series:
    """Text, or floats for regression, with NaN for gaps. `declared` are a header's classes."""
    if options.regression:
        return pd.Series(to_numbers(texts, texts.index, decimal, options, ", target"), texts.index)
    gaps = [text for text in texts.unique() if is_gap(text, options, GAPS) and text not in declared]
    labels = texts.mask(texts.isin(gaps))
    if declared:
        keys = {label_key(text) for text in declared}
        for line, text in labels.dropna().drop_duplicates().items():
            if label_key(text) not in keys:
                raise ValueError(
                    f"line {line} has the label {shown(text)}, but the header lists only "
                    f"{listed(declared)}. Correct one of them."
                )
        # A header that lists both Up and up has said that they differ.
        if options.spellings is None and set(labels.dropna()) <= set(declared):
            return labels
    return one_spelling(labels, "labels", label_key, options)


def complete(labels: pd.Series | None, what: str, options: Options) -> np.ndarray | None:
    """One label to a series, or None where some are lacking and need not be there."""
    if labels is not None and labels.notna().all():
        return labels.to_numpy(dtype=float if options.regression else str)
    if not options.require_labels:
        return None
    if labels is None:
        raise ValueError("it has no labels, and training needs one for each series.")
    name = labels.index[labels.isna()][0]
    raise ValueError(
        f"{what} {shown(name) if isinstance(name, str) else name} has no label (a blank, ? or NA "
        "is none). Give it one, or remove it."
    )
