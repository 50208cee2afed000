"""Turns a user's f and g into functions of symbols, by watching them run.

They are recorded afresh at every solve, so nothing goes stale, and all that follows from a
recording's structure is cached. The recorded call is the one with which torchsde checks shapes.
Any other call is a probe, which leaves no trace. What cannot be shown to be safe is refused.
"""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fastsde.cache import CACHE
from fastsde.capture import following
from fastsde.capture.effects import Count, Effect, Monitor
from fastsde.capture.lowering import Lowering
from fastsde.capture.parser import Parser, Variation
from fastsde.capture.recorder import Recorder, UnseenWork, memory_of
from fastsde.capture.recording import Recording, record
from fastsde.capture.signature import Signature, is_zero, reads_what_varies, sign
from fastsde.capture.trace import Trace
from fastsde.errors import NotFusableError
from fastsde.program.prologue import Sizes
from fastsde.program.symbols import Symbol
from fastsde.torch_internals import top_saved_tensors_hooks

_BYTES_PER_CALL = 3000
_MAX_BRANCHES_KEPT = 8


class Stage:
    """One of a step's calls to a function, over a stretch of time."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        zeros = tuple([type(n) is not Tensor and n == 0 for n in recording.numbers])
        variation = Variation(
            zeros, recording.handed_on, recording.varying_tensors, recording.varying_numbers
        )
        key = (recording.structure, variation)
        if (trace := CACHE.get(key)) is None:
            trace = Parser(*key).parse()
            trace.signature = sign(trace)
            CACHE.put(key, trace, _BYTES_PER_CALL * len(recording.structure.calls))
        self.trace: Trace = trace
        self.signature: Signature = trace.signature

    def obstacles(self) -> list[NotFusableError]:
        monitor = self.recording.monitor
        located = [self.recording.refusal(*obstacle) for obstacle in self.trace.obstacles]
        return [*(effect.refusal() for effect in monitor.effects), *monitor.obstacles, *located]

    @functools.cached_property
    def inputs(self) -> list[Any]:
        """The tensors and numbers that the compiled step takes."""
        return [following.data_of(self.recording, value) for value in self.signature.inputs]

    @functools.cached_property
    def structure(self) -> tuple[Any, ...]:
        """All that decides how it is lowered."""
        signature, tensors = self.signature, self.recording.tensors
        indices = [repr(tensors[value.index].tolist()) for value in signature.settled]
        zeros = [is_zero(value, tensors[value.index]) for value in self.trace.results]
        return (signature.key, *indices, *zeros)

    def lowering(
        self, inputs: Sequence[Any], times: Tensor, symbols: Sequence[Symbol], sizes: Sizes
    ) -> Lowering:
        given = dict(zip(self.signature.inputs, inputs, strict=True))
        return Lowering(self.trace, given, times, symbols, sizes, self.recording.refusal)


class Capture:
    """The recordings of one solve. With `is_probe`, even the first calls leave no trace."""

    def __init__(self, differentiates_g: bool, is_probe: bool, lists_effects: bool) -> None:
        self._lists_effects = lists_effects
        self._differentiates_g, self._is_probe = differentiates_g, is_probe
        # By name: the first call, and the function with its arguments.
        self.first: dict[str, Stage] = {}
        self._calls: dict[str, tuple[Callable[..., Any], tuple[Tensor, ...]]] = {}
        # By name: a recording for each way through its branches on t that has been seen.
        self._branches: dict[str, collections.deque[Stage]] = {}
        self._grad_enabled = torch.is_grad_enabled()
        # Whether f or g has been seen to hand t to Python.
        self.hands_t_to_python = False

    def call(
        self, name: str, function: Callable[..., Any], t: Tensor, y: Tensor, *noise: Tensor
    ) -> Any:
        """function(t, y, *noise), recorded."""
        self._calls[name] = (function, (t, y, *noise))
        if self._is_probe:
            recording = self._probe(name, t)
        else:
            # As in torchsde it shares y0's memory, but f may hold y0 too, and this must be another.
            alias = y.view_as(y) if self._grad_enabled else y.detach()
            recording = self._record(name, [t, alias, *noise], Recorder(False, self._lists_effects))
        self.first[name] = Stage(recording)
        if self._is_probe and recording.result is None and recording.monitor.effects:
            raise recording.monitor.effects[0].refusal()
        return recording.result

    def _record(self, name: str, inputs: list[Tensor], recorder: Recorder) -> Recording:
        is_differentiated = self._differentiates_g and name == "g"
        try:
            with torch.set_grad_enabled(self._grad_enabled or is_differentiated):
                return record(self._calls[name][0], inputs, recorder)
        except Exception as error:
            raise NotFusableError(f"{name} raised {error!r} while it was recorded") from error

    def _probe(self, name: str, t: Tensor, y: Tensor | None = None) -> Recording:
        first_t, y0, *noise = self._calls[name][1]
        y = y0 if y is None else y
        with unseen_by_checkpoints():
            needs_gradient = y.requires_grad and self._grad_enabled
            y = y.detach().clone().requires_grad_(needs_gradient)
            inputs = [
                t.to(first_t, copy=True).reshape(first_t.shape),
                y,
                *(v.clone() for v in noise),
            ]
            return self._record(name, inputs, Recorder(probe=True))

    def result(self, name: str) -> Any:
        """That of the first call, or None if it failed."""
        return self.first[name].recording.result if name in self.first else None

    @property
    def effects(self) -> list[Effect]:
        return [
            effect for stage in self.first.values() for effect in stage.recording.monitor.effects
        ]

    @property
    def given_tensors(self) -> list[Tensor]:
        recordings = (stage.recording for stage in self.first.values())
        return [each.tensors[slot] for each in recordings for slot in each.given]

    @property
    def is_repeatable(self) -> bool:
        """Whether calling the functions more or less often can make no difference."""
        for stage in self.first.values():
            monitor, trace = stage.recording.monitor, stage.trace
            branches = any("hands" in o.problem for o in trace.obstacles) or any(
                call.args[0].depends for call in trace.escapes
            )
            if monitor.effects or monitor.counts or stage.recording.draws_dropout or branches:
                return False
        return bool(self.first)

    def obstacles(self, names: Sequence[str]) -> list[NotFusableError]:
        """What the first calls show to stand in the way, if a step calls these functions."""
        found = [obstacle for name in names for obstacle in self.first[name].obstacles()]
        counts = [count for name in names for count in self.first[name].recording.monitor.counts]
        stages = [self.first[name] for name in names]
        return found + _counts_that_are_read(counts, stages) if counts else found

    def stage(
        self, name: str, times: Callable[[], Tensor], tabulates: bool
    ) -> tuple[Stage, int | None]:
        """The call at these times, and for how many of them it holds, if not for all.

        With `tabulates`, what Python works out from t becomes tables. Without, it ends the stretch.
        """
        if name not in self._branches:
            self._branches[name] = collections.deque([self._steady(name)], _MAX_BRANCHES_KEPT)
            self._confirm(name, self._branches[name][0])
        branches = self._branches[name]
        self.hands_t_to_python |= branches[0].signature.reads_time or bool(
            branches[0].recording.handed_on
        )
        if not (
            branches[0].signature.reads_time or (branches[0].recording.handed_on and not tabulates)
        ):
            return branches[0], None
        at = times()
        stage, tables, length = self._branch_at(name, at, tabulates)
        if not length:
            # Even a new recording does not hold at its own time: rounding fell across a test.
            return stage, 1
        steps = following.changes(stage.trace, tables)
        if steps and tabulates:
            return self._follow(name, stage, tables, steps)
        return stage, steps[0] if steps else length

    def _branch_at(
        self, name: str, times: Tensor, tabulates: bool
    ) -> tuple[Stage, dict[int, Tensor], int]:
        """A recording that holds at the first of `times`, with its `following.readings`."""

        def read(stage: Stage) -> tuple[Stage, dict[int, Tensor], int]:
            if not tabulates:
                recording = stage.recording
                floats = [p for p in recording.handed_on if type(recording.numbers[p[0]]) is float]
                stage = Stage(dataclasses.replace(recording, handed_on=tuple(floats)))
            return stage, *following.readings(stage.trace, stage.recording, times)

        for stage in self._branches[name]:
            with contextlib.suppress(RuntimeError, IndexError):
                if (found := read(stage))[2]:
                    return found
        stage = self._checked(name, Stage(self._probe(name, times[0])))
        self._confirm(name, stage)
        self._branches[name].appendleft(stage)
        try:
            return read(stage)
        except (RuntimeError, IndexError) as error:
            raise NotFusableError(f"{name} raises {error!r} at a later time") from error

    def _follow(
        self, name: str, stage: Stage, tables: dict[int, Tensor], steps: list[int]
    ) -> tuple[Stage, int]:
        # torch.func's wrappers are made anew at each call, so they cannot be answered from a log.
        if any(isinstance(entry[0], str) for entry in stage.recording.log):
            return stage, steps[0]
        try:
            recording, length, monitor, runs = following.follow(
                self._calls[name][0], stage.recording, tables, steps
            )
        except Exception as error:
            raise NotFusableError(f"{name} raises {error!r} at a later time") from error
        if found := [*(effect.refusal() for effect in monitor.effects), *monitor.obstacles]:
            raise found[0]
        counts = [count.amount for count in stage.recording.monitor.counts]
        totals = [count.amount for count in monitor.counts] or [0] * len(counts)
        # The last run may have been stopped before or after it counted.
        if len(totals) != len(counts) or any(
            total not in (runs * count, (runs + (runs < len(steps))) * count)
            for total, count in zip(totals, counts, strict=True)
        ):
            raise _uneven_counts(name, stage.recording.monitor)
        recording.monitor.ran.update(monitor.ran)
        followed = Stage(recording)
        # A value that Python read in these runs was the recording's, which it may no longer be.
        return (
            (stage, steps[0])
            if reads_what_varies(followed.trace)
            else (self._checked(name, followed), length)
        )

    def _checked(self, name: str, stage: Stage) -> Stage:
        counts = [c for first in self.first.values() for c in first.recording.monitor.counts]
        if found := stage.obstacles() or _counts_that_are_read(counts, [stage]):
            raise found[0]
        amounts = [
            [c.amount for c in s.recording.monitor.counts] for s in (stage, self.first[name])
        ]
        if amounts[0] != amounts[1]:
            raise _uneven_counts(name, stage.recording.monitor)
        return stage

    def _steady(self, name: str) -> Stage:
        """y0 may need no gradient where later states do. If f asks, both ways must agree."""
        first, (t, y0, *_) = self.first[name], self._calls[name][1]
        if not (first.trace.saw_no_gradient and self._grad_enabled) or y0.requires_grad:
            return first
        later = self._checked(name, Stage(self._probe(name, t, y=y0.detach().requires_grad_())))
        outlines = [
            [
                (v.call.name, v.call.grad_enabled, v.call.kwargs.get("create_graph"))
                for v in stage.trace.values
                if v.call and v.call.name not in ("detach", "convert")
            ]
            for stage in (first, later)
        ]
        users = [
            v.call.name
            for v in first.trace.values
            if v.call and first.trace.inputs[1] in v.call.inputs()
        ]
        if outlines[0] != outlines[1] or ("detach" in users and len(users) > 1):
            raise NotFusableError(
                f"{later.recording.monitor.describe(name)} computes otherwise once the state "
                "requires a gradient",
                "Leave out the test of requires_grad.",
            )
        return later

    def _confirm(self, name: str, stage: Stage) -> None:
        """Looks for work done in C, out of sight: by its operations, and by another y's result.

        That is settled for good for the same code making the same calls.
        """
        key = (stage.signature.key, *stage.recording.monitor.ran)
        if CACHE.get(key):
            return
        first = stage.recording
        t, y, *_ = first.inputs
        other = (0.75 * y.detach() + 0.01).requires_grad_(y.requires_grad)
        with UnseenWork() as unseen:
            second = self._probe(name, t, other)
        calls = [(each.structure.calls, repr(each.numbers)) for each in (first, second)]
        pairs = ((first.tensors[slot], second.tensors[slot]) for slot in first.given)
        is_same = calls[0] == calls[1] and all(a is b or torch.equal(a, b) for a, b in pairs)
        # A view that was made unseen, as Variable makes one, would equal itself at this one time.
        varying = [
            v for v in (*stage.trace.inputs, *stage.trace.values) if v.depends and not v.is_number
        ]
        memory = {memory_of(first.tensors[value.index]) for value in varying}
        fresh = (
            first.tensors[slot]
            for slot in first.given
            if is_same and first.tensors[slot] is not second.tensors[slot]
        )
        if unseen.is_found or not is_same or any(memory_of(tensor) in memory for tensor in fresh):
            raise NotFusableError(
                f"{first.monitor.describe(name)} gets a new tensor or number from unseen code",
                "Keep TorchScript, C extensions and hidden state out of it.",
            )
        CACHE.put(key, True, _BYTES_PER_CALL * len(first.structure.calls))

    def count(self, calls: Mapping[str, int]) -> None:
        """Moves each counter on as these calls would have."""
        for name, number in calls.items():
            for count in self.first[name].recording.monitor.counts:
                count.add(number)


def _uneven_counts(name: str, monitor: Monitor) -> NotFusableError:
    return NotFusableError(
        f"{monitor.describe(name)} counts only some of its calls", "Count every call."
    )


def _counts_that_are_read(counts: list[Count], stages: list[Stage]) -> list[NotFusableError]:
    names = set().union(*(f.reads for stage in stages for f in stage.recording.monitor.ran))
    used = {
        memory_of(stage.recording.tensors[value.index])
        for stage in stages
        if any(isinstance(count.target, Tensor) for count in counts)
        for call in (*(v.call for v in stage.trace.values), *stage.trace.escapes)
        if call
        for value in call.inputs()
        if not value.is_number
    }
    return [
        NotFusableError(count.reason, "Keep the count out of what f and g compute.")
        for count in counts
        if count.names & names
        or (isinstance(count.target, Tensor) and memory_of(count.target) in used)
    ]


def unseen_by_checkpoints() -> contextlib.AbstractContextManager[Any]:
    """Activation checkpointing wants the same tensors saved in its second pass, which finds all
    compiled. torch.func refuses any such hooks, so they are set only where there are some already.
    """
    if top_saved_tensors_hooks(False) is None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
