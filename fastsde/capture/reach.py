"""Finds the places in which some functions could keep state, without running any of their code.

It follows closures, globals, attributes and containers. Of the user's own objects it follows only
the attributes whose names occur in the code that it has met, so a trainer or a data set that
merely hangs on a module is left alone.
"""

import abc
import array
import collections
import contextlib
import contextvars
import ctypes
import functools
import io
import itertools
import logging
import operator
import random
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Set
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastsde.capture import naming
from fastsde.errors import NotFusableError
from fastsde.torch_internals import (
    COMPILED_FUNCTION,
    GLOBAL_HOOKS,
    MODULE_HOOKS,
    MODULE_STORES,
    SCRIPT_TYPES,
)

SCALARS = frozenset(
    [int, float, bool, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size]
)
# Their repr says all about them.
PRINTABLE = (np.generic, range, slice, torch.finfo, torch.iinfo, torch.layout, torch.memory_format)
MAX_OBJECTS = 5_000
# The items of a longer container are most likely data, and are followed after all else.
_FEW_ITEMS = 64

MODULE_KEYS = frozenset(vars(nn.Module())) - {"training"}
_STORES = (*MODULE_STORES, *MODULE_HOOKS, "_compiled_call_impl")
_NUMPY_RANDOM = np.random.rand.__self__  # type: ignore[attr-defined]
_PYTHON_RANDOM = random.random.__self__  # type: ignore[attr-defined]
BUFFERS: tuple[Any, ...] = (bytearray, memoryview, array.array, ctypes.c_int.__mro__[-2])
_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)


class Holder(NamedTuple):
    """Something with entries: a namespace, a container, or a closure's variable."""

    # target -> a copy of its entries
    read: Callable[[Any], dict[Any, Any]]
    target: Any
    # What the user calls it.
    label: str
    # For a namespace: only entries under these names can matter.
    names: Any = None


class Reach:
    def __init__(self, roots: Iterable[Any]) -> None:
        self.names = set(naming.IMPLICIT)
        # What has been followed. Code may put a name together from its strings, or evaluate them.
        self._followed: list[dict[Any, Any]] = []
        # The globals of the functions that may do the latter.
        self._evaluating: list[dict[str, Any]] = []
        self.codes: list[types.CodeType] = []
        self.holders: list[Holder] = []
        # Each with its label: arrays, files and random generators; and iterators.
        self.opaque: list[tuple[Any, str]] = []
        self._iterators: list[str] = []
        self.tensors: list[Tensor] = []
        self.has_compiled = self.has_scripted = self.has_logger = self.has_lazy = False
        # Whether all that the functions can read is in sight; and what of it is compared with ==.
        self.is_whole = True
        self.constants: list[Any] = []
        # By id, in the order in which they were met.
        self.objects: dict[int, Any] = {}
        self._pending = collections.deque((root, "") for root in roots)
        self._postponed: list[tuple[Any, str]] = []
        # Those that are followed by name, with whether reflection can reach the rest.
        self._spaces: list[tuple[Any, bool]] = []
        self._globals: dict[int, set[str]] = {}
        self._classes: set[type] = set()
        for hooks in filter(None, map(vars(nn.modules.module).get, GLOBAL_HOOKS)):
            self._follow(hooks)
        self._walk()
        if "random" in self.names or "rvs" in self.names:
            self._pending += ((_NUMPY_RANDOM, "np.random"), (_PYTHON_RANDOM, "random"))
            self._walk()
        for space in self._evaluating[:]:
            self._name_globals(space, {*re.findall(r"\w+", " ".join(self._strings()))})
            self._walk()
        while self._postponed and len(self.objects) <= MAX_OBJECTS:
            self._follow(*self._postponed.pop())
            self._walk()

    def _walk(self) -> None:
        pending, objects, names, scanned = self._pending, self.objects, self.names, None
        while True:
            while pending:
                item, label = pending.popleft()
                if id(item) not in objects:
                    objects[id(item)] = item
                    _VISITORS[type(item)](self, item, label)
                    if len(objects) > MAX_OBJECTS:
                        self.is_whole = False
                        return pending.clear()
            if scanned == (len(names), len(self._spaces)):
                if not (self.is_reflective and self._follow_computed_names()):
                    return None
                continue
            # More code has been met, which may name more of what was met before.
            start = scanned[1] if scanned and scanned[0] == len(names) else 0
            scanned, is_reflective = (len(names), len(self._spaces)), self.is_reflective
            for space, is_open in self._spaces[start:]:
                keys = space if is_open and is_reflective else sorted(names.intersection(space))
                for key in list(keys):
                    if type(item := space.get(key)) is str:
                        names.add(item)
                    elif type(item) not in SCALARS and id(item) not in objects:
                        pending.append((item, key))

    def _follow_computed_names(self) -> bool:
        """What getattr may find in a class or a module. Gives whether any of that is new."""
        pieces = frozenset(self._strings())
        for space in (space for space, is_open in self._spaces if not is_open):
            found = ((space.get(key), key) for key in naming.made_with(pieces, tuple(space)))
            self._pending += [
                (item, key)
                for item, key in found
                if type(item) not in SCALARS and id(item) not in self.objects
            ]
        return bool(self._pending)

    def _strings(self) -> set[str]:
        """Those that the code holds, or can get at."""
        named = (space[key] for space, _ in self._spaces for key in self.names.intersection(space))
        items = itertools.chain(named, *map(dict.values, self._followed))
        found = {item for item in items if type(item) is str}
        return found.union(*map(naming.strings_in, self.codes))

    def _name_globals(self, space: dict[str, Any], names: Set[str]) -> None:
        self.names |= names
        if id(space) not in self._globals:
            self._globals[id(space)] = set()
            self.holders.append(Holder(dict.copy, space, "", self._globals[id(space)]))
        self._globals[id(space)] |= names
        self._follow({key: space[key] for key in sorted(space.keys() & names)})

    @property
    def is_reflective(self) -> bool:
        return not naming.REFLECTIVE.isdisjoint(self.names)

    @property
    def advanced_iterator(self) -> NotFusableError | None:
        """Where an iterator stands cannot be read, so code that could move one is refused."""
        for label in self._iterators:
            names = self.names.union(*(code.co_freevars for code in self.codes))
            if not names.isdisjoint((label, "next", "send", "islice")):
                reason = f"f or g can advance the iterator {label}"
                return NotFusableError(reason, "Index a tensor by t instead.")
        return None

    def _follow(self, entries: dict[Any, Any], label: str = "") -> None:
        self._followed.append(entries)
        self._pending += [(x, label or key) for key, x in entries.items() if type(x) not in SCALARS]

    def _whole(self, read: Callable[..., Any], target: Any, label: str) -> None:
        self.holders.append(Holder(read, target, label))
        if len(entries := read(target)) > _FEW_ITEMS:
            self._postponed.append((entries, label))
        else:
            self._follow(entries, label)

    def _tensor(self, item: Tensor, label: str) -> None:
        self.tensors.append(item)
        self.has_lazy |= type(item) is nn.UninitializedParameter
        if space := item.__dict__:
            self._namespace(space, space, label)

    def _opaque(self, item: Any, label: str) -> None:
        self.opaque.append((item, label))
        self.is_whole &= not (isinstance(item, np.ndarray) and item.dtype.hasobject)

    def _constant(self, item: Any, label: str) -> None:
        """It holds something out of sight. If it can be a key, that is taken not to change."""
        try:
            self.constants.append((hash(item), item))
        except (TypeError, ValueError):
            self.is_whole = False

    def _iterator(self, item: Any, label: str) -> None:
        self._iterators.append(label)

    def _getter(self, item: Any, label: str) -> None:
        self.constants.append(repr(item))
        self.names.update(re.findall(r"\w+", repr(item)))

    def _code(self, code: types.CodeType, label: str) -> None:
        """A formula that is compiled for eval."""
        self.constants.append(code)
        self._follow(dict(enumerate(naming.names_in(code))))

    def _proxy(self, item: Any, label: str) -> None:
        with contextlib.suppress(ReferenceError):
            referent = getattr(item.__repr__, "__self__", None)
            self._pending.append((referent, label))
            self.is_whole &= referent is not None

    def _scripted(self, item: Any, label: str) -> None:
        self.has_scripted = True

    def _logger(self, item: Any, label: str) -> None:
        self.has_logger = True

    def _container(self, item: Any, label: str) -> None:
        base = next(kind for kind in _READERS if issubclass(type(item), kind))
        if base.__len__(item) > MAX_OBJECTS:
            self.is_whole = False
            self.opaque.append((item, label))
        else:
            self._whole(_READERS[base], item, label)
        if not naming.is_library(type(item).__module__):
            self._object(item, label)

    def _wrapper(self, item: Any, label: str) -> None:
        """A method, a property, a partial, a cached function or a weak reference."""
        if isinstance(item, functools.partial):
            parts = [item.func, item.args, item.keywords]
        elif isinstance(item, weakref.ref):
            parts = [item()]
        else:
            parts = [getattr(item, name, None) for name in _WRAPPED]
            self.constants.append(getattr(item, "__name__", None))
            if (name := getattr(item, "__name__", "")) in ("__next__", "send"):
                self.names.add("next")
            elif item is getattr or name == "__getattribute__":
                self.names.add("getattr")
        self._pending += [(part, label) for part in parts if part is not None]

    def _function(self, function: types.FunctionType, label: str) -> None:
        code, space, cells = function.__code__, function.__globals__, function.__closure__ or ()
        if original := vars(function).get(COMPILED_FUNCTION):
            self.has_compiled = True
            self._pending.append((original, label))
        elif naming.is_solver(function):
            # A module's `forward` names one as a rule, and its code takes long to follow.
            self.names |= naming.CALLED_BY_SOLVERS
        elif naming.is_library(space.get("__name__")):
            # It may be a decorator's wrapper of the user's function.
            inner = (x for cell in cells for x in read_cell(cell).values())
            self._pending += [(x, label) for x in inner if callable(x)]
            self._follow(vars(function).get("registry", {}), label)  # functools.singledispatch
        else:
            self.codes.append(code)
            self._name_globals(space, names := naming.names_in(code))
            self.is_whole &= naming.ANY_GLOBAL.isdisjoint(names)
            if "eval" in names or "exec" in names:
                self._evaluating.append(space)
            if "__getattribute__" in names:
                self.names.add("getattr")
            # Those that it imports for itself.
            self._follow({key: sys.modules[key] for key in sorted(names & sys.modules.keys())})
            for name, cell in zip(code.co_freevars, cells, strict=True):
                if name != "__class__" and self.objects.setdefault(id(cell), code) is code:
                    self._whole(read_cell, cell, name)
            for defaults in (function.__defaults__, function.__kwdefaults__):
                if defaults:
                    self._pending.append((defaults, f"a default of {code.co_name}"))
            if vars(function):
                self._namespace(vars(function), vars(function), code.co_name, dict.copy)

    def _namespace(self, space: Any, target: Any, label: str, read: Any = dict.copy) -> None:
        self.holders.append(Holder(read, target, label, self.names))
        self._spaces.append((space, read is dict.copy))

    def _python_module(self, module: types.ModuleType, label: str) -> None:
        name = vars(module).get("__name__", "")
        self.has_logger |= name == "logging"
        if name in ("random", "numpy.random"):
            self.names.add("random")
        elif not naming.is_library(name):
            self._namespace(vars(module), module, name, read_class)

    def _class(self, kind: type, label: str) -> None:
        """One that the code names, and so may construct."""
        for base in self._bases(kind):
            self._follow({"__init__": vars(base).get("__init__")})

    def _bases(self, kind: type) -> tuple[type, ...]:
        own, is_extension = _ancestry(kind)
        for base in own:
            if base not in self._classes:
                self._classes.add(base)
                self._namespace(vars(base), base, base.__name__, read_class)
                if is_extension:
                    self.names.update(name for name in vars(base) if name[:2] != "__")
        return own

    def _object(self, item: Any, label: str) -> None:
        kind: Any = type(item)
        is_named = self._bases(kind) and not _ancestry(kind)[1]
        if _slots_of(kind):
            self._whole(read_slots, item, kind.__name__)
        base = threading.local if issubclass(kind, threading.local) else object
        if base is object and _has_fields_in_c(kind):
            if kind.__hash__ is not object.__hash__ or callable(item) or hasattr(kind, "__get__"):
                self._constant(item, label)
            else:
                self.is_whole = False
        try:
            space = base.__getattribute__(item, "__dict__")
        except (AttributeError, TypeError):
            return
        if type(space) is not dict:
            return
        if is_named:
            self._namespace(space, space, kind.__name__)
        else:
            self.holders.append(Holder(dict.copy, space, label or kind.__name__))
            self._follow(space)

    def _module(self, module: nn.Module, label: str) -> None:
        kind: Any = type(module)
        space, (own, is_extension), label = vars(module), _ancestry(kind), kind.__name__
        if is_named := own and self._bases(kind) and not is_extension:
            self._namespace(space, space, label)
        else:
            self.holders.append(Holder(dict.copy, space, label))
            keys = space.keys() - MODULE_KEYS
            if not SCALARS.issuperset(map(type, map(space.get, keys))):
                self._follow({key: space[key] for key in sorted(keys)})
        # The user's code may add to an empty store.
        always = filter(space.__contains__, MODULE_STORES if is_named else ())
        for store in dict.fromkeys([*always, *filter(space.get, _STORES)]):
            entries = space[store]
            if is_named and store == "_modules":
                self._namespace(entries, entries, label)
            elif isinstance(entries, dict):
                self.holders.append(Holder(dict.copy, entries, label))
                self._follow(entries)
            else:
                self.has_compiled |= store == "_compiled_call_impl"
                self._pending.append((entries, label))


def read_cell(cell: types.CellType) -> dict[Any, Any]:
    try:
        return {"cell_contents": cell.cell_contents}
    except ValueError:
        return {}


def read_class(owner: Any) -> dict[Any, Any]:
    return vars(owner).copy()


def read_slots(item: Any) -> dict[Any, Any]:
    kind: Any = type(item)
    return {name: getattr(item, name) for name in _slots_of(kind) if hasattr(item, name)}


_READERS: dict[Any, Callable[[Any], dict[Any, Any]]] = {
    dict: dict.copy,
    **{
        kind: lambda items, kind=kind: dict(enumerate(kind.__iter__(items)))
        for kind in (list, tuple, collections.deque, set, frozenset)
    },
}


@functools.lru_cache(maxsize=1024)
def _ancestry(kind: type) -> tuple[tuple[type, ...], bool]:
    """The user's classes among its bases, and whether a library's, which may use any attribute."""
    own = tuple(base for base in kind.__mro__ if not naming.is_library(base.__module__))
    neutral = [b for b in kind.__mro__ if b.__module__ in ("abc", "typing")] + [object, nn.Module]
    return own, any(base not in own and base not in neutral for base in kind.__mro__)


@functools.lru_cache(maxsize=1024)
def _slots_of(kind: type) -> tuple[Any, ...]:
    spaces = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return tuple(name for space in spaces for name, x in space.items() if type(x) is _SLOT)


@functools.lru_cache(maxsize=1024)
def _has_fields_in_c(kind: type) -> bool:
    """Other than a container's, which are read."""
    pointers = len(_slots_of(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    size = object.__basicsize__ + pointers * ctypes.sizeof(ctypes.c_void_p)
    return kind.__basicsize__ > size and not issubclass(kind, tuple(_READERS))


def _ignore(*_: Any) -> None:
    pass


_SLOT = types.MemberDescriptorType
_WRAPPERS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, property)
_WRAPPED = ("__func__", "__self__", "fget", "fset", "__wrapped__")
_HOLD_NO_VALUE = tuple(
    map(type, (threading.Lock(), threading.RLock(), vars(abc.ABC)["_abc_impl"], ...))
)
_KINDS: tuple[tuple[Any, Any], ...] = (
    (Tensor, Reach._tensor),
    (SCRIPT_TYPES, Reach._scripted),
    (nn.Module, Reach._module),
    (types.FunctionType, Reach._function),
    ((*_WRAPPERS, staticmethod, classmethod, functools.partial, weakref.ref), Reach._wrapper),
    ((operator.attrgetter, operator.methodcaller), Reach._getter),
    (types.CodeType, Reach._code),
    (weakref.ProxyTypes, Reach._proxy),
    (types.ModuleType, Reach._python_module),
    (type, Reach._class),
    (type(functools.cache(len)), Reach._wrapper),
    ((*PRINTABLE, *_HOLD_NO_VALUE), _ignore),
    (tuple(SCALARS), Reach._constant),
    ((*BUFFERS, *_GENERATORS, np.ndarray, io.IOBase, contextvars.ContextVar), Reach._opaque),
    ((logging.Logger, logging.LoggerAdapter), Reach._logger),
    (tuple(_READERS), Reach._container),
)


class _Visitors(dict[type, Any]):
    def __missing__(self, kind: type) -> Any:
        if len(self) > 4096:
            self.clear()
        found = next((visitor for base, visitor in _KINDS if issubclass(kind, base)), None)
        if found is None and str(kind.__module__).startswith(("torch._", "sympy")):
            found = Reach._constant
        elif found is None:
            is_builtin = isinstance(getattr(kind, "__next__", None), types.WrapperDescriptorType)
            found = Reach._iterator if is_builtin else Reach._object
        return self.setdefault(kind, found)


_VISITORS = _Visitors()
