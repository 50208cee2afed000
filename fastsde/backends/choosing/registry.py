"""Which backends there are, and which `auto` tries."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import TypeVar

import torch

from fastsde.backends.interface import Backend
from fastsde.errors import KernelUnavailableError

FUSED = ("cpu", "triton", "cuda")
NAMES = ("auto", *FUSED, "torch")

# Device type -> the backends to try, best first. The GPU order follows the simulator's estimates.
AUTO = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}
_NEEDS = {"cpu": "fastsde._cpu", "triton": "triton", "cuda": "cuda.bindings"}

Warn = Callable[[str], None]
T = TypeVar("T")

_import = functools.cache(importlib.import_module)


def load(name: str, device: torch.device) -> Backend:
    """Each backend's module has `for_device`, which raises KernelUnavailableError or returns it."""
    try:
        module = _import(f"fastsde.backends.{name}")
    except ImportError as error:
        raise KernelUnavailableError(f"the {name} backend is not installed ({error})") from error
    except AttributeError as error:
        raise KernelUnavailableError(
            f"the {name} backend does not work with the version that is installed ({error})"
        ) from error
    backend: Backend = module.for_device(device)
    return backend


def is_installed(name: str) -> bool:
    """A backend that was never installed is passed over in silence; one that fails is not."""
    try:
        return importlib.util.find_spec(_NEEDS[name]) is not None
    except ModuleNotFoundError:
        return False


def first_available(
    backend: str, device: torch.device, attempt: Callable[[str], T], warn: Warn
) -> T | None:
    """attempt(name), for the named backend or the first that `auto` finds able."""
    if backend == "torch":
        return None
    if backend != "auto":
        _require_checked(backend, device)
        return attempt(backend)
    failures = []
    for name in AUTO.get(device.type, ()):
        try:
            _require_checked(name, device)
            result = attempt(name)
        except KernelUnavailableError as error:
            if is_installed(name):
                failures.append(str(error))
            continue
        if failures:
            warn(f"{'; '.join(failures)}. Using the {name} backend.")
        return result
    reason = "; ".join(failures) or f"no fused backend is installed for {device.type} tensors"
    warn(f"not fused: {reason}. Using the torch backend.")
    return None


def _require_checked(name: str, device: torch.device) -> None:
    if name != "cpu":
        # Imported late, since the check runs its solves through this registry.
        _import("fastsde.backends.choosing.first_use").require_checked(name, device)
