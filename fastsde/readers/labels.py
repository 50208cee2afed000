"""Labels and series ids. They stay text, and near twins are neither merged nor split silently."""

import itertools
import unicodedata
from collections.abc import Callable, Collection

import numpy as np
import pandas as pd

from fastsde.readers.numbers import GAPS, is_gap, number
from fastsde.readers.options import Options
from fastsde.readers.quantities import to_quantities
from fastsde.readers.text import factorize, listed, shown


def folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def label_key(text: str) -> str:
    """The same for Up, up and Up., and for 1 and 1.0."""
    value = number(text, ".")
    return folded(text).rstrip(".") if value is None or abs(value) > 2**53 else repr(value)


def one_spelling(
    texts: pd.Series, what: str, key: Callable[[str], str], options: Options
) -> pd.Series:
    """As categories, in sorted order. Merged twins take their most common spelling.

    `texts` has line numbers for its index.
    """
    if isinstance(texts.dtype, pd.CategoricalDtype):
        codes, found = texts.cat.codes.to_numpy(np.intp), texts.cat.categories
    else:
        codes, found = factorize(texts)
    spellings = usual = found.to_numpy(object)
    if options.spellings != "keep" and len(set(map(key, spellings))) < len(spellings):
        counts = np.bincount(codes + 1, minlength=len(found) + 1)[1:]
        twins: dict[str, str] = {}
        usual = spellings.copy()
        for _, text, code in sorted(zip((-counts).tolist(), spellings, itertools.count())):
            usual[code] = twin = twins.setdefault(key(text), text)
            if twin != text and options.spellings is None:
                raise ValueError(
                    f"the {what} {shown(twin)} (line {(texts == twin).idxmax()}) and {shown(text)} "
                    f"(line {(texts == text).idxmax()}) differ only in how they are written. Pass "
                    "--spellings merge if they are the same, or --spellings keep if they are not."
                )
    ranks, names = pd.factorize(usual, sort=True)
    merged = pd.Categorical.from_codes(np.append(ranks, -1)[codes], pd.Index(names, dtype=object))
    return pd.Series(merged, texts.index)


def without_gaps(texts: pd.Series, options: Options, declared: Collection[str] = ()) -> pd.Series:
    """As categories, with NaN for the gaps."""
    codes, found = factorize(texts)
    kept = [text for text in found if not is_gap(text, options, GAPS) or text in declared]
    names = pd.Index(kept, dtype=object)
    return pd.Series(pd.Categorical.from_codes(names.get_indexer(found)[codes], names), texts.index)


def to_labels(
    texts: pd.Series, decimal: str, options: Options, declared: Collection[str] = ()
) -> pd.Series:
    """Categories, or floats for regression, with NaN for gaps. A header gave the `declared`."""
    if options.regression:
        return pd.Series(to_quantities(texts, decimal, options, "target"), texts.index)
    labels = without_gaps(texts, options, declared)
    if declared:
        keys = {label_key(text) for text in declared}
        for line, text in labels.dropna().drop_duplicates().items():
            if label_key(text) not in keys:
                raise ValueError(
                    f"line {line} has the label {shown(text)}, but the header lists only "
                    f"{listed(declared)}. Correct one of them."
                )
        # A header that lists both Up and up has said that they differ.
        if options.spellings is None and set(labels.cat.categories) <= set(declared):
            return labels
    return one_spelling(labels, "labels", label_key, options)


def complete(labels: pd.Series | None, what: str, options: Options) -> np.ndarray | None:
    """One label to a series, or None where some are lacking and need not be there."""
    if labels is not None and labels.notna().all():
        return labels.to_numpy(object).astype(float if options.regression else str)
    if not options.require_labels:
        return None
    if labels is None:
        raise ValueError("it has no labels, and training needs one for each series.")
    name = labels.index[labels.isna()][0]
    raise ValueError(
        f"{what} {shown(name) if isinstance(name, str) else name} has no label (a blank, ? or NA "
        "is none). Give it one, or remove it."
    )
