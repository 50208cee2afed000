"""dopri5's steps, under torchdiffeq's controller, and its dense output.

Each attempt is one call of the kernel. Where that search keeps no tape, a second solve over the
accepted steps gives the gradients. To those, the sizes of the steps are constants.
"""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastsde.ode.control import Controller
from fastsde.ode.stepper import Stepper
from fastsde.ode.times import Times
from fastsde.precision import without_autocast
from fastsde.schemes.dopri5 import DENSE_PARTS, dense_weights
from fastsde.schemes.runge_kutta import nudged
from fastsde.single_thread import one_thread
from fastsde.solver import grid

# The outputs within so many steps are one matrix product.
_STEPS_PER_PRODUCT = 16


class _Point(NamedTuple):
    """The end of an accepted step."""

    time: float
    # Whether it lies at a fixed distance from t[0], or at one of step_t and jump_t.
    follows_start: bool
    is_jump: bool = False


class Search:
    def __init__(
        self, stepper: Stepper, t: Times, controller: Controller, callbacks: Mapping[str, Any]
    ) -> None:
        self._stepper, self._t, self._controller = stepper, t, controller
        self._callbacks, self._grad_enabled = callbacks, torch.is_grad_enabled()
        problem = stepper.problem
        self._y0 = y0 = problem.y0.to(problem.dtype)
        self._blanks = y0.new_zeros(problem.state_shapes(0)[0]), y0.new_zeros(y0.shape)
        self._no_outputs = torch.zeros(2, dtype=torch.int64), torch.zeros(0, 2, dtype=y0.dtype)
        self._points = [_Point(float(t.values[0]), True)]
        self._has_two_passes = self._grad_enabled and stepper.prefers_two_passes

    def solve(self) -> Tensor:
        t, slope = self._t, self._stepper.first_slope()
        with torch.no_grad():
            self._controller.begin(self._points[0].time, self._y0, slope, self._f_at)
        # For each output but the first, the point at which its step ends.
        ends: list[int] = []
        dense: dict[int, Tensor] = {}
        states = [self._blanks[0], self._y0, slope]
        for output in t.values[1:].tolist():
            attempts = itertools.count()
            while t.sign * self._points[-1].time < t.sign * output:
                self._controller.check_attempts(next(attempts))
                states = self._attempt(*states[1:]) or states
            ends.append(len(self._points) - 1)
            dense[ends[-1]] = states[0]
        if self._has_two_passes:
            return self._interpolated(self._again(list(dense), slope), ends)
        return self._interpolated(torch.stack(list(dense.values())), ends)

    def _f_at(self, time: float, y: Tensor) -> Tensor:
        return self._stepper.f(torch.tensor(time, dtype=torch.float64, device=y.device), y)

    def _times(self, points: list[_Point]) -> Tensor:
        """On the host."""
        times = torch.from_numpy(np.array([point.time for point in points]))
        if not self._t.has_gradient:
            return times
        start = self._t.tensor[0].cpu()
        return times + (start - start.detach()) * torch.tensor([p.follows_start for p in points])

    def _after_jump(self, point: _Point, y: Tensor) -> Tensor:
        t = self._times([point])[0].to(y.device)
        return self._stepper.f(nudged(t, self._t.sign, y.dtype.to_real()), y)

    def _attempt(self, y: Tensor, slope: Tensor) -> list[Tensor] | None:
        """If the step is accepted: what dense output needs of it, then y and f at its end."""
        stepper, controller, points = self._stepper, self._controller, self._points
        start = points[-1]
        self._tell("callback_step", start, y, controller.step_size)
        time, size, stop = controller.next_end(start.time, y)
        end = _Point(time, start.follows_start and not stop, stop == "jump_t")
        grid.check_step_count(len(points))
        step = grid.Grid(self._times([start, end]), *self._no_outputs, len(points) - 1)
        advance: Callable[..., Any] = stepper.advance_once
        with torch.set_grad_enabled(self._grad_enabled and not self._has_two_passes):
            dense, after, next_slope, error = advance(
                step.to(y.device), [self._blanks[0], y, slope, self._blanks[1]]
            )[1]
        if len(points) == 1 and not stepper.prefers_two_passes:
            self._has_two_passes = False  # It has met an obstacle, and so has kept its graph.
        with torch.no_grad():
            is_accepted = controller.accepts(size, y, after, error)
        self._tell(f"callback_{'accept' if is_accepted else 'reject'}_step", start, y, size)
        if not is_accepted:
            return None
        points.append(end)
        return [dense, after, self._after_jump(end, after) if end.is_jump else next_slope]

    def _tell(self, event: str, point: _Point, y: Tensor, size: float) -> None:
        if callback := self._callbacks.get(event):
            t0, dt = torch.tensor([point.time, size], dtype=torch.float64, device=y.device)
            callback(t0, y, dt)

    def _again(self, wanted: list[int], slope: Tensor) -> Tensor:
        """What dense output needs of the steps that end at these points."""
        stepper, points, y, parts = self._stepper, self._points, self._y0, []
        whole = grid.marked(np.array([p.time for p in points]), wanted, stepper.problem.grid)
        jumps = [i for i, point in enumerate(points[:-1]) if point.is_jump]
        for start, stop in itertools.pairwise([0, *jumps, len(points) - 1]):
            slope = self._after_jump(points[start], y) if start else slope
            states = [self._blanks[0], y, slope, self._blanks[1]]
            trajectory, (_, y, *_) = stepper.advance_again(whole.piece(start, stop), states)
            parts.append(trajectory[1:])
        stepper.take_back_calls(len(jumps))
        return torch.cat(parts) if jumps else parts[0]

    def _interpolated(self, dense: Tensor, ends: list[int]) -> Tensor:
        """`dense` has an entry for each distinct one of `ends`."""
        t, y0, at = self._t, self._y0, np.array(ends)
        times: Any = self._times(self._points)
        # NumPy is much the quicker on so few numbers.
        times, outputs = (times, t.tensor.cpu()) if t.has_gradient else (times.numpy(), t.values)
        dt = times[at] - times[at - 1]
        columns = dense_weights((outputs[1:] - times[at - 1]) / dt, dt)
        weights = torch.stack(list(map(torch.as_tensor, columns)), 1)[:, None]
        index = np.unique(at, return_inverse=True)[1]
        parts = dense.unflatten(2, (DENSE_PARTS, -1)).transpose(1, 2).flatten(2)
        firsts = range(0, len(dense), _STEPS_PER_PRODUCT)
        cuts = itertools.pairwise(np.searchsorted(index, [*firsts, len(dense)]))
        results = [y0.reshape(1, -1)]
        for first, (a, b), some in zip(firsts, cuts, parts.split(_STEPS_PER_PRODUCT), strict=True):
            own = index[a:b] - first
            is_own = torch.from_numpy(own[:, None, None] == np.arange(len(some))[:, None])
            start, slopes = some.split([1, DENSE_PARTS - 1], 1)
            start = start.flatten(1).index_select(0, torch.from_numpy(own).to(y0.device))
            matrix = (weights[a:b] * is_own).flatten(1).to(y0)
            with without_autocast(y0), one_thread():
                results.append(torch.addmm(start, matrix, slopes.flatten(0, 1)))
        return torch.cat(results).view(-1, *y0.shape)
