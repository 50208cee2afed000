"""Writing a file whole or not at all."""

import contextlib
import os
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_DRAFT = ".fastsde-{}.tmp"


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A file to write, which takes the place of `path` only if the block ends without an error."""
    target = Path(os.path.realpath(path))
    try:
        _check(target, path)
        _remove_abandoned_drafts(target.parent)
        with _draft(target.parent) as (draft, file):
            if target.exists():
                draft.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":  # which renames no open file
                file.close()
            draft.replace(target)
    except OSError as error:
        # The user knows neither the draft nor where a link leads.
        place = Path(str(error.filename or target))
        if error.errno and (place in (target, target.parent) or place.match(_DRAFT.format("*"))):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise


def _check(target: Path, path: str | os.PathLike[str]) -> None:
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {target.parent}.")
    if not target.exists():
        return
    if not target.is_file():
        raise FileExistsError(f"Cannot write {path}: it is a folder or a device, not a file.")
    # Renaming asks only the folder's leave, and root has leave to write anything.
    if not (target.stat().st_mode & 0o222 and os.access(target, os.W_OK)):
        raise PermissionError(f"Cannot write {path}: it is read-only. Choose another name.")


@contextlib.contextmanager
def _draft(folder: Path) -> Iterator[tuple[Path, IO[bytes]]]:
    """A new hidden file, locked for as long as this process writes it."""
    while True:
        draft = folder / _DRAFT.format(uuid.uuid4().hex)
        file = draft.open("xb")
        try:
            with file:
                with contextlib.suppress(OSError):  # some network disks have no locks
                    _lock(file, wait=True)
                # Another save may have taken it for abandoned before it was locked.
                if draft.exists():
                    yield draft, file
                    return
        finally:
            draft.unlink(missing_ok=True)


def _remove_abandoned_drafts(folder: Path) -> None:
    """Those of killed saves, whose locks went with their processes."""
    for draft in folder.glob(_DRAFT.format("[0-9a-f]" * 32)):
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            if sys.platform != "win32":  # which removes no open file, and so needs no lock
                _lock(held.enter_context(draft.open("r+b")), wait=False)
            draft.unlink()


def _lock(file: IO[bytes], wait: bool) -> None:
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
