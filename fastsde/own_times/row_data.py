"""Whether a function holds data for each row, as `doses[: len(y)]` does, told from its calls.

Values could not tell: such data may be zero at first, or be weights that all start alike.
"""

import contextlib
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastsde.capture import effects, spelling
from fastsde.capture.trace import substitute

_SAME_FOR_ALL_ROWS = {*spelling.EXPANSIONS, *spelling.FILLS, *spelling.DRAWS, "repeat", "tile"}


class Made(NamedTuple):
    """A tensor, by the operation that gave it. That is "" if it was there before."""

    operation: str
    shape: tuple[int, ...]
    # The positions of the operation's tensors among the earlier entries.
    sources: tuple[int, ...]


Outline = tuple[Made, ...]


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

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        sources = tuple(map(self._note, _tensors((args, kwargs))))
        for tensor in _tensors(result):
            self._note(tensor, spelling.describe(func).name, sources)
        return result


def _tensors(items: Any) -> list[Tensor]:
    found: list[Tensor] = []
    substitute(items, Tensor, found.append)
    return found


def outlined(function: Callable[..., Any], *inputs: Tensor) -> tuple[Any, Outline]:
    """The function's result, and the tensors that it used and made."""
    may_be_compiled = "torch._dynamo" in sys.modules
    uncompiled = effects.UNCOMPILED if may_be_compiled else contextlib.nullcontext()
    outlining = _Outlining(inputs)
    with uncompiled, outlining:
        return function(*inputs), tuple(outlining.entries)


def holds_rows(alone: Outline, together: Outline, batch: int) -> bool:
    """From a call on one row and one on `batch` copies of it. A tensor may grow with the batch
    only because its operands did, or by being the same for all rows.
    """
    if [made.operation for made in alone] != [made.operation for made in together]:
        return True
    has_grown = [one.shape != many.shape for one, many in zip(alone, together, strict=True)]
    for one, many in zip(alone, together, strict=True):
        inherits = many.operation not in spelling.LITERALS and any(
            has_grown[source] for source in many.sources
        )
        is_explained = inherits or many.operation in _SAME_FOR_ALL_ROWS
        is_in_step = math.prod(many.shape) == batch * math.prod(one.shape)
        if one.shape != many.shape and not (is_explained and is_in_step):
            return True
    return False
