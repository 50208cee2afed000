"""Every private name of torch's that we use, each looked up and tried once, at import.

If one is missing or behaves otherwise, `FAULT` says so, and nothing is recorded or fused. Only the
names that a solve needs even then have stand-ins that work. A few are read in place, and
only tried here: nn.Module's stores and hooks, Tensor._version, and the name `_set_grad_enabled`.
"""

import contextlib
import ctypes
import operator
import pkgutil
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

T = TypeVar("T")

_PLAIN = (Tensor, nn.Parameter)
_faulty: list[str] = []


class _Absent:
    """Can be subclassed, and given to isinstance."""


def _find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        _faulty.append(path.replace(":", "."))
        return _Absent


transforms_active = _find("torch._C:_are_functorch_transforms_active")
outside_transforms = _find("torch._C:_DisableFuncTorch")
is_wrapper = _find("torch._C:_functorch.is_functorch_wrapped_tensor")
is_legacy_batched = _find("torch._C:_functorch.is_legacy_batchedtensor")
unwrap_once = _find("torch._C:_functorch.get_unwrapped")
add_batch_dim = _find("torch._C:_functorch._add_batch_dim")
is_batched = _find("torch._C:_functorch.is_batchedtensor")
batch_axis_of = _find("torch._C:_functorch.maybe_get_bdim")
level_of = _find("torch._C:_functorch.maybe_get_level")
is_forward_grad_enabled = _find("torch._C:_is_fwd_grad_enabled")
below_autograd = _find("torch._C:_AutoDispatchBelowAutograd")
without_function_modes = _find("torch._C:DisableTorchFunction")
count_dispatch_modes = _find("torch._C:_len_torch_dispatch_stack")
is_jit_tracing = _find("torch._C:_is_tracing")
top_saved_tensors_hooks = _find("torch._C:_autograd._top_saved_tensors_default_hooks")
function_modes = _find("torch.overrides:_get_current_function_mode_stack")
assert_in_graph = _find("torch:_assert_async")
tree_leaves = _find("torch.utils._pytree:tree_leaves")
tree_map = _find("torch.utils._pytree:tree_map")
# Public, but torch is taking TorchScript away.
SCRIPT_TYPES = (
    _find("torch.jit:ScriptModule"),
    _find("torch.jit:ScriptFunction"),
    _find("torch._C:ScriptMethod"),
)
OPERATOR_TYPES = (_find("torch._ops:OpOverload"), _find("torch._ops:OpOverloadPacket"))
_TorchDispatchMode = _find("torch.utils._python_dispatch:TorchDispatchMode")
# The library through which torch's OpenMP and MKL are found. Its users do without either.
EXTENSION_FILE = getattr(torch._C, "__file__", None)

# Whose frames `torch_frames` reads.
VMAP_MODULE = "torch._functorch.vmap"

storage_id = operator.attrgetter("_cdata")
base_of = operator.attrgetter("_base")
formals_of = operator.attrgetter("_schema.arguments")

MODULE_STORES = ("_modules", "_parameters", "_buffers")
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = tuple(f"_global{name}" for name in MODULE_HOOKS)

# Where torch.compile's wrapper keeps the function. Not tried, since importing it takes seconds.
COMPILED_FUNCTION = "_torchdynamo_orig_callable"


class DispatchMode(_TorchDispatchMode):  # type: ignore[misc, valid-type]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # True would import the compiler, which takes seconds.
        return False


def _try_transforms() -> bool:
    x, seen = torch.ones(2, 3), []

    def look(y: Tensor) -> Tensor:
        seen.append(transforms_active() and is_wrapper(y) and unwrap_once(y) is x)
        with outside_transforms():
            seen.append(not is_wrapper(torch.ones(1)))
        return y

    torch.func.vmap(look)(x)
    torch.func.vjp(look, x)
    return all(seen) and not (transforms_active() or is_wrapper(x) or is_legacy_batched(x))


def _try_wrappings() -> bool:
    seen: list[Any] = []

    def look(row: Tensor) -> Tensor:
        result = row.neg()
        seen.extend([is_batched(row), batch_axis_of(row), level_of(row), unwrap_once(result)])
        return result

    result = torch.func.vmap(look, 1)(torch.ones(2, 3))
    return seen[:3] == [True, 1, 1] and seen[3].data_ptr() == result.data_ptr()


def _try_custom_functions() -> bool:
    seen = []

    class Identity(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            return x

    class Calls(TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            seen.append(torch.is_grad_enabled() or is_forward_grad_enabled())
            return func(*args, **(kwargs or {}))

    x = torch.ones(1)
    with Calls():
        Identity.apply(x)
    return is_forward_grad_enabled() and False in seen


def _try_forward_mode() -> bool:
    # The level is the whole process's, and torch allows only one.
    with contextlib.nullcontext() if forward_ad._current_level >= 0 else forward_ad.dual_level():
        return forward_ad._current_level >= 0


def _try_modes() -> bool:
    names: list[str] = []
    seen: list[Any] = []

    class Calls(TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            names.append(func.__name__)
            return func(*args, **(kwargs or {}))

    class Operators(DispatchMode):
        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            writes = formals_of(func)[0].alias_info.is_write
            seen.append(writes and isinstance(func, OPERATOR_TYPES) and not func.is_view)
            return func(*args, **(kwargs or {}))

    x = torch.ones(1)
    with Calls() as calls, torch.no_grad(), without_function_modes():
        is_listed = function_modes() == [calls]
        x.neg()
    with Operators():
        depth = count_dispatch_modes()
        x.neg_()
    counts = (depth, count_dispatch_modes(), is_jit_tracing())
    return is_listed and {*names} == {"_set_grad_enabled"} and (*seen, *counts) == (True, 1, 0, 0)


def _try_autograd() -> bool:
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        inside = top_saved_tensors_hooks(False)
    x = torch.ones(1, requires_grad=True)
    with below_autograd():
        y = x.neg()
    return inside is not None and top_saved_tensors_hooks(False) is None and not y.requires_grad


def _try_tensors() -> bool:
    x, other = torch.ones(2), torch.ones(2)
    view, version = x[1:], x._version
    view.neg_()
    first, second, third = (storage_id(each.untyped_storage()) for each in (x, view, other))
    is_view = base_of(view) is x and base_of(x) is None
    return first == second != third and is_view and x._version != version


def _try_trees() -> bool:
    tree = (1, [2, {"a": 3}])
    return tree_leaves(tree) == [1, 2, 3] and tree_map(str, tree) == ("1", ["2", {"a": "3"}])


def _try_modules() -> bool:
    module: Any = nn.Module()
    module.a, module.b = nn.Module(), nn.Parameter(torch.ones(1))
    module.register_buffer("c", torch.ones(1))
    for kind in ("forward", "forward_pre", "full_backward", "full_backward_pre"):
        getattr(module, f"register_{kind}_hook")(print)
    own, shared = vars(module), vars(nn.modules.module)
    return (
        [[*own[store]] for store in MODULE_STORES] == [["a"], ["b"], ["c"]]
        and all(own[name] for name in MODULE_HOOKS)
        and all(name in shared for name in GLOBAL_HOOKS)
    )


_TRANSFORMS, _FORWARD_MODE = "torch.func's state", "the level of forward-mode differentiation"
_TRIALS: dict[str, Callable[[], bool]] = {
    _TRANSFORMS: _try_transforms,
    _FORWARD_MODE: _try_forward_mode,
    "torch.func's wrapping of tensors": _try_wrappings,
    "the modes within an autograd.Function": _try_custom_functions,
    "the stacks of modes": _try_modes,
    "autograd's state": _try_autograd,
    "a tensor's storage, base or version": _try_tensors,
    "pytree": _try_trees,
    "nn.Module's stores or hooks": _try_modules,
}


def _try_all() -> None:
    for subject, trial in _TRIALS.items():
        try:
            is_as_expected = trial()
        except Exception:
            is_as_expected = False
        if not is_as_expected:
            _faulty.append(subject)


# A new thread has none of the importer's modes, transforms, hooks, profiler or default device.
_thread = threading.Thread(target=_try_all)
_thread.start()
_thread.join()

FAULT = (
    f"torch {torch.__version__} has changed internals that fastsde needs ({_faulty[0]})"
    if _faulty
    else ""
)
if _TRANSFORMS in _faulty:
    # What is right under a transform is right without one.
    transforms_active, outside_transforms = lambda: True, contextlib.nullcontext
_forward_mode: Any = (
    types.SimpleNamespace(_current_level=0) if _FORWARD_MODE in _faulty else forward_ad
)


@contextlib.contextmanager
def compiling_if_fake(tensor: Tensor) -> Iterator[None]:
    """In torch 2.11, `is_compiling` is false while the compiler runs a call on fake tensors."""
    if torch.compiler.is_compiling() or type(tensor) in (Tensor, nn.Parameter):
        yield
        return
    torch.compiler._is_compiling_flag = True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = False


def is_transformed() -> bool:
    """Whether forward-mode differentiation or a torch.func transform may be active."""
    return _forward_mode._current_level >= 0 or transforms_active()


def native_symbol(name: str) -> Any:
    """The C function that torch's own calls of `name` reach, or None. It keeps the GIL.

    As the dynamic linker does, this looks first among the process's global libraries, where a
    preloaded OpenMP runtime takes the place of torch's.
    """
    found = (getattr(ctypes.PyDLL(library), name, None) for library in (None, EXTENSION_FILE))
    return next((function for function in found if function is not None), None)


def unseen_by_checkpoints() -> contextlib.AbstractContextManager[Any]:
    """Activation checkpointing wants the same tensors saved in its second pass, which finds all
    compiled. torch.func refuses any such hooks, so they are set only where there are some already.
    """
    if top_saved_tensors_hooks(False) is None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def is_untraced(tensor: Tensor) -> bool:
    """Whether its memory may be handed to a kernel, with no tracer or map that should see that."""
    return type(tensor) in _PLAIN and not (
        count_dispatch_modes()
        or is_jit_tracing()
        or is_legacy_batched(tensor)
        or is_wrapper(tensor)
        or torch.compiler.is_compiling()
    )


def apply_function(function: Any) -> Callable[..., Any]:
    """A Function's `apply` for untraced tensors, without its search for torch.func's wrappers."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return apply


def has_compiler() -> bool:
    """Whether it is imported. If not, nothing has been compiled."""
    return "torch._dynamo" in sys.modules


def never_compiled(function: Callable[..., T]) -> Callable[..., T]:
    """torch.compiler.disable, which would take seconds to import a compiler that nobody uses."""
    disabled: list[Callable[..., T]] = []

    def call(*args: Any, **kwargs: Any) -> T:
        if not disabled:
            if not has_compiler():
                return function(*args, **kwargs)
            disabled.append(torch.compiler.disable(function))
        return disabled[0](*args, **kwargs)

    return call


class _Hook(threading.local):
    """A tensor's hook, which each thread can mute for itself."""

    is_muted = False

    def __init__(self, hook: Callable[[Tensor], Any]) -> None:
        self._hook = hook

    def __call__(self, gradient: Tensor) -> Any:
        return None if self.is_muted else self._hook(gradient)


_wrapping_hooks = threading.Lock()


@contextlib.contextmanager
def without_hooks(tensor: Tensor) -> Iterator[None]:
    """Meanwhile a gradient that this thread takes to it is neither hooked nor retained."""
    hooks = getattr(tensor, "_backward_hooks", None) or {}  # Autograd holds this very dict.
    with _wrapping_hooks:
        hooks.update({key: _Hook(hook) for key, hook in hooks.items() if type(hook) is not _Hook})
    muted = [hook for hook in hooks.values() if not hook.is_muted]
    retained = tensor.grad if tensor.retains_grad else None
    for hook in muted:
        hook.is_muted = True
    try:
        yield
    finally:
        for hook in muted:
            hook.is_muted = False
        if tensor.retains_grad:
            tensor.grad = retained
