"""Solves with a user's own f and g: in a kernel for as long as their real calls vouch for it.

The first calls are those with which torchsde checks shapes. Where they cannot stand for later
ones, a `Scout` takes real steps. At an obstacle the solve carries on step by step.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastsde.cache import CACHE
from fastsde.capture.following import Track, data_of, is_same_call
from fastsde.capture.signature import reads_what_varies
from fastsde.capture.stage import Stage
from fastsde.capture.watcher import Watcher
from fastsde.errors import NotFusableError, NotWorthFusingError
from fastsde.precision import is_autocasting, without_autocast
from fastsde.schemes.base import Functions
from fastsde.schemes.calls import call_names, calls_at, distinct_calls
from fastsde.solver import pieces
from fastsde.solver.compile import Record
from fastsde.solver.grid import Grid
from fastsde.solver.problem import Problem
from fastsde.solver.record import joined
from fastsde.solver.scout import MAX_STRETCHES, Heard, Scout
from fastsde.solver.single_thread import one_thread
from fastsde.solver.stepwise import Stepwise
from fastsde.torch_internals import unseen_by_checkpoints

# Code that is new to this process is watched for so many steps before it is trusted.
WATCHED_STEPS = 32
# A stretch costs about as much as this many steps taken one by one.
_STEPS_PER_STRETCH = 6
_FEWEST_STEPS_TO_FOLLOW = 8
_MAX_DATA_SEEN = 64


class Watched:
    """Making it calls each of the user's functions once."""

    def __init__(
        self,
        problem: Problem,
        kernel: Callable[[int], Any],
        refuse: Callable[[NotFusableError], None],
        must_pay: bool,
        stepwise: Callable[..., Stepwise] = Stepwise,
        starts_at_once: bool = False,
    ) -> None:
        """`kernel` makes a Fused, for so many noise channels. `refuse` is told why the solve goes
        step by step, and may raise. `must_pay`: go that way too where it is quicker.
        `starts_at_once`: the first calls are the first step's too.
        """
        self.problem, equation, y0 = problem, problem.equation, problem.y0
        self._refuse, self._must_pay, self._make_stepwise = refuse, must_pay, stepwise
        self._grad_enabled = torch.is_grad_enabled()
        self._all_names = call_names(problem.scheme, *equation.kind, True)
        kind = y0.device.type
        autocast = (
            torch.autocast(kind, torch.get_autocast_dtype(kind)) if is_autocasting(y0) else None
        )
        self.watcher = Watcher(equation.functions.values(), autocast)
        self.first: dict[str, Stage] = {}
        # Results of the first calls, for a solve in which those are the first step's too.
        self._unused: dict[str, Any] = {}
        self._stepwise: Stepwise | None = None
        self.steps_taken, self._steps_called = 0, int(starts_at_once)
        self._looks_closely = False
        with without_autocast(y0), one_thread():
            self.channels = equation.check_by_calling(
                problem.first_time(), y0, problem.bm, self._first_call
            )
        self.draws = any(stage.recording.draws for stage in self.first.values())
        # Where each call draws, none may be left out.
        self._positions = distinct_calls(problem.scheme, *equation.kind, self.draws)
        self._stages = [self.first[self._all_names[position]] for position in self._positions]
        self._kernel = kernel(self.channels)
        # A record that holds at all times.
        self._steady: Record | None = None
        reads_time = any(stage.signature.reads_time for stage in self._stages)
        if self.watcher.obstacles:
            self._fall_back(self.watcher.obstacles[0])
        elif (
            must_pay
            and reads_time
            and (problem.control or problem.grid.steps < _FEWEST_STEPS_TO_FOLLOW)
        ):
            reason = (
                "f or g hands t to Python, and with adaptive steps or so few, fusing would not pay"
            )
            self._fall_back(NotWorthFusingError(reason, "Keep t a tensor."))

    def _first_call(self, name: str, function: Any, t: Tensor, y: Tensor, *noise: Tensor) -> Any:
        if name not in self._all_names:
            return self.watcher.call_unrecorded(function, t, self._own(y), *noise)
        problem = self.problem
        if (
            problem.scheme.differentiates_g
            and name == "g"
            and problem.equation.noise_type != "additive"
        ):
            with torch.enable_grad():
                is_needed = not (y.requires_grad or torch.is_inference_mode_enabled())
                y = y.detach().requires_grad_() if is_needed else y
                result, self.first[name] = self.watcher.call(
                    name, function, [t, self._own(y)], True
                )
        else:
            inputs = [t, self._own(y), *noise]
            result, self.first[name] = self.watcher.call(name, function, inputs, True)
            # Under torchsde it would have changed y0 itself, and would be told so from now on.
            if self.first[name].trace.saw_no_gradient and inputs[1].requires_grad > y.requires_grad:
                self.problem = problem._replace(y0=y.detach().requires_grad_())
                self.watcher.is_settled = False
        if self._steps_called:
            self._unused[name] = result
        return result

    @staticmethod
    def _own(y: Tensor) -> Tensor:
        """As in torchsde it shares y's memory, but f may hold y too, and this must be another.
        Its strides must not decide whether a call such as .contiguous() makes a copy.
        """
        return (y.view_as(y) if torch.is_grad_enabled() else y.detach()).contiguous()

    @property
    def is_fused(self) -> bool:
        return self._stepwise is None

    @property
    def prefers_two_passes(self) -> bool:
        """A search for adaptive steps in a kernel keeps no tape."""
        return self._stepwise is None or self._stepwise.prefers_two_passes

    def _fall_back(self, error: NotFusableError) -> None:
        self._refuse(error)
        watcher = self.watcher
        branches = any(
            stage.signature.reads_time or any("hands" in o.problem for o in stage.trace.obstacles)
            for stage in self.first.values()
        )
        self._stepwise = self._make_stepwise(
            self.problem,
            self.channels,
            is_repeatable=not (watcher.has_effects or branches),
            written=None if watcher.has_hidden_state else [x for x, _ in watcher.written],
        )

    def first_states(self) -> list[Tensor]:
        problem = self.problem
        if self._stepwise or not problem.scheme.extra_state:
            return problem.working_states(problem.first_states(self.channels))
        call = self.watcher.call_unrecorded
        functions = {
            name: functools.partial(call, f) for name, f in problem.equation.functions.items()
        }
        with without_autocast(problem.y0), one_thread():
            return problem.working_states(problem.first_states(self.channels, functions))

    def advance(
        self, grid: Grid, states: Sequence[Tensor], noise: Any
    ) -> tuple[Tensor, list[Tensor]]:
        earlier, self.steps_taken = self.steps_taken, self.steps_taken + grid.steps
        if self._stepwise:
            return self._step_by_step(grid, states, noise, earlier)
        heard, scout, start = noise, None, 0
        parts: dict[int, Tensor] = {}
        try:
            if self._steady or self._is_trusted(grid, states):
                return self._kernel.advance(self._steady, grid, states, noise)
            heard = Heard(noise)
            while start < grid.steps:
                if scout is None or scout.frontier <= start:
                    take = functools.partial(self._watched_step, earlier - grid.first_step)
                    scout = Scout(take, grid, start, states, heard)
                record, stop = self._stretch(scout, grid, start, states, len(parts))
                scout.leave_draws_to_kernel()
                parts[start], states = self._kernel.advance(
                    record, grid.piece(start, stop), states, heard
                )
                start = stop
        except NotFusableError as error:
            self._fall_back(error)
            trajectories = list(parts.values())
            if scout and scout.frontier > start:
                trajectories = [part for step, part in parts.items() if step < scout.origin]
                trajectories += scout.trajectories
                start, states = scout.frontier, scout.states
            if start < grid.steps:
                rest, states = self._step_by_step(
                    grid.piece(start, grid.steps), states, noise, earlier + start
                )
                trajectories.append(rest)
            return pieces.joined(trajectories), list(states)
        return pieces.joined(list(parts.values())), list(states)

    def _step_by_step(
        self, grid: Grid, states: Sequence[Tensor], noise: Any, earlier: int
    ) -> tuple[Tensor, list[Tensor]]:
        assert self._stepwise is not None
        if earlier > self._steps_called:
            self._count(earlier)
        self._steps_called += grid.steps - bool(self._unused)
        functions = self.problem.equation.functions
        if self._unused:
            functions = {
                name: functools.partial(self._unwatched, name, f) for name, f in functions.items()
            }
        # A search for adaptive steps that began in a kernel may now have to keep its graph.
        with torch.set_grad_enabled(
            torch.is_grad_enabled() or (self._grad_enabled and not self.prefers_two_passes)
        ):
            return self._stepwise.advance(grid, self._shaped(states), noise, functions)

    def _unwatched(self, name: str, function: Any, *inputs: Tensor) -> Any:
        return self._unused.pop(name) if name in self._unused else function(*inputs)

    def _shaped(self, states: Sequence[Tensor]) -> list[Tensor]:
        """A kernel's states have one axis besides the batch's."""
        shapes = self.problem.state_shapes(self.channels)
        return [
            s if s.dim() == len(n) else s.reshape(n) for s, n in zip(states, shapes, strict=True)
        ]

    def finish(self) -> None:
        """Leaves the counters in f and g where torchsde would have."""
        if self.is_fused:
            self._count(self.steps_taken)

    def _count(self, steps: int) -> None:
        missed, self._steps_called = steps - self._steps_called, steps
        if missed and self.watcher.counts_calls:
            calls = collections.Counter(self._all_names)
            self.watcher.count({name: number * missed for name, number in calls.items()})

    def _watched_step(
        self, offset: int, step: Grid, states: Sequence[Tensor], noise: Any
    ) -> tuple[Tensor, list[Tensor], list[Stage]]:
        stages: list[Stage] = []
        is_real = not self._unused

        def call(name: str, function: Any, t: Tensor, y: Tensor, *rest: Tensor) -> Any:
            if name in self._unused:
                result, stage = self._unused.pop(name), self.first[name]
            else:
                inputs = [t, self._own(y), *rest]
                result, stage = self.watcher.call(
                    name, function, inputs, False, self._looks_closely
                )
            stages.append(stage)
            return result

        if offset + step.first_step > self._steps_called:
            self._count(offset + step.first_step)
        given: Functions = self.problem.equation.functions
        functions = {name: functools.partial(call, name, f) for name, f in given.items()}
        stepwise = self._make_stepwise(self.problem, self.channels)
        with (
            torch.set_grad_enabled(self._grad_enabled),
            without_autocast(states[0]),
            unseen_by_checkpoints(),
            one_thread(),
        ):
            trajectory, finals = stepwise.take_steps(functions, step, noise, self._shaped(states))
        self._steps_called += is_real
        self._looks_closely &= not is_real
        return trajectory, finals, [stages[position] for position in self._positions]

    def _trust(self, stages: list[Stage]) -> tuple[Any, Any]:
        """The key under which such calls are trusted, and their data."""
        distinct = dict.fromkeys(stages)
        kinds = frozenset([(stage.signature.key, stage.strangers) for stage in distinct])
        return (Watched, self.watcher.code, kinds), hash(frozenset(map(data_of, distinct)))

    def _steps_to_watch(self, stages: list[Stage], steps: int) -> int:
        """State that is out of reach can show only in the data of calls."""
        key, data = self._trust(stages)
        watched, seen = CACHE.get(key) or (0, ())
        wanted = min(steps, 2 if self.problem.control else WATCHED_STEPS)
        return wanted if watched < wanted else int(data not in seen or not self.watcher.is_settled)

    def _asks_for_gradient(self, stages: list[Stage], states: Sequence[Tensor]) -> bool:
        """Whether Python was told that y needs no gradient, which a step may change."""
        return (
            self._grad_enabled
            and not states[0].requires_grad
            and any(stage.trace.saw_no_gradient for stage in stages)
        )

    def _is_trusted(self, grid: Grid, states: Sequence[Tensor]) -> bool:
        stages = self._stages
        if any(stage.signature.reads_time for stage in stages) or self._asks_for_gradient(
            stages, states
        ):
            return False
        if self._steps_to_watch(stages, grid.steps):
            return False
        record = joined(stages, self.watcher.code, self.draws)
        self._steady = record
        return True

    def _stretch(
        self, scout: Scout, grid: Grid, start: int, states: Sequence[Tensor], earlier: int
    ) -> tuple[Record, int]:
        """A record for the steps from `start`, and the step before which it ends."""
        times = functools.cache(
            lambda: calls_at(
                self.problem.scheme, *self.problem.equation.kind, grid.times[start:], self.draws
            )
        )

        def times_of(position: int) -> Tensor:
            return times()[position][1]

        def find(tabulates: bool) -> tuple[Record, int]:
            stages, length = self._stages, 0
            is_own = (
                bool(start)
                or not self.watcher.is_settled
                or self._asks_for_gradient(stages, states)
            )
            while not length:
                if is_own:
                    stages = _shared(scout.calls_at(start, self.watcher.obstacles))
                steps = grid.steps - start
                tracks = [
                    Track(stage, self.watcher, steps, functools.partial(times_of, i), is_own)
                    for i, stage in enumerate(stages)
                ]
                limit = min(track.length for track in tracks)
                if (
                    self._asks_for_gradient(stages, states)
                    and is_own
                    and scout.states[0].requires_grad
                ):
                    limit = 1
                length = self._extent(scout, tracks, grid, start, limit, tabulates, is_own)
                is_own = True
            self._stages = stages
            stages = [track.over(length) for track in tracks]
            if obstacles := [obstacle for stage in stages for obstacle in stage.obstacles()]:
                raise obstacles[0]
            if any(reads_what_varies(stage.trace) for stage in stages):
                raise NotFusableError("f or g hands Python a value that it picked by t")
            record = joined(stages, self.watcher.code, self.draws)
            self._kernel.prepare(record, grid.piece(start, start + length), scout.draws_noise)
            return record, start + length

        try:
            record, stop = find(tabulates=True)
        except NotFusableError as error:
            if self.watcher.obstacles or not any(s.signature.reads_time for s in self._stages):
                raise
            # Such as a matrix picked by int(t): too large for a table, but it seldom changes.
            try:
                record, stop = find(tabulates=False)
            except NotFusableError:
                raise error from None
        if stop < grid.steps and earlier + 1 == MAX_STRETCHES:
            raise self._too_many(NotFusableError, f"more than {MAX_STRETCHES - 1} times")
        if (
            stop < grid.steps
            and self._must_pay
            and earlier
            and (earlier + 1) * _STEPS_PER_STRETCH > grid.steps
        ):
            raise self._too_many(NotWorthFusingError, "too often for fusing to pay")
        return record, stop

    def _extent(
        self,
        scout: Scout,
        tracks: list[Track],
        grid: Grid,
        start: int,
        limit: int,
        tabulates: bool,
        is_own: bool,
    ) -> int:
        """For how many steps these calls hold, up to `limit`. It scouts those that are in doubt."""
        stages, watcher = [track.stage for track in tracks], self.watcher
        wanted = self._steps_to_watch(stages, limit)
        if wanted and scout.frontier <= start:
            # What no kernel can run need not be watched.
            self._kernel.prepare(
                joined(stages, watcher.code, self.draws),
                grid.piece(start, start + 1),
                scout.draws_noise,
            )
        self._looks_closely = bool(wanted)
        step, reads = 0, any(track.readings for track in tracks)
        while step < limit and (step < wanted or reads or not watcher.is_settled):
            if step < wanted or not (watcher.is_settled and all(t.knows(step) for t in tracks)):
                calls = scout.calls_at(start + step, watcher.obstacles)
                for track, stage in zip(tracks, calls, strict=True):
                    track.learn(step, stage)
                watcher.end_step()
            if not all(track.holds(step, tabulates) for track in tracks):
                limit = step
            step += 1
        for track in tracks:
            track.remember()
        if wanted and limit:
            key, data = self._trust(stages)
            watched, seen = CACHE.get(key) or (0, ())
            CACHE.put(key, (max(watched, wanted), (data, *seen[: _MAX_DATA_SEEN - 1])), 4000)
        return limit

    def _too_many(self, kind: type[NotFusableError], how: str) -> NotFusableError:
        problem, advice = (
            f"branches on t, and the branch changes {how}",
            "Use torch.where, or index a tensor by t.",
        )
        for stage in self._stages:
            for call in (call for call in stage.trace.escapes if call.args[0].depends):
                return kind(str(stage.recording.refusal(call.entry, problem)), advice)
        return kind(f"f or g {problem}", advice)


def _shared(stages: list[Stage]) -> list[Stage]:
    """Equal calls as one, as the first calls are, so that both ways lead to one compiled step."""
    return [
        stage if stage.signature.reads_time else next(x for x in stages if is_same_call(x, stage))
        for stage in stages
    ]
