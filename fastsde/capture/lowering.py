"""Replays a trace on symbols.

A value that depends on the state must have a rule. One that does not uses a rule where it can, so
that what all rows share stays one row, and is otherwise left to the timeline.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fastsde.capture import integers
from fastsde.capture.signature import is_zero, looks_up, stepped_axis
from fastsde.capture.spelling import is_draw
from fastsde.capture.timeline import Locate, Timeline
from fastsde.capture.trace import (
    FUSABLE,
    Call,
    Depends,
    Trace,
    Value,
    ancestors,
    leaves,
    substitute,
)
from fastsde.errors import NotFusableError
from fastsde.program.draws import DRAWS
from fastsde.program.functions import ELEMENTWISE
from fastsde.program.indexing import LOOKUPS
from fastsde.program.moves import MOVES, move
from fastsde.program.prologue import Sizes, as_one_call
from fastsde.program.rows import HIDDEN, SUMMED, Rows, mixes_rows, pointwise, without
from fastsde.program.symbols import Literal, Symbol
from fastsde.program.tensor_functions import FUNCTIONS

# In the order of their positions.
_KEYWORDS = ("condition", "input", "other", "exponent")
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
_KEEPS_BOOLEANS = ("mul", "where", "masked_fill", "detach", "maximum", "minimum")
_MAKES_BOOLEANS = ("lt", "le", "gt", "ge", "eq", "ne", "isnan", "isinf", "isfinite", "logical_")
_TENSOR_OPTIONS = (
    "dtype",
    "device",
    "layout",
    "memory_format",
    "requires_grad",
    "pin_memory",
    "generator",
    "out",
)
_SAME_ELEMENTS = ("reshape", "convert", "wrap")


class _Free(Rows):
    """A value that is free of the state. Any of its axes may turn out to be the batch's."""

    def __init__(self, lowering: "Lowering", value: Value) -> None:
        self._lowering, self._value = lowering, value
        self.shape, self.axis = value.shape, None

    @functools.cached_property
    def symbol(self) -> Symbol:  # type: ignore[override]
        return self._lowering.table(self._value, None)

    @property
    def constant(self) -> Tensor | None:  # type: ignore[override]
        self._lowering.note_sizes(self.shape)
        is_tensor = not (self._value.depends or self._value.is_number)
        return self._lowering.given[self._value] if is_tensor else None

    def along(self, axis: int) -> Rows:
        return self._lowering.free_rows(self._value, axis)

    def indices(self) -> Tensor:
        settled = self._lowering.settled
        return settled[self._value] if self._value in settled else super().indices()


class Lowering:
    def __init__(
        self,
        trace: Trace,
        given: Mapping[Value, Any],
        times: Tensor,
        symbols: Sequence[Symbol],
        sizes: Sizes,
        locate: Locate,
    ) -> None:
        self._trace, self.given, self._sizes, self._locate = trace, given, sizes, locate
        self._tracer, self._state = symbols[0].tracer, trace.inputs[1]
        self.timeline = Timeline(trace, given, times, sizes, locate)
        self.settled = {value: given[value].cpu() for value in trace.signature.settled}
        # Whether a width, or another integer in the program, equals the batch size.
        self.is_tied_to_batch = False
        self.obstacles: list[NotFusableError] = []
        # Tables that nothing reads, but whose computation checks a shape.
        self.checks: list[Tensor] = []
        self._axis = 0 if sizes.batch > 1 else HIDDEN
        self._indices: dict[tuple[Value, int], Tensor] = {}
        self._vmap_levels: set[int] = set()

        gradients = [v.call for v in trace.values if v.call and v.call.name == "grad"]
        self._variables = {value for call in gradients for value in leaves(call.args[1])}
        self._potentials = ancestors(value for call in gradients for value in leaves(call.args[0]))
        self._respects_no_grad = trace.grad_enabled or bool(gradients)
        self._rows: dict[Value, Rows] = {}
        for value, symbol in zip(trace.inputs[1:], symbols, strict=True):
            self._store(value, Rows(symbol, value.shape, self._axis))

    def results(self) -> list[Symbol]:
        """Raises the first obstacle. Where it can go on past one, `obstacles` lists them all."""
        for value in self._trace.values:
            if value.depends == Depends.STATE and value.call:
                try:
                    self._store(value, self._by_rule(value, value.call))
                except NotFusableError as error:
                    self.obstacles.append(self._locate(value.call.entry, str(error), error.advice))
        if self.obstacles:
            raise self.obstacles[0]
        self.checks = list(map(self.timeline.over_time, self._trace.signature.irregular))
        return list(map(self._result, self._trace.results))

    def _result(self, value: Value) -> Symbol:
        dtype, device = self._state.dtype, self._state.device
        if torch.promote_types(value.dtype, dtype) != dtype or value.device != device:
            raise NotFusableError(f"a result is {value.dtype} on {value.device}, unlike y0")
        if is_zero(value, self.given.get(value)):
            return Literal(self._tracer, 0, math.prod(value.shape[1:]))
        rows = self._operand(value)
        try:
            return (rows if self._axis == HIDDEN else rows.along(0)).symbol
        except NotFusableError as error:
            raise (
                self._locate(value.call.entry, str(error), error.advice) if value.call else error
            ) from None

    def _store(self, value: Value, rows: Rows) -> None:
        self.note_sizes(rows.row_shape)
        if value in self._variables:
            rows = Rows(rows.symbol.variable(), rows.shape, rows.axis)
        self._rows[value] = rows

    def note_sizes(self, sizes: Sequence[int]) -> None:
        self.is_tied_to_batch |= self._sizes.batch in sizes

    def _argument(self, value: Value) -> Rows:
        rows = self._operand(value)
        rows.is_boolean = value.dtype == torch.bool
        return rows

    def _operand(self, value: Value) -> Rows:
        if value.depends != Depends.STATE:
            return _Free(self, value)
        if value not in self._rows:
            # Past an obstacle. Any rows will do, to find the next.
            axis = self._axis if value.shape[:1] == (self._sizes.batch,) else None
            return Rows(self._tracer.draw("uniform", 1), value.shape, axis)
        return self._rows[value]

    def free_rows(self, value: Value, axis: int) -> Rows:
        if value.shape[axis] != self._sizes.batch:
            raise mixes_rows()
        if axis:
            return Rows(self.table(value, axis), value.shape, axis)
        if value not in self._rows:
            rows = None
            if value.call and (value.depends or value in self._trace.signature.repeated):
                try:
                    rows = self._by_rule(value, value.call).along(0)
                except (NotFusableError, RecursionError):
                    rows = None
            # A constant that differs by row has been computed already.
            if rows is None or (not value.depends and getattr(rows.symbol, "per_row", True)):
                rows = Rows(self.table(value, 0), value.shape, 0)
            self._store(value, rows)
        return self._rows[value]

    def table(self, value: Value, axis: int | None) -> Symbol:
        """As PyTorch computes it: with its rows along `axis`, or shared by all rows."""
        if value.is_number and not value.depends:
            number = (
                Literal(self._tracer, 0)
                if value.is_zero
                else self._tracer.number(self.given[value])
            )
            number.is_number = True
            return number
        device, row = self._state.device, without(value.shape, axis)
        if value.dtype.is_complex or (value.device != device and value.shape != ()):
            raise NotFusableError(f"takes {value.dtype} on {value.device}, unlike y0")
        if 0 in value.shape:
            raise NotFusableError(f"takes a tensor of shape {value.shape}")
        self.note_sizes(row)
        per_step = value.depends == Depends.TIME
        tensor = self.timeline.over_time(value) if per_step else self.given[value]
        if axis:
            tensor = tensor.movedim(axis + per_step, int(per_step))
        shape = (
            *[self._sizes.steps] * per_step,
            1 if axis is None else self._sizes.batch,
            math.prod(row),
        )
        if len(row) != 1 or (axis is None and per_step):
            tensor = tensor.reshape(shape)
        return self._tracer.table(tensor, per_step, axis is not None)

    def _by_rule(self, value: Value, call: Call) -> Rows:
        if call.name not in FUSABLE:
            raise NotFusableError("has no rule")
        is_integer = value.depends == Depends.STATE and integers.is_exact(value, call)
        is_usual = is_integer or value.dtype in (self._state.dtype, torch.bool)
        # A draw's own dtype and device are often just the defaults.
        is_noise = call.name in DRAWS and value.dtype in (torch.float32, torch.float64)
        if not (is_noise or (is_usual and value.device == self._state.device)):
            raise NotFusableError(
                f"makes {value.dtype} on {value.device} from the state", "Stay in y0's dtype."
            )
        numbers: list[int] = []
        substitute((call.args, call.kwargs), int, numbers.append)
        self.note_sizes(numbers)
        try:
            rows = self._apply(value, call)
            rows = integers.whole(rows, call, self._operand) if is_integer else rows
        except NotFusableError:
            raise
        except (TypeError, ValueError, IndexError, KeyError, AttributeError) as error:
            raise NotFusableError("has arguments that cannot be fused") from error
        may_sum = value in self._potentials or call.name == "wrap"
        if rows.shape != value.shape or (rows.axis == SUMMED and not may_sum):
            raise mixes_rows()
        if self._respects_no_grad and not call.grad_enabled and call.name != "grad":
            return Rows(rows.symbol.unary("detach"), rows.shape, rows.axis)
        return rows

    def _apply(self, value: Value, call: Call) -> Rows:
        name, is_free = call.name, value.depends != Depends.STATE
        if is_free and (stepped := stepped_axis(call)):
            return Rows(self._lookup(call.args[0], *stepped), value.shape, 0)
        args, kwargs = substitute((call.args, call.kwargs), Value, self._argument)
        kwargs = {_NUMPY_KEYWORDS.get(key, key): item for key, item in kwargs.items()}
        axis = 0 if is_free else None
        if name in ELEMENTWISE:
            return self._elementwise(value, call, args, kwargs, axis)
        if name in ("expand", "fill"):
            if value.dtype == torch.bool and getattr(call.args[0], "dtype", None) != torch.bool:
                raise NotFusableError("fills with booleans")
            source = (
                args[0]
                if isinstance(args[0], Rows)
                else Rows(Literal(self._tracer, args[0]), (), None)
            )
            if name == "fill" and not isinstance(source.symbol, Literal):
                source = Rows(source.symbol.unary("detach"), source.shape, source.axis)
            return pointwise(lambda x: x, source, shape=value.shape, axis=axis)
        if name in ("enter_vmap", "leave_vmap"):
            return self._vmap(value, name == "enter_vmap", *args)
        if name == "grad":
            return self._gradient(value, call, *args, **kwargs)
        if name in DRAWS:
            return self._draw(value, name, args, kwargs)
        if looks_up(call):
            return LOOKUPS[name](*args, **kwargs)
        draws = is_draw(name, call.args, call.kwargs)
        if is_free or (draws and all(x.axis is None for x in args[:3] if isinstance(x, Rows))):
            args = (self._with_rows(args[0]), *args[1:])
        if name in _SAME_ELEMENTS:
            rows = args[0].reshape(value.shape)
            is_test = value.dtype == torch.bool != call.args[0].dtype
            return pointwise(ELEMENTWISE["ne"], rows, 0) if is_test else rows
        if name in MOVES:
            moved = leaves((call.args[:1], call.args[2:] if name == "setitem" else ()))
            if value.dtype == torch.bool and (
                name == "setitem" or any(v.dtype != torch.bool for v in moved)
            ):
                raise NotFusableError("turns numbers into booleans")
            return move(name, call.function, args, kwargs, value.output, value.shape)
        if name == "batch_norm" and call.function is not torch.nn.functional.batch_norm:
            raise NotFusableError("is not F.batch_norm")
        result = FUNCTIONS[name](*args, **kwargs)
        return result if value.output is None else result[value.output]

    def _draw(self, value: Value, name: str, args: Any, kwargs: Any) -> Rows:
        """Each number is drawn apart, so any axis as long as the batch may be taken for its."""
        shape, axis = value.shape, self._axis
        if axis != HIDDEN:
            with_rows = [
                x for x in (*args, *kwargs.values()) if getattr(x, "has_batch_axis", False)
            ]
            axes = [x.axis + len(shape) - len(x.shape) for x in with_rows]
            axes += [i for i, size in enumerate(shape) if size == self._sizes.batch]
            if not axes:
                raise NotFusableError(
                    "draws numbers that all rows share",
                    "Draw one for each row, as randn_like(y) does.",
                )
            axis = axes[0]

        def draw(op: str) -> Rows:
            return Rows(self._tracer.draw(op, math.prod(without(shape, axis))), shape, axis)

        def spread(x: Any) -> Any:
            is_tensor = isinstance(x, Rows) and x.shape
            return pointwise(lambda same: same, x, shape=shape, axis=axis) if is_tensor else x

        # The first argument of these lends only its shape.
        lends = name.endswith(("_", "_like"))
        options = {key: spread(x) for key, x in kwargs.items() if key not in _TENSOR_OPTIONS}
        return DRAWS[name](draw, *map(spread, args[lends:]), **options)

    def _with_rows(self, item: Any) -> Any:
        """Starts a rule off on operands that are all free of the state."""
        if self._axis == HIDDEN:
            return Rows(item.symbol, item.shape, HIDDEN)
        if isinstance(item, list | tuple):
            return [self._with_rows(x) if x.shape[:1] == (self._sizes.batch,) else x for x in item]
        return item.along(0)

    def _elementwise(self, value: Value, call: Call, args: Any, kwargs: Any, axis: Any) -> Rows:
        name, dtypes = call.name, {v.dtype for v in call.inputs() if not v.is_number}
        if value.dtype == torch.bool and not name.startswith(_MAKES_BOOLEANS + _KEEPS_BOOLEANS):
            raise NotFusableError("does arithmetic on booleans", "Convert them with .to(y.dtype).")
        if axis == 0 and value.dtype == torch.bool and dtypes - {self._state.dtype, torch.bool}:
            raise NotFusableError("compares in another dtype")
        args += tuple(kwargs.pop(key) for key in _KEYWORDS if key in kwargs)
        if name == "where" and hasattr(call.function, "__objclass__"):
            args = (args[1], args[0], args[2])  # x.where(condition, other)

        def function(*operands: Any) -> Symbol:
            keywords = dict(zip(kwargs, operands[len(args) :], strict=True))
            return ELEMENTWISE[name](*operands[: len(args)], **keywords)

        axes = [getattr(x, "axis", None) for x in args]
        if SUMMED not in axes:
            rows = pointwise(function, *args, *kwargs.values(), shape=value.shape, axis=axis)
            if name == "mul" and all(isinstance(x, Rows) for x in args):
                rows.factors = args
            return rows
        # Only the gradient of a sum over rows is used, and linear operations keep that right.
        is_scaling = (name == "mul" and None in axes) or (name == "div" and axes[1] is None)
        if not (is_scaling or name in ("neg", "add", "sub", "rsub")) or {*axes} - {SUMMED, None}:
            raise mixes_rows()
        terms = [
            Rows(x.symbol, x.shape, HIDDEN) if a else x for x, a in zip(args, axes, strict=True)
        ]
        return Rows(pointwise(function, *terms, *kwargs.values()).symbol, value.shape, SUMMED)

    def _vmap(self, value: Value, enters: bool, x: Rows, dim: int, level: int) -> Rows:
        self._vmap_levels.add(level)
        outer = x.shape if enters else value.shape
        if len(self._vmap_levels) > 1 or outer[dim] != self._sizes.batch:
            raise NotFusableError("maps over something other than the batch's rows")
        dim = HIDDEN if self._axis == HIDDEN else dim % len(outer)
        if enters:
            return Rows((x if dim == HIDDEN else x.along(dim)).symbol, value.shape, HIDDEN)
        return Rows((x if x.axis is None else x.along(HIDDEN)).symbol, value.shape, dim)

    def _gradient(
        self, value: Value, call: Call, outputs: Any, inputs: Any, **options: Any
    ) -> Rows:
        variable, seeds = inputs[value.output], options["grad_outputs"]
        if variable.axis in (None, SUMMED) or options["is_grads_batched"]:
            raise NotFusableError("differentiates by something other than the state")
        seeds = seeds if isinstance(seeds, list | tuple) else [seeds] * len(outputs)
        terms = []
        for output, seed in zip(outputs, seeds, strict=True):
            # An output that is one row under vmap must not reach an input that has all rows.
            if (output.axis == HIDDEN) != (variable.axis == HIDDEN) and output.axis is not None:
                raise mixes_rows()
            axis = HIDDEN if output.axis == SUMMED else output.axis
            seed = Rows(Literal(self._tracer, 1), (), None) if seed is None else seed
            cotangent = pointwise(lambda x: x, seed, shape=output.shape, axis=axis).symbol
            terms.append(output.symbol.vjp(variable.symbol, cotangent))
        total = functools.reduce(Symbol.__add__, terms)
        return Rows(
            total if options["create_graph"] else total.unary("detach"), value.shape, variable.axis
        )

    def _lookup(self, stored: Value, index: Value, axis: int, rest: tuple[Any, ...]) -> Symbol:
        data, knots = self._series(stored, index, axis, rest)
        ones = torch.ones(self._sizes.steps, 1, 1, dtype=self._tracer.dtype, device=stored.device)
        return self._tracer.lookup(knots, ones, [data])

    def _series(self, stored: Value, index: Value, axis: int, rest: Any) -> tuple[Tensor, Tensor]:
        data = self.timeline.series(stored, axis, rest)
        data = data if data.dim() == 3 else data.flatten(2) if data.dim() > 3 else data[..., None]
        key = (index, stored.shape[axis])
        if key not in self._indices:
            self._indices[key] = _within(self.timeline.over_time(index), data)
        return data, self._indices[key]


@as_one_call
def _within(index: Tensor, data: Tensor) -> Tensor:
    """Indexing checks the range, and wraps a negative index as the user's code did."""
    return torch.arange(data.shape[0], device=data.device)[index.to(data.device)]
