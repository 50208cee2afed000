"""Picks the backend for a step program, and runs it there."""

from collections.abc import Sequence

from torch import Tensor

from fastsde.backends import operators, reference
from fastsde.backends.interface import Schedule
from fastsde.backends.registry import Warn, first_available
from fastsde.program.graph import Program


def choose(
    backend: str,
    program: Program,
    states: Sequence[Tensor],
    arrays: Sequence[Tensor],
    steps: int,
    warn: Warn,
) -> operators.Request | None:
    """None stands for the `torch` backend."""
    return first_available(
        backend,
        states[0].device,
        lambda name: operators.make_request(name, program, states, arrays, steps),
        warn,
    )


def run(
    backend: str,
    program: Program,
    states: Sequence[Tensor],
    arrays: Sequence[Tensor],
    schedule: Schedule,
    warn: Warn,
) -> tuple[Tensor, list[Tensor]]:
    request = choose(backend, program, states, arrays, schedule.steps, warn)
    if request is None:
        return reference.solve(program, states, arrays, schedule)
    return operators.solve(request, states, arrays, schedule)
