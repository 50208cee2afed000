"""A built-in model's solve, as one call that torch.compile puts in its graph unread.

The compiler's later stages run the call on fake tensors, and so see only PyTorch operations and
our two operators. Imported on first use under torch.compile, since this loads the compiler.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from fastsde import models
from fastsde.models.control import ControlPath
from fastsde.solver.equation import Equation

Layers = list[list[Tensor]]


@torch.compiler.allow_in_graph
def solve(
    kind: str,
    attributes: dict[str, Any],
    stacks: dict[str, Layers],
    z0: Tensor,
    coeffs: Tensor,
    times: Tensor,
    options: dict[str, Any],
) -> Tensor:
    """Only tensors and constants may cross into the graph, so the model is rebuilt from those."""
    model = object.__new__(getattr(models, kind))
    path = ControlPath.checked(coeffs, times, attributes["input_channels"])
    vars(model).update(attributes, _path=path)
    for name, layers in stacks.items():
        vars(model)[name] = [functools.partial(_linear, weight, bias) for weight, bias in layers]
    equation = Equation(
        model, model._functions(), model.noise_type, model.sde_type, takes_symbols=True
    )
    z: Tensor = model._solve(equation, z0, path.times, **options)
    return z


def _linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return torch.nn.functional.linear(x, weight, bias)
