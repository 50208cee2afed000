"""A state of any shape, or a tuple of them, as the solver's (rows, columns).

The choice of rows decides only what can be fused: f always gets the state in the caller's shapes.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# A longer vector is unlikely to be one system, so each of its elements is taken as a row.
_LONGEST_ROW = 4096

State = Tensor | tuple[Tensor, ...]


class Packing(NamedTuple):
    shapes: tuple[torch.Size, ...]
    is_tuple: bool
    rows: int

    @staticmethod
    def of(y0: Any, name: str = "y0") -> "Packing":
        parts = y0 if isinstance(y0, tuple) else (y0,)
        if not parts or not all(isinstance(part, Tensor) for part in parts):
            raise TypeError(f"{name} must be a tensor or a tuple of them, not {type(y0).__name__}.")
        shapes = tuple([part.shape for part in parts])
        return Packing(shapes, isinstance(y0, tuple), _rows(shapes))

    def packed(self, parts: Sequence[Tensor]) -> Tensor:
        rows = self.rows
        flat = [x if x.dim() == 2 and len(x) == rows else x.reshape(rows, -1) for x in parts]
        return flat[0] if len(flat) == 1 else torch.cat(flat, 1)

    def unpacked(self, flat: Tensor) -> State:
        """From (..., rows, columns)."""
        leading = flat.shape[:-2]
        if not self.is_tuple:
            shape = self.shapes[0]
            return flat if flat.shape[-2:] == shape else flat.reshape((*leading, *shape))
        parts = flat.split([shape.numel() // self.rows for shape in self.shapes], -1)
        pairs = zip(parts, self.shapes, strict=True)
        return tuple([part.contiguous().view((*leading, *shape)) for part, shape in pairs])

    def tolerance(self, name: str, given: Any, like: Tensor) -> float | Tensor:
        """One number, or one for each element."""
        if isinstance(given, int | float):
            return given
        is_each = self.is_tuple and hasattr(given, "__iter__") and getattr(given, "ndim", True)
        parts = list(given) if is_each else [given] * len(self.shapes)
        if len(parts) != len(self.shapes):
            raise ValueError(f"{name} has {len(parts)} parts, but y0 has {len(self.shapes)}.")
        if any(getattr(part, "requires_grad", False) for part in parts):
            raise ValueError(f"{name} must not require a gradient. Pass {name}.detach().")
        spread = []
        for part, shape in zip(parts, self.shapes, strict=True):
            tensor = torch.as_tensor(part, dtype=like.dtype.to_real(), device=like.device)
            is_flat = tensor.shape == (shape.numel(),)
            spread.append(tensor.reshape(shape) if is_flat else tensor.expand(shape))
        return self.packed(spread)


def _rows(shapes: Sequence[torch.Size]) -> int:
    """The size of the first axis that is longer than 1, if all parts share it and it is not the
    last axis of them all. Else the whole state is one row.
    """
    axes = [[size for size in shape[:-1] if size != 1] + list(shape[-1:]) for shape in shapes]
    firsts = {each[0] if each else 1 for each in axes}
    is_batch = any(len(each) > 1 for each in axes) or sum(map(math.prod, shapes)) > _LONGEST_ROW
    return max(1, firsts.pop()) if is_batch and len(firsts) == 1 else 1


class Drift:
    """The user's function, on rows."""

    def __init__(self, function: Callable[..., Any], packing: Packing) -> None:
        # Capture reads all attributes at every solve, so those that hold no state are hidden.
        self.function, self._packing = function, lambda: packing

    def f(self, t: Tensor, rows: Tensor) -> Tensor:
        packing = self._packing()
        result = self.function(t, packing.unpacked(rows))
        parts = list(result) if packing.is_tuple else [result]
        if len(parts) != len(packing.shapes):
            raise ValueError(f"func returned {len(parts)} parts, but y0 has {len(packing.shapes)}.")
        pairs = zip(parts, packing.shapes, strict=True)
        slope = packing.packed([_slope(*pair, rows, packing.is_tuple) for pair in pairs])
        # A step holds several slopes at once, and the function may fill one buffer with each.
        return slope.clone() if len(parts) == 1 else slope


def _slope(value: Any, shape: torch.Size, like: Tensor, may_reshape: bool) -> Tensor:
    if isinstance(value, int | float):
        return like.new_full(shape, value)
    if not isinstance(value, Tensor):
        raise TypeError(f"func must return a tensor for each of y0's, not {type(value).__name__}.")
    if value.dtype != like.dtype:
        if value.is_complex() and not like.is_complex():
            raise TypeError(f"func returned {value.dtype}, but y0 is {like.dtype}. Convert y0.")
        value = value.to(like.dtype)
    found = value.shape
    if found == shape:
        return value
    if found.numel() == shape.numel() and (
        may_reshape or found[len(found) - len(shape) :] == shape
    ):
        return value.reshape(shape)
    sizes = zip(found[::-1], shape[::-1], strict=False)
    if len(found) > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(f"func returned shape {tuple(found)} for a state of shape {tuple(shape)}.")
    return value.expand(shape)
