"""Reads a structure into a trace, with one spelling for each operation and no writes in place."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastsde.capture import spelling
from fastsde.capture.recorder import Slot, Structure
from fastsde.capture.trace import (
    FUSABLE,
    Call,
    Depends,
    Obstacle,
    Trace,
    Value,
    ancestors,
    leaves,
    substitute,
)
from fastsde.program.draws import DRAWS

_EFFECTS = ("register_hook", "retain_grad", "backward", "grad_fn", "set", "_make_dual")
_CHANGES_SHAPE = ("squeeze", "unsqueeze", "t", "transpose", "detach", "resize")
_OUT_OF_PLACE = "Use out-of-place operations."


class Variation(NamedTuple):
    """How a recording's data differ from the plain case, in which each is any constant."""

    zeros: tuple[bool, ...]
    # The slots and the indices of the numbers that hold a table, with one entry for each step.
    varying_tensors: tuple[int, ...]
    varying_numbers: tuple[int, ...]


class _Refused(Exception):
    pass


class Parser:
    def __init__(self, structure: Structure, variation: Variation) -> None:
        self._structure, self._variation = structure, variation
        self._slots: dict[int, Value] = {}
        self._numbers = itertools.count()
        self._stale: set[Value] = set()
        # Values made from a tensor before it was told to require a gradient.
        self._early: set[Value] = set()
        self._thawed: set[Value] = set()
        # Whether gradients were off before they were last switched.
        self._was_off = False
        kinds = (Depends.TIME, Depends.STATE, Depends.STATE)[: structure.input_count]
        inputs = [self._new(number, kind) for number, kind in enumerate(kinds)]
        self._trace = Trace(inputs, structure.grad_enabled)

    def parse(self) -> Trace:
        trace = self._trace
        for entry, logged in enumerate(self._structure.calls):
            function, arguments, keywords, outputs, rewritten, grad_enabled = logged
            half = len(keywords) // 2
            args, values = (
                tuple(map(self._argument, part)) for part in (arguments, keywords[half:])
            )
            name = function if isinstance(function, str) else spelling.describe(function).name
            kwargs = dict(zip(keywords[:half], values, strict=True))
            call = Call(name, function, args, kwargs, entry, grad_enabled)
            try:
                self._call(call, outputs, rewritten)
            except _Refused as refusal:
                trace.obstacles.append(Obstacle(entry, *refusal.args))
                depends = max([Depends.NOTHING, *(value.depends for value in call.inputs())])
                for slot in [s for _, s in (*_each(outputs), *(rewritten or ()))]:
                    if slot.number not in self._slots:
                        self._new(slot.number, depends)
        trace.results = list(map(self._argument, self._structure.results))
        if not self._stale.isdisjoint(trace.results):
            problem = "is followed by a result that was changed through a view"
            trace.obstacles.append(Obstacle(entry, problem, _OUT_OF_PLACE))
        return trace

    def _new(self, number: int, depends: Depends) -> Value:
        shape, dtype, device, requires_grad, *_ = self._structure.tensors[number]
        self._slots[number] = Value(depends, tuple(shape), dtype, device, requires_grad, number)
        return self._slots[number]

    def _argument(self, part: Any) -> Any:
        if isinstance(part, Slot):
            varies = part.number in self._variation.varying_tensors
            return self._slots.get(part.number) or self._new(part.number, Depends(varies))
        if part is int or part is float:
            index = next(self._numbers)
            dtype = torch.int64 if part is int else torch.float64
            depends = Depends(index in self._variation.varying_numbers)
            value = Value(depends, (), dtype, torch.device("cpu"), index=index, is_number=True)
            value.is_zero = not depends and self._variation.zeros[index]
            return value
        if not isinstance(part, tuple):
            return part
        kind, *rest = part
        if kind in (bool, float, object):
            return _Unknown(*rest) if kind is object else kind(*rest)
        parts = list(map(self._argument, rest))
        return slice(*parts) if kind is slice else kind(parts)

    def _call(self, call: Call, outputs: Any, rewritten: Any) -> None:
        name, used = call.name, _value_arguments(call)
        depends = max([Depends.NOTHING, *(value.depends for value in used)])
        if name == "_set_grad_enabled":
            self._was_off = not call.grad_enabled
            return
        if name == "wrap" and self._was_off and self._trace.grad_enabled:
            raise _Refused("is torch.func under no_grad", "Use .detach() on its result.")
        if name == "grad" and depends == Depends.TIME:
            raise _Refused("differentiates by t", "Write the derivative out.")
        if not self._stale.isdisjoint(used):
            raise _Refused("reads a tensor that was changed through a view", _OUT_OF_PLACE)
        for value in call.inputs():
            kind, layout = (
                (Tensor, torch.strided)
                if value.is_number
                else self._structure.tensors[value.index][4:]
            )
            if kind not in (Tensor, nn.Parameter) or (depends and layout != torch.strided):
                raise _Refused(
                    f"takes a {kind.__name__} of layout {layout}", "Use a plain, dense tensor."
                )
        if name in _EFFECTS or (name in ("reads_grad", "is_leaf") and depends):
            raise _Refused("uses autograd's own state", "Use autograd.grad, or .detach().")
        if name in ("requires_grad", "reads_requires_grad"):
            self._gradient_flag(call, depends, outputs)
            return
        if not (results := list(_each(outputs))):
            if rewritten is None:
                self._escape(call, depends)
            return
        if name == "enter_vmap" or (
            spelling.is_draw(name, call.args, call.kwargs)
            and results[0][1].number not in self._slots
        ):
            depends = Depends.STATE
        if rewritten:
            self._check_write(call)
        for output, slot in results:
            if known := self._slots.get(slot.number):
                # Handed back as it came, like x.to(x.dtype). That must not have depended on t.
                if known.depends < depends and name != "broadcast_tensors":
                    raise _Refused("chooses between tensors by t or the state")
                continue
            value = self._new(slot.number, depends)
            value.call, value.output = _respell(call, value, output, rewritten is not None)
            if name == "broadcast_tensors":
                value.depends = value.call.args[0].depends
            is_search = name == "where" and output is not None
            if value.depends == Depends.STATE and (is_search or value.call.name not in FUSABLE):
                raise _Refused(*_unfusable(name))
            if value.depends:
                substitute((value.call.args, value.call.kwargs), _Unknown, _Unknown.refuse)
            self._trace.values.append(value)
        if name == "grad" and not self._early.isdisjoint(ancestors(leaves(call.args[0]))):
            raise _Refused("follows a late requires_grad", "Set requires_grad before any use.")
        for old, new in rewritten or ():
            if new.number not in self._slots:
                self._write_through(call, value, self._slots[old.number], new.number)

    def _gradient_flag(self, call: Call, depends: Depends, outcome: Any) -> None:
        if call.name == "reads_requires_grad":
            self._trace.saw_no_gradient |= depends == Depends.STATE and not outcome
        elif depends:
            if not all([*call.args[1:], *call.kwargs.values()]):
                raise _Refused("switches a gradient off in place", "Use .detach().")
            earlier = [] if call.args[0] in self._thawed else self._trace.values
            self._thawed.add(call.args[0])
            users = (v for v in earlier if v.call and call.args[0] in v.call.inputs())
            self._early.update(v for v in users if v.call and v.call.name != "detach")

    def _escape(self, call: Call, depends: Depends) -> None:
        if depends == Depends.STATE:
            is_array = call.name in ("numpy", "__array__", "tolist")
            branch = "Use torch.where in place of a branch on y."
            advice = "Keep it a tensor, and use PyTorch's functions." if is_array else branch
            raise _Refused("hands the state to Python", advice)
        if depends and (call.name not in spelling.ESCAPES or len(call.inputs()) > 1):
            raise _Refused("hands t to Python in a way that cannot be followed", "Use float(t).")
        self._trace.escapes.append(call)

    def _check_write(self, call: Call) -> None:
        if call.name in _CHANGES_SHAPE:
            raise _Refused("changes a tensor's shape or history in place", _OUT_OF_PLACE)
        if call.args[0].requires_grad and not call.grad_enabled and self._trace.grad_enabled:
            raise _Refused("writes under no_grad to a tensor with a gradient", _OUT_OF_PLACE)

    def _write_through(self, write: Call, written: Value, before: Value, slot: int) -> None:
        """Another tensor in the memory that was written to. It can be followed if it is constant,
        or if it is x and the write was to x[index].
        """
        after, view = self._new(slot, max(before.depends, written.depends)), write.args[0].call
        if after.depends:
            if view and view.name == "getitem" and view.args[0] is before not in self._stale:
                args = (before, view.args[1], written)
                after.call = replace(
                    write, name="setitem", function=with_item, args=args, kwargs={}
                )
                self._trace.values.append(after)
            else:
                self._stale.add(after)


class _Unknown(NamedTuple):
    kind: str

    def refuse(self) -> None:
        raise _Refused(f"takes a {self.kind}")


def _each(outputs: Any) -> Iterator[tuple[int | None, Slot]]:
    pairs = enumerate(outputs) if isinstance(outputs, tuple) else [(None, outputs)]
    return ((position, slot) for position, slot in pairs if isinstance(slot, Slot))


def _unfusable(name: str) -> tuple[str, str]:
    if name == "_is_all_true":
        return "is a distribution's check, which branches on the state", "Pass validate_args=False."
    if name in ("where", "nonzero", "argwhere", "masked_select"):
        return "has a size that depends on the state", "Use a mask, as in torch.where(mask, a, b)."
    advice = {
        "tensor": "Use torch.stack, which also passes gradients.",
    }.get(name, "Write it with the operations listed in docs/from-torchsde.md.")
    return "is not among the operations on the state that can be fused", advice


def _value_arguments(call: Call) -> list[Value]:
    """The arguments whose values matter, unlike those that lend only a shape or a dtype."""
    if call.name in ("new_tensor", "fill", "copy", "zero") or (
        call.name in spelling.FILLS and call.name.endswith("_like") | call.name.startswith("new_")
    ):
        return leaves((call.args[1:], {k: v for k, v in call.kwargs.items() if k != "input"}))
    lends = call.name.endswith("_as") or call.name in spelling.CONVERSIONS
    return call.inputs()[:1] if lends else call.inputs()


def _respell(call: Call, result: Value, output: int | None, in_place: bool) -> tuple[Call, Any]:
    """The same call out of place. For "reshape", "expand", "convert" and "fill", only the source
    is left, since the result's shape and dtype say the rest.
    """
    name, args, kwargs = call.name, call.args, call.kwargs

    def becomes(new_name: str, source: Any) -> tuple[Call, None]:
        sizes = [value for value in _value_arguments(call) if value not in leaves(source)]
        if any(value.depends for value in sizes) and name != "broadcast_tensors":
            raise _Refused("takes a size that depends on t or the state", "Use a mask instead.")
        return replace(call, name=new_name, function=None, args=(source,), kwargs={}), None

    if in_place and f"{name}_" in DRAWS:
        return replace(call, name=f"{name}_"), output
    if name in spelling.LITERALS:
        data = kwargs["data"] if "data" in kwargs else args[name == "new_tensor"]
        is_tensor = isinstance(data, Value) and not data.is_number
        return becomes("convert" if name == "as_tensor" and is_tensor else "tensor", data)
    if name in spelling.FILLS or name == "fill":
        number = spelling.FILLS.get(name)
        if number is None:
            number = kwargs.get("fill_value", kwargs.get("value", args[-1] if args else None))
        # Unlike full and its kin, fill_ passes a gradient to its value.
        return becomes("expand" if name == "fill" and isinstance(number, Value) else "fill", number)
    if name in ("copy", "broadcast_tensors"):
        return becomes("expand", args[1] if output is None else leaves(args)[output])
    source: Any = args[0] if args else kwargs.get("input")
    if name in spelling.CONVERSIONS:
        return becomes("convert", source)
    if name in spelling.EXPANSIONS or (name in ("repeat", "tile") and _broadcasts(source, result)):
        return becomes("expand", source)
    if name in spelling.RESHAPES:
        if result.dtype != source.dtype:
            raise _Refused("reads a tensor's bits as another dtype")
        return becomes("reshape", source)
    if name in ("max", "min") and len(args) == 2 and isinstance(args[1], Value):
        return replace(call, name=f"{name}imum"), output
    return (_out_of_place(call, bool(result.depends)) if in_place else call), output


def _broadcasts(source: Value, result: Value) -> bool:
    return all(a in (1, b) for a, b in zip(source.shape[::-1], result.shape[::-1], strict=False))


def _out_of_place(call: Call, is_needed: bool) -> Call:
    function = call.function
    kwargs = {key: value for key, value in call.kwargs.items() if key != "inplace"}
    if call.name == "setitem":
        target, index, value = call.args
        is_mask = isinstance(index, Value) and (index.dtype, index.shape) == (
            torch.bool,
            target.shape,
        )
        if is_mask and getattr(value, "shape", ()) == ():
            return replace(call, name="masked_fill", function=torch.masked_fill)
        function = with_item
    elif call.name.startswith("logical_") and "logical" not in function.__name__:
        function = getattr(Tensor, call.name.replace("logical", "bitwise"))
    elif "inplace" not in call.kwargs:
        function = getattr(Tensor, call.name, None) or getattr(torch.nn.functional, call.name, None)
        if function is None and is_needed:
            raise _Refused("writes in place, and has no other form", _OUT_OF_PLACE)
    return replace(call, function=function, kwargs=kwargs)


def with_item(target: Tensor, index: Any, value: Any) -> Tensor:
    # Under vmap, the copy must be batched whenever the value is.
    is_tensor = isinstance(value, Tensor)
    copy = target + value.new_zeros((), dtype=target.dtype) if is_tensor else target.clone()
    copy[index] = value
    return copy
