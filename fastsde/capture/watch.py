"""Notices, and undoes, what a probe of f or g does to Python's own state.

It follows the names in the functions' code to the objects that they can reach, so a large module
costs only as much as the part of it that f and g use.
"""

import collections
import functools
import random
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator, Set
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
    torch.dtype,
    torch.device,
)
_ENTRY_POINTS = frozenset(["forward", "__call__", "__getitem__"])
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_REACHES_ANY_CHILD = frozenset(["children", "modules", "named_children", "getattr"])
# Larger containers and arrays are data, not networks or counters.
_MAX_ITEMS = 1024
_MAX_BUFFER = 1 << 16
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_WRAPPERS = (
    (property, "fget"),
    (staticmethod, "__func__"),
    (classmethod, "__func__"),
    (functools.partialmethod, "func"),
    (functools.cached_property, "func"),
)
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
        self._names: set[str] = set()
        self._objects: list[Any] = []
        self._tried: dict[int, set[str]] = collections.defaultdict(set)
        self.buffer_ids: set[int] = set()
        # The first thing found whose doings a probe could not see, or could not undo.
        self.obstacle: NotFusableError | None = None

    def add(self, function: Callable[..., Any]) -> None:
        if has_global_hooks():
            self._obstruct("runs under a global module hook", "Remove the hook.")
        self._visit(function, "f")
        # Any object may be passed to any function, so every name is tried on every object.
        tried = self._tried
        while any(len(tried[id(item)]) < len(self._names) for item in self._objects):
            for item in self._objects:
                if names := self._names - tried[id(item)]:
                    tried[id(item)] |= names
                    self._follow(item, names)
        # Only if the code might draw from them: rewinding these repeats other threads' draws.
        if not self._names.isdisjoint(("random", "rvs")):
            self._visit(random, "")
            self._visit(np.random, "")

    def add_buffers(self) -> None:
        """Watches the values of small buffers too, such as running statistics."""
        for module in [item for item in self._seen.values() if isinstance(item, nn.Module)]:
            for name, buffer in vars(module).get("_buffers", {}).items():
                if buffer is not None and buffer.numel() <= _MAX_BUFFER:
                    self.buffer_ids.add(id(buffer))
                    self._remember(name, buffer.detach().clone, buffer.data.copy_, torch.equal)

    def _obstruct(self, reason: str, advice: str) -> None:
        self.obstacle = self.obstacle or NotFusableError(reason, advice)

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
            self._obstruct(f"calls TorchScript ({label})", "Use the module or function unscripted.")
        elif isinstance(item, types.ModuleType):
            self._module(item)
        elif isinstance(item, types.MethodType | types.BuiltinMethodType):
            self._visit(getattr(item, "__func__", None), label)
            if isinstance(item.__self__, nn.Module) and id(item.__self__) not in self._seen:
                self._seen[id(item.__self__)] = item.__self__
                self._object(item.__self__, label, is_called=False)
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
        elif isinstance(item, Iterator):
            self._obstruct(f"uses the iterator {label}", "Index a tensor by t instead.")
        else:
            self._object(item, label)

    def _module(self, module: types.ModuleType) -> None:
        if module is random:
            self._generator("Python's random generator", random.getstate, random.setstate)
        elif module is np.random:
            self._generator("NumPy's random generator", np.random.get_state, np.random.set_state)
        elif _is_users(module):
            self._objects.append(module)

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

    def _object(self, item: Any, label: str, is_called: bool = True) -> None:
        """The owner of a method is not `is_called`: its forward and its hooks are for others."""
        attributes = _attributes(item)
        self._container(attributes, None)
        if isinstance(item, nn.Module):
            if is_called and has_hooks(item):
                self._obstruct(f"calls {label}, which has a hook", "Remove the hook.")
            for hooks in HOOKS:
                self._visit(attributes.get(hooks) or None, label)
            for store in ("_buffers", "_parameters", "_modules"):
                self._container(attributes.get(store, ()), None)
            if _is_library(type(item).__module__) and type(item) is not nn.Module:
                for name, child in item._modules.items():
                    self._visit(child, f"{label}.{name}")
                return
        self._objects.append(item)
        if is_called:
            self._follow(item, _ENTRY_POINTS)

    def _follow(self, item: Any, names: Set[str]) -> None:
        attributes = _attributes(item)
        children = attributes.get("_modules", {}) if isinstance(item, nn.Module) else {}
        takes_all = isinstance(item, _CONTAINERS) or not names.isdisjoint(_REACHES_ANY_CHILD)
        for name in list(children) if takes_all else children.keys() & names:
            self._visit(children[name], name)
        for name in attributes.keys() & names:
            if isinstance(item, types.ModuleType):
                self._attribute(item, name, name)
            self._visit(attributes[name], name)
        for base in (item if isinstance(item, type) else type(item)).__mro__:
            if not _is_library(base.__module__):
                for name in vars(base).keys() & names:
                    self._class_member(item, base, name)

    def _class_member(self, item: Any, base: type, name: str) -> None:
        member = vars(base)[name]
        function = member
        for kind, attribute in _WRAPPERS:
            if isinstance(member, kind):
                function = getattr(member, attribute)
        if isinstance(function, types.FunctionType):
            self._visit(function, name)
        elif isinstance(member, types.MemberDescriptorType):
            if not isinstance(item, type) and hasattr(item, name):
                self._attribute(item, name, name)
                self._visit(getattr(item, name), name)
        elif not name.startswith("__"):
            self._binding(
                name, lambda: vars(base).get(name), functools.partial(setattr, base, name)
            )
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


def _is_users(module: types.ModuleType) -> bool:
    package = module.__name__.partition(".")[0]
    if package in sys.stdlib_module_names or _is_library(package):
        return False
    return not (vars(module).get("__file__") or "").startswith(_INSTALLED)


def _attributes(item: Any) -> dict[str, Any]:
    return vars(item) if type(item).__dictoffset__ and not isinstance(item, type) else {}


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> frozenset[str]:
    nested = (_names_in(part) for part in code.co_consts if isinstance(part, types.CodeType))
    return frozenset(code.co_names).union(*nested)
