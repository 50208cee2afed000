"""What a `Reach` holds at one moment: to compare with another moment, or to go back to."""

import collections
import contextlib
import contextvars
import io
import itertools
import operator
import pickle
import random
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from fastsde.capture.reach import BUFFERS, MODULE_KEYS, PRINTABLE, SCALARS, Holder, Reach

MISSING: Any = object()
# A larger array is compared by its hash, and cannot be put back.
_MAX_BYTES = 1 << 20
# Beyond these, an array is compared by a sample of its elements, and a container by its length.
_MAX_HASHED_BYTES, _MAX_ITEMS = 1 << 26, 100_000


class Change(NamedTuple):
    label: str
    # The position of its holder, and its key there. None for an array, a file or a generator.
    place: tuple[int, Any] | None = None
    before: Any = MISSING
    after: Any = MISSING


class Snapshot:
    def __init__(self, reach: Reach, tensors: Iterable[Tensor] = ()) -> None:
        """The values of `tensors` are kept too."""
        self.reach = reach
        self.entries = [holder[0](holder[1]) for holder in reach.holders]
        self._states = [_state_of(item) for item, _ in reach.opaque]
        self._tensors = [(tensor, tensor.detach().clone()) for tensor in tensors]

    def changes(self, later: "Snapshot") -> list[Change]:
        found = []
        if self._states != later._states:
            pairs = zip(self.reach.opaque, self._states, later._states, strict=True)
            found += [Change(label, None, item) for (item, label), a, b in pairs if a != b]
        if not _are_identical(self.entries, later.entries):
            found += self._changed_entries(later)
        return found

    def _changed_entries(self, later: "Snapshot") -> Iterator[Change]:
        for position, (old, new) in enumerate(zip(self.entries, later.entries, strict=True)):
            if len(old) == len(new) and all(map(operator.is_, old.values(), new.values())):
                continue
            holder = self.reach.holders[position]
            for key in self._keys(holder, old | new):
                before, after = old.get(key, MISSING), new.get(key, MISSING)
                if not _is_same(before, after):
                    yield Change(self.label((position, key)), (position, key), before, after)

    def label(self, place: tuple[int, Any]) -> str:
        holder, key = self.reach.holders[place[0]], place[1]
        if isinstance(holder.target, list | set | collections.deque | types.CellType):
            return holder.label
        return f"{holder.label}.{key}" if holder.label else str(key)

    def _keys(self, holder: Holder, entries: dict[Any, Any]) -> Iterable[Any]:
        reach = self.reach
        if holder.names is None or (holder.names is reach.names and reach.is_reflective):
            return entries
        return [key for key in entries if key in holder.names]

    def can_undo(self, later: "Snapshot") -> bool:
        pairs = zip(self.reach.opaque, self._states, later._states, strict=True)
        return all(_setter(item) for (item, _), old, new in pairs if old != new)

    def restore(self) -> None:
        now = Snapshot(self.reach)
        for (item, _), old, new in zip(self.reach.opaque, self._states, now._states, strict=True):
            if old != new and (set_state := _setter(item)):
                set_state(old)
        for change in self._changed_entries(now):
            assert change.place is not None
            holder = self.reach.holders[change.place[0]]
            if isinstance(holder.target, list | set | collections.deque):
                holder.target.clear()
                refill = holder.target.update if isinstance(holder.target, set) else None
                (refill or holder.target.extend)(self.entries[change.place[0]].values())  # type: ignore[union-attr]
            else:
                write(holder, change.place[1], change.before)
        for tensor, values in self._tensors:
            if not torch.allclose(tensor, values, 0, 0, equal_nan=True):
                tensor.data.copy_(values)

    def fingerprint(self, without: Iterable[tuple[int, Any]]) -> Hashable:
        """Equal if Python can tell no difference but by reading a tensor's values."""
        order, left_out = dict(zip(self.reach.objects, itertools.count())), set(without)
        parts: list[Any] = [*self.reach.codes, *self.reach.constants]
        for position, holder in enumerate(self.reach.holders):
            entries = self.entries[position]
            for key in self._keys(holder, entries):
                item = entries[key]
                if key not in MODULE_KEYS and (position, key) not in left_out:
                    is_plain = type(item) in SCALARS
                    token = item if is_plain else _token(item, order.get(id(item)))
                    parts += (key if type(key) in SCALARS else hash(key), type(item), token)
        for (item, _), state in zip(self.reach.opaque, self._states, strict=True):
            if isinstance(item, np.ndarray):
                parts.append((item.shape, item.dtype, xxhash.xxh3_64_intdigest(item.tobytes())))
            elif isinstance(item, (*BUFFERS, contextvars.ContextVar)):
                parts.append(state)
        return tuple(parts)


def write(holder: Holder, key: Any, value: Any) -> None:
    target = holder.target
    if isinstance(target, dict):
        # An OrderedDict keeps a list of its keys beside the dict's own.
        kind: Any = collections.OrderedDict if isinstance(target, collections.OrderedDict) else dict
        kind.pop(target, key) if value is MISSING else kind.__setitem__(target, key, value)
    elif isinstance(target, list | collections.deque):
        target[key] = value
    elif value is MISSING:
        delattr(target, key)
    else:
        (setattr if isinstance(target, type) else object.__setattr__)(target, key, value)


def _are_identical(old: list[dict[Any, Any]], new: list[dict[Any, Any]]) -> bool:
    values = (itertools.chain.from_iterable(map(dict.values, each)) for each in (old, new))
    return [*map(len, old)] == [*map(len, new)] and all(map(operator.is_, *values))


def _is_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and all(map(_is_same, a, b))
    return (type(a) in SCALARS or isinstance(a, np.generic)) and bool(a == b)


def _token(item: Any, order: int | None) -> Hashable:
    kind = type(item)
    if issubclass(kind, Tensor) and not nn.parameter.is_lazy(item):
        return order, item.shape, item.dtype, item.device, item.requires_grad
    if issubclass(kind, PRINTABLE):
        return repr(item)
    if issubclass(kind, types.FunctionType):
        return order, item.__code__
    is_named = issubclass(kind, type | types.ModuleType | types.BuiltinFunctionType | np.ufunc)
    return order, item.__name__ if is_named else None


def _state_of(item: Any) -> Any:
    if isinstance(item, np.ndarray):
        if item.nbytes > _MAX_HASHED_BYTES:
            return item.flat[:: item.size >> 12 | 1].tobytes()
        if item.nbytes < _MAX_BYTES or item.dtype.hasobject:
            return item.tobytes()
        return xxhash.xxh3_128_digest(np.asarray(item).ravel("K").view(np.uint8).data)
    if isinstance(item, torch.Generator):
        return item.get_state().numpy().tobytes()
    if isinstance(item, np.random.RandomState):
        return pickle.dumps(item.get_state(legacy=False))
    if isinstance(item, np.random.Generator):
        return pickle.dumps(item.bit_generator.state)
    if isinstance(item, contextvars.ContextVar):
        return value if type(value := item.get(None)) in SCALARS else id(value)
    with contextlib.suppress(OSError, ValueError, NotImplementedError):
        if isinstance(item, random.Random | io.IOBase):
            return item.getstate() if isinstance(item, random.Random) else item.tell()
        if isinstance(item, BUFFERS):
            return bytes(item)
        items = dict.values(item) if isinstance(item, dict) else item
        return len(item) if len(item) > _MAX_ITEMS else hash(tuple(map(id, items)))
    return None


def _setter(item: Any) -> Callable[[Any], Any] | None:
    """What puts an earlier state back, if that can be done."""
    if isinstance(item, np.ndarray):
        if item.flags.writeable and item.nbytes < _MAX_BYTES and not item.dtype.hasobject:
            return lambda state: np.copyto(item, np.ndarray(item.shape, item.dtype, state))
    elif isinstance(item, torch.Generator):
        return lambda state: item.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(item, np.random.RandomState):
        return lambda state: item.set_state(pickle.loads(state))
    elif isinstance(item, np.random.Generator):
        return lambda state: setattr(item.bit_generator, "state", pickle.loads(state))
    return item.setstate if isinstance(item, random.Random) else None
