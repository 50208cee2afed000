"""The state-free work of a solve, as a function of its tensors, numbers and times.

Compiling does that work once, on a grid of a few steps, while a `Writer` notes each PyTorch call.
So code that runs under a Writer may read widths from shapes, but the number of steps or rows only
from `Sizes`, and no value at all.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from fastsde.torch_internals import base_of

F = TypeVar("F", bound=Callable[..., Any])

# What depends on the grid alone is kept for the next solve, if it takes no more than this.
KEPT_BYTES = 1 << 18
_COMPARED_DTYPES = (torch.float32, torch.float64, torch.int64, torch.int32, torch.bool)


class _Int(int):
    """A number that a Writer knows by its identity."""


class _Float(float):
    pass


def stand_in(item: Any) -> Any:
    """An equal tensor or number that is no other object, and has no history."""
    if isinstance(item, Tensor):
        return item.detach().requires_grad_(item.requires_grad)
    return _Int(item) if isinstance(item, int) else _Float(item)


class Sizes(NamedTuple):
    steps: int
    batch: int

    def size(self, number: int) -> int:
        """`batch` itself for an integer that equals it, since the two change together."""
        return self.batch if type(number) is int and number == self.batch > 1 else number


def as_one_call(function: F) -> F:
    """A Writer notes this function, and not the calls that it makes."""

    @functools.wraps(function)
    def noted(*args: Any) -> Any:
        if has_torch_function((_ANY_TENSOR,)):
            return handle_torch_function(function, (_ANY_TENSOR,), *args)
        return function(*args)

    return noted  # type: ignore[return-value]


_ANY_TENSOR = torch.empty(0, device="cpu")


class _Line(NamedTuple):
    results: tuple[str, ...]
    code: str
    reads: frozenset[str]
    # For each step, where it has an axis of steps: (numbers, numbers for each row).
    size: tuple[int, int]


class Prologue:
    """Call it with the times, the sizes and then the inputs. It holds no tensor of the user's."""

    def __init__(
        self, lines: list[_Line], inputs: list[str], grid: list[str], outputs: list[str], space: Any
    ) -> None:
        """`grid` are the inputs on which work may be kept."""
        known = set(grid)
        early: list[_Line] = []
        late: list[_Line] = []
        for line in lines:
            (early if line.reads <= known else late).append(line)
            known.update(line.results if line.reads <= known else ())
        read_early = set().union(*(line.reads for line in early))
        read_late = set(outputs).union(*(line.reads for line in late))
        self._grid = [i for i, name in enumerate(inputs) if name in read_early]
        kept = [name for line in early for name in line.results if name in read_late]
        self._early = _function([inputs[i] for i in self._grid], early, kept, space)
        self._late = _function([*inputs, *kept], late, outputs, space)
        self._last: tuple[Any, list[Tensor]] = (None, [])
        self.size = KEPT_BYTES + sum(4 * len(line.code) for line in lines)
        self._size = [sum(line.size[i] for line in lines) for i in range(2)]

    def numbers_per_step(self, batch: int) -> int:
        return self._size[0] + batch * self._size[1]

    def __call__(self, grid_key: Any, *inputs: Any) -> list[Tensor]:
        """`grid_key` is equal for equal times, or None."""
        own = [inputs[position] for position in self._grid]
        key = grid_key and [grid_key, *(_contents(x) for x in own if x is not inputs[0])]
        last_key, kept = self._last
        if not key or None in key:
            kept = self._early(*own)
        elif key != last_key:
            # Copies, since a result may be a view of its input.
            kept = self._early(*(x.clone() if isinstance(x, Tensor) else x for x in own))
            if sum(tensor.untyped_storage().nbytes() for tensor in kept) <= KEPT_BYTES:
                self._last = (key, kept)
        return self._late(*inputs, *kept)


def _contents(item: Any) -> Any:
    if not isinstance(item, Tensor):
        return repr(item)
    return item.numpy().tobytes() if item.nbytes <= KEPT_BYTES else None


def _function(inputs: list[str], lines: list[_Line], outputs: list[str], space: Any) -> Any:
    body = "".join(f"    {line.code}\n" for line in lines)
    source = f"def prologue({', '.join(inputs)}):\n{body}    return [{', '.join(outputs)}]"
    defined: dict[str, Any] = {}
    exec(compile(source, "<fastsde prologue>", "exec"), space, defined)
    return defined["prologue"]


class Writer(TorchFunctionMode):
    def __init__(self, times: Tensor, sizes: Sizes, inputs: Sequence[Any], tables: Any) -> None:
        """Each input is a `stand_in`. `tables` are the positions of those with an axis of steps."""
        super().__init__()
        self._batch = sizes.batch
        self._objects: list[Any] = []
        self._names: dict[int, str] = {}
        self._space: dict[str, Any] = {}
        self._lines: list[_Line] = []
        self._inputs = [self._name(item) for item in (times, *sizes, *inputs)]
        self._by_step = {self._inputs[0], *(self._inputs[3 + position] for position in tables)}
        self._grid = [
            name
            for name, item in zip(self._inputs, self._objects, strict=True)
            if not isinstance(item, Tensor) or _is_like_a_grid(item)
        ]

    def _name(self, item: Any) -> str:
        self._objects.append(item)
        name = self._names[id(item)] = f"v{len(self._objects)}"
        return name

    def _spell(self, item: Any, reads: set[str]) -> str:
        if isinstance(item, Tensor | _Int | _Float):
            reads.add(self._names[id(item)])
            return self._names[id(item)]
        if isinstance(item, list | tuple):
            parts = "".join(f"{self._spell(part, reads)}, " for part in item)
            return f"[{parts}]" if isinstance(item, list) else f"({parts})"
        if isinstance(item, dict):
            return f"dict({''.join(f'{k}={self._spell(v, reads)}, ' for k, v in item.items())})"
        if isinstance(item, slice):
            return f"slice{self._spell((item.start, item.stop, item.step), reads)}"
        if type(item) in (int, bool, str, type(None)):
            return repr(item)
        name = f"c{id(item)}"
        self._space[name] = item
        return name

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(not issubclass(kind, Tensor) for kind in types):
            return NotImplemented  # A symbol takes the call.
        result = func(*args, **(kwargs or {}))
        parts = result if isinstance(result, tuple | list) else [result]
        if parts and all(isinstance(part, Tensor) for part in parts):
            reads: set[str] = set()
            spelt = [self._spell(arg, reads) for arg in args]
            spelt += [f"{key}={self._spell(arg, reads)}" for key, arg in (kwargs or {}).items()]
            call = f"{self._spell(func, reads)}({', '.join(spelt)})"
            names = tuple(map(self._name, parts))
            size = [0, 0]
            if not reads.isdisjoint(self._by_step):
                self._by_step.update(names)
                for part in parts:
                    if base_of(part) is None and part.dim():
                        has_rows = self._batch in part.shape[1:] and self._batch > 1
                        size[has_rows] += part.shape[1:].numel() // (self._batch if has_rows else 1)
            code = f"{', '.join(names)}{',' * (parts is result)} = {call}"
            self._lines.append(_Line(names, code, frozenset(reads), (size[0], size[1])))
        return result

    def finish(self, outputs: Sequence[Tensor | None], checks: Sequence[Tensor]) -> Prologue:
        """`checks` are computed though nothing reads them."""
        names = ["None" if tensor is None else self._names[id(tensor)] for tensor in outputs]
        needed, lines = {*names, *(self._names[id(tensor)] for tensor in checks)}, []
        for line in reversed(self._lines):
            if not needed.isdisjoint(line.results):
                needed |= line.reads
                lines.append(line)
        used = set(re.findall(r"c\d+", " ".join(line.code for line in lines)))
        space = {name: item for name, item in self._space.items() if name in used}
        return Prologue(
            lines[::-1], self._inputs, self._grid, names, {"__name__": __name__, **space}
        )


def _is_like_a_grid(tensor: Tensor) -> bool:
    is_readable = tensor.is_cpu and tensor.dtype in _COMPARED_DTYPES
    return tensor.dim() <= 1 and is_readable and not tensor.requires_grad
