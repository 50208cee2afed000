"""The parts of a trace that depend on t alone, computed for all steps at once.

An operation is batched over time only if that is known to keep each step's values and gradients.
Any other runs once for each step.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fastsde.capture import spelling
from fastsde.capture.signature import BATCHABLE, stepped_axis
from fastsde.capture.trace import Call, Trace, Value, leaves, substitute
from fastsde.errors import NotFusableError
from fastsde.program.prologue import Sizes, as_one_call

Locate = Callable[..., NotFusableError]
VARYING_SHAPE = ("has a shape that depends on t", "Use a mask instead.")


class Timeline:
    def __init__(
        self, trace: Trace, given: Mapping[Value, Any], times: Tensor, sizes: Sizes, locate: Locate
    ) -> None:
        """`given` has each constant's tensor or number, and a table for each input that varies."""
        self._trace, self._given, self._times = trace, given, times
        self._sizes, self._locate = sizes, locate
        self._known = {value: table for value, table in given.items() if value.depends}
        self._irregular = frozenset(trace.signature.irregular)

    def over_time(self, value: Value) -> Tensor:
        """(steps, *value.shape)"""
        pending = [value]
        while pending:
            if (wanted := pending[-1]) in self._known:
                pending.pop()
            elif wanted.call is None:
                like = self._times.to(wanted.device, wanted.dtype)
                self._known[wanted] = like.reshape(-1, *wanted.shape) if wanted.shape else like
            elif missing := [v for v in wanted.call.inputs() if v.depends and v not in self._known]:
                pending += missing
            else:
                self._known[wanted] = self._compute(wanted, wanted.call)
        return self._known[value]

    def bound(self, item: Any, tensor: Callable[[Value], Any] | None = None) -> Any:
        """Arguments as PyTorch takes them, with this solve's batch size wherever that stood."""
        with_sizes = substitute(item, int, self._sizes.size)
        return substitute(with_sizes, Value, tensor or self._argument)

    def _argument(self, value: Value) -> Any:
        return self._known[value] if value.depends else self._given[value]

    def _compute(self, value: Value, call: Call) -> Tensor:
        result = None
        if value not in self._irregular and not value.dtype.is_complex:
            try:
                result = self._batched(value, call)
            except (RuntimeError, TypeError, ValueError):
                result = None
        wanted = ((len(self._times), *value.shape), value.dtype)
        if result is None or (result.shape, result.dtype) != wanted:
            result = self._one_by_one(value, call)
        # Outside inference, a part of f that ran under no_grad passes no gradient.
        return result if call.grad_enabled or not result.requires_grad else result.detach()

    def _batched(self, value: Value, call: Call) -> Tensor | None:
        name, shape = call.name, (-1, *self.bound(value.shape))
        source: Any = call.args[0] if call.args else None
        if name in ("convert", "wrap", "reshape"):
            result = self._known[source]
            is_same = (source.dtype, source.device) == (value.dtype, value.device)
            result = result if is_same else result.to(value.device, value.dtype)
            return result if source.shape == value.shape else result.reshape(shape)
        if name in ("expand", "fill") or (name == "tensor" and isinstance(source, Value)):
            result = self._known[source].to(value.device, value.dtype)
            result = result if name == "expand" else result.detach()
            if len(source.shape) > len(value.shape):
                return result.reshape(shape)
            return _with_rank(result, len(value.shape)).expand(shape)
        if spelling.is_pointwise(name):
            aligned = functools.partial(self._aligned, value, _common_dtype(call, value))
            return call.function(
                *self.bound(call.args, aligned), **self.bound(call.kwargs, aligned)
            )
        if stepped := stepped_axis(call):
            index, axis, rest = stepped
            return self.series(source, axis, rest)[self._known[index].to(source.device)]
        others = [v for v in call.inputs() if v.depends and v is not source]
        is_layer = name == "linear" and not others and len(value.shape) > 0
        searched = call.args[1:2] if name == "searchsorted" else call.args[:1]
        is_search = name in ("bucketize", "searchsorted") and len(call.inputs()) == 2
        if is_search and [v for v in call.inputs() if v.depends] == list(searched):
            boundaries = next(v for v in call.inputs() if not v.depends)
            is_layer = len(boundaries.shape) == 1
        if is_layer:
            return call.function(*self.bound(call.args), **self.bound(call.kwargs))
        if name in ("stack", "cat") and len(call.args) + len(call.kwargs) <= 2:
            (axis,) = (*call.args[1:], *call.kwargs.values()) or (0,)
            parts = [self._for_each_step(part) for part in source]
            return getattr(torch, name)(parts, axis + (axis >= 0))
        if name not in BATCHABLE or (name.endswith("item") and _mixes_indices(call.args[1])):
            return None
        return _under_vmap(*self._for_one_step(value, call))

    def series(self, stored: Value, axis: int, rest: tuple[Any, ...]) -> Tensor:
        """stored[..., i, ...] for every i."""
        data = self._given[stored].movedim(axis, 0)
        is_whole = all(part is Ellipsis or part == slice(None) for part in rest)
        return data if is_whole else data[(slice(None), *self.bound(rest))]

    def _aligned(self, result: Value, dtype: torch.dtype | None, operand: Value) -> Any:
        tensor = self._argument(operand)
        if not isinstance(tensor, Tensor):
            return tensor
        if dtype not in (None, operand.dtype) and operand.dtype != torch.bool:
            tensor = tensor.to(dtype)
        if operand.depends and operand.device != result.device:
            tensor = tensor.to(result.device)
        return _with_rank(tensor, len(result.shape)) if operand.depends else tensor

    def _for_each_step(self, value: Value) -> Tensor:
        return self._known[value] if value.depends else _at_each(self._times, self._given[value])

    def _for_one_step(self, value: Value, call: Call) -> tuple[Any, ...]:
        varying = list(dict.fromkeys(v for v in call.inputs() if v.depends))

        def argument(v: Value) -> Any:
            return _Now(varying.index(v), v.is_number) if v.depends else self._given[v]

        function = call.function
        if call.name == "tensor":
            function = functools.partial(_nested, dtype=value.dtype, device=value.device)
        elif function is None:
            raise self._locate(call.entry, "cannot be computed for all steps at once")
        tables = [self._known[v] for v in varying]
        args, kwargs = self.bound((call.args, call.kwargs), argument)
        return function, args, kwargs, value.output, tables, self.bound(value.shape)

    def _one_by_one(self, value: Value, call: Call) -> Tensor:
        name = str(self._locate(call.entry, "")).strip()
        arguments: Any = (*self._for_one_step(value, call), value.dtype, name)
        return _step_by_step(*arguments)


class _Now:
    """Stands for one step's entry in the table at this position."""

    def __init__(self, position: int, is_number: bool) -> None:
        self.position, self.is_number = position, is_number


@as_one_call
def _at_each(times: Tensor, constant: Tensor) -> Tensor:
    return constant.expand(len(times), *constant.shape)


@as_one_call
def _under_vmap(
    function: Any, args: Any, kwargs: Any, output: int | None, tables: list[Tensor], shape: Any
) -> Tensor:
    def at_one_time(*now: Tensor) -> Tensor:
        own, keywords = substitute((args, kwargs), _Now, lambda item: now[item.position])
        result = function(*own, **keywords)
        return (result if output is None else result[output]).reshape(shape)

    return torch.vmap(at_one_time)(*tables)


@as_one_call
def _step_by_step(
    function: Any,
    args: Any,
    kwargs: Any,
    output: int | None,
    tables: list[Tensor],
    shape: Any,
    dtype: torch.dtype,
    name: str,
) -> Tensor:
    results = []
    for now in zip(*(table.unbind() for table in tables), strict=True):
        own, keywords = substitute(
            (args, kwargs),
            _Now,
            lambda item, now=now: (
                now[item.position].item() if item.is_number else now[item.position]
            ),  # type: ignore[misc]
        )
        result = function(*own, **keywords)
        results.append(result if output is None else result[output])
        if (results[-1].shape, results[-1].dtype) != (shape, dtype):
            raise NotFusableError(f"{name} {VARYING_SHAPE[0]}", VARYING_SHAPE[1])
    return torch.stack(results)


def _with_rank(table: Tensor, rank: int) -> Tensor:
    """With new axes after that of the steps, as broadcasting would add them to each entry."""
    missing = rank + 1 - table.dim()
    return table[(slice(None), *[None] * missing)] if missing else table


def _common_dtype(call: Call, result: Value) -> torch.dtype | None:
    """What mixed floats are promoted to. That depends on ranks, which the steps' axis changes."""
    floats = [value for value in call.inputs() if value.dtype.is_floating_point]
    if result.dtype != torch.bool or not floats:
        return result.dtype if result.dtype.is_floating_point else None
    tensors = [value for value in floats if not value.is_number]
    deciding = [value.dtype for value in [v for v in tensors if v.shape] or tensors]
    return functools.reduce(torch.promote_types, deciding or [torch.get_default_dtype()])


def _mixes_indices(index: Any) -> bool:
    """Under vmap an integer of t is an array index, and beside another it moves axes."""
    parts = index if isinstance(index, tuple) else ()
    arrays = [p for p in parts if isinstance(p, list) or (isinstance(p, Value) and p.shape)]
    return bool(arrays) and any(value.depends and not value.shape for value in leaves(parts))


def _nested(data: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """torch.tensor(data), in a form that vmap can run."""
    if isinstance(data, Tensor):
        return data.detach().to(device, dtype)
    if isinstance(data, list | tuple):
        return torch.stack([_nested(part, dtype, device).squeeze() for part in data])
    return torch.tensor(data, dtype=dtype, device=device)
