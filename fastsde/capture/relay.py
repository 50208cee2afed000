"""The one safe use of float(t) or t.item(): straight into a fill, as in full_like(y, t.item()).

A Python float cannot be followed. But where the bytecode between the call that makes it and the
call that takes it only loads other arguments, nothing else can have seen it.
"""

import bisect
import dis
import functools
import types
from typing import NamedTuple

from fastsde.capture.trace import Call, Traced, substitute

_TAKERS = ("full", "full_like", "new_full", "pad")
_LOADS = ("LOAD_", "KW_NAMES", "PRECALL", "PUSH_NULL", "EXTENDED_ARG")


class Relay(NamedTuple):
    """A number on its way from one call to the next."""

    number: float
    source: Traced
    made_by: Call
    # The id of the user's frame, and its instruction at the time.
    frame: int
    offset: int

    def deliver(self, call: Call, frame: types.FrameType) -> bool:
        """Puts the number's source in its place among the call's arguments, if that is safe."""
        if call.name not in _TAKERS or id(frame) != self.frame:
            return False
        if not _only_loads_between(frame.f_code, self.offset, frame.f_lasti):
            return False
        before = len(call.inputs())
        call.args, call.kwargs = substitute(
            (call.args, call.kwargs), float, lambda x: self.source if x is self.number else x
        )
        return len(call.inputs()) == before + 1


@functools.lru_cache(maxsize=256)
def _only_loads_between(code: types.CodeType, first: int, second: int) -> bool:
    instructions = list(dis.get_instructions(code))

    def call_at(offset: int) -> int:
        index = bisect.bisect_right(instructions, offset, key=lambda item: item.offset) - 1
        # Python 3.11 may make the call from the instruction before it.
        return index + (instructions[index].opname == "PRECALL")

    start, stop = call_at(first), call_at(second)
    return start < stop and all(
        item.opname.startswith(_LOADS) for item in instructions[start + 1 : stop]
    )
