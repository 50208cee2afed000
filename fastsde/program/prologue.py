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

from fastsde import device_tables
from fastsde.single_thread import one_thread
from fastsde.torch_internals import base_of

F = TypeVar("F", bound=Callable[..., Any])

# Work on a vector longer than this and than the grid is not kept: comparing it would cost more.
_LONGEST_COMPARED = 1 << 16
_COMPARED_DTYPES = (torch.float32, torch.float64, torch.int64, torch.int32, torch.bool)


class _Int(int):
    """A number that a Writer knows by its identity."""


class _Float(float):
    pass


def stand_in(item: Any) -> Any:
    """An equal tensor or number that is no other object, and has no history."""
    if isinstance(item, Tensor):
        other = item.detach().requires_grad_(item.requires_grad)
        if not item.is_cpu and device_tables.contents(item) is not None:
            device_tables.note(other, device_tables.on_host(item), True)
        return other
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


class Name(str):
    """A variable of the prologue: a tensor, or a number that may differ at the next solve."""


class Call(NamedTuple):
    """With a Name for each tensor or number among the arguments."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Line(NamedTuple):
    results: tuple[Name, ...]
    call: Call
    code: str
    reads: frozenset[str]
    # For each step, where it has an axis of steps: (numbers, numbers for each row).
    size: tuple[int, int]


class Prologue:
    """Call it with the times, the sizes and then the inputs. It holds no tensor of the user's."""

    def __init__(
        self,
        early: list[_Line],
        late: list[_Line],
        inputs: Sequence[str],
        outputs: Sequence[str],
        space: Any,
    ) -> None:
        """The `early` lines depend on the grid and the like alone, so their results are kept."""
        read_early = set().union(*(line.reads for line in early))
        read_late = set(outputs).union(*(line.reads for line in late))
        self._grid = [i for i, name in enumerate(inputs) if name in read_early]
        kept = [name for line in early for name in line.results if name in read_late]
        self._early = _function([inputs[i] for i in self._grid], early, kept, space)
        self._late = _function([*inputs, *kept], late, outputs, space)
        self._computes = bool(late)
        self._compared = [position for position in self._grid if position]
        self._identity = object()
        self.size = sum(4 * len(line.code) + 500 for line in early + late)
        self._size = [sum(line.size[i] for line in early + late) for i in range(2)]

    def numbers_per_step(self, batch: int) -> int:
        return self._size[0] + batch * self._size[1]

    def __call__(self, grid_key: Any, *inputs: Any) -> list[Tensor]:
        """`grid_key` is equal for equal times, or None."""
        key, kept = None, None
        if grid_key:
            compared = [_contents(inputs[position], inputs[1]) for position in self._compared]
            key = None if None in compared else (self._identity, grid_key, *compared)
            kept = key and device_tables.recall(key)
        if kept is not None and not self._computes:
            return self._late(*inputs, *kept)
        with one_thread():
            if kept is None:
                own = (inputs[position] for position in self._grid)
                # Copies, since a result may be a view of its input.
                kept = self._early(*(x.clone() if isinstance(x, Tensor) else x for x in own))
                if key:
                    device_tables.keep(key, kept, kept)
            return self._late(*inputs, *kept)


def _contents(item: Any, steps: int) -> Any:
    if not isinstance(item, Tensor):
        return repr(item)
    is_short = item.numel() <= _LONGEST_COMPARED + steps
    return device_tables.contents(item) if is_short else None


def _function(inputs: Sequence[str], lines: list[_Line], outputs: Sequence[str], space: Any) -> Any:
    body = "".join(f"    {line.code}\n" for line in lines)
    source = f"def prologue({', '.join(inputs)}):\n{body}    return [{', '.join(outputs)}]"
    defined: dict[str, Any] = {}
    exec(compile(source, "<fastsde prologue>", "exec"), space, defined)
    return defined["prologue"]


class Writer(TorchFunctionMode):
    def __init__(self, times: Tensor, sizes: Sizes, inputs: Sequence[Any], tables: Any) -> None:
        """Each input is a `stand_in`. `tables` are the positions of those with an axis of steps."""
        super().__init__()
        self.sizes = sizes
        self._values: dict[Name, Any] = {}
        self._names: dict[int, Name] = {}
        self._space: dict[str, Any] = {}
        self._lines: list[_Line] = []
        self._line_of: dict[Name, _Line] = {}
        self._inputs = [self._name(item) for item in (times, *sizes, *inputs)]
        self._by_step = {*self._inputs[:2], *(self._inputs[3 + position] for position in tables)}
        self._early = {
            name
            for name, item in self._values.items()
            if item is times or not isinstance(item, Tensor) or _is_like_a_grid(item)
        }

    def name_of(self, tensor: Tensor) -> Name | None:
        return self._names.get(id(tensor))

    def value(self, name: Name) -> Any:
        return self._values[name]

    def has_steps(self, name: Any) -> bool:
        return isinstance(name, Name) and name in self._by_step

    def is_early(self, name: Name | None) -> bool:
        """Whether the prologue computes it from the grid and the like alone, and so owns it."""
        return name in self._early and name in self._line_of

    def late_call(self, name: Name | None) -> Call | None:
        """The call that gives it, if that must be made anew at every solve."""
        return (
            None if name in self._early or name not in self._line_of else self._line_of[name].call
        )

    def results_beside(self, name: Name) -> tuple[Name, ...]:
        return self._line_of[name].results

    def _name(self, item: Any) -> Name:
        name = self._names[id(item)] = Name(f"v{len(self._values)}")
        self._values[name] = item
        return name

    def _named(self, item: Any) -> Any:
        if isinstance(item, Tensor | _Int | _Float):
            return self._names[id(item)]
        if isinstance(item, list | tuple):
            return (list if isinstance(item, list) else tuple)(map(self._named, item))
        if isinstance(item, dict):
            return {key: self._named(part) for key, part in item.items()}
        if isinstance(item, slice):
            return slice(*self._named((item.start, item.stop, item.step)))
        return item

    def _spell(self, item: Any, reads: set[str]) -> str:
        if isinstance(item, Name):
            reads.add(item)
            return item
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
            self._note(
                Call(func, *self._named((tuple(args), kwargs or {}))), parts, parts is result
            )
        return result

    def _note(self, call: Call, results: Sequence[Tensor], is_sequence: bool) -> None:
        reads: set[str] = set()
        spelt = [self._spell(arg, reads) for arg in call.args]
        spelt += [f"{key}={self._spell(arg, reads)}" for key, arg in call.kwargs.items()]
        names, size, batch = tuple(map(self._name, results)), [0, 0], self.sizes.batch
        if reads <= self._early:
            self._early.update(names)
        if not reads.isdisjoint(self._by_step):
            self._by_step.update(names)
            for part in results:
                if base_of(part) is None and part.dim():
                    has_rows = batch in part.shape[1:] and batch > 1
                    if batch > 1 and len(part) == self.sizes.steps * batch:  # With own times.
                        size[1] += part.shape[1:].numel()
                    else:
                        size[has_rows] += part.shape[1:].numel() // (batch if has_rows else 1)
        function = self._spell(call.function, reads)
        code = f"{', '.join(names)}{',' * is_sequence} = {function}({', '.join(spelt)})"
        self._lines.append(_Line(names, call, code, frozenset(reads), (size[0], size[1])))
        self._line_of.update(dict.fromkeys(names, self._lines[-1]))

    def finish(self, outputs: Sequence[Name | None], checks: Sequence[Tensor]) -> Prologue:
        """`checks` are computed though nothing reads them."""
        names = [name or "None" for name in outputs]
        needed, lines = {*names, *(self._names[id(tensor)] for tensor in checks)}, []
        for line in reversed(self._lines):
            if not needed.isdisjoint(line.results):
                needed |= line.reads
                lines.append(line)
        used = set(re.findall(r"c\d+", " ".join(line.code for line in lines)))
        space = {name: item for name, item in self._space.items() if name in used}
        early, late = (
            [line for line in lines[::-1] if (line.results[0] in self._early) == is_early]
            for is_early in (True, False)
        )
        return Prologue(early, late, self._inputs, names, {"__name__": __name__, **space})


def _is_like_a_grid(tensor: Tensor) -> bool:
    is_vector = tensor.dim() <= 1 and tensor.dtype in _COMPARED_DTYPES and not tensor.requires_grad
    return is_vector and (tensor.is_cpu or device_tables.contents(tensor) is not None)
