"""Judges a call's side effects from the Python code that really ran in it.

A profile hook sees each function that is entered and each builtin that is called. A function's
bytecode says where it may write, so only those places are looked at. A write counts only if its
target outlives the call.
"""

import functools
import gc
import os
import sys
import threading
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastsde.capture.bytecode import Constant, Site
from fastsde.capture.code import KNOWN, NUMPY_DRAWS, TRUSTED, Function, learn
from fastsde.capture.pauses import COLLECTOR, COMPILER
from fastsde.capture.places import MISSING, NUMPY_GENERATORS, UNKNOWN, Place, place_of, state_of
from fastsde.errors import NotFusableError
from fastsde.torch_internals import ScriptMethod

_PURE_MODULES = TRUSTED | frozenset(
    """builtins math cmath itertools sys scipy _abc _bisect _functools _operator _thread
    _warnings""".split()  # noqa: SIM905
)
_IMPURE_FUNCTIONS = frozenset(
    """print input open exec breakpoint setitem delitem insort insort_left insort_right copyto put
    putmask place fill_diagonal put_along_axis""".split()  # noqa: SIM905
)
_READERS = frozenset(
    "get items keys values index count copy __getitem__ __contains__ __len__".split()  # noqa: SIM905
)
_ARRAY_WRITERS = ("fill", "sort", "put", "resize", "partition", "itemset", "__setitem__")
_UNCHANGING = (
    *(Tensor, type, str, bytes, int, float, complex, tuple, frozenset, range, slice, np.generic),
    *(torch.dtype, torch.device, type(threading.Lock()), type(threading.RLock())),
)
_SCRIPTED = (torch.jit.ScriptModule, torch.jit.ScriptFunction, ScriptMethod)
_BOUND = (types.MethodType, types.MethodWrapperType)
_NUMPY_WRITERS = [getattr(np, name) for name in _IMPURE_FUNCTIONS if hasattr(np, name)]

DRAWS = "draws random numbers"
DRAW_OUTSIDE = "Only dropout can be drawn in the kernel. Draw the rest before the solve."
_INDEX_BY_T = "Index a tensor by t instead."
_MOVE_IT = "Move it out of f and g, or do it on the solve's result."


class Stop(BaseException):
    """Ends a probe. Not an Exception, so that it passes the user's own `except` clauses."""


class Effect(NamedTuple):
    reason: str
    advice: str = _MOVE_IT
    # What changed, for `places.state_of`.
    target: Any = None

    def refusal(self) -> NotFusableError:
        return NotFusableError(self.reason, self.advice)


class Count(NamedTuple):
    """The call added `amount` to a place or a tensor, which can be read under `names`."""

    target: Any
    amount: int
    names: set[Any]
    reason: str

    def add(self, calls: int) -> None:
        if isinstance(self.target, Place):
            self.target.write(self.target.read() + calls * self.amount)
        else:
            self.target.data.add_(calls * self.amount)


def where(code: types.CodeType, line: int | None) -> str:
    return f"{os.path.basename(code.co_filename)}:{line}"


# The types of callables whose calls the hook sees for itself.
_VISIBLE = (types.FunctionType, types.BuiltinFunctionType, torch.nn.Module)


class Monitor:
    """Watches one call. As a `probe`, it keeps what is needed to undo the call."""

    def __init__(self, probe: bool, on_wrapping: Callable[[types.FrameType, Any], None]) -> None:
        self.ran: dict[Function, None] = {}
        # The user's innermost frame.
        self.frame: Any = None
        self.effects: list[Effect] = []
        # What cannot be fused, but changes nothing.
        self.obstacles: list[NotFusableError] = []
        self.counts: list[Count] = []
        self.is_probe = probe
        # For a probe: what it changed, each with its state beforehand.
        self.saved: list[tuple[Any, Any]] = []
        self.on_wrapping: Any = on_wrapping
        # By id, objects that were written to, each with (finding, saved state) for its writes.
        self._suspects: dict[int, tuple[Any, list[tuple[Effect | Count, Any]]]] = {}
        # (owner's id, key) -> place, first value, and the sites that changed it.
        self._changes: dict[Any, tuple[Place, Any, list[tuple[Site, types.FrameType]]]] = {}
        # For each of the user's frames: its caller's, its function, and its stores' earlier values.
        self._outer: list[tuple[Any, Function, list[Any]]] = []
        self._has_stopped = self._is_too_late = False
        self._blind_stores: list[tuple[types.CodeType, Site]] = []

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        outer = self._outer
        aside = wrapping = None
        is_heard, pauses = False, [COLLECTOR]

        def hook(frame: types.FrameType, event: str, arg: Any) -> None:
            nonlocal aside, wrapping, is_heard
            try:
                if event == "call":
                    if aside:
                        return
                    is_heard = True
                    known = KNOWN.get(id(frame.f_code)) or learn(frame)
                    if not known.matters:
                        return
                    if known.is_custom:
                        self._custom_function()
                    if known.is_users:
                        self.ran[known] = None
                        outer.append((self.frame, known, []))
                        self.frame = frame
                        if known.early:
                            self._look_before(known.early)
                    elif known.is_aside:
                        aside = frame
                    elif known.is_wrapping:
                        wrapping = frame
                    elif known.is_compiled and COMPILER not in pauses:
                        COMPILER.hold()
                        pauses.append(COMPILER)
                elif event == "return":
                    if frame is self.frame and outer:
                        caller, known, stores = outer.pop()
                        if stores or known.late:
                            self._leave(frame, stores, known.late)
                        self.frame = caller
                    elif frame is aside:
                        aside = None
                    elif frame is wrapping:
                        wrapping = None
                        self.on_wrapping(frame, arg)
                elif event == "c_call" and frame is self.frame and outer:
                    self._builtin(arg)
            except Exception as error:
                self.effects.append(Effect(f"watching {self.where()} raised {error!r}", ""))

        self.frame = sys._getframe()
        self._callee(function, None, lambda: "the SDE's function")
        profiler: Any = sys.getprofile()
        tracer = sys.gettrace()
        COLLECTOR.hold()
        if self.is_probe:
            sys.settrace(self._trace)
        sys.setprofile(hook)
        try:
            # At a debugger's prompt, hooks would otherwise be off.
            return sys.call_tracing(function, args)
        finally:
            is_heard = is_heard and sys.getprofile() is hook
            # cProfile's object cannot be set as a hook, and has to be asked.
            sys.setprofile(profiler if callable(profiler) else None)
            if not callable(profiler) and hasattr(profiler, "enable"):
                profiler.enable()
            if self.is_probe:
                sys.settrace(tracer)
            for pause in pauses:
                pause.release()
            if not (is_heard or self._has_stopped):
                self.effects.append(Effect("a debugger or profiler kept f from being watched", ""))
            self.frame = None
            outer.clear()

    def _trace(self, frame: types.FrameType, event: str, arg: Any) -> Any:
        """A probe has to see a target before the write, even if a local variable leads to it."""
        known = KNOWN.get(id(frame.f_code)) or learn(frame)
        if event == "line" and frame is self.frame:
            self._look_before([site for site in known.late if site.line == frame.f_lineno])
        return self._trace if known.late else None

    def describe(self, name: str) -> str:
        """The function that was called, with its line if it is the user's."""
        code = next((function.code for function in self.ran), None)
        return f"{name} at {where(code, code.co_firstlineno)}" if code else name

    def where(self) -> str:
        return where(self.frame.f_code, self.frame.f_lineno)

    def note(self, target: Any, effect: Effect) -> None:
        """The call is about to change `target` for certain."""
        self.effects.append(effect._replace(target=target))
        if self.is_probe:
            self.saved.append((target, state_of(target)))

    def _suspect(self, target: Any, reason: str, advice: str = _MOVE_IT) -> None:
        while isinstance(target, np.ndarray) and isinstance(target.base, np.ndarray):
            target = target.base
        # A class refers to itself, so one is known to be temporary only from its body having run.
        if isinstance(target, type):
            is_harmless = any(each.code.co_name == target.__name__ for each in self.ran)
        else:
            is_harmless = isinstance(target, _UNCHANGING)
        if not is_harmless and id(target) not in self._suspects:
            is_kept = self.is_probe and not self._is_too_late
            state = state_of(target) if is_kept else UNKNOWN
            self._suspects[id(target)] = (target, [(Effect(reason, advice), state)])

    def _cannot_undo(self, effect: Effect) -> None:
        self.effects.append(effect)
        self._stop()

    def _stop(self) -> None:
        if self.is_probe and not self._is_too_late:
            self._has_stopped = True
            raise Stop

    def _look_before(self, sites: list[Site]) -> None:
        frame, variables = self.frame, self.frame.f_locals
        for site in sites:
            if store := self._site(site, frame, variables, True):
                self._outer[-1][2].append(store)

    def _leave(self, frame: types.FrameType, stores: list[Any], late: list[Site]) -> None:
        variables = frame.f_locals
        for site, place, before in stores:
            if place.read() is not before:
                key = (id(place.owner), place.key)
                _, first, sites = self._changes.get(key, (place, before, []))
                # A caller returns after its callee, but saw the earlier value.
                is_earlier = bool(sites) and _is_beneath(sites[0][1], frame)
                change = [(site, frame), *sites] if is_earlier else [*sites, (site, frame)]
                self._changes[key] = (place, before if is_earlier else first, change)
        self._is_too_late = True
        for site in late:
            self._site(site, frame, variables, False)
        self._is_too_late = False

    def _site(self, site: Site, frame: types.FrameType, variables: Any, is_early: bool) -> Any:
        """Gives what `_leave` compares, for a store whose place can be read beforehand."""
        place = place_of(site.path, frame, variables)
        value = place.read()
        if (
            site.action == "call"
            and isinstance(value, _VISIBLE)
            and not isinstance(value, _SCRIPTED)
        ):
            return None
        at = functools.partial(where, frame.f_code, site.line)
        if site.action == "call" and (place.owner is UNKNOWN or not site.path.scope):
            if place.key in NUMPY_DRAWS:
                self._cannot_undo(Effect(f"{site.path} at {at()} {DRAWS}", DRAW_OUTSIDE))
        elif site.action == "call":
            self._callee(value, place.owner, lambda: f"{site.path} at {at()}")
        elif site.action == "advance":
            if hasattr(type(value), "__next__"):
                self._suspect(value, f"the iterator {site.path} advances at {at()}", _INDEX_BY_T)
                if site.path.steps or site.path.scope != "local":
                    self._stop()
        elif site.action == "update":
            if hasattr(type(value), "__iadd__") or isinstance(value, set | dict):
                self._suspect(value, f"{site.path} is changed in place at {at()}")
        elif place.owner is UNKNOWN or not site.path.scope:
            self._blind_stores.append((frame.f_code, site))
        elif is_early and value is not UNKNOWN:
            return site, place, value
        elif place.owner is not MISSING:
            self._suspect(place.owner, f"{site.path} is assigned at {at()}")
        return None

    def _callee(self, callee: Any, owner: Any, name: Callable[[], str]) -> None:
        """The hook is not told of calls to TorchScript or NumPy, nor of those through partial."""
        while isinstance(callee, functools.partial):
            callee = callee.func
        owner = getattr(callee, "__self__", owner) if type(callee) in _BOUND else owner
        if isinstance(callee, _SCRIPTED):
            reason = f"{name()} is TorchScript"
            self.effects.append(Effect(reason, "Use the module or function unscripted."))
        elif isinstance(owner, NUMPY_GENERATORS):
            self._suspect(owner, f"{name()} {DRAWS}", DRAW_OUTSIDE)
        elif isinstance(callee, types.BuiltinFunctionType):
            self._builtin(callee)
        elif hasattr(type(owner), "__next__") or (owner is np and callee in _NUMPY_WRITERS):
            self._cannot_undo(Effect(f"{name()} changes an object"))

    def _custom_function(self) -> None:
        reason = f"a custom autograd.Function or backward hook runs at {self.where()}"
        advice = "Use plain operations, with .detach() to stop a gradient."
        self.obstacles.append(NotFusableError(reason, advice))

    def _builtin(self, function: Any) -> None:
        owner, name = function.__self__, function.__name__
        if name == "apply" and isinstance(owner, type(torch.autograd.Function)):
            self._custom_function()
        if isinstance(owner, _UNCHANGING) or name in _READERS:
            return
        if owner is None or isinstance(owner, types.ModuleType) or "pybind11" in str(type(owner)):
            package = (function.__module__ or "").partition(".")[0]
            is_pure = package in _PURE_MODULES or not (package or owner)
            if not is_pure or name in _IMPURE_FUNCTIONS:
                self._cannot_undo(Effect(f"{name} at {self.where()} may have side effects"))
        elif hasattr(owner, "getrandbits"):
            self._suspect(owner, f"{name} at {self.where()} {DRAWS}", DRAW_OUTSIDE)
        elif not isinstance(owner, np.ndarray | np.ufunc) or name in _ARRAY_WRITERS:
            kind = type(owner).__name__
            self._suspect(owner, f"{name} at {self.where()} changes a {kind} that outlives f")

    def conclude(self, tensor_stores: Callable[[], set[tuple[types.CodeType, int | None]]]) -> None:
        """Settles `effects` and `counts`. `tensor_stores` are the lines that wrote to a tensor."""
        for code, site in self._blind_stores:
            if (code, site.line) not in tensor_stores():
                self.effects.append(Effect(f"{site.path} is assigned at {where(code, site.line)}"))
        self._find_cells()
        while self._changes:
            self._judge_change(*self._changes.pop(next(iter(self._changes))))
        _drop_temporaries(self._suspects)
        for owner, findings in self._suspects.values():
            for found, state in findings:
                target = found.target._replace(owner=owner) if found.target else owner
                listed: list[Any] = self.counts if isinstance(found, Count) else self.effects
                listed.append(found._replace(target=target))
                if self.is_probe and state is not UNKNOWN:
                    self.saved.append((target, state))

    def _find_cells(self) -> None:
        """A nonlocal variable was read from each frame, but it is kept in one cell."""
        for key, (_, before, stores) in list(self._changes.items()):
            site, frame = stores[0]
            if site.path.scope == "free" and not site.path.steps:
                del self._changes[key]
                cell = Place(_cell(frame, site.path.root), ".", "cell_contents")
                self._changes.setdefault(id(cell.owner), (cell, before, []))[2].extend(stores)

    def _judge_change(self, place: Place, before: Any, stores: list[Any]) -> None:
        site, frame = stores[0]
        after = place.read()
        at = where(frame.f_code, site.line)
        # The owner is held only once, so that it can be seen whether anything else holds it.
        ownerless = place._replace(owner=None)
        found: Effect | Count = Effect(f"{site.path} is assigned at {at}", target=ownerless)
        if type(after) in (int, float) and (before is MISSING or type(before) in (int, float)):
            amount = after - (0 if before is MISSING else before)
            if not amount and before is not MISSING:
                return
            steps = [abs(site.increment or 0) for site, _ in stores]
            # The bound keeps out what another thread has added meanwhile.
            is_count = all(steps) and amount % 1 == 0 and abs(amount) <= sum(steps)
            is_named = place.kind == "." or site.path.scope != "local" or len(site.path.steps) > 1
            if is_count and is_named:
                reason = f"{site.path} counts calls at {at}, and is read as well"
                keys = [key.value for _, key in site.path.steps if isinstance(key, Constant)]
                names = site.path.names | {("[", key) for key in (*keys, place.key)}
                found = Count(ownerless, amount, names, reason)
        self._suspects.setdefault(id(place.owner), (place.owner, []))[1].append((found, before))


def _is_beneath(frame: types.FrameType | None, caller: types.FrameType) -> bool:
    while frame and (frame := frame.f_back):
        if frame is caller:
            return True
    return False


def _cell(frame: types.FrameType, name: str) -> types.CellType | None:
    """A finished frame shows its function to the garbage collector, and in no other way."""
    for item in gc.get_referents(frame):
        if isinstance(item, types.FunctionType) and item.__code__ is frame.f_code:
            return (item.__closure__ or ())[frame.f_code.co_freevars.index(name)]
    return None


def _drop_temporaries(suspects: dict[int, tuple[Any, Any]]) -> None:
    """Drops the objects that nothing else refers to. One may hold another, so it repeats."""
    unshared = {0: (object(),)}
    alone = sys.getrefcount(unshared[0][0])
    while gone := [key for key in suspects if sys.getrefcount(suspects[key][0]) <= alone]:
        for key in gone:
            del suspects[key]
