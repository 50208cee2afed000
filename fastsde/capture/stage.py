"""One recorded call, with all that follows from its structure looked up in the cache."""

import functools
import itertools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from fastsde.cache import CACHE
from fastsde.capture.lowering import Lowering
from fastsde.capture.parser import Parser, Variation
from fastsde.capture.recorder import Recording
from fastsde.capture.script import can_script
from fastsde.capture.signature import Signature, is_zero, sign
from fastsde.capture.trace import Trace, Value, ancestors
from fastsde.errors import NotFusableError
from fastsde.own_times.lowering import OwnLowering
from fastsde.program.prologue import Sizes
from fastsde.program.symbols import Symbol

_BYTES_PER_CALL = 3000


class Stage:
    def __init__(
        self, name: str, recording: Recording, strangers: tuple[int, ...], varying: Any = ((), ())
    ) -> None:
        """`strangers` are the slots of given tensors that the function was not seen to hold."""
        self.name, self.recording, self.strangers = name, recording, strangers
        zeros = tuple([type(n) is not Tensor and n == 0 for n in recording.numbers])
        self._key = key = (recording.structure, Variation(zeros, *varying))
        if (trace := CACHE.get(key)) is None:
            trace, size = Parser(*key).parse(), _BYTES_PER_CALL * len(key[0].calls)
            trace.signature = sign(trace)
            trace.can_script = can_script(key[0], trace)
            CACHE.put(key, trace, size)
            if (batch := trace.inputs[1].shape[0]) > 1 and not trace.obstacles:
                CACHE.put((Stage, _with_one_row(key[0], batch), key[1]), trace, size)
        self.trace: Trace = trace
        self.signature: Signature = trace.signature

    @functools.cached_property
    def in_a_batch(self) -> "Stage | None":
        """This call on one row, read as the same call on more rows was, if there has been one."""
        if (trace := CACHE.get((Stage, *self._key))) is None:
            return None
        twin = object.__new__(Stage)
        twin.name, twin.recording = self.name, self.recording
        twin.trace, twin.signature = trace, trace.signature
        return twin

    def obstacles(self) -> list[NotFusableError]:
        return [self.recording.refusal(*obstacle) for obstacle in self.trace.obstacles]

    def data_of(self, value: Value) -> Any:
        return (self.recording.numbers if value.is_number else self.recording.tensors)[value.index]

    @functools.cached_property
    def inputs(self) -> list[Any]:
        """The tensors and numbers that the compiled step takes."""
        return list(map(self.data_of, self.signature.inputs))

    @functools.cached_property
    def structure(self) -> tuple[Any, ...]:
        """All that decides how it is lowered."""
        zeros = [is_zero(value, self.data_of(value)) for value in self.trace.results]
        return (self.signature.key, *map(self._contents, self.signature.settled), *zeros)

    def _contents(self, index: Value) -> str:
        """Those of a tensor of indices. A GPU's are read again only if their sources changed."""
        tensor = self.data_of(index)
        if tensor.is_cpu:
            return repr(tensor.tolist())
        sources = sorted((v for v in ancestors([index]) if not v.call), key=lambda v: v.index)
        key = (index, *(_edition(self.data_of(value)) for value in sources))
        return CACHE.get(key) or CACHE.put(key, repr(tensor.tolist()), 16 * tensor.numel() + 500)

    def lowering(
        self, inputs: Sequence[Any], times: Tensor, symbols: Sequence[Symbol], sizes: Sizes
    ) -> Lowering:
        given = dict(zip(self.signature.inputs, inputs, strict=True))
        kind = OwnLowering if times.dim() == 2 else Lowering
        return kind(self.trace, given, times, symbols, sizes, self.recording.refusal)


def _with_one_row(item: Any, batch: int) -> Any:
    if isinstance(item, tuple):
        return tuple([_with_one_row(part, batch) for part in item])
    return 1 if type(item) is int and item == batch else item


# By id: a number that no other tensor will ever have.
_serials: dict[int, int] = {}
_next_serial = itertools.count()


def _edition(item: Any) -> Hashable:
    if not isinstance(item, Tensor) or item.is_cpu:
        return repr(item.tolist() if isinstance(item, Tensor) else item)
    if id(item) not in _serials:
        _serials[id(item)] = next(_next_serial)
        weakref.finalize(item, _serials.pop, id(item), None)
    # A tensor made in inference mode counts no writes.
    return _serials[id(item)], next(_next_serial) if item.is_inference() else item._version
