"""The parts of a trace that depend on t alone, evaluated for all steps at once."""

import torch
from torch import Tensor

from fastsde.capture.trace import Depends, Trace, Traced, substitute
from fastsde.errors import NotFusableError
from fastsde.program.functions import ELEMENTWISE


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

        def at_one_time(*tensors: Tensor) -> list[Tensor]:
            now = dict(zip(given, tensors, strict=True))
            for value in order:
                now[value] = _repeat(value, now)
            return [now[value] for value in order]

        self._known.update(zip(order, torch.vmap(at_one_time)(*given.values()), strict=True))


def _is_cheap(value: Traced) -> bool:
    assert value.call is not None
    is_simple = value.call.name in ELEMENTWISE or value.call.name == "reshape"
    return is_simple and value.depends == Depends.TIME and value.shape.numel() == 1


def _repeat(value: Traced, now: dict[Traced, Tensor]) -> Tensor:
    call = value.call
    assert call is not None
    args, kwargs = substitute(
        (call.args, call.kwargs), Traced, lambda v: now[v] if v.depends else v.constant
    )
    try:
        result = call.function(*args, **kwargs)
    except Exception as error:
        raise NotFusableError(f"{call} cannot be computed for all steps at once") from error
    result = result if value.output is None else result[value.output]
    if result.shape != value.shape:
        raise call.refusal("has a shape that depends on t")
    return result.to(value.dtype)
