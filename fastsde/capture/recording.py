"""Splits the log of a call into a hashable structure, and the tensors and numbers that it used."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastsde.capture.bytecode import goes_straight
from fastsde.capture.effects import Monitor, where
from fastsde.capture.recorder import MAX_CALLS, Entry, Recorder, unwrapped
from fastsde.capture.spelling import ESCAPES, FILLS, FLOATS, FRACTIONS, LITERALS, NUMBERS
from fastsde.errors import NotFusableError

_AS_THEY_ARE = frozenset(
    [
        str,
        complex,
        type(None),
        type(...),
        torch.dtype,
        torch.device,
        torch.memory_format,
        torch.layout,
    ]
)
_GIVES_A_NUMBER = ("item", "__float__", "__int__")
_TAKES_A_NUMBER = frozenset(
    [*FILLS, *LITERALS, "pad", "getitem", "add", "sub", "rsub", "mul", "div", "rdiv"]
)


class Slot:
    """Stands for the tensor of this number. Writing to a tensor gives it a new one."""

    __slots__ = ("number",)

    def __init__(self, number: int) -> None:
        self.number = number


class _Slots(dict[int, Slot]):
    def __missing__(self, number: int) -> Slot:
        return self.setdefault(number, Slot(number))


_SLOTS = _Slots()


class Structure(NamedTuple):
    """In a template of arguments, `int` or `float` stands for the next of the numbers, and a
    tuple that starts with a type for a value of that type.
    """

    # For each slot: shape, dtype, device, whether it requires a gradient, its class and its layout.
    tensors: tuple[tuple[Any, ...], ...]
    # For each entry: function, arguments, keywords, results, for a write the old and new
    # slots of each tensor in that memory, and whether gradients were on.
    calls: tuple[tuple[Any, ...], ...]
    # The slots of the function's results, then those of its noise as it left it.
    results: tuple[Slot, ...]
    input_count: int
    grad_enabled: bool


@dataclass
class Recording:
    structure: Structure
    tensors: list[Tensor]
    numbers: list[Any]
    log: list[Any]
    monitor: Monitor
    inputs: Sequence[Tensor]
    result: Any
    draws_dropout: bool
    # (index of a number, the entry that made it from a tensor for that one use alone)
    handed_on: tuple[tuple[int, int], ...] = ()
    # The slots and the indices of the numbers that hold a table, with one entry for each step.
    varying_tensors: tuple[int, ...] = ()
    varying_numbers: tuple[int, ...] = ()
    # The slots of the tensors that came from outside the call.
    given: list[int] = field(default_factory=list)

    def refusal(self, entry: int, problem: str, advice: str = "") -> NotFusableError:
        found = Entry._make(self.log[entry])
        name = found.operation.name.removeprefix("reads_")
        return NotFusableError(f"{name} at {where(found.code, found.line)} {problem}", advice)


def record(function: Callable[..., Any], inputs: Sequence[Tensor], recorder: Recorder) -> Recording:
    grad_enabled = torch.is_grad_enabled()
    result = recorder.run(function, inputs)
    log = recorder.log
    if len(log) > MAX_CALLS:
        recorder.monitor.obstacles.append(NotFusableError(f"it has over {MAX_CALLS:,} operations"))
        log = []

    slots: dict[int, Slot] = {}
    tensors: list[Tensor] = []
    numbers: list[Any] = []
    given: list[int] = []
    # The slots that were computed from t or y, and whether the present call reads one.
    derived: set[Slot] = set()
    is_derived = False

    def enter(tensor: Tensor) -> Slot:
        slot = slots[id(tensor)] = _SLOTS[len(tensors)]
        tensors.append(tensor)
        return slot

    def template(items: Any, lifts: int) -> tuple[Any, ...]:
        nonlocal is_derived
        parts: list[Any] = []
        for item in items:
            if slot := slots.get(id(item)):
                item = slot
                is_derived = is_derived or slot in derived
            elif (kind := type(item)) is int or kind is float:
                if lifts == NUMBERS or (kind is float and _is_data(item, lifts)):
                    numbers.append(item)
                    item = kind
                elif kind is float:
                    item = (float, repr(item))
            elif kind is nn.Parameter or kind is Tensor:
                given.append(len(tensors))
                item = enter(item)
            elif kind is tuple or kind is list or kind is torch.Size:
                item = (list if kind is list else tuple, *template(item, lifts))
            elif kind is slice:
                item = (slice, *template((item.start, item.stop, item.step), FRACTIONS))
            elif isinstance(item, Tensor):
                given.append(len(tensors))
                item = enter(item)
            elif kind not in _AS_THEY_ARE:
                item = (bool, item) if kind is bool else (object, kind.__name__)
            parts.append(item)
        return tuple(parts)

    def overwrite(tensor: Tensor, copy: Tensor) -> tuple[Slot, Slot]:
        old = slots[id(tensor)]
        tensors[old.number] = copy
        return old, enter(tensor)

    derived.update(map(enter, inputs))
    calls: list[tuple[Any, ...]] = []
    first_numbers, makers = [], []
    for func, operation, args, kwargs, outcome, _, _, overwritten, grad_enabled_now in log:
        name, is_derived = operation.name, False
        first_numbers.append(len(numbers))
        if name == "getitem":
            arguments = template(args[:1], FLOATS)
            arguments += template(args[1:], FRACTIONS if is_derived else NUMBERS)
        else:
            arguments = template(args, operation.lifts)
        keywords = (*kwargs, *template(kwargs.values(), operation.lifts)) if kwargs else ()
        rewritten = None
        outputs: Any
        if overwritten is not None:
            rewritten = tuple(overwrite(*pair) for pair in overwritten if id(pair[0]) in slots)
            outputs = slots[id(args[0])] if overwritten else None
            derived.update(new for old, new in rewritten if is_derived or old in derived)
        elif isinstance(outcome, Tensor):
            outputs = slots.get(id(outcome)) or enter(outcome)
        elif isinstance(outcome, tuple | list) and name not in ESCAPES:
            outputs = tuple(
                slots.get(id(part)) or enter(part) if isinstance(part, Tensor) else None
                for part in outcome
            )
        else:
            outputs = outcome is True if name == "reads_requires_grad" else None
            if is_derived and name in _GIVES_A_NUMBER:
                makers.append(len(calls))
        if is_derived:
            derived.update(outputs) if type(outputs) is tuple else derived.add(outputs)
        calls.append((func, arguments, keywords, outputs, rewritten, grad_enabled_now))

    parts = result if isinstance(result, tuple | list) else (result,)
    results = template([*(p for p in parts if isinstance(p, Tensor)), *inputs[2:]], FLOATS)
    kinds = tuple(
        [(t.shape, t.dtype, t.device, t.requires_grad, type(t), t.layout) for t in tensors]
    )
    if recorder.has_wrappers:
        tensors = list(map(unwrapped, tensors))
    structure = Structure(kinds, tuple(calls), results, len(inputs), grad_enabled)
    recording = Recording(
        structure, tensors, numbers, log, recorder.monitor, inputs, result, recorder.draws_dropout
    )
    recording.given = given
    if makers:
        first_numbers.append(len(numbers))
        found = (_handed_on(recording, maker, first_numbers) for maker in makers)
        recording.handed_on = tuple(filter(None, found))
    return recording


def _is_data(number: float, lifts: int) -> bool:
    return lifts == FLOATS or (
        lifts == FRACTIONS and number % 1 != 0 and number != 0.5 and abs(number) < 1e300
    )


def _handed_on(recording: Recording, maker: int, firsts: list[int]) -> tuple[int, int] | None:
    """A Python number cannot be followed, unless the bytecode takes it straight to a call."""
    made = Entry._make(recording.log[maker])
    for position in range(maker + 1, len(recording.log)):
        taker = Entry._make(recording.log[position])
        if taker.code is made.code and goes_straight(made.code, made.offset, taker.offset):
            arguments = [taker.args, list((taker.kwargs or {}).values())]
            own = range(firsts[position], firsts[position + 1])
            indices = [index for index in own if recording.numbers[index] is made.result]
            is_clear = len(indices) == 1 == _occurrences(made.result, arguments)
            is_last = all(entry[5:7] != taker[5:7] for entry in recording.log[position + 1 :])
            if is_clear and is_last and taker.operation.name in _TAKES_A_NUMBER:
                return indices[0], maker
            break
    return None


def _occurrences(number: Any, item: Any) -> int:
    if isinstance(item, slice):
        item = (item.start, item.stop, item.step)
    if isinstance(item, list | tuple):
        return sum(_occurrences(number, part) for part in item)
    return item is number
