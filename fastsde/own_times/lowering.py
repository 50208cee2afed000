"""Replays a trace on symbols where t differs by row.

A function of t alone is then as large as one of the state. Single numbers, such as an index or
sin(t), stay with the timeline, whose steps are now those of all rows. What is wider goes by the
rules for the state, so that a network of t is never held for every step and row.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastsde.capture.lowering import Lowering
from fastsde.capture.signature import stepped_axis
from fastsde.capture.trace import TRANSFORMS, Depends, Trace, Value, ancestors, substitute
from fastsde.errors import NotFusableError
from fastsde.own_times.lookups import OwnLookup
from fastsde.program.rows import HIDDEN, Rows, picks
from fastsde.program.symbols import Symbol

# The most numbers that the timeline may hold of one value, for one step of all rows.
_MAX_NUMBERS = 1 << 24
# Their rules fix the number of knots, which is no part of a structure.
_SEARCHES = ("searchsorted", "bucketize")


class OwnLowering(Lowering):
    def __init__(self, trace: Trace, given: Any, times: Tensor, *rest: Any) -> None:
        """`times` is (steps, batch)."""
        super().__init__(trace, given, times.flatten(), *rest)
        self._shared: dict[Value, Symbol] = {}
        self._wide: set[Value] = set()
        for value in trace.values:
            inputs = value.call.inputs() if value.call else []
            is_wide = math.prod(value.shape) > 1 or not self._wide.isdisjoint(inputs)
            if is_wide and value.depends == Depends.TIME:
                self._wide.add(value)

    def results(self) -> list[Symbol]:
        for value in self._trace.signature.irregular:
            self._check_size(value)
        return super().results()

    def table(self, value: Value, axis: int | None) -> Symbol:
        if value.depends != Depends.TIME:
            return super().table(value, axis)
        if axis is not None:
            return self._with_its_rows(value, axis)
        if value not in self._shared and value in self._wide:
            with contextlib.suppress(NotFusableError, RecursionError):
                self._shared[value] = self._as_state(value, self._as_one_row).symbol
        if value not in self._shared:
            self._shared[value] = self._from_timeline(value)
        self.note_sizes(value.shape)
        return self._shared[value]

    def _from_timeline(self, value: Value) -> Symbol:
        is_elsewhere = value.device != self._state.device and value.shape != ()
        if value.dtype.is_complex or is_elsewhere or 0 in value.shape:
            raise NotFusableError(f"takes {value.dtype} {value.shape} on {value.device}, unlike y0")
        self._check_size(value)
        shape = (self._sizes.steps, self._sizes.batch, math.prod(value.shape))
        return self._tracer.table(self.timeline.over_time(value).reshape(shape), True, True)

    def _check_size(self, value: Value) -> None:
        for source in (each for each in ancestors([value]) if each.depends):
            self.note_sizes(source.shape)
            if math.prod(source.shape) * self._sizes.batch > _MAX_NUMBERS:
                raise NotFusableError(f"needs {source.shape} numbers at each row's own t")

    def _as_one_row(self, value: Value) -> Rows:
        return Rows(self.table(value, None), value.shape, HIDDEN)

    def _by_rows(self, value: Value) -> Rows:
        if value.shape[:1] == (self._sizes.batch,):
            return self.free_rows(value, 0)
        return Rows(self.table(value, None), value.shape, None)

    def _with_its_rows(self, value: Value, axis: int) -> Symbol:
        """Each row needs only its own part of the value at its own t."""
        call = value.call
        if call and call.name in ("repeat", "tile") and axis == 0:
            source = call.args[0]
            shape = (1,) * (len(value.shape) - len(source.shape)) + source.shape
            if shape[0] == 1:
                counts = np.floor_divide(value.shape[1:], shape[1:])
                labels = np.tile(np.arange(math.prod(shape)).reshape(shape[1:]), counts)
                return self.table(source, None).regroup(picks(labels))
        try:
            return self._as_state(value, self._by_rows).along(axis).symbol
        except NotFusableError as error:
            raise NotFusableError(
                f"takes a result of {call and call.name} that varies with the row and its own t",
                "Index stored series by a scalar, and widen t with expand.",
            ) from error

    def _as_state(self, value: Value, rows_of: Callable[[Value], Rows]) -> Rows:
        call = value.call
        if call is None or call.name in (*TRANSFORMS, *_SEARCHES) or stepped_axis(call):
            raise NotFusableError("has no rule")
        floats = {v.dtype for v in call.inputs() if v.dtype.is_floating_point and not v.is_number}
        if floats - {self._state.dtype} and (call.name, value.dtype) != (
            "convert",
            self._state.dtype,
        ):
            raise NotFusableError("computes in another dtype")

        def promoted(operand: Value) -> Value:
            if not operand.depends:
                return operand
            twin = dataclasses.replace(operand, depends=Depends.STATE)
            self._rows[twin] = rows_of(operand)
            return twin

        args, kwargs = substitute((call.args, call.kwargs), Value, promoted)
        twin = dataclasses.replace(value, depends=Depends.STATE)
        return self._by_rule(twin, dataclasses.replace(call, args=args, kwargs=kwargs))

    def _lookup(self, stored: Value, index: Value, axis: int, rest: tuple[Any, ...]) -> Symbol:
        self._check_size(index)
        data, knots = self._series(stored, index, axis, rest)
        if knots.dim() == 1:
            knots = self._indices[index, stored.shape[axis]] = knots.view(-1, self._sizes.batch)
        ones = torch.ones_like(knots, dtype=self._tracer.dtype)[..., None]
        return OwnLookup(self._tracer, knots, ones, [self._tracer.cast(data)])
