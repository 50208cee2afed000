"""Picks the backend for a step program, and runs it there."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from fastsde.backends import operators, reference, registry
from fastsde.backends.interface import Schedule
from fastsde.errors import KernelUnavailableError
from fastsde.program.graph import Program

Warn = Callable[[str], None]
T = TypeVar("T")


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


def first_available(
    backend: str, device: torch.device, attempt: Callable[[str], T], warn: Warn
) -> T | None:
    """attempt(name), for the named backend or the first that `auto` finds able."""
    if backend == "torch":
        return None
    if backend != "auto":
        return attempt(backend)
    failures = []
    for name in registry.AUTO.get(device.type, ()):
        try:
            result = attempt(name)
        except KernelUnavailableError as error:
            if registry.is_installed(name):
                failures.append(str(error))
            continue
        if failures:
            warn(f"{'; '.join(failures)}. Using the {name} backend.")
        return result
    reason = "; ".join(failures) or f"no fused backend is installed for {device.type} tensors"
    warn(f"not fused: {reason}. Using the torch backend.")
    return None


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
