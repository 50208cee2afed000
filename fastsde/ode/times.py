"""The times of an ODE's outputs, which may rise or fall."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastsde import device_tables
from fastsde.torch_internals import is_transformed

_MAX_REMEMBERED = 10_000


class Times(NamedTuple):
    # As given, but in float32 at least, and on `device`.
    tensor: Tensor
    values: np.ndarray
    # 1 or -1
    sign: int
    # That of the solve.
    device: torch.device
    has_gradient: bool

    @staticmethod
    def checked(t: Any, device: torch.device, name: str = "t") -> "Times":
        if not isinstance(t, Tensor) or not t.is_floating_point():
            found = getattr(t, "dtype", type(t).__name__)
            raise TypeError(f"{name} must be a floating-point tensor, not {found}.")
        if t.dim() != 1 or not len(t):
            raise ValueError(f"{name} must be 1-D and not empty, but has shape {tuple(t.shape)}.")
        t = t if t.dtype in (torch.float32, torch.float64) else t.float()
        # A transform may be differentiating by t, and its wrappers refuse .numpy().
        if has_gradient := is_transformed():
            values = np.array(t.tolist(), np.float64 if t.dtype == torch.float64 else np.float32)
        else:
            has_gradient = t.requires_grad and torch.is_grad_enabled()
            values = device_tables.on_host(t).numpy(force=True)
        direction = _remembered_direction if len(values) <= _MAX_REMEMBERED else _direction
        sign = direction(values.tobytes(), values.dtype, name)
        t = t.detach() if t.requires_grad and not has_gradient else t
        return Times(t.to(device), values, sign, device, has_gradient)


def _direction(contents: bytes, dtype: np.dtype, name: str) -> int:
    values = np.frombuffer(contents, dtype)
    if not np.isfinite(values).all():
        raise ValueError(f"{name} must be finite, but holds {values[~np.isfinite(values)][0]}.")
    sign = -1 if values[-1] < values[0] else 1
    if not (moves := sign * np.diff(values) > 0).all():
        i = moves.argmin()
        raise ValueError(
            f"{name} must be strictly increasing or decreasing, "
            f"but {values[i]} at position {i} is followed by {values[i + 1]}."
        )
    return sign


_remembered_direction = functools.lru_cache(maxsize=16)(_direction)
