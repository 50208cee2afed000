"""`regroup` on tensors. It only adds, so a NaN reaches no column that it is not sent to."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fastsde.program.operations import Sources


def regrouper(sources: Sources, width: int, device: torch.device) -> Callable[[Tensor], Tensor]:
    """For tensors of `width` columns. Slices, transpositions and repeats are views."""
    filled = [column for column, group in enumerate(sources) if group]
    if filled and (margins := (filled[0], len(sources) - 1 - filled[-1])) != (0, 0):
        inner = regrouper(sources[filled[0] : filled[-1] + 1], width, device)
        return lambda x: torch.nn.functional.pad(inner(x), margins)
    fan_in = max(1, *map(len, sources))
    # A group is filled up from a column of zeros after the last.
    index = [i for group in sources for i in (*group, *[width] * (fan_in - len(group)))]
    pads = width in index
    pick = None if pads else _as_view(np.array(index))
    if pick is None:
        columns = torch.tensor(index, device="cpu").to(device, non_blocking=True)

        def pick(x: Tensor) -> Tensor:
            return (torch.nn.functional.pad(x, (0, 1)) if pads else x).index_select(-1, columns)

    if fan_in == 1:
        return pick
    return lambda x: pick(x).unflatten(-1, (len(sources), fan_in)).sum(-1)


def _as_view(index: np.ndarray) -> Callable[[Tensor], Tensor] | None:
    """x[..., index], if that is a run of columns with its axes permuted and repeated."""
    first, count = int(index[0]), int(index.max() - index[0]) + 1
    # (stride, size), from the outermost in.
    axes: list[tuple[int, int]] = []
    while len(index) > 1:
        steps = np.diff(index)
        size = int(np.append(steps != steps[0], True).argmax()) + 1
        if (
            steps[0] < 0
            or len(index) % size
            or (np.diff(index.reshape(-1, size)) != steps[0]).any()
        ):
            return None
        axes.insert(0, (int(steps[0]), size))
        index = index[::size]
    order = sorted(range(len(axes)), key=lambda axis: -axes[axis][0])
    stored = [axes[axis][1] if axes[axis][0] else 1 for axis in order]
    if any(axes[a][0] not in (0, math.prod(stored[i + 1 :])) for i, a in enumerate(order)):
        return None
    if not axes:
        return lambda x: x.narrow(-1, first, 1)
    places, shape = [axis - len(axes) for axis in order], [size for _, size in axes]

    def pick(x: Tensor) -> Tensor:
        kept = [-1] * (x.dim() - 1)
        x = x.narrow(-1, first, count).unflatten(-1, stored).movedim(sorted(places), places)
        return x.expand(*kept, *shape).flatten(len(kept))

    return pick
