"""What one call of f or g did, as the recorder saw it."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastsde.errors import NotFusableError


class Depends(enum.IntEnum):
    """What a value varies with. A result varies with the greatest of its arguments'."""

    NOTHING = 0
    TIME = 1
    STATE = 2


class Location(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.line}"


@dataclass(eq=False, slots=True)
class Call:
    # Without the underscores of in-place and operator forms.
    name: str
    function: Callable[..., Any]
    # With a Traced in place of each tensor.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    location: Location

    def __str__(self) -> str:
        return f"{self.name} at {self.location}"

    def refusal(self, problem: str, advice: str = "") -> NotFusableError:
        return NotFusableError(f"{self} {problem}", advice, is_located=True)

    def inputs(self) -> list[Traced]:
        return leaves(self.args) + leaves(self.kwargs) if self.kwargs else leaves(self.args)


@dataclass(eq=False, slots=True)
class Traced:
    """One value of a tensor: writing to the tensor makes another."""

    depends: Depends
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    # None for t, y and tensors from outside.
    call: Call | None = None
    # Which of the call's results, if it has several.
    output: int | None = None
    # The tensor itself, with its autograd history, if it depends on nothing.
    constant: Tensor | None = None

    @property
    def row_width(self) -> int:
        return math.prod(self.shape[1:])


class Guard(NamedTuple):
    """Python read `outcome` from a function of t. The trace holds while that stays so."""

    value: Traced
    outcome: bool | int
    call: Call


@dataclass
class Trace:
    # t, y, and for a product the noise.
    inputs: list[Traced]
    values: list[Traced] = field(default_factory=list)
    guards: list[Guard] = field(default_factory=list)
    results: list[Traced] = field(default_factory=list)
    noise_channels: int | None = None
    # The tensors that came from outside.
    given: list[Tensor] = field(default_factory=list)

    def fingerprint(self) -> str:
        """The calls, their lines and all their arguments but the values of tensors."""
        numbers = {value: i for i, value in enumerate(self.inputs + self.values)}

        def number(value: Traced) -> complex:
            # Imaginary, so as to differ from an integer argument.
            return 1j * numbers.setdefault(value, len(numbers))

        calls = [
            (v.call.name, v.call.location.line, v.call.args, v.call.kwargs)
            for v in self.values
            if v.call
        ]
        guards = [guard[:2] for guard in self.guards]
        files = {v.call.location.file for v in self.values if v.call}
        return repr((sorted(files), substitute((calls, guards, self.results), Traced, number)))


_SEQUENCES = (tuple, list)
_PLAIN = frozenset(
    [int, float, bool, str, type(None), type(...), torch.Size, torch.dtype, torch.device]
)


def substitute(item: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """`item` with each instance of `kind` replaced, through lists, tuples, dicts and slices."""
    if isinstance(item, _SEQUENCES) and type(item) is not torch.Size:
        # The innermost loop of capture, so it settles the common cases without recursion.
        parts = []
        for part in item:
            if isinstance(part, kind):
                part = replace(part)
            elif type(part) not in _PLAIN:
                part = substitute(part, kind, replace)
            parts.append(part)
        return parts if isinstance(item, list) else tuple(parts)
    if isinstance(item, kind):
        return replace(item)
    if isinstance(item, dict):
        return item and dict(zip(item, substitute(list(item.values()), kind, replace), strict=True))
    if isinstance(item, slice):
        return slice(*substitute((item.start, item.stop, item.step), kind, replace))
    return item


def leaves(item: Any) -> list[Traced]:
    found: list[Traced] = []
    substitute(item, Traced, found.append)
    return found


def first_difference(first: Trace, second: Trace) -> str | None:
    """Where two traces of one function disagree, in words."""
    twins = dict(zip(second.inputs + second.values, first.inputs + first.values, strict=False))

    def same(a: Any, b: Any) -> bool:
        if type(a) is not type(b):
            return False
        if type(a) is Traced:
            return twins.get(b) is a or (a.constant is not None and a.constant is b.constant)
        if isinstance(a, _SEQUENCES):
            return len(a) == len(b) and all(map(same, a, b))
        if isinstance(a, dict):
            return not (a or b) or same(list(a.items()), list(b.items()))
        if isinstance(a, slice):
            return same((a.start, a.stop, a.step), (b.start, b.stop, b.step))
        equal: Any = a is b or a == b
        return bool(equal.all() if hasattr(equal, "all") else equal or (a != a and b != b))

    for a, b in zip(first.values, second.values, strict=False):
        assert a.call is not None
        assert b.call is not None
        alike = (a.shape, a.dtype, a.call.name) == (b.shape, b.dtype, b.call.name)
        if not (alike and same(a.call.args, b.call.args) and same(a.call.kwargs, b.call.kwargs)):
            return str(a.call)
    summaries = [
        (len(t.values), t.results, [guard[:2] for guard in t.guards]) for t in (first, second)
    ]
    return None if same(*summaries) else "its result"
