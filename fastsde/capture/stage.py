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
from fastsde.capture.signature import Signature, is_zero, sign
from fastsde.capture.trace import Trace, Value, ancestors
from fastsde.errors import NotFusableError
from fastsde.program.prologue import Sizes
from fastsde.program.symbols import Symbol

_BYTES_PER_CALL = 3000


class Stage:
    def __init__(self, name: str, recording: Recording, strangers: tuple[int, ...]) -> None:
        """`strangers` are the slots of given tensors that the function was not seen to hold."""
        self.name, self.recording, self.strangers = name, recording, strangers
        zeros = tuple([type(n) is not Tensor and n == 0 for n in recording.numbers])
        variation = Variation(zeros, recording.varying_tensors, recording.varying_numbers)
        key = (recording.structure, variation)
        if (trace := CACHE.get(key)) is None:
            trace = Parser(*key).parse()
            trace.signature = sign(trace)
            CACHE.put(key, trace, _BYTES_PER_CALL * len(recording.structure.calls))
        self.trace: Trace = trace
        self.signature: Signature = trace.signature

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
        return Lowering(self.trace, given, times, symbols, sizes, self.recording.refusal)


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
