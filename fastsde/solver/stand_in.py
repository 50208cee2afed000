"""A shallow copy of an SDE, on which backward can solve a piece again.

By then the user may have set another context, and f may have moved its own state on. The copy has
the attributes of the time, shares the weights, and takes f's writes in place of the original.
"""

import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastsde.capture.effects import Effect
from fastsde.capture.places import Place
from fastsde.capture.recorder import memory_of
from fastsde.solver.equation import Equation

# Larger containers, and objects further from a module, are data and are shared.
_MAX_ITEMS, _MAX_DEPTH = 256, 2


def can_stand_in(equation: Equation, effects: Sequence[Effect]) -> bool:
    """Whether all that f and g are known to change would be the copy's, or is torch's generator."""
    defaults = (None, torch.default_generator, *torch.cuda.default_generators)
    targets = [e.target for e in effects if not any(e.target is known for known in defaults)]
    if not targets:
        return True
    copier = _Copier(effects)
    copy = equation.rebuilt(copier.copy(equation.owner))
    # A closure would still reach the original.
    is_bound = all(
        a is not b
        for a, b in zip(copy.functions.values(), equation.functions.values(), strict=True)
    )
    owners = (target.owner if isinstance(target, Place) else target for target in targets)
    return is_bound and all(
        memory_of(owner) in copier.cloned
        if isinstance(owner, Tensor)
        else id(owner) in copier.copies
        for owner in owners
    )


def as_it_is_now(equation: Equation, effects: Sequence[Effect]) -> Equation:
    return equation if equation.known else equation.rebuilt(_Copier(effects).copy(equation.owner))


class _Copier:
    def __init__(self, effects: Sequence[Effect]) -> None:
        self._written = {memory_of(e.target) for e in effects if isinstance(e.target, Tensor)}
        self.copies: dict[int, Any] = {}
        self.cloned: set[int] = set()

    def copy(self, item: Any, depth: int = 0) -> Any:
        if id(item) in self.copies:
            return self.copies[id(item)]
        if isinstance(item, Tensor):
            is_count = item.numel() == 1 and not item.is_floating_point()
            if item.requires_grad or not (is_count or memory_of(item) in self._written):
                return item
            self.cloned.add(memory_of(item))
            return self.copies.setdefault(id(item), item.clone())
        if isinstance(item, types.MethodType):
            return types.MethodType(item.__func__, self.copy(item.__self__, depth))
        if type(item) is dict and len(item) <= _MAX_ITEMS and depth <= _MAX_DEPTH:
            copy = self.copies[id(item)] = {}
            copy.update((key, self.copy(part, depth + 1)) for key, part in item.items())
            return copy
        if type(item) in (list, tuple) and len(item) <= _MAX_ITEMS and depth <= _MAX_DEPTH:
            return type(item)(self.copy(part, depth + 1) for part in item)
        depth = 0 if isinstance(item, nn.Module) else depth
        if depth > _MAX_DEPTH or not _is_plain_object(item):
            return item
        kind: Any = type(item)
        copy = self.copies[id(item)] = kind.__new__(kind)
        vars(copy).update((name, self.copy(part, depth + 1)) for name, part in vars(item).items())
        return copy


def _is_plain_object(item: Any) -> bool:
    """One whose whole state is its __dict__."""
    kind = type(item)
    if kind is types.SimpleNamespace:
        return True
    is_special = hasattr(kind, "__del__") or isinstance(item, torch.jit.ScriptModule)
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    return (
        kind.__new__ is object.__new__
        and bool(kind.__dictoffset__)
        and not (is_special or has_slots)
    )
