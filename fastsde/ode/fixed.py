"""Fixed steps, on torchdiffeq's grid and with its interpolation."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastsde.device_tables import keep, recall
from fastsde.ode.stepper import Stepper
from fastsde.ode.times import Times
from fastsde.own_times import grid as own_times
from fastsde.solver import grid, pieces
from fastsde.solver.grid import Grid
from fastsde.torch_internals import is_transformed

NEED_SHARED_TIMES = "need times that all rows share. Use a 1-D t, or solve each row alone."


class Options(NamedTuple):
    step_size: Any = None
    # (func, y0, t) -> the times to step through
    grid_constructor: Callable[..., Tensor] | None = None
    interp: str = "linear"
    perturb: bool = False


def steps_for(t: Times, options: Options, f: Any, y0: Any) -> Grid:
    """On the device of the solve. Its times have a gradient if t has."""
    size, constructor = options.step_size, options.grid_constructor
    if options.interp not in ("linear", "cubic"):
        raise ValueError(f"interp must be 'linear' or 'cubic', not {options.interp!r}.")
    if constructor:
        if size is not None:
            raise ValueError("Give step_size or grid_constructor, not both.")
        own = Times.checked(constructor(f, y0, t.tensor), t.device, "The constructed grid")
        ends, wanted = own.values[[0, -1]], t.values[[0, -1]]
        if (ends != wanted).any():
            raise ValueError(f"The constructed grid runs over {ends}, but t runs over {wanted}.")
        return _placed(own.tensor, own.values, t)
    size = _checked(size)
    if t.has_gradient or isinstance(size, Tensor) or is_transformed():
        return _placed(*_evenly(t, size), t)
    key = (Options, t.values.tobytes(), t.tensor.dtype, size, torch.is_inference_mode_enabled())
    if (steps := recall(key)) is None:
        on_host = t._replace(tensor=torch.from_numpy(t.values.copy()), device=torch.device("cpu"))
        steps = _placed(*_evenly(on_host, size), on_host)._replace(signature=key)
        keep(key, steps, steps[:3])
    return steps.to(t.device)


def own_steps_for(t: Tensor, options: Options, y0: Tensor) -> own_times.OwnTimes:
    """For t of shape (points, batch)."""
    if options.grid_constructor or options.interp != "linear":
        raise ValueError(f"grid_constructor and interp {NEED_SHARED_TIMES}")
    on_host = own_times.on_host(t, y0, "t")
    return own_times.own_times(on_host, _checked(options.step_size), y0, y0.device, "t", True)


def _checked(size: Any) -> Any:
    if size is None:
        return None
    if not 0 < (value := float(size.detach() if isinstance(size, Tensor) else size)) < math.inf:
        raise ValueError(f"step_size must be positive and finite, not {value}.")
    return size if getattr(size, "requires_grad", False) else value


def _evenly(t: Times, size: Any) -> tuple[Tensor, np.ndarray]:
    times = t.tensor
    if size is None:
        return times, t.values
    count = torch.ceil((times[-1] - times[0]).abs() / size + 1).item()
    grid.check_step_count(count - 1)
    positions = torch.arange(max(1, int(count) - 1), dtype=times.dtype, device=times.device)
    times = torch.cat([positions * (t.sign * size) + times[0], times[-1:]])
    return times, np.array(times.tolist(), t.values.dtype)


def _ends(values: np.ndarray, t: Times) -> np.ndarray:
    """For each output, the first of the grid's times that is not before it."""
    # Rounding may take the last but one beyond the last.
    return np.searchsorted(np.maximum.accumulate(t.sign * values), t.sign * t.values[1:])


def _placed(times: Tensor, values: np.ndarray, t: Times) -> Grid:
    ends = _ends(values, t)
    later = (t.values[1:] - values[ends - 1]) / (values[ends] - values[ends - 1])
    starts = np.searchsorted(ends, np.arange(len(values)), side="right")
    weights = np.stack([1 - later, later], 1)
    return Grid(times.cpu(), torch.from_numpy(starts), torch.from_numpy(weights)).to(t.device)


def solve(
    stepper: Stepper, steps: Grid, t: Times, interp: str, before_step: Callable[..., Any] | None
) -> Tensor:
    problem, (y0,) = stepper.problem, stepper.first_states()

    def trajectory(steps: Grid) -> Tensor:
        if not before_step:
            return stepper.through(steps, y0)

        def take(step: int, states: Any) -> Any:
            piece = steps.piece(step, step + 1)
            before_step(piece.times[0], states[0], piece.times.diff()[0].abs())
            return stepper.advance_once(piece, states)

        return pieces.chain([functools.partial(take, i) for i in range(steps.steps)], [y0])[0]

    if interp == "linear" and not (t.has_gradient or steps.times.requires_grad):
        return trajectory(steps)
    host = steps.on_host.times
    values = np.array(host.tolist(), np.float64 if host.dtype == torch.float64 else np.float32)
    ends = _ends(values, t)
    marks = np.unique(np.concatenate([[0], ends - 1, ends]))
    marked = grid.marked(values, marks[1:], steps).on_host._replace(times=host)
    known = trajectory(marked.to(t.device))
    before, after = (np.searchsorted(marks, end).tolist() for end in (ends - 1, ends))
    times = steps.times[marks.tolist()]
    dt = (times[after] - times[before])[:, None, None]
    x = (t.tensor[1:] - times[before])[:, None, None] / dt
    if not problem.save_memory and interp == "linear":
        # As in torchdiffeq.odeint, an output at a step's end moves with that, not with its own t.
        x = torch.where(x == 1, 1, x)
    x, dt = x.to(y0.dtype), dt.to(y0.dtype)
    first, second = known[before], known[after]
    outputs = (1 - x) * first + x * second
    if interp == "cubic":
        slopes = torch.stack([stepper.f(*pair) for pair in zip(times, known, strict=True)])
        stepper.take_back_calls(len(marks) - len(ends))
        change = second - first
        bend = (1 - x) * (dt * slopes[before] - change) - x * (dt * slopes[after] - change)
        outputs = outputs + x * (1 - x) * bend
    return torch.cat([known[:1], outputs])
