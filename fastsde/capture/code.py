"""Whose a piece of running code is, and which of its sites a `Monitor` has to look at."""

import functools
import inspect
import types
from typing import Any

import torch
from torch import Tensor

from fastsde.capture.bytecode import Path, Site, summarise
from fastsde.torch_internals import COMPILED_FRAMES, WRAPPING_PACKAGE, WRAPPINGS

# Packages whose own Python keeps nothing between calls that could change a result.
TRUSTED = frozenset(
    """torch numpy fastsde einops opt_einsum sympy abc contextlib dataclasses enum functools inspect
    re typing warnings weakref _weakrefset""".split()  # noqa: SIM905
)
# Where the object cannot be looked at, these methods are taken for a NumPy generator's.
NUMPY_DRAWS = frozenset(
    """random rand randn randint integers choice binomial poisson uniform normal standard_normal
    exponential geometric permutation shuffle""".split()  # noqa: SIM905
)
_TENSOR_METHODS = frozenset(dir(Tensor)) - {"multinomial", "put"}
# From torch 2.14 it is written in C.
_APPLY = getattr(torch.autograd.Function.apply, "__code__", None)
_MEMOISED: Any = type(functools.cache(len))


class Function:
    """What is known of a code object before it runs."""

    def __init__(self, frame: types.FrameType) -> None:
        code = self.code = frame.f_code
        module = str(frame.f_globals.get("__name__"))
        # What runs beneath an import, a finalizer or a PyTorch operation is not f's doing.
        self.is_aside = module.startswith(("importlib.", "_frozen_importlib")) or code.co_name in (
            "__del__",
            "__torch_function__",
        )
        # What a memoised function stores, it stores once.
        self.is_aside |= module.partition(".")[0] not in TRUSTED and _is_memoised(frame)
        self.is_compiled = module == COMPILED_FRAMES
        self.is_wrapping = module.startswith(WRAPPING_PACKAGE) and code.co_name in WRAPPINGS
        self.is_users = module.partition(".")[0] not in TRUSTED and not self.is_aside
        self.is_custom = code is _APPLY or (
            code.co_name == "forward" and _is_forward_of(torch.autograd.Function, code)
        )
        kinds = (self.is_users, self.is_aside, self.is_wrapping, self.is_custom, self.is_compiled)
        self.matters = any(kinds)
        sites, self.reads, assigned = summarise(code) if self.is_users else ((), frozenset(), ())
        # Those whose targets are known on entry, and those known only on return.
        self.early: list[Site] = []
        self.late: list[Site] = []
        for site in sites:
            keys = [key for _, key in site.path.steps if isinstance(key, Path)]
            is_late = any(p.scope == "local" and p.root in assigned for p in (site.path, *keys))
            is_new = code.co_name == "__init__" and site.path.owner == Path("local", "self")
            if not (_is_plainly_harmless(site.path, frame) if site.action == "call" else is_new):
                (self.late if is_late else self.early).append(site)


def _is_forward_of(kind: Any, code: types.CodeType) -> bool:
    """Of this class, or of any subclass."""
    is_its_own = getattr(inspect.unwrap(kind.forward), "__code__", None) is code
    return is_its_own or any(_is_forward_of(each, code) for each in kind.__subclasses__())


def _is_memoised(frame: types.FrameType) -> bool:
    code = frame.f_code
    owner = frame.f_globals.get(code.co_qualname.partition(".")[0])
    members = vars(owner).values() if isinstance(owner, type) else ()
    return any(
        type(item) is _MEMOISED and getattr(item.__wrapped__, "__code__", None) is code
        for item in [*frame.f_globals.values(), *members]
    )


def _is_plainly_harmless(callee: Path, frame: types.FrameType) -> bool:
    if not callee.scope:
        return callee.steps[-1][1] not in NUMPY_DRAWS
    if callee.scope != "global":
        return bool(callee.steps) and callee.steps[-1][1] in _TENSOR_METHODS
    root = frame.f_globals.get(callee.root)
    if callee.root not in frame.f_globals:
        return True  # A builtin, of which the hook is told.
    return isinstance(root, types.ModuleType) and root.__name__.partition(".")[0] in (
        "torch",
        "math",
    )


# By id, since hashing a code object takes as long as a small operation.
KNOWN: dict[int, Function] = {}


def learn(frame: types.FrameType) -> Function:
    if len(KNOWN) > 4096:
        KNOWN.clear()
    return KNOWN.setdefault(id(frame.f_code), Function(frame))
