"""Finds for how many steps some recorded calls hold, and joins them into a record."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from fastsde.cache import CACHE
from fastsde.capture.following import Track, data_of
from fastsde.capture.stage import Stage
from fastsde.capture.watcher import Watcher
from fastsde.errors import NotFusableError
from fastsde.program.prologue import Sizes
from fastsde.program.symbols import Symbol
from fastsde.schemes.base import Functions
from fastsde.solver.compile import Record

# Code that is new to this process is watched for so many steps before it is trusted.
WATCHED_STEPS = 32
_MAX_DATA_SEEN = 64


class Trust:
    """State that is out of reach can show only in the data of calls. So calls are watched when
    they are new, and for one more step when their data are.
    """

    def __init__(self, stages: Sequence[Stage], code: Hashable, steps: int) -> None:
        kinds = frozenset([(stage.signature.key, stage.strangers) for stage in stages])
        self._key, self._data = (Trust, code, kinds), hash(frozenset(map(data_of, stages)))
        found: tuple[int, tuple[int, ...]] = CACHE.get(self._key) or (0, ())
        self._watched, self._seen = found
        steps = min(steps, WATCHED_STEPS)
        self.steps_to_watch = steps if self._watched < steps else int(self._data not in self._seen)

    def grant(self) -> None:
        seen = (self._data, *self._seen[: _MAX_DATA_SEEN - 1])
        CACHE.put(self._key, (max(self._watched, self.steps_to_watch), seen), 4000)


def extent(
    tracks: list[Track],
    limit: int,
    trust: Trust,
    watcher: Watcher,
    calls_at: Callable[[int], list[Stage]],
    prepare: Callable[[list[Stage], int], Any],
) -> int:
    """Up to `limit`. It takes the real calls at each step that is in doubt."""
    watcher.looks_closely, step = bool(trust.steps_to_watch), 0
    if trust.steps_to_watch and limit:
        prepare([track.stage for track in tracks], 1)  # What no kernel can run is not watched.
    while step < limit:
        if step >= trust.steps_to_watch and watcher.is_settled:
            step = min(track.next_doubt(step, limit) for track in tracks)
            if step == limit or any(track.ends_at(step) for track in tracks):
                break
        pairs = zip(tracks, calls_at(step), strict=True)
        widened = [track for track, stage in pairs if track.learn(step, stage)]
        watcher.end_step()
        if widened and not any(track.ends_at(step) for track in tracks):
            try:
                prepare([track.over(step + 1) for track in tracks], step + 1)
            except NotFusableError:
                # Such as a matrix picked by int(t): too large for a table, but it seldom changes.
                for track in widened:
                    track.end_at(step)
        if any(track.ends_at(step) for track in tracks):
            break
        step += 1
    for track in tracks:
        track.remember()
    if trust.steps_to_watch and step:
        trust.grant()
    return step


def record_of(
    stages: Sequence[Stage], code: Hashable, repeats_calls: bool, prepare: Callable[[Record], Any]
) -> Record:
    """With one row, any axis of size 1 could be the batch's, so its step serves no other batch.
    But a step that a larger batch has compiled serves it.
    """
    join = functools.partial(_joined, code=code, repeats_calls=repeats_calls)
    if stages[0].trace.inputs[1].shape[0] == 1 and all(stage.in_a_batch for stage in stages):
        record = join([stage.in_a_batch for stage in stages])._replace(functions=_not_compiled)
        with contextlib.suppress(NotFusableError):
            prepare(record)
            return record
    return join(stages)


def _not_compiled(*_: Any) -> Functions:
    raise NotFusableError("no larger batch has been solved this way")


def _joined(stages: Sequence[Any], code: Hashable, repeats_calls: bool) -> Record:
    """`stages` are in the order of the scheme's calls, and may repeat."""
    distinct, names = list(dict.fromkeys(stages)), [stage.name for stage in stages]
    inputs = [item for stage in distinct for item in stage.inputs]
    values = [value for stage in distinct for value in stage.signature.inputs]
    tables = tuple([position for position, value in enumerate(values) if value.depends])

    def functions(given: Sequence[Any], sizes: Sizes, lowerings: list[Any]) -> Functions:
        remaining, in_order = iter(given), iter(stages)
        own = {stage: list(itertools.islice(remaining, len(stage.inputs))) for stage in distinct}
        # Noise that a product has edited in place stays so for the step's later calls.
        edited: dict[Symbol, Symbol] = {}

        def call(times: Tensor, y: Symbol, *noise: Symbol) -> Any:
            stage, symbols = next(in_order), [y, *(edited.get(v, v) for v in noise)]
            lowerings.append(stage.lowering(own[stage], times, symbols, sizes))
            results = lowerings[-1].results()
            edited.update((v, results.pop()) for v in noise)
            return results[0] if len(results) == 1 else tuple(results)

        return dict.fromkeys(names, call)

    structure = (*names, *map(distinct.index, stages), *[stage.structure for stage in distinct])
    return Record(structure, inputs, functions, tables, code, repeats_calls)
