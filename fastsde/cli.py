"""The `fastsde` command."""

import argparse
from collections.abc import Sequence

import fastsde
from fastsde import doctor


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fastsde", description="Fused kernels for neural SDEs.")
    parser.add_argument("--version", action="version", version=f"fastsde {fastsde.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="command", required=True)

    summary = "list the backends found here, and check each against plain PyTorch"
    command = commands.add_parser("doctor", help=summary, description=summary)
    command.set_defaults(run=lambda arguments: doctor.run())

    arguments = parser.parse_args(argv)
    status: int = arguments.run(arguments)
    return status
