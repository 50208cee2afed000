"""The times that a solve steps through, and where its outputs fall among them."""

import math
import numbers
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastsde import device_tables
from fastsde.backends.interface import Schedule
from fastsde.device_tables import keep, kept, moved, recall
from fastsde.torch_internals import FAULT, assert_in_graph, transforms_active

MAX_STEPS = 10_000_000
_MAX_REMEMBERED_STEPS = 250_000

_HALVES = (torch.float16, torch.bfloat16)


class Grid(NamedTuple):
    # (steps + 1,), in the dtype of the caller's times, and where f and g are to get them.
    # With own times, (steps + 1, batch).
    times: Tensor
    # As in Schedule.
    output_starts: Tensor
    output_weights: Tensor
    first_step: int = 0
    # Equal for equal grids. None where finding out would cost too much.
    signature: Hashable = None
    # For a grid on a GPU, the one it was copied from: reading that needs no synchronisation.
    original: "Grid | None" = None

    @property
    def steps(self) -> int:
        return self.times.shape[0] - 1

    @property
    def on_host(self) -> "Grid":
        return self.original or self

    def piece(self, start: int, stop: int) -> "Grid":
        if (start, stop) == (0, self.steps):
            return self
        if self.original:
            return self.original.piece(start, stop).to(self.times.device)
        first, last = self.output_starts[[start, stop]].tolist()
        return Grid(
            self.times[start : stop + 1],
            self.output_starts[start : stop + 1] - first,
            self.output_weights[first:last],
            self.first_step + start,
            self.signature and (self.signature, start, stop),
        )

    def schedule(self, seed: Tensor, dtype: torch.dtype) -> Schedule:
        """On the device of the seed."""
        starts, weights = self.output_starts, self.output_weights
        if weights.dtype != dtype or weights.device != seed.device:
            host, device = self.on_host, seed.device
            starts, weights = kept(
                self.signature and (self.signature, device, dtype),
                lambda: [
                    moved(host.output_starts, device),
                    moved(host.output_weights, device, dtype),
                ],
            )
        return Schedule(starts, weights, seed, self.first_step)

    def to(self, device: torch.device) -> "Grid":
        """For a grid on the CPU."""
        if device.type == "cpu":
            return self
        times, starts, weights = kept(
            self.signature and (self.signature, device),
            lambda: [moved(tensor, device) for tensor in self[:3]],
        )
        return Grid(times, starts, weights, self.first_step, self.signature, self)


def as_given_times(ts: Any, y0: Tensor) -> tuple[Tensor, Tensor | None, torch.device]:
    """`as_times`, then Problem.time_like, then the device on which torchsde would give f its t."""
    if not isinstance(ts, Tensor):
        times = as_times(ts, y0)
        return times, y0.new_empty(()) if y0.dtype in _HALVES else None, y0.device
    is_column = ts.dim() == 2 and ts.shape[1] == 1
    times = as_times(ts[:, 0] if is_column else ts, y0)
    dtype = ts.dtype if ts.dtype in _HALVES else times.dtype
    return (
        times,
        ts.new_empty(ts.shape[1:], dtype=dtype) if is_column or dtype in _HALVES else None,
        ts.device,
    )


def as_times(ts: Any, y0: Tensor, name: str = "ts") -> Tensor:
    """`ts` as a 1-D floating tensor. Its values are not read."""
    if not isinstance(ts, Tensor):
        is_listed = isinstance(ts, list | tuple | range | np.ndarray) and np.ndim(ts[:1]) == 1
        if not is_listed or not all(isinstance(t, numbers.Real) for t in ts):
            raise ValueError(
                f"{name} must be a 1-D tensor, or a list or tuple of numbers, "
                f"not {type(ts).__name__}."
            )
        dtype = torch.promote_types(y0.dtype.to_real(), torch.float32)
        ts = torch.tensor(list(map(float, ts)), dtype=dtype, device="cpu")
    if ts.dim() > 1:
        raise ValueError(
            f"{name} has shape {tuple(ts.shape)}, but here it must be 1-D, for the whole batch."
        )
    if ts.dim() == 0 or ts.shape[0] == 0:
        raise ValueError(f"{name} must be 1-D and hold at least the starting time.")
    if ts.requires_grad:
        raise ValueError(f"{name} must not require a gradient. Pass {name}.detach().")
    if ts.is_complex():
        raise TypeError(f"{name} must be real, not {ts.dtype}.")
    if ts.dtype in (torch.float32, torch.float64):
        return ts
    converted = ts.to(torch.promote_types(torch.get_default_dtype(), torch.float32))
    if not (ts.is_cpu or _is_traced()):
        copy = device_tables.on_host(ts, may_be_stale=True).to(converted.dtype)
        device_tables.note(converted, copy, not ts.is_inference())
    return converted


def check_increasing(ts: Tensor, name: str = "ts") -> None:
    if torch.compiler.is_compiling() and not FAULT:
        assert_in_graph(
            (ts.diff() > 0).all() & ts.isfinite().all(), f"{name} must be finite and increasing."
        )
        return
    values = values_of(ts)
    rises = values[1:] > values[:-1]
    if rises.all() and math.isfinite(values[0]) and math.isfinite(values[-1]):
        return
    if not np.isfinite(values).all():
        raise ValueError(f"{name} must be finite, but holds {values[~np.isfinite(values)][0]}.")
    i = rises.argmin()
    raise ValueError(
        f"{name} must be strictly increasing, "
        f"but {name}[{i}] = {values[i]} is followed by {values[i + 1]}. "
        "To solve backwards, negate time: pass -ts, with drift -f(-t, y) and diffusion g(-t, y)."
    )


def _is_traced() -> bool:
    return bool(torch.compiler.is_compiling() or transforms_active() or FAULT)


def host_copy(times: Tensor, may_be_stale: bool = False) -> Tensor:
    if times.is_cpu:
        return times
    return times.cpu() if _is_traced() else device_tables.on_host(times, may_be_stale)


def signature_of(times: Tensor) -> tuple[bytes, torch.dtype, bool] | None:
    """A key for the values of `times`, or None if they are many or not known on the host."""
    if times.shape[0] > _MAX_REMEMBERED_STEPS or _is_traced():
        return None
    values = device_tables.contents(times)
    # What is made in inference mode can never be saved for a backward pass.
    return None if values is None else (values, times.dtype, torch.is_inference_mode_enabled())


def on_device(times: Tensor, device: torch.device) -> Tensor:
    """Contiguous, and copied to a GPU once for all solves with the same values."""
    if times.device == device or device.type == "cpu" or not (key := signature_of(times)):
        return moved(times, device).contiguous()

    def copy() -> list[Tensor]:
        there = moved(host := _from_signature(key), device)
        device_tables.note(there, host, True)
        return [there]

    return kept((key, device), copy)[0]


def through(times: Tensor, device: torch.device) -> Grid:
    """One step for each interval of `times`, and an output after each."""
    check_step_count(times.shape[0] - 1)
    # A CUDA graph reads times on the GPU at each replay, since they may have been refilled.
    if not device_tables.is_capturing(times.device) and (key := signature_of(times)):
        return _remembered(key, None).to(device)
    return after_each(moved(times, device))


def after_each(times: Tensor) -> Grid:
    steps, device = times.shape[0] - 1, times.device
    weights = torch.arange(2, dtype=times.dtype, device=device).repeat(steps, 1)
    return Grid(times, torch.arange(steps + 1, device=device), weights)


def checked_through(ts: Tensor, device: torch.device) -> Grid:
    """`through`, for times that are read on the host anyway."""
    check_increasing(ts := host_copy(ts))
    return through(ts, ts.device).to(device)


def marked(times: np.ndarray, ends: Sequence[int] | np.ndarray, like: Grid) -> Grid:
    """Steps through `times`, with an output at each of the positions `ends`."""
    starts = np.searchsorted(ends, np.arange(len(times)), side="right")
    weights = np.zeros((len(ends), 2), times.dtype)
    weights[:, 1] = 1
    as_tensor = torch.from_numpy
    return Grid(as_tensor(times), as_tensor(starts), as_tensor(weights)).to(like.times.device)


def with_step(ts: Tensor, dt: Any, device: torch.device) -> Grid:
    """torchsde's grid: t += dt in the dtype of ts, with the last step cut at ts[-1]."""
    if isinstance(dt, Tensor):
        if dt.requires_grad:
            raise ValueError("dt must not require a gradient. Pass dt.detach().")
        ts = host_copy(ts).to(torch.promote_types(ts.dtype, dt.dtype))
    ts, dt = host_copy(ts), check_step_size(dt)
    key = signature_of(ts)
    return (_remembered(key, dt) if key else _new_grid(ts, dt)).to(device)


def _from_signature(key: tuple[bytes, torch.dtype, bool]) -> Tensor:
    return torch.frombuffer(bytearray(key[0]), dtype=key[1])


def _remembered(key: tuple[bytes, torch.dtype, bool], dt: float | None) -> Grid:
    grid: Grid | None = recall((key, dt))
    if grid is None:
        ts = _from_signature(key)
        grid = after_each(ts) if dt is None else _new_grid(ts, dt)
        if grid.steps <= _MAX_REMEMBERED_STEPS:
            grid = keep((key, dt), grid._replace(signature=(key, dt)), grid[:3])
    return grid


def _new_grid(ts: Tensor, dt: float) -> Grid:
    check_increasing(ts)
    outputs = values_of(ts)
    times = _accumulate(outputs[0], outputs[-1], dt)
    later = outputs[1:]
    after = np.searchsorted(times, later)
    t0, t1 = times[after - 1], times[after]
    weights = np.stack([(t1 - later) / (t1 - t0), (later - t0) / (t1 - t0)], axis=1)
    starts = np.searchsorted(later, times, side="right").astype(np.int64)
    return Grid(torch.from_numpy(times), torch.from_numpy(starts), torch.from_numpy(weights))


def check_step_size(dt: Any) -> float:
    if type(dt) is float and dt > 0:
        return dt
    if not hasattr(dt, "__float__") or math.prod(getattr(dt, "shape", ())) != 1:
        raise TypeError(f"dt must be one number, not {dt!r}.")
    if not (size := float(dt)) > 0:
        raise ValueError(f"dt must be positive, not {size}.")
    return size


def values_of(ts: Tensor) -> np.ndarray:
    # Under torch.func's transforms every tensor is a wrapper, which .numpy() refuses.
    if transforms_active():
        return np.array(ts.tolist(), dtype=str(ts.dtype).removeprefix("torch."))
    return host_copy(ts, may_be_stale=True).numpy()


def _accumulate(start: np.floating, end: np.floating, dt: float) -> np.ndarray:
    times = np.array([start])
    while times[-1] < end:
        remaining = (float(end) - float(times[-1])) / dt
        with np.errstate(over="ignore"):
            increments = np.full(int(min(remaining, MAX_STEPS)) + 2, dt, dtype=times.dtype)
            increments[0] = times[-1]
            # A running sum in the array's dtype, so it rounds as a loop of t += dt would.
            more = np.cumsum(increments, dtype=times.dtype)
        if more[-1] < end and more[-1] == more[-2] and remaining <= MAX_STEPS:
            raise cannot_advance(more[-1], dt)
        check_step_count(len(times) - 1 + remaining)
        times = np.concatenate([times, more[1:]])
    times = times[: np.searchsorted(times, end) + 1]
    times[-1] = end
    return times


def cannot_advance(t: np.floating, dt: float) -> ValueError:
    return ValueError(
        f"Time cannot advance: at t = {t}, t + {dt} == t in {t.dtype}. "
        "Shift time so that it starts near 0, or use float64 times."
    )


def check_step_count(steps: float) -> None:
    if steps > MAX_STEPS:
        raise ValueError(
            f"This solve would take {float(steps):,.0f} steps, and the limit is {MAX_STEPS:,}. "
            "Use a larger dt, or rescale time."
        )
