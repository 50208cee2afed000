"""Products of a tile with a weight, which is a contiguous (inputs, outputs) matrix."""

import triton.language as tl

from .device import DeviceFunction, gather, total


@DeviceFunction
def _rounded(x: tl.tensor, precision: tl.constexpr) -> tl.tensor:
    """Tensor cores ignore the last 13 bits, which would shrink every product by 7e-4."""
    if precision == "tf32":
        bits = x.to(tl.int32, bitcast=True)
        size = bits & 0x7FFFFFFF
        # A carry must not make a number infinite, nor a NaN lose all the bits that mark it.
        bits = tl.where(size < 0x7F7FF000, bits + 0x1000, bits)
        bits = tl.where(size > 0x7F800000, 0x7FC00000, bits)
        x = (bits & -0x2000).to(tl.float32, bitcast=True)
    return x


@DeviceFunction
def load_weight(
    weight: tl.tensor,
    first_input: tl.tensor,
    inputs: tl.constexpr,
    outputs: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    precision: tl.constexpr,
) -> tl.tensor:
    """A (height, width) block of the weight, with zeros beyond its edges."""
    rows = first_input + tl.arange(0, height)[:, None]
    columns = tl.arange(0, width)[None, :]
    block = tl.load(weight + rows * outputs + columns, (rows < inputs) & (columns < outputs), 0.0)
    return _rounded(block, precision)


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
        result = tl.dot(_rounded(x, precision), block, input_precision=precision, out_dtype=x.dtype)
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
    x = _rounded(_without_padding(x, inputs), precision)
    result = tl.full((x.shape[0], width), 0.0, x.dtype)
    for first in range(0, inputs, height):
        part = gather(x, first + tl.arange(0, height)[None, :])
        block = load_weight(weight, first, inputs, outputs, height, width, precision)
        result = tl.dot(part, block, result, input_precision=precision, out_dtype=x.dtype)
    return result


@DeviceFunction
def row_product(
    x: tl.tensor,
    firsts: tl.tensor,
    inside: tl.tensor,
    inputs: tl.constexpr,
    stride: tl.constexpr,
) -> tl.tensor:
    """With a matrix for each row. `firsts` points at the weights of each row's first input."""
    result = tl.full(inside.shape, 0.0, x.dtype)
    for i in range(inputs):
        column = total(tl.where(tl.arange(0, x.shape[1])[None, :] == i, x, 0.0), 1)[:, None]
        result += column * tl.load(firsts + i * stride, inside, 0.0)
    return result
