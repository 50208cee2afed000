"""Runs an experiment cell by cell, keeping each result, so that it can stop and resume."""

import argparse
import hashlib
import json
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import filelock
import pandas as pd
from tqdm import tqdm

from bench.tables import markdown
from fastsde.files import replacing

Cell = dict[str, Any]


def parser(description: str | None, data: str | None = None) -> argparse.ArgumentParser:
    """The options that all experiments share. `data` says what the data folder must hold."""
    parser = argparse.ArgumentParser(description=description)
    if data:
        parser.add_argument("data", type=_folder, help=data)
    parser.add_argument(
        "--results", type=Path, default=Path("build/paper"), help="where finished cells are kept"
    )
    return parser


def run(folder: Path, cells: Iterable[Cell], work: Callable[..., Cell]) -> pd.DataFrame:
    """One row for each cell: the cell, what `work(**cell)` returned, and its `cpu_seconds`.

    A cell is known by its contents, so it should hold every setting that can vary. Several
    processes may run the same command at once, and will share the cells.
    """
    folder.mkdir(parents=True, exist_ok=True)
    files = {folder / f"{_digest(cell)}.json": cell for cell in cells}
    # First the cells that no other process has taken. Then wait for the rest.
    for timeout in (0, -1):
        if left := [file for file in files if not file.exists()]:
            for file in tqdm(left, folder.name, unit="cell", disable=None):
                try:
                    with filelock.FileLock(file.with_suffix(".lock"), timeout=timeout):
                        _finish(file, files[file], work)
                except filelock.Timeout:
                    continue
    return pd.DataFrame([json.loads(file.read_text()) for file in files])


def spread(values: pd.Series, digits: int = 3) -> str:
    """The mean, and the standard deviation if there are several."""
    mean = f"{values.mean(skipna=False):.{digits}f}"
    return f"{mean} ± {values.std():.{digits}f}" if len(values) > 1 else mean


def table(frame: pd.DataFrame) -> str:
    """A frame of text as Markdown, with its index as the first columns."""
    flat = frame.reset_index().astype(str)
    return markdown([str(name) for name in flat.columns], flat.to_numpy().tolist())


def _finish(file: Path, cell: Cell, work: Callable[..., Cell]) -> None:
    if file.exists():
        return
    start = time.process_time()
    row = {**cell, **work(**cell), "cpu_seconds": time.process_time() - start}
    with replacing(file) as output:
        output.write(json.dumps(row).encode())


def _digest(cell: Cell) -> str:
    return hashlib.sha256(json.dumps(cell, sort_keys=True).encode()).hexdigest()[:16]


def _folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return Path(text)
