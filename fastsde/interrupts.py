"""Ctrl-C in the `fastsde` command, from before the seconds that importing torch takes.

The package imports this first. In any other program, importing it does nothing.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from typing import NoReturn

MESSAGE, STATUS = "fastsde: interrupted.\n", 130


def _stop(*_: object) -> NoReturn:
    # A KeyboardInterrupt inside an import may be swallowed, or abort an extension module.
    os.write(2, MESSAGE.encode())
    os._exit(STATUS)


@contextlib.contextmanager
def raised() -> Iterator[None]:
    """Within the block Ctrl-C is a KeyboardInterrupt again, so that drafts are removed."""
    if signal.getsignal(signal.SIGINT) is not _stop:
        yield
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, _stop)


def _is_the_command() -> bool:
    if sys.argv[:1] == ["-m"]:  # as it is while Python imports the package of `python -m`
        return sys.orig_argv[-len(sys.argv) :][:1] in (["fastsde"], ["-mfastsde"])
    return any(os.path.basename(name) in ("fastsde", "fastsde.exe") for name in sys.argv[:1])


if _is_the_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, _stop)
