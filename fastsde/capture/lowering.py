"""Replays a trace on symbols.

A value's symbol holds one batch row of it, flattened. Values that depend on the state must have
a rule here. The rest use one where they can, so that what all rows share stays one row.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastsde.capture import columns, products
from fastsde.capture.columns import MAX_WIDTH, MIXES_ROWS, MOVES, is_per_row
from fastsde.capture.timeline import Timeline
from fastsde.capture.trace import Call, Depends, Trace, Traced, substitute
from fastsde.errors import NotFusableError
from fastsde.program.functions import ELEMENTWISE
from fastsde.program.symbols import Literal, Symbol, join

# In the order of their positions.
_KEYWORDS = ("condition", "input", "other", "exponent")
_KEEPS_BOOLEANS = ("mul", "where", "masked_fill", "detach", "maximum", "minimum")
_MAKES_BOOLEANS = ("lt", "le", "gt", "ge", "eq", "ne", "isnan", "isinf", "isfinite", "logical_")


class Lowering:
    def __init__(self, trace: Trace, timeline: Timeline, inputs: Sequence[Symbol]) -> None:
        self._trace = trace
        self._timeline = timeline
        self._tracer = inputs[0].tracer
        state = trace.inputs[1]
        self.batch, self._dtype, self._device = state.shape[0], state.dtype, state.device
        self._rows: dict[Traced, Symbol] = dict(zip(trace.inputs[1:], inputs, strict=True))
        self._indices: dict[tuple[Traced, int], Tensor] = {}

    def results(self) -> list[Symbol]:
        for value in self._trace.values:
            if value.depends == Depends.STATE:
                self._rows[value] = self._by_rule(value)
            elif value.depends == Depends.TIME and _may_change_shape(value):
                # Python may have read nothing but its length. vmap refuses a shape that varies.
                self._timeline.over_time(value)
        for value in self._trace.results:
            if (
                torch.promote_types(value.dtype, self._dtype) != self._dtype
                or value.device != self._device
            ):
                raise NotFusableError(f"a result is {value.dtype} on {value.device}, unlike y0")
        return [
            Literal(self._tracer, 0, v.row_width) if _is_zero(v) else self.rows(v)
            for v in self._trace.results
        ]

    def rows(self, value: Traced) -> Symbol:
        """For a value whose first axis is the batch."""
        if value not in self._rows:
            try:
                self._rows[value] = self._by_rule(value)
            except NotFusableError:
                self._rows[value] = self._table(value, per_row=True)
        return self._rows[value]

    def _table(self, value: Traced, per_row: bool = False) -> Symbol:
        """A value that does not depend on the state, computed by PyTorch."""
        if value.dtype.is_complex or (value.device != self._device and value.shape != ()):
            raise NotFusableError(f"a tensor is {value.dtype} on {value.device}, unlike y0")
        if 0 in value.shape:
            raise NotFusableError(f"a tensor has shape {tuple(value.shape)}")
        per_step = value.depends == Depends.TIME
        tensor = self._timeline.over_time(value) if per_step else value.constant
        assert tensor is not None
        if per_row and (
            self.batch == 1 or (tensor.stride(int(per_step)) == 0 and not tensor.requires_grad)
        ):
            tensor, per_row = tensor.select(int(per_step), 0), False
        steps = tensor.shape[:1] if per_step else ()
        shape = (*steps, self.batch if per_row else 1, -1)
        return self._tracer.table(tensor.reshape(shape).to(self._device), per_step, per_row)

    def _by_rule(self, value: Traced) -> Symbol:
        call = value.call
        if call is None or call.name not in RULES:
            raise NotFusableError("no rule")
        if value.dtype not in (self._dtype, torch.bool) or value.device != self._device:
            raise call.refusal(
                f"makes {value.dtype} on {value.device} from the state", "Stay in y0's dtype."
            )
        if not is_per_row(value, self.batch):
            raise call.refusal(*MIXES_ROWS)
        if not 0 < value.row_width <= MAX_WIDTH:
            raise call.refusal(f"has {value.row_width:,} columns, outside 1 to {MAX_WIDTH:,}")
        try:
            symbol = RULES[call.name](self, call, value)
        except NotFusableError:
            raise
        except (TypeError, ValueError, IndexError) as error:
            raise call.refusal("has arguments that cannot be fused") from error
        return symbol.widen(value.row_width)

    def operand(self, call: Call, value: Traced, per_row: bool) -> Symbol:
        if per_row:
            return self.rows(value)
        if value.depends == Depends.STATE:
            raise call.refusal(*MIXES_ROWS)
        return self._table(value)

    def _whole(self, call: Call, item: Any) -> Symbol:
        if not isinstance(item, Traced):
            return Literal(self._tracer, item)
        return self.operand(call, item, is_per_row(item, self.batch))

    def broadcast(self, call: Call, operand: Traced, shape: torch.Size) -> Symbol:
        per_row = len(operand.shape) == len(shape) and is_per_row(operand, self.batch)
        symbol = self.operand(call, operand, per_row)
        if symbol.width in (1, math.prod(shape[1:])):
            return symbol
        own = (1,) * (len(shape) - len(operand.shape)) + tuple(operand.shape)
        return symbol.regroup(columns.spread(own[1:], tuple(shape[1:])))

    def _elementwise(self, call: Call, value: Traced) -> Symbol:
        name = call.name
        if value.dtype == torch.bool and not name.startswith(_MAKES_BOOLEANS + _KEEPS_BOOLEANS):
            raise call.refusal("does arithmetic on booleans")
        other_dtypes = any(v.dtype not in (self._dtype, torch.bool) for v in call.inputs())
        if value.dtype == torch.bool and other_dtypes and value.depends != Depends.STATE:
            raise call.refusal("compares in another dtype")
        args, kwargs = substitute(
            (call.args, call.kwargs), Traced, lambda v: self.broadcast(call, v, value.shape)
        )
        is_method = hasattr(call.function, "__objclass__")
        args += tuple(kwargs.pop(key) for key in _KEYWORDS if key in kwargs)
        if name == "where" and is_method:
            args = (args[1], args[0], args[2])  # x.where(condition, other)
        try:
            result: Symbol = ELEMENTWISE[name](*args, **kwargs)
        except NotFusableError as error:
            raise call.refusal(str(error)) from None
        return result

    def _extreme(self, call: Call, value: Traced) -> Symbol:
        if len(call.args) != 2 or not isinstance(call.args[1], Traced):
            raise call.refusal("reduces an axis, which only sum and mean can do fused")
        pair = Call(f"{call.name}imum", call.function, call.args, call.kwargs, call.location)
        return self._elementwise(pair, value)

    def _fill(self, call: Call, value: Traced) -> Symbol:
        (number,) = call.args
        if value.dtype == torch.bool:
            raise call.refusal("fills with booleans")
        if isinstance(number, Traced):
            return self.operand(call, number, per_row=False).unary("detach")
        return Literal(self._tracer, number, value.row_width)

    def _same_elements(self, call: Call, value: Traced) -> Symbol:
        (source,) = call.args
        if not is_per_row(source, self.batch):
            raise call.refusal(*MIXES_ROWS)
        symbol = self.rows(source)
        return ELEMENTWISE["ne"](symbol, 0) if value.dtype == torch.bool != source.dtype else symbol

    def _move(self, call: Call, value: Traced) -> Symbol:
        if stepped := columns.stepped_axis(call):
            return self._lookup(call.args[0].constant, *stepped)
        moved = columns.moved_values(call)
        if value.dtype == torch.bool and any(
            getattr(item, "dtype", None) != torch.bool for item in moved
        ):
            raise call.refusal("turns numbers into booleans")
        sources = columns.sources(value, self.batch)
        pieces = [self._whole(call, item) for item in moved if 0 not in getattr(item, "shape", ())]
        if call.name == "pad" and isinstance(moved[-1], Traced) and len(pieces) == 2:
            pieces[1] = pieces[1].unary("detach")  # PyTorch reads the padding as a number.
        joined = pieces[0] if len(pieces) == 1 else join(pieces)
        return joined if joined.width == 1 and all(sources) else joined.regroup(sources)

    def _lookup(self, stored: Tensor, index: Traced, axis: int, rest: tuple[Any, ...]) -> Symbol:
        data = stored.movedim(axis, 0)[(slice(None), *rest)]
        data = data.reshape(len(data), self.batch, -1)
        # x[i + 1] is x[1:][i], which lets both ends of a linear piece join one lookup.
        match index.call:
            case Call("add", _, (base, int(shift)), kwargs) if (
                shift > 0 and not kwargs and _is_never_negative(base)
            ):
                index, data = base, data[shift:]
        if (index, len(data)) not in self._indices:
            steps = self._timeline.over_time(index).to(self._device, torch.int64).contiguous()
            # Indexing checks the range, and wraps a negative index as the user's code did.
            checked = torch.arange(len(data), device=self._device)[steps]
            shared = self._indices.setdefault((index, -1), steps)
            self._indices[index, len(data)] = shared if _is_never_negative(index) else checked
        steps = self._indices[index, len(data)]
        return self._tracer.lookup(steps, data.new_ones(len(steps), 1, 1), [data])

    def _reduce(self, call: Call, value: Traced) -> Symbol:
        def arguments(
            x: Traced, dim: Any = None, keepdim: bool = False, **others: Any
        ) -> tuple[Traced, Any]:
            return x, others.get("axis", dim)

        x, dim = arguments(*call.args, **call.kwargs)
        axes = (dim,) if isinstance(dim, int) else tuple(dim or (0,))
        if not x.shape or any(axis % len(x.shape) == 0 for axis in axes):
            raise call.refusal(*MIXES_ROWS)
        groups = columns.groups(tuple(x.shape[1:]), tuple(axis % len(x.shape) - 1 for axis in axes))
        total = self.rows(x).regroup(groups)
        return total / len(groups[0]) if call.name == "mean" else total

    def _layer_norm(self, call: Call, value: Traced) -> Symbol:
        def normalise(
            x: Traced,
            normalized_shape: Sequence[int],
            weight: Any = None,
            bias: Any = None,
            eps: float = 1e-5,
        ) -> Symbol:
            if len(normalized_shape) >= len(x.shape):
                raise call.refusal(*MIXES_ROWS)
            size, width = math.prod(normalized_shape), x.row_width

            def for_each_column(per_group: Symbol) -> Symbol:
                return (
                    per_group
                    if size == width
                    else per_group.regroup(
                        columns.spread((width // size, 1), (width // size, size))
                    )
                )

            centred = self.rows(x) - for_each_column(self.rows(x).sum_runs(size) / size)
            variance = (centred * centred).sum_runs(size) / size
            result = centred * for_each_column(1 / (variance + eps).unary("sqrt"))
            result = result if weight is None else result * self.broadcast(call, weight, x.shape)
            return result if bias is None else result + self.broadcast(call, bias, x.shape)

        return normalise(*call.args, **call.kwargs)

    def _dropout(self, call: Call, value: Traced) -> Symbol:
        p = call.kwargs.get("p", call.args[1] if len(call.args) > 1 else 0.5)
        kept = self._tracer.draw("uniform", value.row_width) >= p
        return self.rows(call.args[0]) * (kept * (1 / (1 - p) if p < 1 else 0))


RULES: dict[str, Callable[[Lowering, Call, Traced], Symbol]] = {
    **dict.fromkeys(ELEMENTWISE, Lowering._elementwise),
    **dict.fromkeys(MOVES, Lowering._move),
    **dict.fromkeys(("max", "min"), Lowering._extreme),
    **dict.fromkeys(("reshape", "convert"), Lowering._same_elements),
    **dict.fromkeys(("sum", "mean"), Lowering._reduce),
    "fill": Lowering._fill,
    "layer_norm": Lowering._layer_norm,
    "dropout": Lowering._dropout,
    "linear": products.linear,
    "matmul": products.matmul,
    "einsum": products.einsum,
}


def _may_change_shape(value: Traced) -> bool:
    call = value.call
    assert call is not None
    if call.name not in MOVES:
        return call.name not in RULES or (call.name == "where" and value.output is not None)
    if call.name == "setitem":
        return False
    moved = columns.moved_values(call) if call.args else []
    return not columns.stepped_axis(call) and any(
        v.depends and v not in moved for v in call.inputs()
    )


def _is_zero(value: Traced) -> bool:
    # On a GPU, looking would cost a synchronisation.
    tensor = value.constant
    return tensor is not None and tensor.is_cpu and not tensor.requires_grad and not tensor.any()


def _is_never_negative(index: Any) -> bool:
    call = getattr(index, "call", None)
    if call is None or call.name != "clamp":
        return False
    bounds = [bound for bound in (*call.args[1:], *call.kwargs.values()) if bound is not None]
    has_floor = call.kwargs.get("min", call.args[1] if len(call.args) > 1 else None) is not None
    return has_floor and all(type(bound) is int and bound >= 0 for bound in bounds)
