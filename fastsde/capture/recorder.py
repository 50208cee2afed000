"""Logs the PyTorch calls of one call of f or g: as a hashable structure, and the data in it.

This runs at every solve, so the usual path does little more than append.
"""

import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastsde.capture import effects
from fastsde.capture.effects import OUT_OF_PLACE, memory_of, unwrapped
from fastsde.capture.script import Script, kind_of
from fastsde.capture.spelling import (
    ESCAPES,
    FLOATS,
    FRACTIONS,
    METADATA,
    NUMBERS,
    Operation,
    describe,
    is_draw,
)
from fastsde.capture.tally import Tally, plain
from fastsde.errors import NotFusableError
from fastsde.program.attention import ATTENTIONS
from fastsde.torch_internals import (
    batch_axis_of,
    is_batched,
    is_forward_grad_enabled,
    is_wrapper,
    level_of,
    transforms_active,
    tree_leaves,
    unwrap_once,
)

MAX_CALLS = 10_000
_MAX_LENT_BYTES = 1 << 16

_OF_TORCH = (torch.dtype, torch.device, torch.memory_format, torch.layout)
_AS_THEY_ARE = frozenset([str, complex, type(None), type(...), *_OF_TORCH])
_LIBRARIES = (
    *(os.path.dirname(module.__file__ or "") + os.sep for module in (torch, np)),
    os.path.dirname(__file__),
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


class Recording(NamedTuple):
    structure: Structure
    tensors: list[Tensor]
    numbers: list[Any]
    # The slots of the tensors that came from outside the call.
    given: list[int]
    # For each entry: the user's file and line.
    lines: list[tuple[str, int]]
    draws: bool

    def refusal(self, entry: int, problem: str, advice: str = "") -> NotFusableError:
        function = self.structure.calls[entry][0]
        name = function if isinstance(function, str) else describe(function).name
        return _refusal(name, self.lines[entry], problem, advice)


def _refusal(name: str, line: tuple[str, int], problem: str, advice: str = "") -> NotFusableError:
    where = f"{os.path.basename(line[0])}:{line[1]}"
    return NotFusableError(f"{name.removeprefix('reads_')} at {where} {problem}", advice)


class Recorder(TorchFunctionMode):
    def __init__(
        self, autocast: torch.autocast | None, may_seed: bool, script: Script | None
    ) -> None:
        """`autocast` is the caller's, if it has been switched off for this call."""
        super().__init__()
        self.script = script
        self.obstacles: list[NotFusableError] = []
        # Tensors that outlive the call and were written to, each with its earlier values; and
        # those to which it only added a whole number, each with that number.
        self.written: list[tuple[Tensor, Tensor]] = []
        self.counts: list[tuple[Tensor, int]] = []
        self.generators = effects.Generators() if may_seed else None
        self._autocast, self._draws, self._has_wrappers = autocast, False, False
        self._slots: dict[int, Slot] = {}
        self._tensors: list[Tensor] = []
        self._numbers: list[Any] = []
        self._given: list[int] = []
        self._calls: list[tuple[Any, ...]] = []
        self._lines: list[tuple[str, int]] = []
        # The slots that were computed from t or y, and whether the present call reads one.
        self._derived: set[Slot] = set()
        self._is_derived = False
        # By id: what lies within torch.func's wrappers, each with the wrapper around it.
        self._within: dict[int, tuple[Tensor, Tensor]] = {}
        # The arrays through which NumPy could write to a tensor, each with what it held.
        self._lent: list[tuple[int, np.ndarray, bytes]] = []
        # Memory -> whether this call allocated it, and the tensors seen in it.
        self._memory: dict[int, tuple[bool, list[Tensor]]] = {}
        self._indexed, self._line = 0, ("", 0)

    def run(self, function: Callable[..., Any], inputs: Sequence[Tensor]) -> tuple[Any, Recording]:
        """`inputs` are t, y and perhaps noise."""
        grad_enabled = self._expects_gradients = torch.is_grad_enabled()
        self._had_forward_mode: bool = is_forward_grad_enabled()
        self._derived.update(map(self._enter, inputs))
        with self:
            result = function(*inputs)
        parts = result if isinstance(result, tuple | list) else (result,)
        results = self._template([*(p for p in parts if isinstance(p, Tensor)), *inputs[2:]], 0)
        self._check_lent()
        tensors, script = self._tensors, self.script
        last = script and (len(script.lines), script.structure.results)
        if script and last == (len(self._calls), results) and script.agrees(tensors):
            structure = script.structure
        else:
            self.catch_up()
            kinds, calls = tuple(map(kind_of, tensors)), tuple(self._calls)
            structure = Structure(kinds, calls, results, len(inputs), grad_enabled)
        tensors = list(map(unwrapped, tensors)) if self._within else tensors
        return result, Recording(
            structure, tensors, self._numbers, self._given, self._lines, self._draws
        )

    def __torch_function__(
        self, func: Any, classes: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        operation = _OPERATIONS[func]
        if operation is None or len(self._calls) > MAX_CALLS:
            return func(*args, **kwargs) if kwargs else func(*args)
        if self._lent:
            self._check_lent()
        name, in_place, is_pure, lifts = operation
        grad_enabled, self._is_derived = torch.is_grad_enabled(), False
        counted, slots = len(self._numbers), self._slots
        arguments: tuple[Any, ...] = tuple(map(slots.get, map(id, args)))
        if None not in arguments:
            self._is_derived = not self._derived.isdisjoint(arguments)
        elif name == "getitem":
            arguments = self._template(args[:1], FLOATS)
            arguments += self._template(args[1:], FRACTIONS if self._is_derived else NUMBERS)
        else:
            arguments = self._template(args, lifts)
        keywords: tuple[Any, ...] = ()
        overwritten = None
        if kwargs:
            keywords = (*kwargs, *self._template(kwargs.values(), lifts))
            in_place = in_place or bool(kwargs.get("inplace"))
            is_pure = is_pure and kwargs.get("out") is None
        is_custom = not grad_enabled and self._is_in_custom_function()
        if script := self.script:
            position = len(self._calls)
            for call in script.structure.calls[position : position + 1]:
                is_same = (func, arguments, keywords, grad_enabled) == (*call[:3], call[5])
                if is_same and not is_custom and script.agrees(self._tensors):
                    self._line = script.lines[position]
                    result = script.answer(call, args, kwargs, self._tensors)
                    for part in result if isinstance(result, tuple) else (result,):
                        slot = slots.get(id(part)) or self._enter(part)
                        if self._is_derived:
                            self._derived.add(slot)
                    self._calls.append(call)
                    self._lines.append(self._line)
                    return result
            self.catch_up()
        self._locate()
        if is_custom:
            self.refuse(name, *effects.CUSTOM_FUNCTION)
        if name == "_set_grad_enabled":
            self._expects_gradients = args[0]
        try:
            if is_pure and not in_place:
                result = func(*args, **kwargs) if kwargs else func(*args)
            else:
                result, overwritten = self._carefully(func, name, in_place, is_pure, args, kwargs)
        except Exception as error:
            del self._numbers[counted:]
            if name != "__index__":  # torch.Tensor([t]) tries that first.
                self.refuse(name, f"raised {error!r}")
            if self._autocast is None or name == "__index__":
                raise
            with self._autocast:
                return func(*args, **(kwargs or {}))

        rewritten = None
        outputs: Any
        if overwritten is not None:
            rewritten = tuple(self._overwrite(*pair) for pair in overwritten)
            outputs = slots[id(args[0])] if overwritten else None
        elif type(result) is Tensor or isinstance(result, Tensor):
            outputs = slots.get(id(result)) or self._enter(result)
        elif isinstance(result, tuple | list) and name not in ESCAPES:
            outputs = tuple(
                slots.get(id(part)) or self._enter(part) if isinstance(part, Tensor) else None
                for part in result
            )
        else:
            outputs = result is True if name == "reads_requires_grad" else None
            if type(result) is np.ndarray:
                self._lend(result)
        if self._is_derived:
            self._derived.update(outputs) if type(outputs) is tuple else self._derived.add(outputs)
        self._calls.append((func, arguments, keywords, outputs, rewritten, grad_enabled))
        self._lines.append(self._line)
        if len(self._calls) > MAX_CALLS:
            self.obstacles.append(NotFusableError(f"it has over {MAX_CALLS:,} operations"))
        return result

    def catch_up(self) -> None:
        script, self.script = self.script, None
        if script:
            script.catch_up()

    def _lend(self, array: np.ndarray) -> None:
        self._lent.append((len(self._lines), array, array.tobytes()))

    def _check_lent(self) -> None:
        """At each operation, since an array may be edited and put back within the call."""
        for entry, array, before in self._lent:
            if array.tobytes() != before:
                line = self._lines[entry] if entry < len(self._lines) else self._line
                self.obstacles.append(_refusal("numpy", line, "is written to", OUT_OF_PLACE))
                self._lent = []

    def _locate(self) -> None:
        frame: Any = sys._getframe(2)
        while (file := frame.f_code.co_filename).startswith(_LIBRARIES):
            frame = frame.f_back
        self._line = (file, frame.f_lineno)

    def _is_in_custom_function(self) -> bool:
        """One switches both kinds of gradient off, unseen. The whole solve may be in another."""
        if is_forward_grad_enabled() or torch.is_inference_mode_enabled():
            return False
        return self._expects_gradients or self._had_forward_mode

    def refuse(self, name: str, problem: str, advice: str = "") -> None:
        self.obstacles.append(_refusal(name, self._line, problem, advice))

    def _enter(self, tensor: Tensor) -> Slot:
        slot = self._slots[id(tensor)] = _SLOTS[len(self._tensors)]
        self._tensors.append(tensor)
        while self._has_wrappers and is_wrapper(tensor):
            inner = unwrap_once(tensor)
            self._within.setdefault(id(inner), (inner, tensor))
            tensor = inner
        return slot

    def _template(self, items: Any, lifts: int) -> tuple[Any, ...]:
        parts: list[Any] = []
        for item in items:
            if slot := self._slots.get(id(item)):
                item = slot
                if slot in self._derived:
                    self._is_derived = True
            elif (kind := type(item)) is int or kind is float:
                if lifts == NUMBERS or (kind is float and _is_data(item, lifts)):
                    self._numbers.append(item)
                    item = kind
                elif kind is float:
                    item = (float, repr(item))
            elif kind is nn.Parameter:
                self._given.append(len(self._tensors))
                item = self._enter(item)
            elif kind in _AS_THEY_ARE:
                pass
            elif kind is tuple or kind is list:
                item = (kind, *self._template(item, lifts))
            elif isinstance(item, Tensor):
                item = self._new(item)
                self._is_derived |= item in self._derived
            elif isinstance(item, tuple | list | range):
                item = (tuple if isinstance(item, tuple) else list, *self._template(item, lifts))
            elif kind is slice:
                item = (slice, *self._template((item.start, item.stop, item.step), FRACTIONS))
            elif kind is np.ndarray and item.dtype.kind in "biuf":
                self._lend(item)
                item = self._new(torch.from_numpy(item.copy()))
            elif kind is Tally or isinstance(item, np.number | np.bool_):
                (item,) = self._template([plain(item) if kind is Tally else item.item()], lifts)
            else:
                item = (bool, item) if kind is bool else (object, kind.__name__)
            parts.append(item)
        return tuple(parts)

    def _new(self, tensor: Tensor) -> Slot:
        """It comes from outside, unless torch.func made it: no mode sees it wrap and unwrap."""
        if slot := self._slots.get(id(tensor)):
            return slot
        crossing = self._crossing(tensor) if self._within or is_wrapper(tensor) else None
        if crossing is None:
            with contextlib.suppress(RuntimeError, TypeError, ValueError):
                if not tensor.untyped_storage().resizable() and tensor.nbytes <= _MAX_LENT_BYTES:
                    self._lend(tensor.numpy())  # As from torch.from_numpy.
            self._given.append(len(self._tensors))
            return self._enter(tensor)
        (name, source, *rest), self._has_wrappers = crossing, True
        before = self._new(source)
        slot = self._enter(tensor)
        if before in self._derived:
            self._derived.add(slot)
        self._calls.append((name, (before, *rest), (), slot, None, torch.is_grad_enabled()))
        self._lines.append(self._line)
        return slot

    def _crossing(self, tensor: Tensor) -> tuple[str, Tensor, int | None, int | None] | None:
        _, wrapper = self._within.get(id(tensor), (None, None))
        if wrapper is not None:
            if not is_batched(wrapper):
                return "wrap", wrapper, None, None
            return "leave_vmap", wrapper, batch_axis_of(wrapper), level_of(wrapper)
        if is_wrapper(tensor):
            if not is_batched(tensor):
                return "wrap", unwrap_once(tensor), None, None
            return "enter_vmap", unwrap_once(tensor), batch_axis_of(tensor), level_of(tensor)
        # vmap moves the batch's axis to where it was asked for, which makes a view.
        found = [
            ("leave_vmap", wrapper, axis, level_of(wrapper))
            for inner, wrapper in self._within.values()
            if is_batched(wrapper) and inner.dim() == tensor.dim()
            if memory_of(inner) == memory_of(tensor)
            for axis in range(tensor.dim())
            if inner.movedim(batch_axis_of(wrapper), axis).is_set_to(tensor)
        ]
        return found[0] if len({id(each[1]) for each in found}) == 1 else None

    def _overwrite(self, tensor: Tensor, copy: Tensor) -> tuple[Slot, Slot]:
        old = self._slots[id(tensor)]
        self._tensors[old.number] = copy
        new = self._enter(tensor)
        if self._is_derived or old in self._derived:
            self._derived.add(new)
        return old, new

    def _carefully(
        self, func: Any, name: str, in_place: bool, is_pure: bool, args: Any, kwargs: Any
    ) -> tuple[Any, Any]:
        """For a call that writes, draws, or is not known."""
        overwritten, kwargs = None, kwargs or {}
        if name == "requires_grad":
            was_on, result = args[0].requires_grad, func(*args, **kwargs)
            if args[0].requires_grad != was_on and self._slots[id(args[0])].number in self._given:
                self.refuse(name, "freezes or thaws a tensor that outlives f", "Use .detach().")
            return result, None
        if name == "dropout" and not effects.drops(*args, **kwargs):
            return args[0], None
        if in_place and args and isinstance(args[0], Tensor):
            overwritten = self._before_write(name, args[0], effects.increment(name, args, kwargs))
        if is_draw(name, args, kwargs):
            self._draws, wrappers = True, [pair[1] for pair in self._within.values()]
            if transforms_active() and (not wrappers or any(map(is_batched, wrappers))):
                self.refuse(
                    name, "may share its draws between rows under vmap", "Apply it outside."
                )
            with self.generators.drawing() if self.generators else contextlib.nullcontext():
                return func(*args, **kwargs), overwritten
        if is_pure or name in ATTENTIONS:
            return func(*args, **kwargs), overwritten
        protected = tree_leaves((args[overwritten is not None :], kwargs))
        with effects.PurityCheck(protected) as check:
            result = func(*args, **kwargs)
        self.written += check.written
        for problem in check.problems:
            self.refuse(name, *(effects.POWER_ITERATION if name == "normalize" else problem))
        if check.problems:
            self.generators = None
        return result, overwritten

    def _before_write(self, name: str, target: Tensor, increment: int | None) -> Any:
        """Each of the call's own tensors in the target's memory, with a copy from beforehand."""
        for number in range(self._indexed, len(self._tensors)):
            tensor, is_own = self._tensors[number], number > 1 and number not in self._given
            self._memory.setdefault(memory_of(tensor), (is_own, []))[1].append(tensor)
        self._indexed = len(self._tensors)
        is_own, sharers = self._memory[memory_of(target)]
        if is_own:
            return [(tensor, tensor.clone()) for tensor in {id(x): x for x in sharers}.values()]
        if any(sharers[0] is tensor for tensor in self._tensors[:2]):
            self.refuse(name, "writes to t or y", OUT_OF_PLACE)
            return []
        if not nn.parameter.is_lazy(target):
            self.written.append((target, target.detach().clone()))
        if increment is None:
            self.refuse(name, "writes to a tensor that outlives f", OUT_OF_PLACE)
        else:
            self.counts.append((target, increment))
        return []


class _Operations(dict[Any, Operation | None]):
    """None for a call that is not logged."""

    def __missing__(self, function: Any) -> Operation | None:
        if len(self) > 4096:
            self.clear()
        operation = describe(function)
        is_metadata = operation.name in METADATA and operation.name not in ESCAPES
        return self.setdefault(function, None if is_metadata else operation)


_OPERATIONS = _Operations()


def _is_data(number: float, lifts: int) -> bool:
    return lifts == FLOATS or (
        lifts == FRACTIONS and number % 1 != 0 and number != 0.5 and abs(number) < 1e300
    )
