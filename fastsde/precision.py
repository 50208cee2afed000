"""Solves run in float32 or float64, whatever their inputs and whatever autocast says."""

import contextlib

import torch
from torch import Tensor

_AS_IT_IS = contextlib.nullcontext()


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def allows_tf32(device: torch.device) -> bool:
    # Both of torch's ways to allow it show in this setting.
    return device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"


def is_autocasting(tensor: Tensor) -> bool:
    kind = "cpu" if tensor.is_cpu else "cuda" if tensor.is_cuda else None
    return kind is not None and torch.is_autocast_enabled(kind)


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    if is_autocasting(tensor):
        return torch.autocast(tensor.device.type, enabled=False)
    return _AS_IT_IS
