"""Spares a built-in model its tracing when it is solved over the same times again.

A recipe is the step program, the tables that depend on the times alone, and the few PyTorch calls
that make the other arrays from the weights and the path. Those calls are made again at each solve.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastsde.capture.trace import substitute
from fastsde.program.graph import Program
from fastsde.program.symbols import Symbol

Traced = tuple[Program, list[Tensor]]

_kind = operator.attrgetter("shape", "dtype", "device")


class _Slot(int):
    """Stands for one of the inputs, or of the results that follow them."""


class _Recipe(NamedTuple):
    program: Program
    calls: list[tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]]
    arrays: list[Tensor | _Slot]

    def follow(self, inputs: Sequence[Tensor]) -> Traced:
        made = list(inputs)
        for function, args, kwargs in self.calls:
            result = function(*substitute(args, _Slot, made.__getitem__), **kwargs)
            made += result if isinstance(result, tuple) else [result]
        return self.program, [made[a] if isinstance(a, _Slot) else a for a in self.arrays]


class _Writer(TorchFunctionMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.calls: list[Any] = []
        self._made = list(inputs)

    def slot(self, tensor: Tensor) -> Tensor | _Slot:
        return next((_Slot(i) for i, made in enumerate(self._made) if made is tensor), tensor)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        found: list[Any] = []
        substitute(args, Symbol, found.append)
        if found:
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        parts = result if isinstance(result, tuple) else [result]
        slots = substitute(tuple(args), Tensor, self.slot)
        substitute(slots, _Slot, found.append)
        if found and parts and isinstance(parts[0], Tensor):
            self.calls.append((func, slots, kwargs or {}))
            self._made += parts
        return result


@functools.lru_cache(maxsize=64)
def _history(key: Hashable) -> list[_Recipe | None]:
    return []


def trace_or_follow(key: Hashable, inputs: Sequence[Tensor], trace: Callable[[], Traced]) -> Traced:
    """`key` must settle all that `trace` reads, but for the values of `inputs`."""
    identities = list(map(id, inputs))
    # Tied weights share one slot, so which inputs are the same tensor is part of the key.
    history = _history((key, *map(_kind, inputs), *map(identities.index, identities)))
    if not history:
        # Times that never come again should not pay for a recipe.
        history.append(None)
        return trace()
    if recipe := history[-1]:
        return recipe.follow(inputs)
    with _Writer(inputs) as writer:
        program, arrays = trace()
    history.append(_Recipe(program, writer.calls, [writer.slot(array) for array in arrays]))
    return program, arrays
