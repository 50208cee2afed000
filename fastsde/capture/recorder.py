"""Runs f or g on real tensors, and logs every PyTorch call that it makes.

This runs at every solve, under a profile hook, so the usual path does little more than append.
"""

import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastsde.capture.effects import DRAW_OUTSIDE, DRAWS, Count, Effect, Monitor, Stop
from fastsde.capture.places import restore
from fastsde.capture.spelling import ESCAPES, METADATA, Operation, describe
from fastsde.errors import NotFusableError
from fastsde.torch_internals import (
    WRAPPINGS,
    DispatchMode,
    formals_of,
    function_modes,
    is_wrapper,
    storage_id,
    tree_leaves,
    unwrap_once,
    without_function_modes,
)

MAX_CALLS = 10_000

# Arguments of these types cannot change after the call.
_FIXED = frozenset(
    [
        *(Tensor, nn.Parameter, int, float, bool, str, type(None), type(...), slice),
        *(torch.Size, torch.dtype, torch.device),
    ]
)
_OUT_OF_PLACE = "Use the out-of-place form."


class Entry(NamedTuple):
    # A name, for what torch.func does.
    function: Any
    operation: Operation
    args: tuple[Any, ...]
    kwargs: dict[str, Any] | None
    result: Any
    # The user's line: its code, and the instruction in it.
    code: types.CodeType
    offset: int
    # For a write: each tensor that shares the target's memory, with a copy from beforehand.
    overwritten: tuple[tuple[Tensor, Tensor], ...] | None
    # As the call found it.
    grad_enabled: bool

    @property
    def line(self) -> int | None:
        return next(line for _, stop, line in self.code.co_lines() if stop > self.offset)


class Recorder(TorchFunctionMode):
    """A `probe` is a call that torchsde would not make. Whatever it changes is put back.

    With a `script`, nothing is computed: each call gets the result of the next entry.
    """

    def __init__(self, probe: bool, lists_effects: bool = True) -> None:
        """Unless it `lists_effects`, it looks for no more once it has found one."""
        super().__init__()
        self._lists_effects = lists_effects
        self.monitor = Monitor(probe, self._log_wrapping)
        # Plain tuples, in the order of Entry's fields.
        self.log: list[Any] = []
        self.draws_dropout = self.has_wrappers = False
        self.script: Iterator[Entry] | None = None
        # Memory -> whether this call allocated it, and the tensors seen in it.
        self._memory: dict[int, tuple[bool, dict[int, Tensor]]] = {}
        self._indexed = 0

    def run(self, function: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
        """`inputs` are t, y and perhaps noise. None stands for a probe that had to stop."""
        self._inputs = inputs
        try:
            with self:
                result = self.monitor.call(function, *inputs)
        except Stop:
            result = None
        finally:
            self.monitor.conclude(self._tensor_stores)
            for target, state in reversed(self.monitor.saved):
                restore(target, state)
            # It refers back to this, and the cycle would keep the call's graph alive.
            self.monitor.on_wrapping = None
        return result

    def __torch_function__(
        self, func: Any, classes: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        operation = _OPERATIONS[func]
        if operation is None:
            return func(*args, **kwargs) if kwargs else func(*args)
        kept, keywords, overwritten, grad = args, kwargs, None, torch.is_grad_enabled()
        if not {*map(type, args)} <= _FIXED:
            kept = _frozen(args)
        if kwargs and not {*map(type, kwargs.values())} <= _FIXED:
            keywords = dict(zip(kwargs, _frozen(tuple(kwargs.values())), strict=True))
        writes = operation.in_place or (kwargs and (kwargs.get("inplace") or "out" in kwargs))
        try:
            if self.script is not None:
                result, overwritten = self._recite(func, operation, args)
            elif operation.is_pure and not writes:
                result = func(*args, **kwargs) if kwargs else func(*args)
            else:
                result, overwritten = self._carefully(func, operation, args, kwargs or {})
        except Exception as error:
            if operation.name != "__index__":  # torch.Tensor([t]) tries that first.
                self._refuse(f"{operation.name} at {self.monitor.where()} raised {error!r}")
            raise
        frame = self.monitor.frame
        self.log += (
            (
                func,
                operation,
                kept,
                keywords,
                result,
                frame.f_code,
                frame.f_lasti,
                overwritten,
                grad,
            ),
        )
        return result

    def _refuse(self, reason: str) -> None:
        self.monitor.obstacles.append(NotFusableError(reason))

    def _recite(self, func: Any, operation: Operation, args: Any) -> tuple[Any, Any]:
        if operation.name == "__index__" and args[0].is_floating_point():
            return func(*args)  # It raises, as it did when it was left out of the log.
        for entry in self.script or ():
            if entry.function == func:
                return entry.result, entry.overwritten
            break
        raise Stop

    def _carefully(
        self, func: Any, operation: Operation, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, Any]:
        """For a call that writes, draws, or is not known."""
        name, overwritten = operation.name, None
        if name == "requires_grad" or (self.monitor.effects and not self._lists_effects):
            return func(*args, **kwargs), None
        if name == "dropout" and not _drops(*args, **kwargs):
            return args[0], None
        if (operation.in_place or kwargs.get("inplace")) and args and isinstance(args[0], Tensor):
            overwritten = self.before_write(name, args[0], _increment(name, args, kwargs))
        if name == "dropout":
            self.draws_dropout = True
            if self.monitor.is_probe:
                # The kernel draws the mask, so any values will do, and the generator is left alone.
                return args[0] if overwritten else args[0].clone(), overwritten
        elif not operation.is_pure or _has_out(kwargs):
            protected = tree_leaves((args[overwritten is not None :], kwargs))
            with _PurityCheck(self, name, [x for x in protected if isinstance(x, Tensor)]):
                return func(*args, **kwargs), overwritten
        return func(*args, **kwargs), overwritten

    def before_write(self, name: str, target: Tensor, increment: int | None = None) -> Any:
        self._index_memory()
        is_own, sharers = self._memory.get(memory_of(target), (False, {}))
        if is_own:
            return tuple((tensor, tensor.clone()) for tensor in sharers.values())
        monitor, at = self.monitor, f"{name} at {self.monitor.where()}"
        if any(memory_of(target) == memory_of(given) for given in self._inputs[:2]):
            monitor.effects.append(Effect(f"{at} writes to t or y", _OUT_OF_PLACE))
            return ()
        monitor.note(target, Effect(f"{at} writes to a tensor that outlives f", _OUT_OF_PLACE))
        if increment is not None:
            reason = f"{at} counts calls in a tensor that is read as well"
            monitor.counts.append(Count(monitor.effects.pop().target, increment, set(), reason))
        return ()

    def _index_memory(self) -> None:
        def enter(items: Any, is_own: bool) -> None:
            for tensor in tree_leaves(items):
                if isinstance(tensor, Tensor):
                    self._memory.setdefault(memory_of(tensor), (is_own, {}))[1][id(tensor)] = tensor

        if not self._memory:
            enter(self._inputs[:2], False)
            enter(self._inputs[2:], True)
        for entry in self.log[self._indexed :]:
            enter(entry[2:4], False)
            enter(entry[4], True)
        self._indexed = len(self.log)

    def _log_wrapping(self, frame: types.FrameType, result: Any) -> None:
        code, variables = frame.f_code, frame.f_locals
        source = variables[code.co_varnames[0]]
        if isinstance(result, Tensor) and result is not source:
            self.has_wrappers = True
            name, axis = WRAPPINGS[code.co_name]
            args = (source, variables.get(axis), variables.get("level"))
            user, operation = self.monitor.frame, describe(Tensor.clone)._replace(name=name)
            self.log.append(
                (
                    name,
                    operation,
                    args,
                    None,
                    result,
                    user.f_code,
                    user.f_lasti,
                    None,
                    torch.is_grad_enabled(),
                )
            )

    def _tensor_stores(self) -> set[tuple[types.CodeType, int | None]]:
        entries = map(Entry._make, self.log)
        return {(entry.code, entry.line) for entry in entries if entry.operation.in_place}


class _Operations(dict[Any, Operation | None]):
    """None for a call that is not logged. A dict, since the profile hook hears of any call."""

    def __missing__(self, function: Any) -> Operation | None:
        if len(self) > 4096:
            self.clear()
        operation = describe(function)
        is_metadata = operation.name in METADATA and operation.name not in ESCAPES
        return self.setdefault(function, None if is_metadata else operation)


_OPERATIONS = _Operations()


class UnseenWork(DispatchMode):
    """Notices tensors that are computed behind a Recorder's back, as TorchScript computes them."""

    def __init__(self) -> None:
        super().__init__()
        self.is_found = False

    def __torch_dispatch__(
        self, func: Any, classes: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # A Recorder leaves the stack of modes while it handles a call.
        is_unseen = any(isinstance(mode, Recorder) for mode in function_modes())
        if is_unseen and not func.is_view and any(isinstance(x, Tensor) for x in tree_leaves(args)):
            self.is_found = True
        with without_function_modes():
            return func(*args, **(kwargs or {}))


class _PurityCheck(DispatchMode):
    """Notices if a function that we do not know draws random numbers or writes to an argument."""

    def __init__(self, recorder: Recorder, name: str, arguments: list[Tensor]) -> None:
        super().__init__()
        self._recorder, self._name = recorder, name
        self._protected = {memory_of(tensor): tensor for tensor in arguments}

    def __torch_dispatch__(
        self, func: Any, classes: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        monitor, formals = self._recorder.monitor, formals_of(func)
        given = {
            **dict(zip((formal.name for formal in formals), args, strict=False)),
            **(kwargs or {}),
        }
        if torch.Tag.nondeterministic_seeded in func.tags and given.get("dropout_p", 1):
            reason = f"{self._name} at {monitor.where()} {DRAWS}"
            monitor.note(_generator(given), Effect(reason, DRAW_OUTSIDE))
        written = [f.name for f in formals if f.alias_info and f.alias_info.is_write]
        problem, advice = "writes to an argument", _OUT_OF_PLACE
        # Batch norm's schema does not show that it writes.
        if "batch_norm" in func.__name__ and given.get("training"):
            written, advice = ["running_mean", "running_var"], "Use eval mode, or LayerNorm."
            problem = "is in training mode, so it mixes batch rows and updates its statistics"
        for tensor in tree_leaves([given.get(name) for name in written]):
            if isinstance(tensor, Tensor) and memory_of(tensor) in self._protected:
                reason = f"{self._name} at {monitor.where()} {problem}"
                monitor.note(self._protected[memory_of(tensor)], Effect(reason, advice))
        return func(*args, **(kwargs or {}))


def memory_of(tensor: Tensor) -> int:
    tensor = unwrapped(tensor)
    has_memory = tensor.layout is torch.strided and not nn.parameter.is_lazy(tensor)
    return storage_id(tensor.untyped_storage()) if has_memory else id(tensor)


def unwrapped(tensor: Tensor) -> Tensor:
    while is_wrapper(tensor):
        tensor = unwrap_once(tensor)
    return tensor


def _frozen(item: Any) -> Any:
    """A copy that f cannot change later, with tensors and numbers in place of NumPy's."""
    kind = type(item)
    if kind is tuple or kind is list or isinstance(item, tuple | list):
        kind = kind if kind is list else tuple
        return kind(item if {*map(type, item)} <= _FIXED else map(_frozen, item))
    if kind in _FIXED:
        return item
    if isinstance(item, np.ndarray) and item.dtype.kind in "biuf":
        return torch.from_numpy(item.copy())
    if isinstance(item, range):
        return list(item)
    return item.item() if isinstance(item, np.generic) else item


def _has_out(kwargs: dict[str, Any]) -> bool:
    return kwargs.get("out") is not None


def _increment(name: str, args: Any, kwargs: dict[str, Any]) -> int | None:
    is_count = name == "add" and not kwargs and type(args[1]) in (int, float) and args[1] % 1 == 0
    return int(args[1]) if is_count and args[0].numel() == 1 else None


def _generator(given: dict[str, Any]) -> torch.Generator:
    devices = [x.device if isinstance(x, Tensor) else x for x in given.values()]
    gpu = next((d for d in devices if isinstance(d, torch.device) and d.type == "cuda"), None)
    if given.get("generator") or not gpu:
        return given.get("generator") or torch.default_generator
    return torch.cuda.default_generators[
        torch.cuda.current_device() if gpu.index is None else gpu.index
    ]


def _drops(
    x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, train: bool = True
) -> bool:
    return training and train and p > 0
