"""Which names some code can use, and whose code is worth reading for them."""

import functools
import sys
import types
from typing import Any

import torch
from torch import nn

# Their functions keep nothing between calls, so their code is not followed. Their objects are.
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "scipy", "sympy", "einops", "opt_einsum"}
# Names that Python or PyTorch look up for the caller.
IMPLICIT = frozenset(
    """forward training __call__ __getattr__ __getattribute__ __setattr__ __getitem__ __setitem__
    __iter__ __next__ __len__ __bool__ __contains__ __enter__ __exit__ __get__ __set__ __float__
    __int__ __index__ __neg__ __abs__ __lt__ __le__ __gt__ __ge__ __eq__ __array__ __missing__
    __post_init__""".split()  # noqa: SIM905
).union(
    f"__{form}{name}__"
    for name in ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or")
    for form in ("", "r", "i")
)
# With one of these, code can get at an attribute that it does not name.
REFLECTIVE = frozenset(
    """getattr setattr vars __dict__ attrgetter _modules children named_children modules
    named_modules get_submodule asdict astuple getattr_static getmembers""".split()  # noqa: SIM905
)
_SOLVERS = ("sdeint", "sdeint_adjoint", "odeint", "odeint_adjoint", "cdeint")
_SOLVING_PACKAGES = ("torchsde.", "torchdiffeq.", "torchcde.", "fastsde.")
CALLED_BY_SOLVERS = frozenset(
    ["f", "g", "h", "f_and_g", "g_prod", "f_and_g_prod", "prod", "derivative"]
)
ANY_GLOBAL = frozenset(["globals", "__globals__"])


@functools.lru_cache(maxsize=4096)
def is_library(module: str | None) -> bool:
    """An installed package may be the user's own, unless it has nothing to do with torch."""
    package = str(module).partition(".")[0]
    if package == "fastsde":
        return not str(module).startswith("fastsde.models")
    if package in _LIBRARIES:
        return package != "__main__"
    if "-packages" not in str(getattr(sys.modules.get(package), "__file__", "")):
        return False
    parts = [each for name, each in list(sys.modules.items()) if name.partition(".")[0] == package]
    spaces = (getattr(part, "__dict__", {}) for part in parts)
    return not any(space.get("torch") is torch or space.get("nn") is nn for space in spaces)


def is_solver(function: types.FunctionType) -> bool:
    module = str(function.__globals__.get("__name__"))
    return function.__code__.co_name in _SOLVERS and module.startswith(_SOLVING_PACKAGES)


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> frozenset[str]:
    """A string may be a name too, for getattr. Constructors are followed only from their class."""
    inner = (names_in(item) for item in code.co_consts if isinstance(item, types.CodeType))
    strings = frozenset(filter(str.isidentifier, strings_in(code)))
    return strings.union(code.co_names, *inner) - {"__init__"}


@functools.lru_cache(maxsize=4096)
def strings_in(code: types.CodeType) -> frozenset[str]:
    strings, constants = set(), list(code.co_consts)
    for item in constants:
        if isinstance(item, types.CodeType | tuple):
            constants += item if isinstance(item, tuple) else item.co_consts
        elif isinstance(item, str):
            strings.add(item)
    return frozenset(strings)


@functools.lru_cache(maxsize=256)
def made_with(pieces: frozenset[str], keys: tuple[Any, ...]) -> list[str]:
    """Those that start or end with a piece. All keys would lead through whole frameworks."""
    ends = tuple(piece.lower() for piece in pieces if piece)
    names = (key for key in keys if type(key) is str and not key.startswith("__"))
    return [name for name in names if name.lower().startswith(ends) or name.lower().endswith(ends)]
