"""Products of a tile with a weight, which is a contiguous (inputs, outputs) matrix."""

import triton.language as tl

from .device import DeviceFunction, gather, total


@DeviceFunction
def load_weight(
    weight: tl.tensor,
    first_input: tl.tensor,
    inputs: tl.constexpr,
    outputs: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> tl.tensor:
    """A (height, width) block of the weight, with zeros beyond its edges."""
    rows = first_input + tl.arange(0, height)[:, None]
    columns = tl.arange(0, width)[None, :]
    return tl.load(weight + rows * outputs + columns, (rows < inputs) & (columns < outputs), 0.0)


@DeviceFunction
def _without_padding(x: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """Padding may hold NaN, which a weight of zero would not stop."""
    return x if x.shape[1] == width else tl.where(tl.arange(0, x.shape[1])[None, :] < width, x, 0.0)


@DeviceFunction
def product(
    x: tl.tensor, block: tl.tensor, inputs: tl.constexpr, precision: tl.constexpr
) -> tl.tensor:
    x = _without_padding(x, inputs)
    if inputs == 1:
        result = x * block
    elif block.shape[1] == 1:
        result = total(x * tl.reshape(block, (1, block.shape[0])), 1)[:, None]
    else:
        result = tl.dot(x, block, input_precision=precision, out_dtype=x.dtype)
    return result


@DeviceFunction
def streamed_product(
    x: tl.tensor,
    weight: tl.tensor,
    inputs: tl.constexpr,
    outputs: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    precision: tl.constexpr,
) -> tl.tensor:
    """For a weight that cannot stay on chip: reads it again, `height` inputs at a time."""
    x = _without_padding(x, inputs)
    result = tl.full((x.shape[0], width), 0.0, x.dtype)
    for first in range(0, inputs, height):
        part = gather(x, first + tl.arange(0, height)[None, :])
        block = load_weight(weight, first, inputs, outputs, height, width)
        result = tl.dot(part, block, result, input_precision=precision, out_dtype=x.dtype)
    return result
