"""Notices, and undoes, what a probe of f or g does to Python's own state.

It follows the names in the functions' code to the objects that they can reach, so a large module
costs only as much as the part of it that f and g use.
"""

import collections
import functools
import random
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastsde.errors import NotFusableError

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

_LEAVES = (
    type(None),
    int,
    float,
    complex,
    str,
    bytes,
    types.ModuleType,
    torch.dtype,
    torch.device,
)
_ENTRY_POINTS = frozenset(["forward", "__call__", "__getitem__"])
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_REACHES_ANY_CHILD = frozenset(["children", "modules", "named_children", "getattr"])
# Larger containers and arrays are data, not networks or counters.
_MAX_ITEMS = 1024
_MISSING = object()


def has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, hooks, None) for hooks in HOOKS)


def has_global_hooks() -> bool:
    return any(getattr(nn.modules.module, f"_global{hooks}") for hooks in HOOKS)


class Watch:
    def __init__(self) -> None:
        # Each puts one thing back, and returns its name if it had changed.
        self._restorers: list[Callable[[], str | None]] = []
        self._seen: dict[int, object] = {}
        # The ids of what the watched containers hold.
        self._held: set[int] = set()
        self._names = set(_ENTRY_POINTS)
        self._objects: list[Any] = []
        self._tried: dict[int, set[str]] = collections.defaultdict(set)
        self._generator("Python's random generator", random.getstate, random.setstate)
        self._generator("NumPy's random generator", np.random.get_state, np.random.set_state)

    def add(self, function: Callable[..., Any]) -> None:
        """Raises NotFusableError for hooks and TorchScript, which a probe would not see."""
        if has_global_hooks():
            raise NotFusableError("runs under a global module hook", "Remove the hook.")
        self._visit(function, "itself")
        # Any object may be passed to any function, so every name is tried on every object.
        tried = self._tried
        while any(len(tried[id(item)]) < len(self._names) for item in self._objects):
            for item in self._objects:
                if names := self._names - tried[id(item)]:
                    tried[id(item)] |= names
                    self._follow(item, names)

    def saw(self, tensors: list[Tensor]) -> bool:
        """Whether all of these were there before any probe."""
        return all(id(tensor) in self._held or id(tensor) in self._seen for tensor in tensors)

    def restore(self) -> str | None:
        """Puts everything back, and names the first thing that had changed."""
        changed = [restorer() for restorer in self._restorers]
        return next(filter(None, changed), None)

    def _visit(self, item: Any, label: str) -> None:
        if isinstance(item, _LEAVES) or id(item) in self._seen:
            return
        self._seen[id(item)] = item
        if isinstance(item, Tensor):
            return
        if isinstance(
            item, torch.jit.ScriptModule | torch.jit.ScriptFunction | torch._C.ScriptMethod
        ):
            raise NotFusableError(
                f"calls TorchScript ({label})", "Use the module or function unscripted."
            )
        if isinstance(item, types.MethodType | types.BuiltinMethodType):
            self._visit(getattr(item, "__func__", None), label)
            self._visit(item.__self__, label)
        elif isinstance(item, types.FunctionType):
            self._function(item)
        elif isinstance(item, functools.partial):
            for part in (item.func, *item.args, *item.keywords.values()):
                self._visit(part, label)
        elif isinstance(item, random.Random):
            if not isinstance(item, random.SystemRandom):
                self._generator(label, item.getstate, item.setstate)
        elif isinstance(item, np.random.RandomState):
            self._generator(label, item.get_state, item.set_state)
        elif isinstance(item, np.random.Generator):
            bits = item.bit_generator
            self._generator(label, lambda: bits.state, functools.partial(setattr, bits, "state"))
        elif isinstance(item, np.ndarray):
            if item.size <= _MAX_ITEMS and item.flags.writeable and item.dtype != object:
                self._generator(label, item.copy, functools.partial(np.copyto, item))
        elif isinstance(item, dict | list | set | tuple | collections.deque):
            self._container(item, label)
            if len(item) <= _MAX_ITEMS:
                for part in list(item.values() if isinstance(item, dict) else item):
                    self._visit(part, label)
        elif hasattr(item, "__dict__") or hasattr(item, "__slots__"):
            self._object(item, label)

    def _function(self, function: types.FunctionType) -> None:
        self._visit(getattr(function, "__wrapped__", None), function.__name__)
        if _is_library(function.__globals__.get("__name__")):
            return
        names = _names_in(function.__code__)
        self._names |= names
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            try:
                content = cell.cell_contents
            except ValueError:
                continue
            self._attribute(cell, "cell_contents", name)
            self._visit(content, name)
        for default in function.__defaults__ or ():
            self._visit(default, function.__name__)
        space = function.__globals__
        for name in names.intersection(space):
            self._binding(
                name, functools.partial(space.get, name), functools.partial(space.__setitem__, name)
            )
            self._visit(space[name], name)

    def _object(self, item: Any, label: str) -> None:
        attributes = _attributes(item)
        self._container(attributes, None)
        if isinstance(item, nn.Module):
            if has_hooks(item):
                raise NotFusableError(f"calls {label}, which has a hook", "Remove the hook.")
            for store in ("_buffers", "_parameters", "_modules"):
                self._container(attributes.get(store, ()), None)
            if _is_library(type(item).__module__) and type(item) is not nn.Module:
                for name, child in item._modules.items():
                    self._visit(child, f"{label}.{name}")
                return
        self._objects.append(item)

    def _follow(self, item: Any, names: set[str]) -> None:
        attributes = _attributes(item)
        children = attributes.get("_modules", {}) if isinstance(item, nn.Module) else {}
        takes_all = isinstance(item, _CONTAINERS) or not names.isdisjoint(_REACHES_ANY_CHILD)
        for name in list(children) if takes_all else names.intersection(children):
            self._visit(children[name], name)
        for name in names.intersection(attributes):
            self._visit(attributes[name], name)
        for base in (item if isinstance(item, type) else type(item)).__mro__:
            if not _is_library(base.__module__):
                for name in names.intersection(vars(base)):
                    self._class_member(item, base, name)

    def _class_member(self, item: Any, base: type, name: str) -> None:
        member = vars(base)[name]
        function = getattr(member, "fget", None) or getattr(member, "__func__", member)
        if isinstance(function, types.FunctionType):
            self._visit(function, name)
        elif isinstance(member, types.MemberDescriptorType):
            if not isinstance(item, type) and hasattr(item, name):
                self._attribute(item, name, name)
                self._visit(getattr(item, name), name)
        elif not name.startswith("__"):
            self._attribute(base, name, name)
            self._visit(member, name)

    def _attribute(self, owner: Any, name: str, label: str) -> None:
        self._binding(
            label, lambda: getattr(owner, name, _MISSING), functools.partial(setattr, owner, name)
        )

    def _binding(self, label: str, read: Callable[[], Any], write: Callable[[Any], Any]) -> None:
        self._remember(label, read, write, lambda a, b: a is b)

    def _generator(self, label: str, read: Callable[[], Any], write: Callable[[Any], Any]) -> None:
        self._remember(label, read, write, _equal_states)

    def _remember(
        self,
        label: str,
        read: Callable[[], Any],
        write: Callable[[Any], Any],
        same: Callable[[Any, Any], bool],
    ) -> None:
        before = read()

        def restore() -> str | None:
            if same(before, read()):
                return None
            write(before)
            return label

        self._restorers.append(restore)

    def _container(self, container: Any, label: str | None) -> None:
        """With no label, it holds an object's attributes, and a change is named by its key."""
        if isinstance(container, tuple):
            return
        is_dict = isinstance(container, dict)
        before: Any = dict(container) if is_dict else list(container)

        identities = list(map(id, container.values() if is_dict else container))
        self._held.update(identities)

        def restore() -> str | None:
            if list(map(id, container.values() if is_dict else container)) == identities:
                return None
            name = label or next(
                (
                    key
                    for key in (*container, *before)
                    if container.get(key, _MISSING) is not before.get(key, _MISSING)
                ),
                "an attribute",
            )
            if is_dict:
                for key in container.keys() - before:
                    del container[key]
                for key in before:
                    container[key] = before[key]
            else:
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(before)
            return name

        self._restorers.append(restore)


def _equal_states(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray):
        return a.tobytes() == b.tobytes()
    if isinstance(a, dict):
        return _equal_states(tuple(a.values()), tuple(b.values()))
    if isinstance(a, tuple) and len(a) < 16:
        return all(map(_equal_states, a, b))
    return bool(a == b)


def _is_library(module: str | None) -> bool:
    """Code that is known to keep no state of its own between calls."""
    return (module or "").partition(".")[0] in ("torch", "numpy", "builtins", "abc", "typing")


def _attributes(item: Any) -> dict[str, Any]:
    return {} if isinstance(item, type) else getattr(item, "__dict__", {})


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> frozenset[str]:
    nested = (_names_in(part) for part in code.co_consts if isinstance(part, types.CodeType))
    return frozenset(code.co_names).union(*nested)
