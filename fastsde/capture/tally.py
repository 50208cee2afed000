"""Takes a counter's place during one call, to show whether the call does more than add to it."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np


class Tally:
    """It is no subclass of int, since C code would read one of those without asking."""

    def __init__(self, value: Any, reads: list[bool]) -> None:
        """`reads` is shared by all the sums that come of one counter."""
        self.value, self.reads = value, reads

    def __add__(self, other: Any) -> Any:
        if type(other) in (int, float):
            return Tally(self.value + other, self.reads)
        return self.read() + other

    def __sub__(self, other: Any) -> Any:
        return self + -other

    __radd__ = __add__

    def read(self) -> Any:
        self.reads.append(True)
        return self.value

    def __getattr__(self, name: str) -> Any:
        return getattr(self.read(), name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = {key: plain(item) for key, item in (kwargs or {}).items()}
        return func(*plain(args), **keywords)


def plain(item: Any) -> Any:
    if type(item) is list or issubclass(type(item), tuple):
        parts = list(map(plain, item))
        is_same = all(map(operator.is_, parts, item))
        return item if is_same else getattr(item, "_make", type(item))(parts)
    return item.read() if type(item) is Tally else item


def _reading(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        return function(*plain(args[::-1] if is_reflected else args), **kwargs)

    return method


_READERS: dict[str, Any] = {
    **{f.__name__: f for f in (bool, int, float, str, repr, format, hash, round, abs)},
    **{f.__name__: f for f in (math.floor, math.ceil, math.trunc, np.array)},
    **{n: getattr(operator, n) for n in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos")},
    "index": operator.index,
    "invert": operator.invert,
    "reduce_ex": lambda x, _: (type(x), (x,)),
}
for _name in "sub mul truediv floordiv mod divmod pow and or xor lshift rshift".split():  # noqa: SIM905
    _binary = getattr(operator, f"__{_name}__", divmod)
    _READERS.setdefault(_name, _binary)
    setattr(Tally, f"__r{_name}__", _reading(_binary, is_reflected=True))
for _name, _function in _READERS.items():
    if _name != "sub":
        setattr(Tally, f"__{_name}__", _reading(_function))
