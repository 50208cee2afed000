"""Follows a call through time where it hands t to Python, as in math.exp(-t) or `if t < 1`.

What Python reads at each step is computed for all steps at once. What it makes of that is known
only from a real call, so each new reading takes one. While the calls differ only in their numbers
and tensors, those become tables, and are remembered for as long as the state that f can reach
stays the same.
"""

import itertools
import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from fastsde.cache import CACHE
from fastsde.capture.spelling import ESCAPES
from fastsde.capture.stage import Stage
from fastsde.capture.timeline import Timeline
from fastsde.capture.trace import Call, ancestors
from fastsde.capture.watcher import Watcher
from fastsde.errors import NotFusableError
from fastsde.program.prologue import Sizes

_TESTS = ("__bool__", "is_nonzero")
_MAX_REMEMBERED_BYTES = 1 << 23
# Comparing a tensor of so many numbers costs little beside a solve.
_SMALL = 1 << 12
# In place of a call's data, if it makes other calls than the recorded ones.
_ELSEWHERE = ((), None)

# A call's numbers, and a stand-in for each tensor that it was given.
Data = tuple[tuple[Any, ...], Any]


class Track:
    """A recorded call, as one of a step's calls from some step on."""

    def __init__(
        self, stage: Stage, watcher: Watcher, times: Tensor, at: Callable[..., Tensor], is_own: bool
    ) -> None:
        """at(times) are its own times. `is_own`: it was recorded at the first of them."""
        self.stage, self._watcher = stage, watcher
        # For how many steps it takes the recorded side of every test.
        self.length = times.shape[0] - 1
        # For each step: what else Python reads. None if there is nothing.
        self.readings: list[Any] | None = None
        self._key: Hashable = None
        self._known: dict[Any, Data] = {}
        # The positions among its data that have been seen to vary.
        self._varying: set[int] = set()
        self._order = {id(tensor): i for i, tensor in enumerate(watcher.reach.tensors)}
        self._own = self._data(stage)
        own_reading = self._read(at(times), is_own) if stage.signature.reads_time else ()
        if self.readings and (state := watcher.fingerprint()):
            read = map(_bytes, _constants_read(stage))
            self._key = (state, stage.recording.structure, self._own, *map(hash, read))
            self._known = dict(CACHE.get(self._key) or ())
        self._size = len(self._known)
        self._known[own_reading] = self._own

    def _read(self, times: Tensor, is_own: bool) -> Hashable:
        """Sets `length` and `readings`, and gives what the recorded call itself read."""
        stage, timeline = self.stage, None
        given = {value: stage.data_of(value) for value in stage.signature.read_by_python}
        columns, own = [], []
        for call in (call for call in stage.trace.escapes if call.args[0].depends):
            sizes = Sizes(self.length, 0)
            timeline = timeline or Timeline(
                stage.trace, given, times[: self.length], sizes, stage.recording.refusal
            )
            try:
                column = _as_read(call, timeline.over_time(call.args[0]))
            except (RuntimeError, IndexError) as error:
                raise NotFusableError(f"{stage.name} raises {error!r} at a later time") from error
            (recorded,) = _as_read(call, stage.data_of(call.args[0])[None])
            if call.name not in _TESTS:
                columns.append(column)
                own.append(recorded)
            elif (not recorded) in column:
                # What follows the test need not even make sense beyond this step.
                self.length, timeline = column.index(not recorded), None
                if not self.length:
                    self.length = int(is_own)  # Rounding may have fallen across the test.
                    return ()
        if columns:
            self.readings = list(zip(*columns, strict=False))
        return self.readings[0] if self.readings and is_own else tuple(own)

    def _data(self, stage: Stage) -> Data:
        recording = stage.recording
        numbers = tuple([n if n == n else math.nan for n in recording.numbers])
        tensors = (recording.tensors[slot] for slot in recording.given)
        order = self._order
        return numbers, tuple([order[id(x)] if id(x) in order else _stranger(x) for x in tensors])

    def _reading(self, step: int) -> Hashable:
        return self.readings[step] if self.readings else ()

    def ends_at(self, step: int) -> bool:
        return self._known.get(self._reading(step)) is _ELSEWHERE

    def end_at(self, step: int) -> None:
        self._known[self._reading(step)] = _ELSEWHERE

    def next_doubt(self, start: int, stop: int) -> int:
        """The first step from `start` at which it is not known to hold, or else `stop`."""
        for step in range(start, stop) if self.readings else ():
            if self._known.get(self.readings[step], _ELSEWHERE) is _ELSEWHERE:  # type: ignore[index]
                return step
        return stop

    def learn(self, step: int, stage: Stage) -> bool:
        """Takes in the real call at this step. Gives whether it needs a further table."""
        data = self._data(stage)
        data = data if self._is_alike(stage, data) else _ELSEWHERE
        if self._known.setdefault(self._reading(step), data) not in (data, _ELSEWHERE):
            if self._key:
                CACHE.put(self._key, {}, 100)
            raise self._watcher.unsteady(stage, self.stage)
        if self.ends_at(step):
            return False
        pairs = zip(itertools.chain(*data), itertools.chain(*self._own), strict=True)
        varying = {i for i, (a, b) in enumerate(pairs) if a is not b and a != b} - self._varying
        self._varying |= varying
        return bool(varying)

    def _is_alike(self, stage: Stage, data: Data) -> bool:
        ours, theirs = self.stage.recording.structure, stage.recording.structure
        if (ours.calls, ours.results) != (theirs.calls, theirs.results):
            return False
        # Other weights are better met with another stretch than with a table of matrices.
        return all(
            a == b
            or (
                ours.tensors[slot] == theirs.tensors[slot]
                and ours.tensors[slot][4] is not nn.Parameter
                and type(a) is not str
                and type(b) is not str
            )
            for slot, a, b in zip(stage.recording.given, self._own[1], data[1], strict=True)
        )

    def remember(self) -> None:
        if self._key and len(self._known) > self._size:
            sizes = (len(x) if type(x) is bytes else 40 for x in itertools.chain(*self._own))
            if (size := (200 + sum(sizes)) * len(self._known)) <= _MAX_REMEMBERED_BYTES:
                CACHE.put(self._key, self._known, size)

    def over(self, steps: int) -> Stage:
        """The call with a table for each number and tensor that varies within so many steps."""
        stage, recording = self.stage, self.stage.recording
        rows = [self._known[reading] for reading in (self.readings or ())[:steps]]
        if all(row == self._own for row in rows):
            return stage
        numbers, tensors = [*recording.numbers], [*recording.tensors]
        indices, slots = [], []
        for index, column in enumerate(zip(*[row[0] for row in rows], strict=True)):
            if column.count(own := self._own[0][index]) < steps:
                dtype = torch.int64 if type(own) is int else torch.float64
                numbers[index] = torch.tensor(column, dtype=dtype, device="cpu")
                indices.append(index)
        columns = zip(*[row[1] for row in rows], strict=True)
        for slot, own, column in zip(recording.given, self._own[1], columns, strict=True):
            if column.count(own) < steps:
                tensors[slot] = torch.stack([self._tensor(x, tensors[slot]) for x in column])
                slots.append(slot)
        recording = recording._replace(numbers=numbers, tensors=tensors)
        stage = Stage(stage.name, recording, stage.strangers, (tuple(slots), tuple(indices)))
        if stage.trace.obstacles or any(v.depends for v in stage.signature.read_by_python):
            reason = f"{stage.name} hands Python a value that it picked by t"
            raise next(iter(stage.obstacles()), NotFusableError(reason))
        return stage

    def _tensor(self, stand_in: int | bytes, like: Tensor) -> Tensor:
        if isinstance(stand_in, int):
            return self._watcher.reach.tensors[stand_in]
        return torch.frombuffer(bytearray(stand_in), dtype=like.dtype).view(like.shape)


def data_of(stage: Stage) -> Hashable:
    """What hidden state could have changed, between two calls that are otherwise the same."""
    tensors = [stage.recording.tensors[slot] for slot in stage.strangers]
    return *stage.recording.numbers, *(_stranger(x) for x in tensors if x.numel() <= _SMALL)


def shared(stages: list[Stage]) -> list[Stage]:
    """Equal calls as one, as the first calls are, so that both ways lead to one compiled step."""
    distinct: dict[Any, Stage] = {}

    def one(stage: Stage) -> Stage:
        structure, tensors, numbers, given = stage.recording[:4]
        held = [_stranger(tensors[i]) if i in stage.strangers else id(tensors[i]) for i in given]
        key = (stage.name, structure.calls, structure.results, *numbers, *held)
        return stage if stage.signature.reads_time else distinct.setdefault(key, stage)

    return list(map(one, stages))


def _constants_read(stage: Stage) -> list[Tensor]:
    """The tensors whose values reach Python with no part of t, and their small sources."""
    calls = (call for call in stage.trace.escapes if call.name in ESCAPES)
    read = {value for call in calls for value in call.inputs() if not value.depends}
    values = read | {v for v in ancestors(read) if math.prod(v.shape) <= _SMALL}
    tensors = [stage.data_of(v) for v in sorted(values, key=lambda v: v.index) if not v.is_number]
    return [tensor for tensor in tensors if tensor.layout is torch.strided]


def _stranger(tensor: Tensor) -> bytes | str:
    """Its values if it is plain data, as an array's copy is. Else only it equals itself."""
    is_data = tensor.is_cpu and not tensor.requires_grad and tensor.layout is torch.strided
    return _bytes(tensor) if is_data else str(id(tensor))


def _bytes(tensor: Tensor) -> bytes:
    plain = tensor.detach().cpu().resolve_conj().clone(memory_format=torch.contiguous_format)
    return plain.view(-1).view(torch.uint8).numpy().tobytes()


def _as_read(call: Call, table: Tensor) -> list[Any]:
    """For each step. It is one copy to the host, however many steps there are."""
    if call.name in _TESTS:
        return (table.reshape(-1) != 0).tolist()
    table = table.long() if call.name == "__int__" else table
    if table.numel() == len(table):
        return table.reshape(-1).tolist()
    return list(map(tuple, table.reshape(len(table), -1).tolist()))
