"""The parts of a trace that depend on t alone, evaluated for all steps at once."""

import functools
from typing import Any

import torch
from torch import Tensor

from fastsde.capture.trace import Call, Depends, Trace, Traced, substitute
from fastsde.errors import NotFusableError
from fastsde.program.functions import ELEMENTWISE

_BASIC = (int, slice, type(None), type(...))
_SMALL = 256
_NUMBERS_AT_ONCE = 1 << 22


class BranchChanges(Exception):
    """A branch on t that holds at the first step stops holding at `step`."""

    def __init__(self, step: int, changes: int, where: str) -> None:
        super().__init__(where)
        self.step = step
        self.changes = changes


class Timeline:
    def __init__(self, trace: Trace, times: Tensor) -> None:
        self._trace = trace
        self._known: dict[Traced, Tensor] = {trace.inputs[0]: times}

    def holds_at_start(self) -> bool:
        """Whether the first time takes the trace's branches. Raises if a later one differs."""
        for guard in self._trace.guards:
            values = self.over_time(guard.value).flatten()
            outcomes = values != 0 if isinstance(guard.outcome, bool) else values.long()
            differs = (outcomes != guard.outcome).nonzero()
            if len(differs):
                step = int(differs[0])
                if step == 0:
                    return False
                changes = int((outcomes[1:] != outcomes[:-1]).sum())
                raise BranchChanges(step, changes, f"the branch on t at {guard.call.location}")
        return True

    def over_time(self, value: Traced) -> Tensor:
        """(steps, *value.shape)"""
        if value not in self._known:
            self._evaluate(value)
        return self._known[value]

    def _evaluate(self, wanted: Traced) -> None:
        missing, given = {wanted}, {}
        if not self._trace.guards:
            # Entering vmap costs more than these do, so they come along now.
            missing.update(
                value
                for value in self._trace.values
                if _is_cheap(value) and value not in self._known
            )
        for value in reversed(self._trace.values):
            if value in missing:
                assert value.call is not None
                for arg in value.call.inputs():
                    if arg in self._known:
                        given[arg] = self._known[arg]
                    elif arg.depends == Depends.TIME:
                        missing.add(arg)
        order = [value for value in self._trace.values if value in missing]

        # A large intermediate is never held for all steps at once.
        largest = max(_SMALL, wanted.shape.numel())
        kept = [value for value in order if value.shape.numel() <= largest]
        chunk = max(1, _NUMBERS_AT_ONCE // max(1, sum(value.shape.numel() for value in order)))

        def at_one_time(*tensors: Tensor) -> list[Tensor]:
            now = dict(zip(given, tensors, strict=True))
            for value in order:
                now[value] = _repeat(value, now)
            return [now[value] for value in kept]

        steps = len(self._known[self._trace.inputs[0]])
        at_all_times = torch.vmap(at_one_time, chunk_size=chunk if chunk < steps else None)
        self._known.update(zip(kept, at_all_times(*given.values()), strict=True))


def _is_cheap(value: Traced) -> bool:
    assert value.call is not None
    is_simple = value.call.name in ELEMENTWISE or value.call.name == "reshape"
    return is_simple and value.depends == Depends.TIME and value.shape.numel() == 1


def _common_dtype(call: Call) -> torch.dtype | None:
    """What mixed floats are promoted to. vmap gets it wrong, since t no longer has rank 0."""
    floats = [value for value in call.inputs() if value.dtype.is_floating_point]
    is_elementwise = call.name in ELEMENTWISE or call.name in ("max", "min")
    if (
        not is_elementwise
        or call.name == "masked_fill"
        or len({value.dtype for value in floats}) < 2
    ):
        return None
    deciding = [value for value in floats if value.shape] or floats
    return functools.reduce(torch.promote_types, [value.dtype for value in deciding])


def _mixes_index_kinds(index: Any) -> bool:
    """Under vmap an integer of t is an array index, and beside another it moves axes."""
    parts = [
        part for part in (index if isinstance(index, tuple) else ()) if not isinstance(part, _BASIC)
    ]
    is_integer = [isinstance(part, Traced) and not part.shape for part in parts]
    return any(is_integer) and not all(is_integer)


def _repeat(value: Traced, now: dict[Traced, Tensor]) -> Tensor:
    call = value.call
    assert call is not None
    if call.name in ("getitem", "setitem") and _mixes_index_kinds(call.args[1]):
        raise call.refusal("indexes by t and by a list or tensor at once", "Index in two steps.")
    dtype = _common_dtype(call)

    def tensor(arg: Traced) -> Tensor:
        found = now[arg] if arg.depends else arg.constant
        assert found is not None
        return found.to(dtype) if dtype and arg.dtype.is_floating_point else found

    args, kwargs = substitute((call.args, call.kwargs), Traced, tensor)
    try:
        result = call.function(*args, **kwargs)
    except Exception as error:
        raise NotFusableError(f"{call} cannot be computed for all steps at once") from error
    result = result if value.output is None else result[value.output]
    if result.shape != value.shape:
        raise call.refusal("has a shape that depends on t")
    return result.to(value.dtype)
