"""What torch's checkpoints and vmap are doing further up the stack. torch has no call that says."""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch.autograd.function import FunctionCtx

from fastsde.torch_internals import FAULT, VMAP_MODULE, transforms_active

_CHECKPOINT = "torch.utils.checkpoint"


def checkpoint_runs() -> tuple[list[Any], tuple[Any, Any] | None]:
    """The checkpoints that are in their first run, and around those the one that is running again.

    Each is an object that lasts from forward to backward. The last comes with the variables of
    its frame, which last for that one run.
    """
    first_runs: list[Any] = []
    for frame in _frames():
        code, module = frame.f_code, frame.f_globals.get("__name__")
        if code.co_name in ("forward", "backward") and "checkpoint" in code.co_qualname.lower():
            # The reentrant kind: torch's own, or one of its many copies in other libraries.
            context = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
            if isinstance(context, FunctionCtx):
                if code.co_name == "backward":
                    return first_runs, (context, frame.f_locals)
                first_runs.append(context)
        elif module == _CHECKPOINT and code.co_name == "unpack_hook":
            return first_runs, (frame.f_locals["frame"], frame.f_locals)
        elif module == _CHECKPOINT and "gen" in frame.f_locals:
            # `checkpoint` itself, or from torch 2.14 a function that it calls.
            first_runs.append(frame.f_locals["gen"].gi_frame.f_locals["new_frame"])
    return first_runs, None


def differing_members() -> list[tuple[int, range]]:
    """Outermost first, each vmap(randomness="different"): its level, and the members it is at."""
    if FAULT or not transforms_active():
        return []
    levels: list[tuple[int, range]] = []
    for frame in _frames():
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) != (VMAP_MODULE, "_flat_vmap"):
            continue
        own, caller, first = frame.f_locals, frame.f_back, 0
        if caller and caller.f_back and caller.f_code.co_name == "_chunked_vmap":
            first = len(caller.f_locals["chunks_output"]) * caller.f_back.f_locals["chunk_size"]
        if own["randomness"] == "different":
            levels.insert(0, (own["vmap_level"], range(first, first + own["batch_size"])))
    return levels


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame
