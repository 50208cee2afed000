"""A structure as a graph of values, with what stands in the way of fusing it.

It is a function of the structure alone, so it is made once and holds no tensor.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fastsde.program.draws import DRAWS
from fastsde.program.functions import ELEMENTWISE
from fastsde.program.indexing import LOOKUPS
from fastsde.program.moves import MOVES
from fastsde.program.tensor_functions import FUNCTIONS

TRANSFORMS = ("enter_vmap", "leave_vmap", "wrap", "grad")
FUSABLE = frozenset(
    [
        *ELEMENTWISE,
        *MOVES,
        *FUNCTIONS,
        *LOOKUPS,
        *DRAWS,
        *TRANSFORMS,
        "reshape",
        "expand",
        "convert",
        "fill",
    ]
)


class Depends(enum.IntEnum):
    """What a value varies with. A result varies with the greatest of its arguments'."""

    NOTHING = 0
    TIME = 1
    STATE = 2


@dataclass(eq=False, slots=True)
class Call:
    name: str
    function: Any
    # With a Value in place of each tensor, and of each number that is data.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # Its position in the log.
    entry: int
    grad_enabled: bool

    def inputs(self) -> list[Value]:
        return leaves((self.args, self.kwargs))


@dataclass(eq=False, slots=True)
class Value:
    depends: Depends
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool = False
    # Its position in the recording's tensors or, if `is_number`, in its numbers.
    index: int = -1
    is_number: bool = False
    is_zero: bool = False
    # None for t, y and what came from outside.
    call: Call | None = None
    # Which of the call's results, if it has several.
    output: int | None = None


class Obstacle(NamedTuple):
    entry: int
    problem: str
    advice: str = ""


@dataclass
class Trace:
    # t, y, and for a product the noise.
    inputs: list[Value]
    grad_enabled: bool
    values: list[Value] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    # The calls that hand a function of t, or a constant, to Python.
    escapes: list[Call] = field(default_factory=list)
    obstacles: list[Obstacle] = field(default_factory=list)
    # Whether Python was told that a function of the state needs no gradient.
    saw_no_gradient: bool = False
    # What decides the compiled step, and what that step reads: see `signature`.
    signature: Any = None
    can_script: bool = False


def substitute(item: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """`item` with each instance of `kind` changed, through lists, tuples, dicts and slices."""
    if isinstance(item, kind):
        return change(item)
    if isinstance(item, list | tuple):
        parts = [substitute(part, kind, change) for part in item]
        return parts if isinstance(item, list) else tuple(parts)
    if isinstance(item, dict):
        return {key: substitute(part, kind, change) for key, part in item.items()}
    if isinstance(item, slice):
        return slice(*substitute((item.start, item.stop, item.step), kind, change))
    return item


def leaves(item: Any) -> list[Value]:
    found: list[Value] = []
    substitute(item, Value, found.append)
    return found


def ancestors(values: Iterable[Value]) -> set[Value]:
    found, pending = set(), list(values)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += value.call.inputs() if value.call else []
    return found
