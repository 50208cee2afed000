"""Follows f through time where it hands t to Python, as in float(t), math.exp(-t) or `if t < 1`.

What Python does with such a number cannot be seen. So f is run again for each step at which the
number changes, with its PyTorch calls answered from the first recording and nothing computed.
While it makes the same calls, the numbers and tensors that it passes to them become tables.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fastsde.capture.recorder import Entry
from fastsde.capture.recording import Recording
from fastsde.capture.timeline import Timeline
from fastsde.capture.trace import Call, Trace, Value
from fastsde.program.prologue import Sizes

# (t, the entries to answer from, or None to compute) -> a probe's recording
Probe = Callable[[Tensor, Iterator[Entry] | None], Recording]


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
        differs = (_as_read(call, table) != _as_read(call, data_of(recording, value))).reshape(
            len(table), -1
        )
        if differs[0].any():
            return tables, 0
        if call.name in ("__bool__", "is_nonzero") and differs.any():
            # What follows the test need not even make sense beyond this step.
            times, timeline = times[: int(differs.any(1).nonzero()[0])], None
    return {entry: table[: len(times)] for entry, table in tables.items()}, len(times)


def changes(trace: Trace, tables: dict[int, Tensor]) -> list[int]:
    """The steps at which Python reads something else than at the step before."""
    read = [_as_read(call, tables[call.entry]) for call in trace.escapes if call.entry in tables]
    differs = [
        (table[1:] != table[:-1]).reshape(len(table) - 1, table[0].numel()).any(1) for table in read
    ]
    return (torch.stack(differs).any(0).nonzero()[:, 0] + 1).tolist() if differs else []


def follow(
    recording: Recording,
    probe: Probe,
    times: Tensor,
    tables: dict[int, Tensor] | None,
    steps: list[int],
) -> tuple[Recording, int]:
    """Runs f at `steps`, until it makes other calls. Gives the recording with tables for what
    varied, and the number of steps that it holds for. Without `tables`, f really computes.
    """
    entries = list(map(Entry._make, recording.log))
    read = {position: table.unbind() for position, table in (tables or {}).items()}
    numbers, tensors = [recording.numbers], [[recording.tensors[i] for i in recording.given]]
    starts, stop = [0], len(times)
    for step in steps:
        for position, by_step in read.items():
            entry = entries[position]
            outcome = entry.function(by_step[step], *entry.args[1:], **(entry.kwargs or {}))
            entries[position] = entry._replace(result=outcome)
        again = probe(times[step], None if tables is None else iter(entries))
        given = [again.tensors[slot] for slot in again.given]
        if not _is_alike(recording, again) or any(
            isinstance(a, nn.Parameter) and a is not b
            for a, b in zip(given, tensors[0], strict=True)
        ):
            stop = step
            break
        starts.append(step)
        numbers.append(again.numbers)
        tensors.append(given)

    lengths = torch.tensor([b - a for a, b in itertools.pairwise([*starts, stop])], device="cpu")
    followed = dataclasses.replace(
        recording, tensors=[*recording.tensors], numbers=[*recording.numbers]
    )
    handed_on = {index for index, _ in recording.handed_on}
    for index, column in enumerate(zip(*numbers, strict=True)):
        if index not in handed_on and len(set(map(repr, column))) > 1:
            dtype = torch.int64 if type(column[0]) is int else torch.float64
            table = torch.tensor(column, dtype=dtype, device="cpu")
            followed.numbers[index] = table.repeat_interleave(lengths)
            followed.varying_numbers += (index,)
    for slot, column in zip(recording.given, zip(*tensors, strict=True), strict=True):
        if any(tensor is not column[0] for tensor in column):
            table = torch.stack(column)
            followed.tensors[slot] = table.repeat_interleave(
                lengths.to(table.device), 0, output_size=stop
            )
            followed.varying_tensors += (slot,)
    return followed, stop


def _is_alike(first: Recording, again: Recording) -> bool:
    counts = [[count.amount for count in each.monitor.counts] for each in (first, again)]
    return (
        again.result is not None and again.structure == first.structure and counts[0] == counts[1]
    )


def _as_read(call: Call, tensor: Tensor) -> Tensor:
    if call.name in ("__bool__", "is_nonzero"):
        return tensor != 0
    return tensor.long() if call.name == "__int__" else tensor
