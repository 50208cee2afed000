"""A cache of bounded size."""

from collections import OrderedDict
from typing import Any

_NUMBERS = 1 << 19
_MOST_ENTRIES = 512
_DEFAULT_ENTRIES = 45


class Recent:
    """The values that were used last. A copy or a pickle of it starts empty."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._values: OrderedDict[Any, Any] = OrderedDict()

    @classmethod
    def of_increments(cls, numbers_in_each: int, cache_size: int | None) -> "Recent":
        """Room for the user's `cache_size`, and for more while they are small."""
        asked = _DEFAULT_ENTRIES if cache_size is None else cache_size
        return cls(max(asked, min(_MOST_ENTRIES, _NUMBERS // max(1, numbers_in_each))))

    def get(self, key: Any) -> Any:
        value = self._values.get(key)
        if value is not None:
            self._values.move_to_end(key)
        return value

    def put(self, key: Any, value: Any) -> None:
        self._values[key] = value
        if len(self._values) > self._capacity:
            self._values.popitem(last=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Recent, (self._capacity,)
