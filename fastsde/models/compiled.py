"""A built-in model's solve, as one call that torch.compile puts in its graph unread.

The compiler's later stages run the call on fake tensors, and so see only PyTorch operations and
our two operators. Imported on first use under torch.compile, since this loads the compiler.
"""

from typing import Any

import torch
from torch import Tensor

from fastsde.models import solving
from fastsde.models.control import ControlPath
from fastsde.models.design import Design
from fastsde.torch_internals import compiling_if_fake


@torch.compiler.allow_in_graph
def solve(
    design: tuple[Any, ...],
    weights: list[Tensor],
    z0: Tensor,
    coeffs: Tensor,
    times: Tensor,
    options: tuple[Any, ...],
) -> Tensor:
    """Only tensors and constants may cross into the graph, so the model comes as those."""
    whole = Design(*design)
    with compiling_if_fake(z0):
        path = ControlPath.checked(coeffs, times, whole.input_channels)
        return solving.solve(whole.equation(None, weights, path), z0, path.times, *options)
