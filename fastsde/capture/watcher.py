"""Makes a solve's real calls of f and g, and judges each by what it is seen to do.

A call may be repeated by a kernel if it leaves all that it can reach as it was, but for adding to
counters that nothing reads.
"""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastsde.cache import CACHE, Key
from fastsde.capture import effects
from fastsde.capture.effects import memory_of
from fastsde.capture.reach import Holder, Reach
from fastsde.capture.recorder import Recorder
from fastsde.capture.script import Script
from fastsde.capture.snapshot import Change, Snapshot, write
from fastsde.capture.stage import Stage
from fastsde.capture.tally import Tally, plain
from fastsde.capture.timeline import VARYING_SHAPE
from fastsde.errors import NotFusableError
from fastsde.precision import is_autocasting
from fastsde.torch_internals import top_saved_tensors_hooks

_MOVE_IT = "Move that out of f and g, or do it on the solve's result."
_UNSEEN = "Keep TorchScript, C extensions and hidden state out of it."
_PRINTERS = frozenset(["print", "pprint", "stdout", "stderr"])
_SEEDERS = frozenset(["manual_seed", "set_rng_state", "seed", "set_state"])

# The position of a holder in the reach, and a key there.
Place = tuple[int, Any]


class Count(NamedTuple):
    """What one call adds to a number in a holder or, with no holder, to the tensor `key`."""

    holder: Holder | None
    key: Any
    amount: int

    def add(self, calls: int) -> None:
        if self.holder is None:
            self.key.data.add_(calls * self.amount)
        else:
            value = self.holder.read(self.holder.target)[self.key]
            write(self.holder, self.key, value + calls * self.amount)


class Watcher:
    def __init__(self, functions: Iterable[Any], y0: Tensor, skips_arithmetic: bool) -> None:
        """`skips_arithmetic`: nobody needs the values that the first calls return."""
        # A checkpoint's two passes must save the same tensors, whichever of them finds a script.
        self._skips_arithmetic = skips_arithmetic and top_saved_tensors_hooks(False) is None
        self._shelves: dict[str, deque[Script]] = {}
        self._roots, self._autocast, kind = list(functions), None, y0.device.type
        if is_autocasting(y0):
            self._autocast = torch.autocast(kind, torch.get_autocast_dtype(kind))
        # Whether it looks for work done in C too, until the step ends. That takes far longer.
        self.looks_closely = False
        self.obstacles: list[NotFusableError] = []
        # Whether the latest calls stand for later ones. A first call may fill a cache.
        self.is_settled = True
        # Whether a call has done anything but compute its result.
        self.has_effects = False
        # As in Recorder.
        self.written: list[tuple[Tensor, Tensor]] = []
        self._stages: dict[str, Stage] = {}
        self._counts: dict[str, list[Count]] = {}
        self._look()
        if iterator := self.reach.advanced_iterator:
            self._refuse(str(iterator), iterator.advice)
        # Whether they keep state that a Snapshot cannot put back.
        self.has_hidden_state = bool(self.obstacles)

    def _look(self) -> None:
        self.reach = reach = Reach(self._roots)
        self._snapshot, self.code = Snapshot(reach), Key(tuple(reach.codes))
        # The places in which this code is known to count, and those that now seem to be such.
        self._counters: frozenset[Place] = CACHE.get((Count, self.code)) or frozenset()
        self._suspects: dict[Place, str] = {}
        self._counted: set[Place] = set()
        self._read: set[Place] = set()
        self._may_seed = not _SEEDERS.isdisjoint(reach.names)
        self._scopes: list[Any] = [effects.UNCOMPILED] * reach.has_compiled
        if reach.has_logger or not _PRINTERS.isdisjoint(reach.names):
            self._scopes.append(effects.LISTENING)

    def _refuse(self, reason: str, advice: str = "") -> None:
        self.obstacles.append(NotFusableError(reason, advice))
        self.has_effects = True

    def call(
        self, name: str, function: Callable[..., Any], inputs: list[Tensor], is_first: bool
    ) -> tuple[Any, Stage]:
        script = None
        if is_first and self._skips_arithmetic:
            mode = (torch.is_grad_enabled(), torch.is_inference_mode_enabled())
            key = (Script, self.code, name, inputs[1].shape, torch.get_default_dtype(), *mode)
            # Out of the cache while it is in use, since another thread could spend it.
            found: Any = CACHE.get(key) or CACHE.put(key, (deque(maxlen=1),), 1 << 16)
            shelf = self._shelves[name] = found[0]
            with contextlib.suppress(IndexError):
                script = shelf.pop()
        recorder = Recorder(self._autocast, self._may_seed or not is_first, script)
        unseen = effects.UnseenWork(recorder) if self.looks_closely else None
        printed, known = effects.OUTPUT.count, len(self.obstacles)
        tallies = self._lend_tallies()
        try:
            result, recording = _within([*self._scopes, unseen], recorder.run, function, inputs)
        except Exception:
            recorder.catch_up()  # The exception may hold a blank, and its frames do.
            raise
        finally:
            self.written += recorder.written
            summed = self._take_back(tallies)
        held, tensors = self.reach.objects, recording.tensors
        strangers = tuple([slot for slot in recording.given if id(tensors[slot]) not in held])
        stage = self._stages[name] = Stage(name, recording, strangers)
        self.has_effects |= bool(recorder.obstacles or recorder.counts or recording.draws)
        if strangers or unseen:
            self._judge_strangers(stage, bool(unseen and unseen.is_found))
        if effects.OUTPUT.count != printed:
            self._refuse(f"{self._where(stage)} prints or logs", _MOVE_IT)
        # Other threads draw too, so a move counts only where this code could be its cause.
        generators = recorder.generators if recording.draws or self._may_seed else None
        if generators and generators.have_moved():
            self._refuse(
                f"{self._where(stage)} sets torch's generator", "Seed it before the solve."
            )
        # A draw or a write explains the changes that come of it, so it is named first.
        self.obstacles += recorder.obstacles
        counts = [Count(None, *count) for count in recorder.counts]
        if is_first and self.reach.has_lazy:
            del self.obstacles[known:]  # It has only made its weights.
            self._unsettle()
            return result, stage
        self._judge_state(stage, counts, summed, is_first)
        self.obstacles += stage.obstacles()
        if self.obstacles or not self.is_settled:
            recorder.catch_up()
        if script and recorder.script:
            script.start()
            self._shelves.pop(name).append(script)
        return result, stage

    def call_unrecorded(self, function: Callable[..., Any], *inputs: Tensor) -> Any:
        """For a call that no step repeats."""
        result = function(*inputs)
        if any(change.place not in self._counters for change in self._changes()):
            self._unsettle()
        return result

    def _changes(self) -> list[Change]:
        before, self._snapshot = self._snapshot, Snapshot(self.reach)
        return before.changes(self._snapshot)

    def _unsettle(self) -> None:
        self.is_settled, self.has_effects = False, True
        self._counts.clear()
        self._look()

    def _lend_tallies(self) -> dict[Place, Tally]:
        tallies, entries = {}, self._snapshot.entries
        for position, key in self._counters:
            value = entries[position].get(key) if position < len(entries) else None
            if type(value) in (int, float):
                tallies[position, key] = Tally(value, [])
                write(self.reach.holders[position], key, tallies[position, key])
        return tallies

    def _take_back(self, tallies: dict[Place, Tally]) -> dict[Place, bool]:
        """For each, whether it now holds a sum of what it held."""
        summed = {}
        for (position, key), tally in tallies.items():
            holder = self.reach.holders[position]
            now: Any = holder.read(holder.target).get(key)
            summed[position, key] = type(now) is Tally and now.reads is tally.reads
            if type(now) is Tally:
                write(holder, key, now.value)
            if tally.reads:
                self._read.add((position, key))
        return summed

    def _judge_state(
        self, stage: Stage, counts: list[Count], summed: dict[Place, bool], is_first: bool
    ) -> None:
        others = []
        for change in self._changes():
            label, place, before, after = change
            if place and summed:
                _remove_tallies(self.reach.holders[place[0]], place[1], after)
            is_number = type(before) in (int, float) and type(after) is type(before)
            if (
                place
                and is_number
                and (after - before) % 1 == 0
                and summed.get(place, not is_first)
            ):
                counts.append(Count(self.reach.holders[place[0]], place[1], after - before))
                self.has_effects = True
                self._counted.add(place)
                if place not in summed:
                    self._suspects[place] = label
            elif not self._is_recomputed(change, stage):
                others.append(change)
        if others and is_first and not self.obstacles and not stage.trace.obstacles:
            return self._unsettle()
        for change in others:
            self._refuse(*_describe(self._where(stage, change.label.rpartition(".")[2]), change))
        if read := self._read & self._counted:
            CACHE.put((Count, self.code), self._counters - read, 500)
            self._counters -= read
            self.obstacles += (_is_read(self._snapshot.label(place)) for place in read)
        if counts or self._counts:
            self._judge_counts(stage.name, counts)
        self._counts.setdefault(stage.name, counts)
        return None

    def _judge_counts(self, name: str, counts: list[Count]) -> None:
        if [c.amount for c in counts] != [c.amount for c in self._counts.get(name, counts)]:
            self._refuse(f"{name} counts only some of its calls", "Count every call alike.")
        every = (count for each in (counts, *self._counts.values()) for count in each)
        if memory := {memory_of(count.key) for count in every if count.holder is None}:
            for stage in self._stages.values():
                calls = [*(value.call for value in stage.trace.values), *stage.trace.escapes]
                used = [v for call in calls if call for v in call.inputs() if not v.is_number]
                if any(memory_of(stage.data_of(value)) in memory for value in used):
                    self.obstacles.append(_is_read("a tensor"))

    def _is_recomputed(self, change: Change, stage: Stage) -> bool:
        """As the old weight_norm stores its weight: the same each time, and not read back."""
        if not (isinstance(change.before, Tensor) and isinstance(change.after, Tensor)):
            return False
        if any(
            x is change.before for each in self._stages.values() for x in each.recording.tensors
        ):
            return False
        return any(not v.depends and stage.data_of(v) is change.after for v in stage.trace.values)

    def _judge_strangers(self, stage: Stage, has_unseen_work: bool) -> None:
        if self.reach.has_scripted and (has_unseen_work or stage.strangers):
            self._refuse(f"{self._where(stage)} calls TorchScript", "Use the code unscripted.")
            return
        # A view that was made unseen, as Variable makes one, would pass for a constant.
        values = (*stage.trace.inputs, *stage.trace.values)
        made = {memory_of(stage.data_of(v)): v.index for v in reversed(values) if v.depends}
        tensors = stage.recording.tensors
        if has_unseen_work or any(made.get(memory_of(tensors[i]), i) < i for i in stage.strangers):
            self._refuse(
                f"{self._where(stage)} gets a new tensor or number from unseen code", _UNSEEN
            )

    def _where(self, stage: Stage, name: Any = None) -> str:
        """The start of the code that has this name in it, or else the call's first line."""
        codes, lines = self.reach.codes, stage.recording.lines
        naming = [code for code in codes if name in (*code.co_names, *code.co_freevars)]
        if not (code := next(iter(naming or ([] if lines else codes)), None)) and not lines:
            return stage.name
        file, line = (code.co_filename, code.co_firstlineno) if code else lines[0]
        return f"{stage.name} at {os.path.basename(file)}:{line}"

    def keep_scripts(self, stages: Iterable[Stage]) -> None:
        """For first calls that have proved steady."""
        for stage in stages:
            shelf, (structure, *_, lines, _) = self._shelves.pop(stage.name, None), stage.recording
            if shelf is not None and not stage.strangers and stage.trace.can_script:
                shelf.append(Script(structure, lines, stage.trace))

    def end_step(self) -> None:
        """A number that the step's calls only added to is lent a Tally from now on."""
        self.is_settled, self.looks_closely = not self._suspects, False
        if self._suspects:
            self._counters |= self._suspects.keys()
            CACHE.put((Count, self.code), self._counters, 500)
            self._suspects = {}

    def unsteady(self, stage: Stage, earlier: Stage) -> NotFusableError:
        """For a call that differs from an earlier one, though it was handed nothing new."""
        self.has_effects = True
        for label in self._suspects.values():
            return _is_read(label)
        for a, b in zip(stage.signature.irregular, earlier.signature.irregular, strict=False):
            if a.call and a.shape != b.shape:
                return stage.recording.refusal(a.call.entry, *VARYING_SHAPE)
        self.has_hidden_state = True
        return NotFusableError(
            f"{self._where(stage)} gets a new tensor or number from unseen code", _UNSEEN
        )

    def fingerprint(self) -> Hashable:
        """Of all that the functions can read but their counters. None if that is too much."""
        return self._snapshot.fingerprint(self._counted) if self.reach.is_whole else None

    def count(self, names: Iterable[str], steps: int) -> None:
        """Moves each counter on as so many steps with these calls would have."""
        if steps and any(self._counts.values()):
            for count in (count for name in names for count in self._counts.get(name, ())):
                count.add(steps)
            self._snapshot = Snapshot(self.reach)


def _within(scopes: list[Any], function: Callable[..., Any], *args: Any) -> Any:
    """An ExitStack would cost as much as a recorded operation."""
    if not any(scopes):
        return function(*args)
    with scopes[0]:
        return _within(scopes[1:], function, *args)


def _remove_tallies(holder: Holder, key: Any, item: Any) -> None:
    """From what a call has stored, such as a record with the count in it."""
    if type(item) in (int, float):
        return
    places = [(holder, key, item)]
    for inner in Reach([item]).holders if type(item) is not Tally else ():
        if not isinstance(inner.target, tuple | set | frozenset):
            places += [(inner, *entry) for entry in inner.read(inner.target).items()]
    for holder, key, item in places:
        if (replaced := plain(item)) is not item and type(item) is not list:
            write(holder, key, replaced)


def _is_read(label: str) -> NotFusableError:
    return NotFusableError(
        f"{label} counts calls, and is read as well", "Keep the count out of what f and g do."
    )


def _describe(name: str, change: Change) -> tuple[str, str]:
    kind = type(change.before)
    if change.place is None and ("random" in kind.__module__ or kind is torch.Generator):
        return f"{name} draws random numbers from {change.label}", effects.DRAW_OUTSIDE
    return f"{name} changes {change.label}", _MOVE_IT
