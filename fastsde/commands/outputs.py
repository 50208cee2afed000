"""Where results go: places checked before the work starts, and tables whose text stays text."""

import argparse
import contextlib
import csv
import os
import re
import uuid
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from fastsde.commands.arguments import DEFAULT_MODEL, DEFAULT_PICTURE
from fastsde.files import replacing
from fastsde.readers.named import data_set_files
from fastsde.readers.sources import PARQUET, is_file

PICTURES = (".png", ".svg", ".pdf")
_PACKING = {".gz": {"method": "gzip", "filename": ""}, ".bz2": "bz2", ".xz": "xz"}
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_SIGNED_NUMBER = re.compile(r"[-+][0-9]+([.,][0-9]+)?([eE][-+]?[0-9]+)?")


class _TrialOver(Exception):
    pass


def check_places(arguments: argparse.Namespace, *inputs: str | Path | None) -> None:
    output, plot = arguments.output, getattr(arguments, "plot", None)
    if plot and plot.suffix.casefold() not in PICTURES:
        raise ValueError(f"Cannot draw {plot}: its name must end in one of {', '.join(PICTURES)}.")
    if plot and output and os.path.realpath(plot) == os.path.realpath(output):
        raise ValueError(f"--output and --plot are both {plot}. Give them different names.")
    sources = [
        path
        for source in filter(None, inputs)
        for path in ([Path(source)] if is_file(source) else data_set_files(str(source)).values())
    ]
    for path in filter(None, (output, plot)):
        if path.exists() and any(each.exists() and each.samefile(path) for each in sources):
            raise ValueError(f"Cannot write {path}: it is one of the inputs. Choose another name.")
        try:
            with contextlib.suppress(_TrialOver), replacing(path):
                raise _TrialOver
        except OSError as error:
            if error.strerror:
                raise OSError(f"Cannot write {path}: {error.strerror}.") from error
            raise
        if _is_taken(path):
            option = "--output" if path == output else "--plot"
            raise FileExistsError(
                f"Cannot write {path}: it exists. Pass {option} {path} to replace it, "
                "or another name."
            )


def still_free(path: Path) -> Path:
    """`path`, or a name beside it if another command has taken it since it was checked."""
    if not _is_taken(path):
        return path
    other = path.with_name(f"{uuid.uuid4().hex[:6]}-{path.name}")
    warnings.warn(f"{path} has been written meanwhile, so this goes to {other}.", stacklevel=1)
    return other


def _is_taken(path: Path) -> bool:
    """Only a file that the user has named may be replaced."""
    return (path is DEFAULT_MODEL or path is DEFAULT_PICTURE) and path.exists()


def as_text(value: object) -> object:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, str) and _FORMULA.match(value) and not _SIGNED_NUMBER.fullmatch(value):
        return f"'{value}"
    return value


def write_table(table: pd.DataFrame, path: Path | None) -> None:
    """As CSV, packed or Parquet if the name says so. To standard output if there is no path."""
    suffix = path.suffix.casefold() if path else ""
    if path and suffix in PARQUET:
        with replacing(path) as file:
            table.to_parquet(file, index=False)
        return
    table = table.apply(lambda cells: cells.map(as_text) if cells.dtype.kind in "OU" else cells)
    table = table.rename(columns=as_text)
    style = {"index": False, "quoting": csv.QUOTE_NONNUMERIC, "lineterminator": "\n"}
    if path is None:
        print(table.to_csv(**style), end="", flush=True)
        return
    with replacing(path) as file:
        packing = {**_PACKING, ".zip": {"method": "zip", "archive_name": path.stem}}.get(suffix)
        table.to_csv(file, compression=packing, **style)


def rounded(values: pd.DataFrame, readings: pd.DataFrame) -> pd.DataFrame:
    """To five digits of each channel's spread, which is all that an estimate can mean."""
    spread = (readings - readings.median()).abs().replace(0, np.nan).median().dropna()
    return values.round((4 - np.floor(np.log10(spread))).astype(int).to_dict())


def short(name: object) -> str:
    text = printable(name)
    return text if len(text) <= 30 else text[:27] + "..."


def printable(text: object) -> str:
    """One line, with control characters spelt out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def natural(text: str) -> str:
    """A key that sorts 2 before 10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), text)
