"""Spelling C++."""

import functools
import math
from collections.abc import Iterable
from importlib import resources


@functools.cache
def header(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8").strip()


def prelude(itemsize: int) -> str:
    return (
        f"using T = {'float' if itemsize == 4 else 'double'};\n"
        "using int64 = long long;\n"
        "using uint64 = unsigned long long;"
    )


def constants(**values: int) -> str:
    return "\n".join(
        f"constexpr bool {name} = {flag(value)};"
        if isinstance(value, bool)
        else f"constexpr int {name} = {value};"
        for name, value in values.items()
    )


def flag(value: int) -> str:
    return "true" if value else "false"


def number(value: float) -> str:
    if math.isnan(value):
        return "not_a_number()"
    if math.isinf(value):
        return f"{'-' * (value < 0)}__int_as_float(0x7f800000)"
    return f"T({value!r})"


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}".rstrip() for line in lines]


def function(signature: str, lines: Iterable[str]) -> str:
    return "\n".join([f"INLINE void {signature} {{", *indented(lines), "}"])
