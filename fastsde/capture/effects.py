"""Ways to notice what a call does besides the PyTorch functions that it is seen to call."""

import contextlib
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fastsde.torch_internals import (
    DispatchMode,
    formals_of,
    function_modes,
    is_wrapper,
    storage_id,
    tree_leaves,
    unwrap_once,
    without_function_modes,
)

OUT_OF_PLACE = "Use the out-of-place form."
DRAW_OUTSIDE = "Draw them before the solve, and index them by t."
POWER_ITERATION = (
    "writes to an argument, as spectral norm does in training",
    "Use eval mode, or the out-of-place form.",
)
CUSTOM_FUNCTION = (
    "runs in a custom autograd.Function or a backward hook",
    "Use plain operations, with .detach() to stop a gradient.",
)


def memory_of(tensor: Tensor) -> int:
    tensor = unwrapped(tensor)
    has_memory = tensor.layout is torch.strided and not nn.parameter.is_lazy(tensor)
    return storage_id(tensor.untyped_storage()) if has_memory else id(tensor)


def unwrapped(tensor: Tensor) -> Tensor:
    while is_wrapper(tensor):
        tensor = unwrap_once(tensor)
    return tensor


class Generators:
    """The state of torch's default generators."""

    def __init__(self) -> None:
        self._generators = [torch.default_generator]
        # A GPU's cannot be read while a graph is being captured.
        if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
            self._generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
        self._states, self._was_set = self._read(), False

    def _read(self) -> list[bytes]:
        return [generator.get_state().numpy().tobytes() for generator in self._generators]

    def have_moved(self) -> bool:
        """Other than by `drawing`."""
        return self._was_set or self._read() != self._states

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        self._was_set = self.have_moved()
        yield
        self._states = self._read()

    def restore(self) -> None:
        for generator, state in zip(self._generators, self._states, strict=True):
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


class PurityCheck(DispatchMode):
    """Notices if a function that we do not know draws random numbers or writes to an argument."""

    def __init__(self, arguments: list[Any]) -> None:
        super().__init__()
        self._protected = {memory_of(x): x for x in arguments if isinstance(x, Tensor)}
        self.problems: list[tuple[str, str]] = []
        self.written: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(
        self, func: Any, classes: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        formals = formals_of(func)
        given = dict(zip((formal.name for formal in formals), args, strict=False)) | (kwargs or {})
        if torch.Tag.nondeterministic_seeded in func.tags and given.get("dropout_p", 1):
            self.problems.append(("draws random numbers", DRAW_OUTSIDE))
        written = [f.name for f in formals if f.alias_info and f.alias_info.is_write]
        problem, advice = "writes to an argument", OUT_OF_PLACE
        # Batch norm's schema does not show that it writes.
        if "batch_norm" in func.__name__ and given.get("training"):
            written, advice = ["running_mean", "running_var"], "Use eval mode, or LayerNorm."
            problem = "is in training mode, so it mixes batch rows and updates its statistics"
        for tensor in tree_leaves([given.get(name) for name in written]):
            if isinstance(tensor, Tensor) and memory_of(tensor) in self._protected:
                self.problems.append((problem, advice))
                self.written.append((tensor, tensor.detach().clone()))
        return func(*args, **(kwargs or {}))


class UnseenWork(DispatchMode):
    """Notices tensors that are computed behind a mode's back, as TorchScript computes them."""

    def __init__(self, mode: Any) -> None:
        super().__init__()
        self._mode, self.is_found = mode, False

    def __torch_dispatch__(
        self, func: Any, classes: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # A mode leaves the stack while it handles a call.
        is_unseen = self._mode in function_modes() and not func.is_view
        self.is_found |= is_unseen and any(isinstance(x, Tensor) for x in tree_leaves(args))
        with without_function_modes():
            return func(*args, **(kwargs or {}))


class Interception:
    """A change to the whole process, in force while any thread is inside."""

    def __init__(self, begin: Callable[[contextlib.ExitStack], Any]) -> None:
        self._begin, self._lock, self._inside = begin, threading.Lock(), 0
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._begin(self._undo)
            self._inside += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._undo.close()


class _Output(threading.local):
    """How often this thread has printed or logged while `LISTENING` was in force."""

    count = 0


OUTPUT = _Output()


class _Stream:
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: str) -> Any:
        OUTPUT.count += 1
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _listen(undo: contextlib.ExitStack) -> None:
    make_record = logging.getLogRecordFactory()

    def counted(*args: Any, **kwargs: Any) -> logging.LogRecord:
        OUTPUT.count += 1
        return make_record(*args, **kwargs)

    logging.setLogRecordFactory(counted)
    undo.callback(logging.setLogRecordFactory, make_record)
    if sys.stdout and sys.stderr:
        undo.enter_context(contextlib.redirect_stdout(_Stream(sys.stdout)))
        undo.enter_context(contextlib.redirect_stderr(_Stream(sys.stderr)))


LISTENING = Interception(_listen)
# Compiled code would make its calls out of sight.
UNCOMPILED = Interception(lambda undo: undo.enter_context(torch.compiler.set_stance("force_eager")))


def drops(
    x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, train: bool = True
) -> bool:
    return training and train and p > 0


def increment(name: str, args: Any, kwargs: dict[str, Any]) -> int | None:
    """The whole number that an in-place call adds to a tensor of one element."""
    is_count = name == "add" and not kwargs and type(args[1]) in (int, float) and args[1] % 1 == 0
    return int(args[1]) if is_count and args[0].numel() == 1 else None
