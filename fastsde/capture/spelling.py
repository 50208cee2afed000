"""PyTorch has many spellings of one operation. This reduces them to one each."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastsde.capture.trace import Call, Depends, Traced, leaves

# Calls that read no values.
METADATA = frozenset(
    """shape size dim ndim ndimension numel nelement len dtype device layout is_cuda is_cpu
    is_sparse is_nested is_meta is_floating_point is_complex element_size get_device result_type
    _set_grad_enabled""".split()  # noqa: SIM905
)
# Calls that hand a tensor's value to Python.
ESCAPES = frozenset(
    """__bool__ __int__ __index__ __float__ __complex__ __array__ __dlpack__ __format__ __repr__
    __contains__ item tolist numpy data_ptr equal allclose is_nonzero""".split()  # noqa: SIM905
)

_ALIASES = {
    **dict.fromkeys(("truediv", "true_divide", "divide"), "div"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    **dict.fromkeys(("mm", "bmm", "mv"), "matmul"),
    **dict.fromkeys(("invert", "bitwise_not"), "logical_not"),
    **dict.fromkeys(("and", "bitwise_and", "iand"), "logical_and"),
    **dict.fromkeys(("or", "bitwise_or", "ior"), "logical_or"),
    "pos": "positive",
    "radd": "add",
    "rmul": "mul",
    "rtruediv": "rdiv",
    "multiply": "mul",
    "subtract": "sub",
    "negative": "neg",
    "absolute": "abs",
    "clip": "clamp",
    "greater": "gt",
    "less": "lt",
    "special_expit": "sigmoid",
    "special_erf": "erf",
    "data": "detach",
}
_RESHAPES = (
    "view",
    "reshape",
    "view_as",
    "reshape_as",
    "flatten",
    "unflatten",
    "squeeze",
    "unsqueeze",
)
_EXPANSIONS = ("expand", "expand_as", "broadcast_to")
_CONVERSIONS = (
    "to",
    "type",
    "type_as",
    "float",
    "double",
    "bool",
    "long",
    "cpu",
    "cuda",
    "clone",
    "contiguous",
)
_FILLS = {
    f"{prefix}{name}{suffix}": value
    for name, value in (("zeros", 0), ("ones", 1), ("empty", 0), ("full", None))
    for prefix, suffix in (("", ""), ("", "_like"), ("new_", ""))
}
_LITERALS = ("tensor", "as_tensor", "new_tensor")
_IN_PLACE_OPERATORS = ("__setitem__", "__iand__", "__ior__", "__ixor__", "__ipow__", "__idiv__")

RESPELLED = frozenset(
    [*_RESHAPES, *_EXPANSIONS, *_CONVERSIONS, *_FILLS, *_LITERALS, "zero", "fill", "copy"]
)


@functools.lru_cache(maxsize=4096)
def name_of(function: Callable[..., Any]) -> tuple[str, bool]:
    """The operation's name, and whether this form of it writes to its first argument."""
    name = getattr(function, "__name__", type(function).__name__)
    if name == "__get__":
        name = getattr(function.__self__, "__name__", "attribute")  # type: ignore[attr-defined]
    if name in ESCAPES:
        return name, False
    in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    if name in ("__rand__", "__ror__"):
        name = f"__{name[3:]}"
    name = name[2:-2] if name.startswith("__") else name.removesuffix("_")
    return _ALIASES.get(name, "pow" if name == "ipow" else name), in_place


def respell(call: Call, result: Any, in_place: bool) -> Call:
    """The same call, out of place, and without the arguments that lend only a shape or a dtype.

    For "reshape", "expand", "convert" and "fill", the result's shape and dtype say the rest.
    """
    name, args, kwargs = call.name, call.args, call.kwargs
    if name not in RESPELLED or not isinstance(result, Tensor):
        return _out_of_place(call) if in_place else call

    def becomes(new_name: str, function: Callable[..., Tensor], *new_args: Any) -> Call:
        return Call(new_name, function, new_args, {}, call.location)

    shape, like = result.shape, {"dtype": result.dtype, "device": result.device}
    if name in _LITERALS:
        data = kwargs["data"] if "data" in kwargs else args[name == "new_tensor"]
        if name == "as_tensor" and isinstance(data, Traced):
            return becomes("convert", lambda x: x.to(**like), data)
        return becomes("tensor", lambda x: _nested(x, like).reshape(shape), data)
    if name in _FILLS or name in ("zero", "fill"):
        value = _FILLS.get(name, 0 if name == "zero" else None)
        if value is None:
            value = kwargs.get("fill_value", kwargs.get("value", args[-1] if args else None))
        if name == "fill" and isinstance(value, Traced):
            # Unlike full and its kin, fill_ passes a gradient to its value.
            return becomes("expand", lambda x: x.to(**like).expand(shape), value)
        return becomes("fill", lambda x: _nested(x, like).reshape(()).expand(shape), value)
    if name == "copy":
        return becomes("expand", lambda x: x.to(**like).expand(shape), args[1])
    source = args[0] if args else kwargs["input"]
    lent = name.endswith("_as") or name in _CONVERSIONS
    if not lent and any(v is not source and v.depends != Depends.NOTHING for v in call.inputs()):
        raise call.refusal("takes a shape that varies")
    if name in _CONVERSIONS:
        return becomes("convert", lambda x: x.to(**like), source)
    if name in _EXPANSIONS:
        return becomes("expand", lambda x: x.expand(shape), source)
    if result.dtype != source.dtype:
        raise call.refusal("reads a tensor's bits as another dtype")
    return becomes("reshape", lambda x: x.reshape(shape), source)


def value_arguments(call: Call) -> list[Traced]:
    """The arguments whose values matter, known before the call is made."""
    if call.name in _FILLS or call.name in ("new_tensor", "zero", "fill", "copy"):
        first = int(call.name != "full")
        return list(
            leaves((call.args[first:], {k: v for k, v in call.kwargs.items() if k != "input"}))
        )
    if call.name in RESPELLED and (call.name.endswith("_as") or call.name in _CONVERSIONS):
        return call.inputs()[:1]
    return call.inputs()


def _nested(data: Any, like: dict[str, Any]) -> Tensor:
    """torch.tensor(data), in a form that vmap can run."""
    if isinstance(data, Tensor):
        return data.detach().to(**like)
    if isinstance(data, list | tuple):
        return torch.stack([_nested(part, like).squeeze() for part in data])
    return torch.tensor(data, **like)


def _out_of_place(call: Call) -> Call:
    function: Any = call.function
    kwargs = {key: value for key, value in call.kwargs.items() if key != "inplace"}
    if call.name == "setitem":
        target, index, value = call.args
        is_mask = isinstance(index, Traced) and (index.dtype, index.shape) == (
            torch.bool,
            target.shape,
        )
        if is_mask and getattr(value, "shape", ()) == ():
            return Call("masked_fill", torch.masked_fill, call.args, {}, call.location)
        function = with_item
    elif "inplace" not in call.kwargs:
        function = getattr(Tensor, call.name, None) or getattr(torch.nn.functional, call.name, None)
        if function is None:
            raise call.refusal("writes in place, and has no other form")
    return Call(call.name, function, call.args, kwargs, call.location)


def with_item(target: Tensor, index: Any, value: Any) -> Tensor:
    # Under vmap, the copy must be batched whenever the value is.
    copy = (
        target + value.new_zeros((), dtype=target.dtype)
        if isinstance(value, Tensor)
        else target.clone()
    )
    copy[index] = value
    return copy
