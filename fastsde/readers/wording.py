"""Users' text as it is compared, and as it stands in a message."""

import difflib
import unicodedata
from collections.abc import Iterable


def folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def is_among(name: str, names: Iterable[str]) -> bool:
    return folded(name) in map(folded, names)


def shown(value: object) -> str:
    """Quoted, short and on one line."""
    text = str(value)
    return repr(text if len(text) <= 40 else text[:40] + "...")


def listed(values: Iterable[object], most: int = 8) -> str:
    texts = [shown(value) for value in values]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if texts[most:] else "")


def suggestion(word: str, known: Iterable[str]) -> str:
    spellings = {name.casefold(): name for name in known}
    close = difflib.get_close_matches(word.casefold(), spellings, n=1, cutoff=0.7)
    return f" Did you mean {spellings[close[0]]}?" if close else ""
