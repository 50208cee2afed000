"""What is kept between solves about times: their values on the host, and tables made from them.

So a warm solve neither reads from a GPU nor copies to it. A table on a GPU may have been made on
one stream and be wanted on another, or by a CUDA graph, which holds only its address.
"""

import ctypes
import dataclasses
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, cuda

from fastsde.cache import Cache

T = TypeVar("T")

# Devices whose streams and graphs are handled here. Nothing is kept on any other but the CPU.
_GPUS = ("cuda",)
_LARGEST_BYTES = 16 << 20
# Counted for each entry, so that ever new grids leave at most 256 behind.
_OVERHEAD_BYTES = 1 << 18


@dataclasses.dataclass(eq=False, slots=True)
class _Kept:
    value: Any
    on_gpu: list[Tensor]
    # When it was complete, and the streams that are known to come after that.
    made: Any = None
    streams: set[Any] = dataclasses.field(default_factory=set)


_kept = Cache(64 << 20)
# Nothing tells when a graph is gone, so what one has used stays for good.
_in_graphs: set[_Kept] = set()
# id of a living tensor that is not on the CPU -> its stamp when it was read, the copy, and whether
# a write would show in that stamp. A tensor made in inference mode counts no writes.
_host_copies: dict[int, tuple[Any, Tensor, bool]] = {}


def is_capturing(device: torch.device) -> bool:
    if device.type not in _GPUS:
        return False
    with cuda.device(device):
        return cuda.is_current_stream_capturing()


def moved(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Only a copy to a GPU may return early: its stream orders what reads it. The host does not."""
    return tensor.to(device, dtype, non_blocking=device.type in _GPUS)


def keep(key: Hashable, value: T, tensors: Iterable[Tensor]) -> T:
    """Keeps `value`, which holds `tensors`, if that is safe. Nobody may write to them."""
    tensors = list(tensors)
    size = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
    entry = _Kept(value, [tensor for tensor in tensors if not tensor.is_cpu])
    if size > _LARGEST_BYTES:
        return value
    if devices := {tensor.device for tensor in entry.on_gpu}:
        device = devices.pop()
        # While a graph is captured, nothing is computed yet.
        if devices or device.type not in _GPUS or is_capturing(device):
            return value
        stream = cuda.current_stream(device)
        entry.made, entry.streams = stream.record_event(), {stream}
    _kept.put(key, entry, size + _OVERHEAD_BYTES)
    return value


def recall(key: Hashable) -> Any:
    """What was kept, ready for the current stream; or None."""
    entry: _Kept | None = _kept.get(key)
    if entry is None:
        return None
    if entry.on_gpu:
        device = entry.on_gpu[0].device
        if is_capturing(device):
            # torch.cuda.graph has waited for the device before it began.
            _in_graphs.add(entry)
        elif (stream := cuda.current_stream(device)) not in entry.streams:
            stream.wait_event(entry.made)
            for tensor in entry.on_gpu:
                tensor.record_stream(stream)
            entry.streams.add(stream)
    return entry.value


def kept(key: Hashable, make: Callable[[], list[Tensor]]) -> list[Tensor]:
    """make(), or what that gave for this key before. Nothing is kept for the key None."""
    tables: list[Tensor] | None = recall(key) if key else None
    if tables is None:
        tables = make()
        if key:
            keep(key, tables, tables)
    return tables


def on_host(times: Tensor, may_be_stale: bool = False) -> Tensor:
    """Reads times from a GPU only if they are new, or may have been written to."""
    if times.is_cpu:
        return times
    stamp, copy, is_sure = _host_copies.get(id(times), (None, times, False))
    if stamp != _stamp(times) or not (is_sure or may_be_stale or is_capturing(times.device)):
        note(times, copy := times.cpu(), not times.is_inference())
    return copy


def note(times: Tensor, copy: Tensor, is_sure: bool) -> None:
    """`times`, on a GPU, has the values of `copy`, on the host."""
    if id(times) not in _host_copies:
        weakref.finalize(times, _host_copies.pop, id(times), None)
    _host_copies[id(times)] = (_stamp(times), copy, is_sure)


def contents(tensor: Tensor) -> bytes | None:
    """Its values, if it is on the host or `on_host` knows them. This never reads from a GPU."""
    if not tensor.is_cpu:
        stamp, copy, is_sure = _host_copies.get(id(tensor), (None, tensor, False))
        if not is_sure or stamp != _stamp(tensor):
            return None
        tensor = copy
    if not tensor.is_contiguous() or tensor.is_neg():
        tensor = tensor.resolve_neg().contiguous()
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def _stamp(tensor: Tensor) -> tuple[Any, ...]:
    version = None if tensor.is_inference() else tensor._version
    return version, tensor.data_ptr(), tensor.shape, tensor.dtype
