"""Looks into the user's objects without running their code, and can put back what f changed."""

import collections
import contextlib
import random
import sys
import types
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastsde.capture.bytecode import Constant, Path
from fastsde.torch_internals import MODULE_STORES

# No such attribute or item; and a value that only running code would give.
MISSING, UNKNOWN = object(), object()

NUMPY_GENERATORS = (np.random.RandomState, np.random.Generator)
_CONTAINERS = (dict, set, list, collections.deque, np.ndarray)
# From Python 3.13, a frame's variables are no dict.
_VARIABLES: Any = type((lambda: sys._getframe().f_locals)())


class Place(NamedTuple):
    """An attribute, if `kind` is ".", else an item."""

    owner: Any
    kind: str
    key: Any

    def read(self) -> Any:
        owner, kind, key = self
        if kind == ".":
            return _attribute(owner, key)
        if isinstance(owner, dict) and isinstance(key, str | int | tuple):
            return dict.get(owner, key, MISSING)
        if type(owner) is _VARIABLES and isinstance(key, str):
            return owner.get(key, MISSING)
        if isinstance(owner, list | tuple) and type(key) is int and abs(key + 0.5) < len(owner):
            return owner[key]
        return UNKNOWN

    def write(self, value: Any) -> None:
        owner, kind, key = self
        if value is MISSING:
            with contextlib.suppress(AttributeError, KeyError):
                delattr(owner, key) if kind == "." else owner.pop(key)
        elif kind == ".":
            setattr(owner, key, value)
        else:
            owner[key] = value


def _attribute(owner: Any, name: str) -> Any:
    if owner is UNKNOWN or owner is MISSING:
        return UNKNOWN
    if isinstance(owner, type):
        return getattr(owner, name, MISSING)
    space = vars(owner) if type(owner).__dictoffset__ else {}
    if name in space:
        return space[name]
    if isinstance(owner, nn.Module):
        for store in MODULE_STORES:
            if name in space.get(store, ()):
                return space[store][name]
    member = getattr(type(owner), name, MISSING)
    is_slot = isinstance(member, types.MemberDescriptorType | types.GetSetDescriptorType)
    if name == "__class__" or (is_slot and not isinstance(owner, Tensor)):
        return getattr(owner, name, MISSING)
    if member is MISSING and isinstance(owner, dict):
        return dict.get(owner, name, MISSING)
    return UNKNOWN if hasattr(type(member), "__set__") else member


def place_of(path: Path, frame: types.FrameType, variables: dict[str, Any]) -> Place:
    place = Place(frame.f_globals if path.scope == "global" else variables, "[", path.root)
    for kind, key in path.steps:
        if kind == "[" and key is not None:
            key = key.value if isinstance(key, Constant) else place_of(key, frame, variables).read()
        place = Place(place.read(), kind, key)
    return place


def state_of(target: Any) -> Any:
    """A copy of what a place, tensor, container or generator holds. None for anything else."""
    if isinstance(target, Place):
        return target.read()
    if isinstance(target, Tensor):
        return target.detach().clone()
    if isinstance(target, torch.Generator | np.random.RandomState):
        return target.get_state()
    if isinstance(target, np.random.Generator):
        return target.bit_generator.state
    if isinstance(target, random.Random):
        return None if isinstance(target, random.SystemRandom) else target.getstate()
    return target.copy() if isinstance(target, _CONTAINERS) else None


def restore(target: Any, state: Any) -> None:
    if isinstance(target, Place):
        target.write(state)
    elif isinstance(target, Tensor):
        target.data.copy_(state)
    elif isinstance(target, torch.Generator | np.random.RandomState):
        target.set_state(state)
    elif isinstance(target, np.random.Generator):
        target.bit_generator.state = state
    elif isinstance(target, np.ndarray):
        if target.flags.writeable:
            target[...] = state
    elif isinstance(target, dict | set | list | collections.deque):
        target.clear()
        target.update(state) if isinstance(target, dict | set) else target.extend(state)
    elif state is not None:
        target.setstate(state)
