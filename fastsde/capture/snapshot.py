"""What a `Reach` holds at one moment: to compare with another moment, or to go back to."""

import array
import collections
import contextlib
import io
import itertools
import math
import operator
import pickle
import random
import types
import zlib
from collections.abc import Hashable, Iterable, Iterator, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastsde.capture.reach import MODULE_KEYS, SCALARS, Holder, Reach

MISSING: Any = object()
# A larger array is compared by a sample of its elements, and cannot be put back.
_MAX_ELEMENTS = 1 << 14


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
        changed = (change.before for change in self.changes(later) if change.place is None)
        return not any(
            isinstance(item, io.IOBase | Sized) and getattr(item, "size", math.inf) >= _MAX_ELEMENTS
            for item in changed
        )

    def restore(self) -> None:
        now = Snapshot(self.reach)
        for (item, _), old, new in zip(self.reach.opaque, self._states, now._states, strict=True):
            if old != new:
                _set_state(item, old)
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
        parts: list[Any] = [*self.reach.codes]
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
                parts.append((item.shape, item.dtype, zlib.crc32(item.tobytes())))
            elif isinstance(item, bytearray | array.array):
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
    if issubclass(kind, np.generic | range | slice):
        return repr(item)
    if issubclass(kind, types.FunctionType):
        return order, item.__code__
    is_named = issubclass(kind, type | types.ModuleType | types.BuiltinFunctionType | np.ufunc)
    # What an object of C's holds is out of sight, so only the same one is taken to be the same.
    is_walked = kind.__dictoffset__ or kind.__module__ in ("builtins", "numpy", "collections")
    return order, item.__name__ if is_named else None if is_walked else id(item)


def _state_of(item: Any) -> Any:
    if isinstance(item, np.ndarray):
        stride = item.size // _MAX_ELEMENTS + 1
        return (item if stride == 1 else item.flat[::stride]).tobytes()
    if isinstance(item, torch.Generator):
        return item.get_state().numpy().tobytes()
    if isinstance(item, np.random.RandomState):
        return pickle.dumps(item.get_state(legacy=False))
    if isinstance(item, np.random.Generator | np.random.BitGenerator):
        return pickle.dumps(_bits_of(item).state)
    if isinstance(item, random.Random):
        return None if isinstance(item, random.SystemRandom) else item.getstate()
    if isinstance(item, io.IOBase):
        with contextlib.suppress(OSError, ValueError):
            return item.tell()
        return None
    return bytes(item) if isinstance(item, bytearray | array.array) else len(item)


def _bits_of(generator: Any) -> Any:
    return getattr(generator, "bit_generator", generator)


def _set_state(item: Any, state: Any) -> None:
    if isinstance(item, np.ndarray):
        if item.flags.writeable and len(state) == item.nbytes and not item.dtype.hasobject:
            item[...] = np.frombuffer(state, item.dtype).reshape(item.shape)
    elif isinstance(item, torch.Generator):
        item.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(item, np.random.RandomState):
        item.set_state(pickle.loads(state))
    elif isinstance(item, np.random.Generator | np.random.BitGenerator):
        _bits_of(item).state = pickle.loads(state)
    elif isinstance(item, random.Random):
        item.setstate(state)
    elif isinstance(item, bytearray | array.array):
        item[:] = state if isinstance(item, bytearray) else array.array(item.typecode, state)
