"""Turns a user's f and g into functions of symbols, by watching them run.

They are recorded afresh at every solve, so there is nothing to go stale: new weights, contexts
and splines are simply seen. Whatever cannot be shown to be safe raises NotFusableError.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fastsde.capture.columns import MAX_WIDTH
from fastsde.capture.lowering import RULES, Lowering
from fastsde.capture.recorder import Recorder
from fastsde.capture.timeline import BranchChanges, Timeline
from fastsde.capture.trace import Location, Trace, first_difference
from fastsde.capture.watch import Watch
from fastsde.errors import NotFusableError
from fastsde.program.symbols import Symbol

__all__ = ["MAX_WIDTH", "BranchChanges", "Capture"]

# (function's name, its result, y) -> the number of noise channels, if the result shows it.
Check = Callable[[str, Any, Tensor], int | None]


@functools.lru_cache(maxsize=256)
def _verdict(fingerprint: str) -> list[bool]:
    return []


class Capture:
    def __init__(
        self,
        functions: Mapping[str, Callable[..., Any]],
        y0: Tensor,
        check: Check,
        differentiated: bool,
    ) -> None:
        """`differentiated`: the scheme differentiates g, so autograd matters even in inference."""
        self._differentiated = differentiated
        self._functions = functions
        self._y0 = y0.detach()
        self._check = check
        self._watch = Watch()
        # One trace for each way through a function's branches on t.
        self._traces: dict[str, list[Trace]] = {name: [] for name in functions}
        self._confirmed: set[int] = set()

    @property
    def functions(self) -> dict[str, Callable[..., Any]]:
        """The functions, taking a time for each step and symbols."""
        return {name: functools.partial(self._on_symbols, name) for name in self._functions}

    def noise_channels(self, t: Tensor) -> int | None:
        for name in ("f_and_g", "g"):
            if name in self._functions:
                self._traces[name].append(self._record(name, [t, self._y0]))
                return self._traces[name][0].noise_channels
        return None

    def _on_symbols(self, name: str, times: Tensor, *symbols: Symbol) -> Any:
        noise = [self._y0.new_ones(len(self._y0), symbol.width) for symbol in symbols[1:]]
        for trace in self._traces[name]:
            if (timeline := Timeline(trace, times)).holds_at_start():
                break
        else:
            trace = self._record(name, [times[0], self._y0, *noise])
            self._traces[name].append(trace)
            if not (timeline := Timeline(trace, times)).holds_at_start():
                raise NotFusableError(
                    f"{self._describe(name)} branches on t in a way that does not repeat"
                )
        if id(trace) not in self._confirmed:
            self._confirm(name, trace, times, noise)
            self._confirmed.add(id(trace))
        try:
            results = Lowering(trace, timeline, symbols).results()
        except RecursionError:
            raise NotFusableError(
                f"{self._describe(name)} is too long a chain of operations"
            ) from None
        return results[0] if len(results) == 1 else tuple(results)

    def _confirm(self, name: str, trace: Trace, times: Tensor, noise: list[Tensor]) -> None:
        """Whatever reached the result unseen shows up as a difference, at another t and y.

        That is settled for good if the same lines make the same calls again, on tensors that were
        all there before the call: a tensor made out of sight is not, and a number alters the calls.
        """
        verdict = _verdict(trace.fingerprint()) if self._watch.saw(trace.given) else []
        if verdict:
            return
        # Out of sight of activation checkpointing, whose second pass will find the verdict made.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            second = self._record(name, [times[-1], 0.75 * self._y0, *noise])
        if difference := first_difference(trace, second):
            raise NotFusableError(
                f"{difference} in {self._describe(name)} takes a new tensor or number on each call",
                "Make tensors with torch.tensor or outside the SDE, and keep TorchScript, NumPy "
                "and hidden state out of it.",
            )
        if times.shape[0] > 1:
            verdict.append(True)

    def _record(self, name: str, inputs: list[Tensor]) -> Trace:
        function = self._functions[name]
        try:
            self._watch.add(function)
            if self._watch.obstacle:
                raise self._watch.obstacle
            try:
                with torch.set_grad_enabled(self._differentiated or torch.is_grad_enabled()):
                    trace = Recorder(RULES).record(
                        function, inputs, lambda result: self._check(name, result, self._y0)
                    )
            finally:
                changed = self._watch.restore()
                if changed:
                    raise NotFusableError(
                        f"changes {changed}", "Move side effects and randomness out of the SDE."
                    )
        except NotFusableError as error:
            if error.is_located:
                raise
            raise NotFusableError(
                f"{self._describe(name)} {error}", error.advice
            ) from error.__cause__
        return trace

    def _describe(self, name: str) -> str:
        function = self._functions[name]
        code = getattr(getattr(function, "__wrapped__", function), "__code__", None)
        return f"{name} at {Location(code.co_filename, code.co_firstlineno)}" if code else name
