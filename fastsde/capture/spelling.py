"""PyTorch has many spellings of one operation. This gives each a name, and says what it is like."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fastsde.program import draws
from fastsde.program.attention import ATTENTIONS
from fastsde.program.functions import ELEMENTWISE
from fastsde.program.moves import MOVES
from fastsde.program.tensor_functions import FUNCTIONS
from fastsde.torch_internals import OPERATOR_TYPES


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Calls that read no values.
METADATA = _words(
    """shape size dim ndim ndimension numel nelement len dtype device layout is_cuda is_cpu
    is_sparse is_nested is_meta is_floating_point is_complex element_size get_device result_type
    is_contiguous array_wrap hash"""
)
# Calls that hand a tensor's value to Python.
ESCAPES = _words(
    """__bool__ __int__ __index__ __float__ __complex__ __array__ __dlpack__ __format__ __repr__
    __contains__ item tolist numpy data_ptr equal allclose is_nonzero"""
)
# Functions that may be random, and whose draws a kernel makes for itself: see `is_draw`.
DRAWS = frozenset([*(name.removesuffix("_") for name in draws.DRAWS), "dropout", *ATTENTIONS])
RESHAPES = _words("view reshape view_as reshape_as flatten ravel unflatten squeeze unsqueeze")
EXPANSIONS = _words("expand expand_as broadcast_to")
CONVERSIONS = _words("to type type_as float double bool long int cpu cuda clone contiguous")
FILLS = {
    f"{prefix}{name}{suffix}": value
    for name, value in (("zeros", 0), ("zero", 0), ("ones", 1), ("empty", 0), ("full", None))
    for prefix, suffix in (("", ""), ("", "_like"), ("new_", ""))
}
LITERALS = _words("tensor as_tensor new_tensor scalar_tensor")
RESPELLED = frozenset([*RESHAPES, *EXPANSIONS, *CONVERSIONS, *FILLS, *LITERALS, "fill", "copy"])

_ALIASES = {
    **dict.fromkeys(("truediv", "true_divide", "divide", "idiv"), "div"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "linalg_matmul"), "matmul"),
    **dict.fromkeys(("invert", "bitwise_not"), "logical_not"),
    **dict.fromkeys(("and", "bitwise_and", "iand", "rand__"), "logical_and"),
    **dict.fromkeys(("or", "bitwise_or", "ior", "ror__"), "logical_or"),
    **dict.fromkeys(("linalg_pinv", "pinverse"), "pinv"),
    **dict.fromkeys(("xor", "bitwise_xor", "ixor"), "logical_xor"),
    **dict.fromkeys(("mod", "imod"), "remainder"),
    **dict.fromkeys(("floordiv", "ifloordiv"), "floor_divide"),
    **{f"arc{name}": f"a{name}" for name in _words("sin cos tan tan2 sinh cosh tanh")},
    "fix": "trunc",
    "_threshold": "threshold",
    "special_gammaln": "lgamma",
    "special_psi": "digamma",
    "pos": "positive",
    "radd": "add",
    "rmul": "mul",
    "rtruediv": "rdiv",
    "ipow": "pow",
    "multiply": "mul",
    "subtract": "sub",
    "negative": "neg",
    "absolute": "abs",
    "clip": "clamp",
    "greater": "gt",
    "less": "lt",
    "special_expit": "sigmoid",
    **{f"special_{name}": name for name in (*ELEMENTWISE, "softmax", "log_softmax", "logsumexp")},
    "linalg_vecdot": "vecdot",
    "data": "detach",
}
_IN_PLACE_OPERATORS = ("__setitem__", "__iand__", "__ior__", "__ixor__", "__ipow__", "__idiv__")
_ARITHMETIC = _words(
    """add sub rsub mul div rdiv rpow lerp lt le gt ge eq ne where masked_fill clamp clamp_min
    clamp_max remainder rmod fmod floor_divide rfloordiv"""
)
_HAVE_ORDERS = ("pinv", "norm", "normalize", "linalg_norm", "linalg_vector_norm")
_PURE = _words(
    """bucketize searchsorted arange linspace eye max min embedding outer diag grad requires_grad
    take take_along_dim one_hot broadcast_tensors _set_grad_enabled"""
)


# Which Python numbers among a call's arguments are data, and no part of the structure. Whole floats
# and 0.5 may choose between formulas, as in norm(p=2.0) and x ** 0.5. Not an Enum, which is slow.
NONE, FRACTIONS, FLOATS, NUMBERS = range(4)


class Operation(NamedTuple):
    # Without the underscores of in-place and operator forms.
    name: str
    # Whether it writes to its first argument.
    in_place: bool
    # Known to draw nothing, and to write to nothing else.
    is_pure: bool
    lifts: int


def is_draw(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether this call draws from torch's generator in a way that a kernel can stand in for."""
    if name == "scaled_dot_product_attention":
        return bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
    if name == "multi_head_attention_forward":
        return bool(args[10] and kwargs["training"])
    # nn.init's functions write to their `tensor`.
    return name in DRAWS and all(kwargs.get(key) is None for key in ("generator", "out", "tensor"))


@functools.cache
def is_pointwise(name: str) -> bool:
    if name in ELEMENTWISE or name in _ARITHMETIC:
        return True
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    tags = getattr(packet, "default", None) or getattr(packet, "Tensor", None)
    found = getattr(tags, "tags", ())
    return torch.Tag.pointwise in found and torch.Tag.nondeterministic_seeded not in found


@functools.lru_cache(maxsize=4096)
def describe(function: Callable[..., Any]) -> Operation:
    name = getattr(function, "__name__", type(function).__name__)
    if name in ("__get__", "__set__"):
        attribute = getattr(function.__self__, "__name__", "attribute")  # type: ignore[attr-defined]
        setter = "requires_grad_" if attribute == "requires_grad" else "set_"
        name = attribute if name == "__get__" else setter
        if name in ("requires_grad", "grad"):
            name = f"reads_{name}"
    if isinstance(function, OPERATOR_TYPES):
        return Operation(f"torch.ops.{function}", False, False, FRACTIONS)
    if name in ESCAPES or name.startswith("reads_"):
        return Operation(name, False, True, FRACTIONS)
    in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    if name.startswith("__"):
        name = name[2:] if name in ("__rand__", "__ror__") else name[2:-2]
    name = _ALIASES.get(name) or _ALIASES.get(name.removesuffix("_"), name.removesuffix("_"))
    is_known = name in RESPELLED or name in MOVES or name in _PURE or is_pointwise(name)
    takes_floats = name in FILLS or name in ("fill", "pad", "setitem")
    lifts = FLOATS if takes_floats else NONE if name in _HAVE_ORDERS else FRACTIONS
    return Operation(
        name,
        in_place,
        is_known or (name in FUNCTIONS and name not in ("batch_norm", *DRAWS)),
        NUMBERS if name in _ARITHMETIC or name in LITERALS else lifts,
    )
