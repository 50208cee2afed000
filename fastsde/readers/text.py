"""From a file to text."""

import bz2
import gzip
import itertools
import lzma
import re
import unicodedata
import zipfile
from pathlib import Path
from typing import IO, Any

from fastsde.readers.options import Options

MAX_BYTES = 1024**3


def _unzip(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        # macOS adds a folder of its own.
        names = [name for name in archive.namelist() if not re.search("^__MACOSX/|/$", name)]
        if len(names) != 1:
            raise ValueError(f"it holds {len(names)} files. Unpack it, and name one of them.")
        return archive.open(names[0])


UNPACKERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zip": _unzip}


def read_text(path: Path, options: Options, has_comments: bool = False) -> bytes:
    """As UTF-8 with plain line ends. Skipped lines are left blank, to keep the numbering."""
    text = _read_bytes(path)
    if has_comments and options.encoding == Options.encoding:
        text = re.sub(rb"(?m)^#[^\r\n]*", b"", text)
    advice = "Pass --encoding (spreadsheets write cp1252 or utf-16), or save it as CSV UTF-8."
    try:
        if options.encoding != Options.encoding or not text.isascii():
            # macOS writes an accent as a character of its own.
            text = unicodedata.normalize("NFC", text.decode(options.encoding)).encode()
    except UnicodeError:
        raise ValueError(f"it is not {options.encoding} text. {advice}") from None
    except LookupError:
        raise ValueError(f"{options.encoding!r} is not a known encoding. {advice}") from None
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if b"\0" in text:
        line = text.count(b"\n", 0, text.index(b"\0")) + 1
        raise ValueError(f"line {line} holds a NUL character, so it is not plain text. {advice}")
    if options.skip_lines:
        options.check_skipped(text.count(b"\n") + 1)
        lines = text.split(b"\n", max(options.skip_lines))
        for number in options.skip_lines:
            lines[number - 1] = b""
        text = b"\n".join(lines)
    if not text or text.isspace():
        raise ValueError("it is empty.")
    return text


def _read_bytes(path: Path) -> bytes:
    try:
        with UNPACKERS.get(path.suffix.casefold(), lambda path: path.open("rb"))(path) as file:
            # In pieces, or the limit itself would be allocated.
            pieces = iter(lambda: file.read(2**20), b"")
            contents = b"".join(itertools.islice(pieces, MAX_BYTES // 2**20 + 1))
    except (ValueError, PermissionError):
        raise
    except Exception as error:  # each codec has its own kinds
        raise ValueError(f"it cannot be unpacked ({error}). Copy or pack it again.") from None
    if len(contents) > MAX_BYTES:
        raise ValueError(f"it is too large: the limit is {MAX_BYTES:,} bytes of text. Split it.")
    return contents
