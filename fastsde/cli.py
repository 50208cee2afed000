"""The `fastsde` command."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import fastsde
from fastsde import doctor, interrupts
from fastsde.commands.arguments import add_commands


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _say("error", f"{message}. See `{self.prog} --help`.")
        self.exit(2)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="fastsde", description="Fused kernels for neural SDEs.")
    parser.add_argument("--version", action="version", version=f"fastsde {fastsde.__version__}")
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    commands = parser.add_subparsers(title="commands", metavar="command", required=True)
    add_commands(commands)

    summary = "list the backends found here, and check each against plain PyTorch"
    command = commands.add_parser("doctor", help=summary, description=summary)
    command.set_defaults(load=lambda: lambda arguments: doctor.run())

    arguments = parser.parse_args(argv)
    try:
        run = arguments.load()
        with interrupts.raised(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say("warning", str(message))
            status: int = run(arguments) or 0
            sys.stdout.flush()
            return status
    except KeyboardInterrupt:
        sys.stderr.write(interrupts.MESSAGE)
        return interrupts.STATUS
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if arguments.traceback:
            raise
        _say("error", _describe(error))
        return 1


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}."
    if isinstance(error, UnicodeEncodeError):
        return f"This terminal's {error.encoding} cannot show the text. Set PYTHONUTF8=1."
    if isinstance(error, ValueError | OSError | ImportError):
        return str(error)
    return f"{type(error).__name__}: {error} (`fastsde --traceback ...` shows where)"


def _say(kind: str, message: str) -> None:
    print(f"fastsde: {kind}: {' '.join(message.splitlines())}", file=sys.stderr)
