"""Follows f through time where it hands t to Python, as in float(t), math.exp(-t) or `if t < 1`.

What Python does with such a number cannot be seen. So f is run again for each step at which the
number changes, with its PyTorch calls answered from the recording and nothing computed. While it
makes the same calls, the numbers and tensors that it passes to them become tables.
"""

import collections
import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fastsde.capture.effects import Monitor, Stop
from fastsde.capture.recorder import Entry, Recorder
from fastsde.capture.recording import Recording, Slot
from fastsde.capture.timeline import Timeline
from fastsde.capture.trace import Call, Trace, Value
from fastsde.program.prologue import Sizes

_TESTS = ("__bool__", "is_nonzero")

# What one run passed in place of the recording's: a number by its index, a tensor by its slot.
Differences = dict[int | Slot, Any]


def data_of(recording: Recording, value: Value) -> Any:
    return (recording.numbers if value.is_number else recording.tensors)[value.index]


def readings(trace: Trace, recording: Recording, times: Tensor) -> tuple[dict[int, Tensor], int]:
    """By entry, the tensor that Python reads at each step; and for how many steps from the first
    it takes the recorded side of every test. That is 0 if the first reads something else.
    """
    given = {value: data_of(recording, value) for value in trace.signature.read_by_python}
    tables: dict[int, Tensor] = {}
    timeline = None
    for call in trace.escapes:
        if not (value := call.args[0]).depends:
            continue
        timeline = timeline or Timeline(
            trace, given, times, Sizes(len(times), 0), recording.refusal
        )
        table = tables[call.entry] = timeline.over_time(value).detach()
        differs = _as_read(call, table) != _as_read(call, data_of(recording, value))
        differs = differs.reshape(len(table), -1).any(1)
        if differs[0]:
            return tables, 0
        if call.name in _TESTS and differs.any():
            # What follows the test need not even make sense beyond this step.
            times, timeline = times[: int(differs.nonzero()[0])], None
    return {entry: table[: len(times)] for entry, table in tables.items()}, len(times)


def changes(trace: Trace, tables: dict[int, Tensor]) -> list[int]:
    """The steps at which Python reads something else than at the step before."""
    read = [_as_read(call, tables[call.entry]) for call in trace.escapes if call.entry in tables]
    differs = [(x[1:] != x[:-1]).reshape(len(x) - 1, x[0].numel()).any(1) for x in read]
    return (torch.stack(differs).any(0).nonzero()[:, 0] + 1).tolist() if differs else []


def _as_read(call: Call, tensor: Tensor) -> Tensor:
    if call.name in _TESTS:
        return tensor != 0
    return tensor.long() if call.name == "__int__" else tensor


def follow(
    function: Callable[..., Any], recording: Recording, tables: dict[int, Tensor], steps: list[int]
) -> tuple[Recording, int, Monitor, int]:
    """Runs f at `steps`, until it makes other calls. Gives the recording with tables for what
    varied, the number of steps that it holds for, the runs' monitor, and how many ran to the end.
    """
    entries = list(map(Entry._make, recording.log))
    answers = {
        position: [
            entry.function(table[step], *entry.args[1:], **(entry.kwargs or {})) for step in steps
        ]
        for position, table in tables.items()
        for entry in [entries[position]]
    }
    recorder, runs = Recorder(probe=True), []

    def run_all(*inputs: Tensor) -> None:
        for turn in range(len(steps)):
            for position, by_turn in answers.items():
                entries[position] = entries[position]._replace(result=by_turn[turn])
            recorder.script, recorder.log = iter(entries), []
            try:
                runs.append((function(*inputs), recorder.log))
            except Stop:
                return

    recorder.run(run_all, recording.inputs)
    found = [{}, *itertools.takewhile(lambda d: d is not None, _Comparison(recording).of(runs))]
    stop = steps[len(found) - 1] if len(found) <= len(steps) else len(next(iter(tables.values())))
    bounds = itertools.pairwise([0, *steps[: len(found) - 1], stop])
    lengths = torch.tensor([end - start for start, end in bounds], device="cpu")
    return _with_tables(recording, found, lengths), stop, recorder.monitor, len(runs)


def _with_tables(recording: Recording, found: list[Any], lengths: Tensor) -> Recording:
    result = dataclasses.replace(
        recording, tensors=[*recording.tensors], numbers=[*recording.numbers]
    )
    for key in dict.fromkeys(itertools.chain.from_iterable(found)):
        if isinstance(key, Slot):
            table = torch.stack([each.get(key, recording.tensors[key.number]) for each in found])
            repeats = lengths.to(table.device)
            result.tensors[key.number] = table.repeat_interleave(
                repeats, 0, output_size=int(lengths.sum())
            )
            result.varying_tensors += (key.number,)
        else:
            first = recording.numbers[key]
            dtype = torch.int64 if type(first) is int else torch.float64
            table = torch.tensor(
                [each.get(key, first) for each in found], dtype=dtype, device="cpu"
            )
            result.numbers[key] = table.repeat_interleave(lengths)
            result.varying_numbers += (key,)
    return result


class _Comparison:
    """Sets the arguments of later runs beside a recording's, leaf by leaf."""

    def __init__(self, recording: Recording) -> None:
        self._recording, structure = recording, recording.structure
        self._old = [_arguments(entry) for entry in recording.log]
        self._old.append(_results(recording.result))
        templates = [(*call[1], *call[2]) for call in structure.calls]
        templates.append(structure.results[: len(self._old[-1])])
        indices = itertools.count()
        # For each leaf: its slot, the index of its number, or None if it must not change.
        self._roles = [list(_roles(template, indices)) for template in templates]
        self._uses = collections.Counter(itertools.chain.from_iterable(self._roles))
        made = (
            entry[4] if isinstance(entry[4], tuple | list) else [entry[4]]
            for entry in recording.log
        )
        self._own = {
            id(x) for x in itertools.chain(recording.inputs, *made) if isinstance(x, Tensor)
        }

    def of(self, runs: Iterable[tuple[Any, list[Any]]]) -> Iterator[Differences | None]:
        """None for a run that differs in more than its data."""
        for result, log in runs:
            new = [*map(_arguments, log), _results(result)]
            yield self._differences(new) if len(new) == len(self._old) else None

    def _differences(self, new: list[tuple[Any, ...]]) -> Differences | None:
        found: Differences = {}
        seen: collections.Counter[Any] = collections.Counter()
        for old, now, roles in zip(self._old, new, self._roles, strict=True):
            if len(old) == len(now) and all(map(operator.is_, old, now)):
                continue
            leaves = list(_leaves(old)), list(_leaves(now))
            if len(leaves[0]) != len(leaves[1]):
                return None
            for a, b, role in zip(*leaves, roles, strict=True):
                if a is b or (type(a) is type(b) and not isinstance(a, Tensor) and a == b):
                    continue
                if not self._may_become(a, b, role) or found.setdefault(role, b) is not b:
                    return None
                seen[role] += 1
        return found if all(self._uses[role] == count for role, count in seen.items()) else None

    def _may_become(self, old: Any, new: Any, role: Any) -> bool:
        if (
            role is None
            or type(old) is not type(new)
            or id(old) in self._own
            or id(new) in self._own
        ):
            return False
        if not isinstance(old, Tensor):
            return True
        # Other weights are better met with another stretch than with a table of matrices.
        kinds = [(x.shape, x.dtype, x.device, x.requires_grad) for x in (old, new)]
        return kinds[0] == kinds[1] and not isinstance(old, nn.Parameter)


def _arguments(entry: Any) -> tuple[Any, ...]:
    return (*entry[2], *entry[3], *entry[3].values()) if entry[3] else entry[2]


def _results(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def _leaves(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        if isinstance(item, tuple | list | slice):
            parts = (item.start, item.stop, item.step) if isinstance(item, slice) else item
            yield f"{isinstance(item, list)} {isinstance(item, slice)} {len(parts)}"
            yield from _leaves(parts)
        else:
            yield item


def _roles(template: Iterable[Any], indices: Iterator[int]) -> Iterator[Any]:
    for part in template:
        yield part if isinstance(part, Slot) else next(indices) if part in (int, float) else None
        if isinstance(part, tuple) and part[0] in (tuple, list, slice):
            yield from _roles(part[1:], indices)
