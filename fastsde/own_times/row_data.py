"""Whether a function holds data for each row, as `doses[: len(y)]` does, told from its calls.

Values alone could not tell: such data may be zero at first, or be weights that all start alike.
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastsde.capture import effects, spelling
from fastsde.capture.trace import substitute
from fastsde.torch_internals import has_compiler

_SAME_FOR_ALL_ROWS = {
    *spelling.EXPANSIONS,
    *spelling.FILLS,
    *spelling.DRAWS,
    "repeat",
    "repeat_interleave",
    "tile",
}


class Made(NamedTuple):
    """A tensor, by the operation that gave it. That is "" if it was there before."""

    operation: str
    shape: tuple[int, ...]
    # The positions of the operation's tensors among the earlier entries.
    sources: tuple[int, ...]


class Outline(NamedTuple):
    """What one call used and made."""

    entries: tuple[Made, ...]
    tensors: list[Tensor]


class _Outlining(TorchFunctionMode):
    def __init__(self, inputs: Iterable[Tensor]) -> None:
        super().__init__()
        self.entries: list[Made] = []
        # By id, with the tensor itself, so that no other gets that id.
        self._positions: dict[int, tuple[int, Tensor]] = {}
        for tensor in inputs:
            self._note(tensor, "expand")

    def _note(self, tensor: Tensor, operation: str = "", sources: tuple[int, ...] = ()) -> int:
        if id(tensor) not in self._positions:
            self._positions[id(tensor)] = len(self.entries), tensor
            self.entries.append(Made(operation, tuple(tensor.shape), sources))
        return self._positions[id(tensor)][0]

    def outline(self) -> Outline:
        return Outline(tuple(self.entries), [tensor for _, tensor in self._positions.values()])

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        sources = tuple(map(self._note, _tensors((args, kwargs))))
        if func is Tensor.__setitem__:
            self._note(args[0][args[1]], "target", sources[:1])
        for tensor in _tensors(result):
            self._note(tensor, spelling.describe(func).name, sources)
        return result


def _tensors(items: Any) -> list[Tensor]:
    found: list[Tensor] = []
    substitute(items, Tensor, found.append)
    return found


def outlined(function: Callable[..., Any], *inputs: Tensor) -> tuple[Any, Outline]:
    uncompiled = effects.UNCOMPILED if has_compiler() else contextlib.nullcontext()
    outlining = _Outlining(inputs)
    with uncompiled, outlining:
        return function(*inputs), outlining.outline()


def holds_rows(alone: Outline, together: Outline, batch: int) -> bool:
    """From a call on one row and one on `batch` copies of it. A tensor may grow with the batch
    only because its operands did, or by being the same for all rows.
    """
    if [made.operation for made in alone.entries] != [made.operation for made in together.entries]:
        return True
    pairs = list(zip(alone.tensors, together.tensors, strict=True))
    has_grown = [one.shape != many.shape for one, many in pairs]
    for made, (one, many) in zip(together.entries, pairs, strict=True):
        inherits = made.operation not in spelling.LITERALS and any(
            has_grown[source] for source in made.sources
        )
        if one.shape != many.shape:
            is_explained = inherits or made.operation in _SAME_FOR_ALL_ROWS
            if not (is_explained and _repeats(many, one, batch)):
                return True
        elif inherits and made.operation == "target":
            return True  # It writes to some rows and not to others.
    return False


def _repeats(many: Tensor, one: Tensor, batch: int) -> bool:
    """Whether it is `batch` times as large, and has each number so often, in whatever layout."""
    if many.numel() != batch * one.numel():
        return False
    if many.is_complex() or many.layout is not torch.strided or not one.numel():
        return True
    runs = many.detach().flatten().float().sort().values.view(-1, batch)
    rounding = 1e-4 * float(runs.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(runs, runs[:, :1], 0, rounding, equal_nan=True)
