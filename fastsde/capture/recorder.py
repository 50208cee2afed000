"""Runs f or g once on real tensors, and writes down every PyTorch call that it makes."""

import gc
import sys
import types
import weakref
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fastsde.capture import spelling
from fastsde.capture.relay import Relay
from fastsde.capture.trace import Call, Depends, Guard, Location, Trace, Traced, substitute
from fastsde.errors import NotFusableError

MAX_CALLS = 10_000

_TORCH = str(Path(torch.__file__).parent)
_READS_AUTOGRAD = ("requires_grad", "grad", "grad_fn", "is_leaf")
# These act on autograd or on running statistics, which no operator's schema shows.
_ALWAYS_REFUSED = ("set", "register_hook", "retain_grad", "backward", "batch_norm", "instance_norm")
_KNOWN_PURE = ("bucketize", "searchsorted", "arange", "linspace", "eye")
_OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_GUARDS = ("__bool__", "__int__", "__index__", "item", "is_nonzero")


class _Stop(BaseException):
    """Not an Exception, so that it passes through the user's own `except` clauses."""


@dataclass(slots=True)
class _Entry:
    tensor: Tensor
    value: Traced
    version: int
    # Whether it was made during this call, so that nobody else can see a write to it.
    is_own: bool
    is_stale: bool = False


class Recorder(TorchFunctionMode):
    def __init__(self, fusable: Container[str]) -> None:
        super().__init__()
        self._fusable = fusable
        self._entries: dict[int, _Entry] = {}
        self._grad_enabled = torch.is_grad_enabled()
        self._refusal: NotFusableError | None = None
        self._trace = Trace([])
        self._relay: Relay | None = None

    def record(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Tensor],
        check: Callable[[Any], int | None],
    ) -> Trace:
        """`inputs` are t and then the rows. `check` gives the result's noise channels."""
        trace = self._trace
        copies = [tensor.detach().clone() for tensor in inputs]
        for position, copy in enumerate(copies):
            depends = Depends.STATE if position else Depends.TIME
            trace.inputs.append(self._enter(copy, depends, is_own=False))
        result = self._run(function, copies)
        trace.noise_channels = check(result)
        trace.results = [
            self._find(part) for part in ([result] if isinstance(result, Tensor) else result)
        ]
        if any(not e.is_stale and _version(e.tensor) != e.version for e in self._entries.values()):
            raise NotFusableError("changes a tensor in place, out of PyTorch's sight")

        varying = [weakref.ref(e.tensor) for e in self._entries.values() if e.value.depends]
        self._entries.clear()
        del result, copies, copy
        if any(reference() is not None for reference in varying):
            gc.collect()
            if any(reference() is not None for reference in varying):
                raise NotFusableError(
                    "keeps a tensor after it returns", "Return values; do not store them."
                )
        return trace

    def _run(self, function: Callable[..., Any], inputs: list[Tensor]) -> Any:
        try:
            with self:
                result = function(*inputs)
        except _Stop:
            result = None
        except Exception as error:
            if self._relay:
                self._refusal = self._refusal or _lost_time(self._relay.made_by)
            raise self._refusal or NotFusableError(
                f"raised {error!r} when it was probed"
            ) from error
        if self._refusal:
            raise self._refusal
        if self._relay:
            raise _lost_time(self._relay.made_by)
        return result

    def __torch_function__(
        self,
        func: Any,
        classes: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, in_place = spelling.name_of(func)
        if name in spelling.METADATA:
            return func(*args, **(kwargs or {}))
        try:
            return self._call(name, in_place, func, tuple(args), kwargs or {})
        except NotFusableError as refusal:
            self._refusal = self._refusal or refusal.with_traceback(None)
            raise _Stop from None

    def _call(
        self, name: str, in_place: bool, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        frame = _user_frame()
        call = Call(name, func, (), {}, Location(frame.f_code.co_filename, frame.f_lineno))
        try:
            call.args = substitute(args, Tensor, self._find)
            call.kwargs = substitute(kwargs, Tensor, self._find)
        except NotFusableError as error:
            raise call.refusal(str(error), error.advice) from None
        relay, self._relay = self._relay, None
        if relay and not relay.deliver(call, frame):
            raise _lost_time(relay.made_by)
        depends = max(
            [Depends.NOTHING, *[value.depends for value in spelling.value_arguments(call)]]
        )
        if name in spelling.ESCAPES:
            return self._escape(call, depends, frame, lambda: func(*args, **kwargs))
        in_place = in_place or bool(kwargs.get("inplace"))
        self._check_allowed(call, depends, in_place)

        if name == "dropout":
            if not _drops(*args, **kwargs):
                return args[0]
            # The kernel draws the mask. Here any values will do, and the generator stays as it is.
            depends, func = Depends.STATE, lambda x, *args, **kwargs: x if in_place else x.clone()
        parent = self._before_write(call, args[0]) if in_place else None
        if name in self._fusable or name in spelling.RESPELLED or name in _KNOWN_PURE:
            result = func(*args, **kwargs)
        else:
            with _PurityCheck(call, [entry.tensor for entry in self._entries.values()], in_place):
                result = func(*args, **kwargs)
        self._note_results(call, depends, args[0] if in_place else result, in_place)
        if parent:
            self._write_through(parent, call.args[0].call, self._find(args[0]))
        return result

    def _check_allowed(self, call: Call, depends: Depends, in_place: bool) -> None:
        name = call.name
        if len(self._trace.values) > MAX_CALLS:
            raise call.refusal(f"comes after {MAX_CALLS:,} other operations")
        if torch.is_grad_enabled() != self._grad_enabled:
            raise call.refusal(
                "runs under no_grad, enable_grad or a custom autograd.Function",
                "Use plain operations, with .detach() to stop a gradient.",
            )
        if name in _ALWAYS_REFUSED or call.kwargs.get("out") is not None:
            raise call.refusal("has a side effect")
        if name in _READS_AUTOGRAD and (depends or in_place):
            raise call.refusal("uses autograd inside the SDE")
        is_foreign = isinstance(call.function, _OPERATORS)
        known = name in self._fusable or name in spelling.RESPELLED
        if is_foreign or (depends == Depends.STATE and not known):
            raise call.refusal("is not among the operations that can be fused")

    def _escape(
        self, call: Call, depends: Depends, frame: types.FrameType, run: Callable[[], Any]
    ) -> Any:
        if depends == Depends.STATE:
            raise call.refusal(
                "hands the state to Python", "Use torch.where in place of a branch on y."
            )
        outcome = run()
        if depends == Depends.TIME:
            if call.name in _GUARDS and isinstance(outcome, int):
                self._trace.guards.append(Guard(call.args[0], outcome, call))
            elif call.name in ("item", "__float__") and isinstance(outcome, float):
                self._relay = Relay(outcome, call.args[0], call, id(frame), frame.f_lasti)
            else:
                raise _lost_time(call)
        return outcome

    def _before_write(self, call: Call, target: Tensor) -> _Entry | None:
        """Marks all that shares the target's memory as stale. Gives x, if the target is x[...]."""
        origin, parent = call.args[0].call, None
        if call.name in ("squeeze", "unsqueeze", "t", "transpose", "detach", "resize"):
            raise call.refusal("changes a tensor's shape or history in place")
        for entry in self._entries.values():
            if _shares_memory(entry.tensor, target):
                if not entry.is_own:
                    raise call.refusal(
                        "writes to t, y or a tensor of the SDE's", "Use the out-of-place form."
                    )
                if origin and origin.name == "getitem" and origin.args[0] is entry.value:
                    parent = None if entry.is_stale else entry
                entry.is_stale = True
                if entry.value.constant is not None:
                    entry.value.constant = entry.value.constant.clone()
        return parent

    def _write_through(self, parent: _Entry, indexing: Call, part: Traced) -> None:
        """x[index] += ... has the effect of x[index] = x[index] + ..."""
        args = (parent.value, indexing.args[1], part)
        call = Call("setitem", Tensor.__setitem__, args, {}, indexing.location)
        depends = max(value.depends for value in call.inputs())
        self._note_results(call, depends, parent.tensor, in_place=True)

    def _note_results(self, call: Call, depends: Depends, result: Any, in_place: bool) -> None:
        several = isinstance(result, list | tuple)
        tensors = [
            (i, part)
            for i, part in enumerate(result if several else [result])
            if isinstance(part, Tensor)
        ]
        if not tensors:
            if depends:
                raise call.refusal("hands t or the state to Python")
            return
        call = spelling.respell(call, result, in_place) if depends or not in_place else call
        if depends == Depends.STATE and call.name not in self._fusable:
            raise call.refusal("is not among the operations that can be fused")
        for output, tensor in tensors:
            known = self._entries.get(id(tensor))
            if known and not in_place:
                # Handed back as it came, like x.to(x.dtype). That must not have depended on t.
                if known.value.depends < depends and call.name != "broadcast_tensors":
                    raise call.refusal("chooses between tensors by t or the state")
                continue
            value = self._enter(tensor, depends, is_own=True)
            # A constant that was written to is taken as it is, never rebuilt from its call.
            value.call = (
                Call("written", call.function, call.args, call.kwargs, call.location)
                if in_place and not depends
                else call
            )
            value.output = output if several else None
            self._trace.values.append(value)

    def _enter(self, tensor: Tensor, depends: Depends, is_own: bool) -> Traced:
        if type(tensor) not in _PLAIN_TYPES or tensor.layout is not torch.strided:
            raise NotFusableError(f"uses a {tensor.layout} {type(tensor).__name__}")
        value = Traced(
            depends, tensor.shape, tensor.dtype, tensor.device, constant=None if depends else tensor
        )
        self._entries[id(tensor)] = _Entry(tensor, value, _version(tensor), is_own)
        return value

    def _find(self, tensor: Tensor) -> Traced:
        entry = self._entries.get(id(tensor))
        if entry is None:
            self._trace.given.append(tensor)
            return self._enter(tensor, Depends.NOTHING, is_own=False)
        if entry.is_stale:
            raise NotFusableError(
                "reads a tensor that was changed through a view", "Use out-of-place operations."
            )
        return entry.value


class _PurityCheck(TorchDispatchMode):
    """Stops a function that we do not know before it draws random numbers or writes to an input."""

    def __init__(self, call: Call, known: list[Tensor], may_write: bool) -> None:
        super().__init__()
        self._call = call
        self._protected = [] if may_write else known

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # True would import the compiler, which takes seconds.
        return False

    def __torch_dispatch__(
        self,
        func: Any,
        classes: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise self._call.refusal(
                "draws random numbers", "Only dropout can be drawn in the kernel."
            )
        writes = func._schema.is_mutable and args and isinstance(args[0], Tensor)
        if writes and any(_shares_memory(args[0], tensor) for tensor in self._protected):
            raise self._call.refusal("has a side effect")
        return func(*args, **(kwargs or {}))


def _drops(
    x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, train: bool = True
) -> bool:
    return training and train and p > 0


def _shares_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _lost_time(call: Call) -> NotFusableError:
    return call.refusal(
        "hands t to Python", "Keep t a tensor: torch.sin(t), torch.full_like(y, t)."
    )


def _user_frame() -> types.FrameType:
    frame = sys._getframe(3)
    while frame.f_back and frame.f_code.co_filename.startswith(_TORCH):
        frame = frame.f_back
    return frame
