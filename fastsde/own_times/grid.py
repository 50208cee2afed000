"""Each row's own steps, as a grid whose times have an axis of rows.

Step s of the grid is step s of every row. A row with fewer steps repeats its last time.
"""

import bisect
import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastsde import device_tables
from fastsde.device_tables import moved
from fastsde.precision import working_dtype
from fastsde.solver import grid
from fastsde.solver.grid import Grid
from fastsde.solver.pieces import root_length

# Of steps times rows: each has its time in memory.
MAX_ROW_STEPS = 1 << 28
# Outputs are picked from the states after all steps. Beyond so many numbers, those come in pieces
# of a quarter as many. Smaller ones would each leave a hole in malloc's heap, and fill the memory.
_MAX_HELD = 1 << 25
# From so many rows on, a loop over steps is quicker than NumPy's running sum.
_MANY_ROWS = 256


class Picks(NamedTuple):
    """The outputs that fall within some steps, each a weighted sum of two of their states."""

    start: int
    stop: int
    # (2 * outputs,): rows of the flattened trajectory. First those before, then those after.
    places: Tensor
    # (2, outputs, 1)
    weights: Tensor


class OwnTimes(NamedTuple):
    # Its times are (steps + 1, batch), and it has an output after each step.
    grid: Grid
    # (batch,), beside the grid's times.
    starts: Tensor
    points: int
    # Empty if the grid's outputs are the solve's.
    picks: tuple[Picks, ...] = ()
    # If there are several: where each output is among all of theirs.
    order: Tensor | None = None

    @property
    def is_cut(self) -> bool:
        return len(self.picks) > 1


def of_arguments(given: Any, y0: Tensor) -> OwnTimes | None:
    """From the arguments of `sdeint`. None if the rows share their times."""
    ts = given.ts
    if not isinstance(ts, Tensor) or ts.dim() < 2:
        return None
    obstacle = "adaptive=True" * bool(given.adaptive) or "method='log_ode'" * (
        given.method == "log_ode"
    )
    # One column is the times of all rows, as in torchsde. For one row that is much the same.
    if ts.shape[1:] == (1,) and (len(y0) != 1 or obstacle):
        return None
    host = on_host(ts, y0)
    if obstacle:
        raise ValueError(
            f"{obstacle} needs times that all rows share, but ts has shape {tuple(ts.shape)}. "
            "Use a fixed-step method, or solve each row alone."
        )
    grid.check_step_size(given.dt.detach() if isinstance(given.dt, Tensor) else given.dt)
    return own_times(host, given.dt, y0, ts.device)


def on_host(ts: Tensor, like: Tensor, name: str = "ts", rows_first: bool = False) -> Tensor:
    """Checked for all but their values, and as (points, batch) in a floating dtype."""
    batch = len(like)
    if ts.dim() != 2 or ts.shape[not rows_first] != batch or not ts.shape[rows_first]:
        wanted = f"({batch}, points)" if rows_first else f"(points, {batch})"
        advice = f" Pass {name}.T." if ts.dim() == 2 and ts.shape[rows_first] == batch else ""
        raise ValueError(
            f"{name} has shape {tuple(ts.shape)}, but for a batch of {batch} it must be (points,), "
            f"or {wanted} for each row's own times.{advice}"
        )
    # One time stands for all, in the checks and the choice of a dtype.
    sample = ts.flatten()[:1] if ts.requires_grad else ts.new_empty(1, device="cpu")
    dtype = grid.as_times(sample, ts, name).dtype
    host = grid.host_copy(ts).to(dtype)
    return host.T if rows_first else host


def check_values(values: np.ndarray, name: str = "ts") -> None:
    """`values` are (batch, points)."""
    is_finite = np.isfinite(values)
    if not is_finite.all():
        row, point = np.argwhere(~is_finite)[0]
        raise ValueError(
            f"{name} must be finite, but row {row} has {values[row, point]} at point {point}. "
            "Pad a short row by repeating its last time."
        )
    if (falls := values[:, 1:] < values[:, :-1]).any():
        row, point = np.argwhere(falls)[0]
        raise ValueError(
            f"{name} must not decrease, but in row {row}, {values[row, point]} at point {point} is "
            f"followed by {values[row, point + 1]}. Pad a short row by repeating its last time."
        )


def own_times(
    ts: Tensor,
    dt: Any,
    y0: Tensor,
    device: torch.device,
    name: str = "ts",
    multiplies: bool = False,
) -> OwnTimes:
    """Each row's steps of `dt` or, if that is None, one step for each of its intervals.

    `ts` comes from `on_host`, and `device` is where f and g are to get their times.
    `multiplies`: the times are t0 + i * dt, as in torchdiffeq, and not a running sum.
    """
    if isinstance(dt, Tensor):
        if dt.requires_grad:
            raise ValueError("dt must not require a gradient. Pass dt.detach().")
        ts = ts.to(torch.promote_types(ts.dtype, dt.dtype))
    dt = None if dt is None else grid.check_step_size(dt)
    signature = grid.signature_of(ts.flatten())
    key = signature and (signature, ts.shape, dt, y0.shape, y0.dtype, y0.device, device, multiplies)
    if key and (known := device_tables.recall(key)):
        return known
    values = grid.values_of(ts).reshape(ts.shape).copy()
    check_values(values.T, name)
    spaced = _multiples if multiplies else _accumulate
    times = values if dt is None else spaced(values[0], values[-1], dt)
    _check_size(len(times) - 1, len(y0))
    steps = grid.after_each(torch.from_numpy(times))._replace(signature=key and (key,))
    starts = grid.on_device(steps.times[0], device)
    own = OwnTimes(steps.to(device), starts, len(ts))
    if dt is not None:
        own = own._replace(**_outputs(times, values, dt, y0))
    held = [*steps[:3], *own.grid[:3], starts, *(x for each in own.picks for x in each[2:])]
    held += [] if own.order is None else [own.order]
    return device_tables.keep(key, own, held) if key else own


def _check_size(steps: float, batch: int) -> None:
    grid.check_step_count(steps)
    if steps * batch > MAX_ROW_STEPS:
        raise ValueError(
            f"This solve would take {float(steps):,.0f} steps in {batch:,} rows, and with "
            f"own times the limit is {MAX_ROW_STEPS:,} in all. Use a larger dt, or fewer rows."
        )


def _accumulate(first: np.ndarray, last: np.ndarray, dt: float) -> np.ndarray:
    """(steps + 1, batch): t += dt in each row, rounded as for a shared grid."""
    times = first[None]
    while (times[-1] < last).any():
        remaining = np.subtract(last, times[-1], dtype=np.float64).max() / dt
        _check_size(len(times) - 1 + remaining, len(first))
        with np.errstate(over="ignore"):
            more = np.full((int(remaining) + 2, len(first)), dt, dtype=times.dtype)
            more[0] = times[-1]
            if len(first) < _MANY_ROWS:
                np.cumsum(more, 0, out=more)
            else:
                for earlier, later in itertools.pairwise(more):
                    later += earlier
        if (is_stuck := (more[-1] < last) & (more[-1] == more[-2])).any():
            row = is_stuck.argmax()
            raise ValueError(f"In row {row}: {grid.cannot_advance(more[-1, row], dt)}")
        times = more if len(times) == 1 else np.concatenate([times, more[1:]])
    times = times[: bisect.bisect(times, False, key=lambda now: (now >= last).all()) + 1]
    return np.minimum(times, last, out=times)


def _multiples(first: np.ndarray, last: np.ndarray, dt: float) -> np.ndarray:
    """(steps + 1, batch)"""
    size = first.dtype.type(dt)
    steps = np.maximum(np.ceil((last - first) / size + 1) - 1, first < last)
    _check_size(steps.max(initial=0), len(first))
    counts = np.arange(steps.max(initial=0) + 1, dtype=first.dtype)[:, None]
    return np.where(counts < steps, np.minimum(counts * size + first, last), last)


def _first_not_before(times: np.ndarray, wanted: np.ndarray, dt: float) -> np.ndarray:
    """For each wanted time, the flat position of that among its row's times."""
    steps, batch = len(times) - 1, times.shape[1]
    flat, rows = times.ravel(), np.arange(batch)
    with np.errstate(over="ignore"):
        guess = np.ceil((wanted - times[0]) / dt)
    places = np.fmin(guess, steps).astype(np.int64) * batch + rows
    # Rounding may have put it a step or more away.
    is_wrong = (flat.take(places) < wanted) | (
        (flat.take(places - batch) >= wanted) & (places >= batch)
    )
    if len(doubts := np.flatnonzero(is_wrong)):
        t, row, step = wanted.ravel()[doubts], doubts % batch, np.zeros_like(doubts)
        for power in reversed(range(steps.bit_length())):
            further = np.minimum(step + (1 << power), steps)
            step = np.where(times[further - 1, row] < t, further, step)
        places.ravel()[doubts] = step * batch + row
    return places.ravel()


def _outputs(times: np.ndarray, wanted: np.ndarray, dt: float, y0: Tensor) -> dict[str, Any]:
    """The `picks` and `order` of an OwnTimes."""
    steps, batch = len(times) - 1, len(y0)
    after, t = _first_not_before(times, wanted, dt), wanted.ravel()
    t1 = times.take(after)
    is_hit = t == t1
    before = after - batch * ~is_hit
    t0 = times.take(before)
    places, weights = np.stack([before, after]), np.stack([t1 - t, t - t0 + is_hit])
    weights = (weights / (t1 - t0 + is_hit))[..., None]

    def picks(start: int, stop: int, outputs: Any) -> Picks:
        own = torch.from_numpy((places[:, outputs] - start * batch).ravel())
        shares = moved(torch.from_numpy(weights[:, outputs]), y0.device, working_dtype(y0.dtype))
        return Picks(start, stop, moved(own, y0.device), shares)

    if steps * y0.numel() <= _MAX_HELD:
        return {"picks": (picks(0, steps, slice(None)),)}
    most = max(root_length(steps), _MAX_HELD // 4 // y0.numel())
    by_step = np.argsort(after, kind="stable")
    cuts = [*range(0, steps, most), steps]
    groups = np.split(by_step, np.searchsorted(after[by_step] // batch, cuts[1:-1], side="right"))
    parts = zip(itertools.pairwise(cuts), groups, strict=True)
    order = np.empty_like(by_step)
    order[by_step] = np.arange(len(order))
    return {
        "picks": tuple(picks(*ends, outputs) for ends, outputs in parts),
        "order": moved(torch.from_numpy(order), y0.device),
    }
