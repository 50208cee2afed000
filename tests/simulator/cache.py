"""Files that are slow to make, kept under build/."""

import hashlib
from pathlib import Path

from filelock import FileLock

FOLDER = Path(__file__).resolve().parents[2] / "build" / "simulator"


def cached(key, suffix, make):
    """The file that `make(path)` writes: once for each `key`, however many processes ask."""
    path = FOLDER / (hashlib.sha256(key).hexdigest()[:24] + suffix)
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not path.exists():
                unfinished = path.with_suffix(".unfinished")
                make(unfinished)
                unfinished.replace(path)
    return path
