"""Functions that kernels call, and those that cross columns."""

from typing import Any

import triton.language as tl
from triton.runtime.jit import JITFunction


class DeviceFunction(JITFunction):
    """`triton.jit` for both modes: the compiler inlines the body and the interpreter calls it.

    `triton.jit` itself settles on one mode at import. So do `tl.sum` and `tl.zeros`, which the
    kernels avoid for that reason.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **kwargs)


@DeviceFunction
def total(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    # The interpreter knows this one combiner by sight, and runs any other number by number.
    return tl.reduce(x, axis, tl.standard._sum_combine)


@DeviceFunction
def is_any(flags: tl.tensor) -> tl.tensor:
    return total(total(flags.to(tl.int32), 1), 0) > 0


@DeviceFunction
def gather(x: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """x[:, columns], for `columns` of shape (1, n)."""
    # Flattened, because for some shapes a gather in two dimensions crashes the compiler.
    index = tl.arange(0, x.shape[0])[:, None] * x.shape[1] + columns
    flat = tl.gather(tl.reshape(x, (x.numel,)), tl.reshape(index, (index.numel,)), 0)
    return tl.reshape(flat, index.shape)
