"""Networks that depend on time alone, as a program of their own whose rows are the steps.

The prologue's PyTorch calls that lead to the step program's tables are run again on symbols, as far
back as each has a rule. The program takes one step, and its final states are the tables.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastsde.errors import NotFusableError
from fastsde.program.functions import ELEMENTWISE
from fastsde.program.graph import Program
from fastsde.program.prologue import Call, Name, Writer
from fastsde.program.symbols import Computed, Symbol, Tracer, join, linear

# A wider table is as much work as PyTorch needs to be quick.
_WIDEST = 2048
_SAME_ELEMENTS = ("reshape", "view", "flatten", "squeeze", "unsqueeze", "contiguous", "to")


class TimeProgram(NamedTuple):
    program: Program
    arrays: list[Tensor]
    # The tables of its schedule, then its first states.
    start: list[Tensor]
    # For each of its results, the array of the step program.
    results: list[int]
    # The inputs of its layers, any of which may be a batch size in disguise.
    widths: set[int]


def translate(
    writer: Writer, step: Program, arrays: Sequence[Tensor], like: Tracer
) -> TimeProgram | None:
    """To be called under the writer, which notes the reshapes and zeros that the program needs."""
    loads = [node for node in step.nodes if node.op == "load" and node.detail == (True, False)]
    tables = {node.arrays[0]: writer.name_of(arrays[node.arrays[0]]) for node in loads}
    trial = _Translator(writer, like)
    results = [array for array, name in tables.items() if name and trial.computes(name)]
    if not results:
        return None
    translator = _Translator(writer, like)
    widths = [translator.tracer.state(arrays[array].shape[-1]).width for array in results]
    program, own = translator.tracer.finish([translator.rows(tables[array]) for array in results])
    steps, options = writer.sizes.steps, {"dtype": like.dtype, "device": like.device}
    start = [
        torch.zeros(2, dtype=torch.int64, device=like.device),
        torch.zeros(0, 2, **options),  # type: ignore[call-overload]
        *(torch.zeros(width, **options).expand(steps, width) for width in widths),  # type: ignore[call-overload]
    ]
    return TimeProgram(program, own, start, results, translator.widths)


class _Translator:
    """Each tensor that it follows has the steps as its first axis, and the rest as one row."""

    def __init__(self, writer: Writer, like: Tracer) -> None:
        self._writer, self.tracer = writer, Tracer(like.dtype, like.device)
        self._rows: dict[Name, Symbol] = {}
        self.widths: set[int] = set()

    def computes(self, name: Name) -> bool:
        try:
            return self.tracer.graph.nodes[self.rows(name).value.position].op != "load"
        except (NotFusableError, RecursionError):
            return False

    def rows(self, name: Any) -> Symbol:
        if name not in self._rows:
            tensor, call = self._tensor(name), self._writer.late_call(name)
            width = math.prod(tensor.shape[1:])
            if tensor.shape[:1] != (self._writer.sizes.steps,) or not 0 < width <= _WIDEST:
                raise NotFusableError("is no table")
            try:
                symbol = self._by_rule(call, tensor) if call else None
            except (NotFusableError, TypeError, ValueError, AttributeError):
                symbol = None
            if symbol is None or symbol.width != width:
                table = tensor.reshape(self._writer.sizes.steps, width)
                symbol = self.tracer.table(table, per_row=True)
            # Neither a Table nor an Affine, whose arithmetic would go back to PyTorch.
            self._rows[name] = Computed(self.tracer, symbol.value)
        return self._rows[name]

    def _tensor(self, name: Any) -> Tensor:
        tensor = self._writer.value(name) if isinstance(name, Name) else None
        kind = (self.tracer.dtype, self.tracer.device)
        if not isinstance(tensor, Tensor) or (tensor.dtype, tensor.device) != kind:
            raise NotFusableError("is not a tensor like the state")
        return tensor

    def _by_rule(self, call: Call, result: Tensor) -> Symbol | None:
        name, args, kwargs = call.function.__name__.strip("_"), call.args, call.kwargs
        if call.function.__name__.endswith("_") and not call.function.__name__.startswith("__"):
            return None
        if name in _SAME_ELEMENTS or (name == "getitem" and _only_adds_axes(args[1])):
            return self.rows(args[0]) if self._writer.has_steps(args[0]) else None
        if name == "linear" and not kwargs:
            weight, *bias = (None if arg is None else self._tensor(arg) for arg in args[1:])
            is_plain = weight is not None and all(
                b is None or b.shape == weight.shape[:1] for b in bias
            )
            if weight is None or not is_plain or any(map(self._writer.has_steps, args[1:])):
                return None
            self.widths.add(weight.shape[-1])
            return linear(self.rows(args[0]), weight, *bias) if result.dim() > 1 else None
        if name in ("cat", "stack") and len(args) == 2 and type(args[1]) is int:
            axis = args[1] % result.dim()
            is_in_order = axis > 0 and math.prod(result.shape[1:axis]) == 1
            return join(list(map(self.rows, args[0]))) if is_in_order else None
        if name in ELEMENTWISE and not kwargs.get("inplace"):
            keywords = {key: self._operand(arg, result) for key, arg in kwargs.items()}
            symbol: Symbol = ELEMENTWISE[name](
                *(self._operand(a, result) for a in args), **keywords
            )
            return symbol
        return None

    def _operand(self, arg: Any, result: Tensor) -> Any:
        if not isinstance(arg, Name):
            return arg
        if not isinstance(value := self._writer.value(arg), Tensor):
            return self.tracer.number(value)
        tensor, row = self._tensor(arg), result.shape[1:]
        is_shared = tensor.dim() < result.dim() or tensor.shape[0] == 1
        width = tensor.numel() if is_shared else math.prod(tensor.shape[1:])
        if width not in (1, math.prod(row)):
            raise NotFusableError("broadcasts within a row")
        if not is_shared:
            return self.rows(arg)
        return self.tracer.table(tensor if tensor.dim() == 1 else tensor.reshape(width))


def _only_adds_axes(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(part is None or part is Ellipsis or part == slice(None) for part in parts)
