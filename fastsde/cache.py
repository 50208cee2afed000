"""The process's one cache of what has been compiled, bounded in bytes."""

import functools
import itertools
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(slots=True)
class _Entry:
    value: Any
    size: int
    last_use: int


class Cache:
    """Drops what was used longest ago. The newest entry always stays, whatever its size."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self._entries: dict[Hashable, _Entry] = {}
        self._clock = itertools.count()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        """Each solve asks several times, so this takes no lock and hashes the key once."""
        if (entry := self._entries.get(key)) is None:
            return None
        entry.last_use = next(self._clock)
        return entry.value

    def put(self, key: Hashable, value: T, size: int) -> T:
        with self._lock:
            replaced = self._entries.get(key)
            self.size += size - (replaced.size if replaced else 0)
            self._entries[key] = _Entry(value, size, next(self._clock))
            if self.size > self.capacity:
                # A quarter at a time, so that it seldom has to sort.
                by_age = sorted(self._entries.items(), key=lambda item: item[1].last_use)
                for old, entry in by_age:
                    if self.size > 0.75 * self.capacity and entry.value is not value:
                        self.size -= self._entries.pop(old).size
        return value

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.size = 0


CACHE = Cache(64 << 20)


def cached(size: Callable[..., int]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Keeps a function's results in the cache. size(result, *arguments) estimates their bytes."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function, updated=())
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
