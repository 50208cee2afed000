"""A built-in model as plain data, from which the solver has its record without calling it."""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from fastsde.models.control import ControlPath
from fastsde.schemes.base import Functions, Rows
from fastsde.solver.compile import Record
from fastsde.solver.equation import Equation

STACKS = ("drift_layers", "diffusion_layers")
# Our model classes, by name.
KINDS: dict[str, Any] = {}

_KIND, _SHAPE = (
    operator.attrgetter("dtype", "device", "requires_grad"),
    operator.attrgetter("shape"),
)


class Design(NamedTuple):
    """All that decides what an unmodified model's f and g do with its weights and path."""

    kind: str
    sde_type: str
    # For each layer, whether it has a bias.
    drift_layers: tuple[bool, ...]
    diffusion_layers: tuple[bool, ...]
    input_channels: int
    control: bool
    activation: str
    frequencies: int
    diffusion: str | None

    def functions(self, inputs: Sequence[Tensor], *_: Any) -> Functions:
        """`inputs` are the weights, then the path's coefficients and times if there is control."""
        model, tensors = object.__new__(KINDS[self.kind]), iter(inputs)
        space = vars(model)
        space.update(self._asdict())
        for stack in STACKS:
            space[stack] = [
                functools.partial(_linear, next(tensors), next(tensors) if has_bias else None)
                for has_bias in space[stack]
            ]
        space["sigma"] = next(tensors) if self.diffusion == "constant" else None
        space["_path"] = ControlPath(*tensors) if self.control else None
        functions: Functions = model._functions()
        return functions

    def equation(self, owner: Any, weights: list[Tensor], path: ControlPath | None) -> Equation:
        inputs = [*weights, *(path if self.control and path else ())]
        structure = (self, *map(_KIND, inputs), *map(_SHAPE, weights), inputs[-1].dim())
        record = Record(structure, inputs, self.functions)
        return Equation(owner, _OnDemand(self, inputs), "diagonal", self.sde_type, record)


class _OnDemand(Mapping[str, Any]):
    """A fused solve calls none of the functions, so they are made only if they are asked for."""

    def __init__(self, design: Design, inputs: list[Tensor]) -> None:
        self._make = functools.partial(design.functions, inputs)

    @functools.cached_property
    def _functions(self) -> Functions:
        return self._make()

    def __getitem__(self, name: str) -> Any:
        return self._functions[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._functions)

    def __len__(self) -> int:
        return len(self._functions)


def _linear(weight: Tensor, bias: Tensor | None, x: Rows) -> Rows:
    return nn.functional.linear(x, weight, bias)
