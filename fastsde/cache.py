"""The process's one cache of what has been compiled, bounded in bytes."""

import collections
import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Cache:
    """Drops what was used longest ago. The newest entry always stays, whatever its size."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self._entries: collections.OrderedDict[Hashable, tuple[Any, int]] = (
            collections.OrderedDict()
        )
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(key)
            return entry[0]

    def put(self, key: Hashable, value: T, size: int) -> T:
        with self._lock:
            self.size += size - self._entries.pop(key, (None, 0))[1]
            self._entries[key] = (value, size)
            while self.size > self.capacity and len(self._entries) > 1:
                self.size -= self._entries.popitem(last=False)[1][1]
        return value

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.size = 0


CACHE = Cache(64 << 20)


def cached(size: Callable[..., int]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Keeps a function's results in the cache. size(result, *arguments) estimates their bytes."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def look_up(*args: P.args, **kwargs: P.kwargs) -> T:
            key = (function, *args, *kwargs.items())
            if (found := CACHE.get(key)) is None:
                result = function(*args, **kwargs)
                found = CACHE.put(key, (result,), size(result, *args, *kwargs.values()))
            return found[0]

        return look_up

    return decorate


class Key:
    """A large tuple that is hashed only once."""

    __slots__ = ("_hash", "parts")

    def __init__(self, parts: tuple[Any, ...]) -> None:
        self.parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Key) and self.parts == other.parts
