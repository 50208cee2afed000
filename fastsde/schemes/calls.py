"""Which of an SDE's functions a step calls, and when: found by taking one with stand-ins."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastsde.program.symbols import Tracer
from fastsde.schemes.base import Field, Rows, Scheme, Step


def calls_at(
    scheme: Scheme,
    defined: tuple[str, ...],
    noise_type: str,
    sde_type: str,
    times: Tensor,
    repeats_calls: bool = False,
) -> list[tuple[str, Tensor]]:
    """Each call's name, and its time at every step. A KeyError names a function that is missing."""
    calls = []

    def call(name: str, t: Tensor, y: Rows, *noise: Rows) -> Any:
        calls.append((name, t))
        return (y, y) if name.startswith("f_and") or name == "rates" else y

    tracer = Tracer(times.dtype, times.device)
    states = [tracer.state(1) for _ in range(1 + len(scheme.extra_state))]
    functions = {name: functools.partial(call, name) for name in defined}
    t0, t1, noise = times[:-1], times[1:], tracer.draw("normal", 1)
    field = Field(functions, noise_type, sde_type, repeats_calls)
    scheme.next_states(field, Step(t0, t1, t1 - t0, noise, noise), *states)
    return calls


@functools.lru_cache(maxsize=1024)
def call_names(
    scheme: Scheme,
    defined: tuple[str, ...],
    noise_type: str,
    sde_type: str,
    repeats_calls: bool = False,
) -> tuple[str, ...]:
    times = torch.arange(2, dtype=torch.float64, device="cpu")
    return tuple(
        name for name, _ in calls_at(scheme, defined, noise_type, sde_type, times, repeats_calls)
    )


@functools.lru_cache(maxsize=1024)
def distinct_calls(
    scheme: Scheme, defined: tuple[str, ...], noise_type: str, sde_type: str, repeats_calls: bool
) -> tuple[int, ...]:
    """For each of a step's calls, the position of its like among those that torchsde would make."""
    times = torch.arange(2, dtype=torch.float64, device="cpu")
    made, every = (
        [(name, float(t)) for name, t in calls_at(scheme, defined, noise_type, sde_type, times, r)]
        for r in (repeats_calls, True)
    )
    return tuple(range(len(every)) if made == every else map(every.index, made))


@functools.lru_cache(maxsize=1024)
def times_of_calls(
    scheme: Scheme, defined: tuple[str, ...], noise_type: str, sde_type: str, repeats_calls: bool
) -> tuple[Callable[[Tensor], Tensor], ...]:
    """For each of a step's calls: a grid's times -> its time at every step."""
    kind = (scheme, defined, noise_type, sde_type)

    def at(position: int, times: Tensor) -> Tensor:
        return calls_at(*kind, times, repeats_calls)[position][1]

    probe = calls_at(*kind, torch.arange(2, dtype=torch.float64, device="cpu"), repeats_calls)
    # Most calls are at a step's start, and that needs no step on symbols.
    return tuple(
        functools.partial(at, position) if t else operator.itemgetter(slice(-1))
        for position, (_, t) in enumerate(probe)
    )
