"""Solves with a user's own f and g: in a kernel for as long as their real calls vouch for it.

The first calls are those with which torchsde checks shapes. Where they cannot stand for later
ones, a `Scout` takes real steps. At an obstacle the solve carries on step by step.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastsde.capture.following import Track, shared
from fastsde.capture.stage import Stage
from fastsde.capture.watcher import Watcher
from fastsde.errors import NotFusableError, NotWorthFusingError
from fastsde.own_times.solving import stand_in
from fastsde.own_times.stepping import stepwise
from fastsde.precision import without_autocast
from fastsde.schemes.calls import call_names, distinct_calls, times_of_calls
from fastsde.single_thread import one_thread
from fastsde.solver import pieces
from fastsde.solver.adjoint import recomputed
from fastsde.solver.compile import Record
from fastsde.solver.grid import Grid
from fastsde.solver.problem import Problem
from fastsde.solver.scout import Heard, Scout
from fastsde.solver.stepwise import Stepwise
from fastsde.solver.stretches import WATCHED_STEPS, Trust, extent, record_of
from fastsde.torch_internals import unseen_by_checkpoints

_MAX_STRETCHES = 33
# A stretch costs about as much as this many steps taken one by one.
_STEPS_PER_STRETCH = 6
_FEWEST_STEPS_TO_FOLLOW = 8
_TOO_FEW = "f or g hands t to Python, and with adaptive steps or so few, fusing would not pay"
_OWN_TIMES = "f or g hands t to Python, and each row has its own"

Solution = tuple[Tensor, list[Tensor]]


class Watched:
    """Making it calls each of the user's functions once."""

    _needs_first_results = False

    def __init__(
        self,
        problem: Problem,
        kernel: Callable[[int], Any],
        refuse: Callable[..., None],
        pays: bool,
    ) -> None:
        """`kernel` makes a Fused, for so many noise channels. `refuse` is told why the solve goes
        step by step, and may raise. `pays`: go that way too where it is quicker.
        """
        self.problem, equation, y0 = problem, problem.equation, problem.y0
        self._refuse, self._must_pay, self._grad_enabled = refuse, pays, torch.is_grad_enabled()
        self._names = call_names(problem.scheme, *equation.kind, True)
        self.watcher = Watcher(equation.functions.values(), y0, not self._needs_first_results)
        self.first: dict[str, Stage] = {}
        # The steps that were asked for, and those that the user's counters have counted.
        self.steps_taken = self._steps_counted = 0
        with without_autocast(y0), one_thread():
            t0 = problem.first_time()
            self.channels = equation.check_by_calling(t0, y0, problem.bm, self._first_call)
        self.draws = any(stage.recording.draws for stage in self.first.values())
        # Where each call draws, none may be left out.
        self._positions = distinct_calls(problem.scheme, *equation.kind, self.draws)
        self._stages = [self.first[self._names[position]] for position in self._positions]
        self._reads_time = any(stage.signature.reads_time for stage in self._stages)
        self._kernel = kernel(self.channels)
        # A record that holds at all times; and what takes the steps after an obstacle.
        self._steady: Record | None = None
        self._fallback: Stepwise | None = None
        is_short = problem.control or problem.grid.steps < _FEWEST_STEPS_TO_FOLLOW
        if self.watcher.obstacles:
            self._fall_back(self.watcher.obstacles[0])
        elif problem.own and self._reads_time:
            self._fall_back(NotFusableError(_OWN_TIMES, "Keep t a tensor."))
        elif pays and self._reads_time and is_short:
            self._fall_back(NotWorthFusingError(_TOO_FEW, "Keep t a tensor."))

    def _first_call(self, name: str, function: Any, t: Tensor, y: Tensor, *noise: Tensor) -> Any:
        problem, watcher = self.problem, self.watcher
        if name not in self._names:
            return watcher.call_unrecorded(function, t, _own(y), *noise)
        is_additive = problem.equation.noise_type == "additive"
        if problem.scheme.differentiates_g and name == "g" and not is_additive:
            with torch.enable_grad():
                is_ready = y.requires_grad or torch.is_inference_mode_enabled()
                own = _own(y if is_ready else y.detach().requires_grad_())
                result, self.first[name] = watcher.call(name, function, [t, own], True)
            return result
        result, self.first[name] = watcher.call(name, function, [t, own := _own(y), *noise], True)
        # Under torchsde it would have changed y0 itself, and would be told so from now on.
        if self.first[name].trace.saw_no_gradient and own.requires_grad > y.requires_grad:
            self.problem = problem._replace(y0=y.detach().requires_grad_())
            watcher.is_settled = False
        return result

    def _later_call(self, name: str, t: Tensor, y: Tensor, *noise: Tensor) -> tuple[Any, Stage]:
        function = self.problem.equation.functions[name]
        return self.watcher.call(name, function, [t, _own(y), *noise], False)

    def _stepwise(self, is_repeatable: bool = False, written: Any = ()) -> Stepwise:
        return stepwise(self.problem, self.channels, is_repeatable, written)

    def _fall_back(self, error: NotFusableError) -> None:
        self._refuse(error)
        watcher, traces = self.watcher, [stage.trace for stage in self.first.values()]
        branches = any("hands" in each.problem for trace in traces for each in trace.obstacles)
        written = None if watcher.has_hidden_state else [x for x, _ in watcher.written]
        is_repeatable = not (watcher.has_effects or branches or self._reads_time)
        self._fallback = self._stepwise(is_repeatable, written)

    @property
    def prefers_two_passes(self) -> bool:
        """A search for adaptive steps in a kernel keeps no tape."""
        return self._fallback is None or self._fallback.prefers_two_passes

    def first_states(self) -> list[Tensor]:
        problem, call = self.problem, self.watcher.call_unrecorded
        if self._fallback or not problem.scheme.extra_state:
            return problem.working_states(problem.first_states(self.channels))
        functions = {n: functools.partial(call, f) for n, f in problem.equation.functions.items()}
        with without_autocast(problem.y0), one_thread():
            return problem.working_states(problem.first_states(self.channels, functions))

    def advance(self, grid: Grid, states: Sequence[Tensor], noise: Any) -> Solution:
        earlier, self.steps_taken = self.steps_taken, self.steps_taken + grid.steps
        if self._fallback:
            return self._step_by_step(grid, states, noise, earlier)
        scout, start, parts = None, 0, dict[int, Tensor]()
        try:
            if self._steady or self._is_steady(grid, states, noise):
                solution: Solution = self._kernel.advance(self._steady, grid, states, noise)
                return solution
            heard = Heard(noise)
            take = functools.partial(self._watched_step, earlier - grid.first_step)
            while start < grid.steps:
                if scout is None or scout.frontier <= start:
                    scout = Scout(take, grid, start, states, heard)
                record, stop = self._stretch(scout, grid, start, states, noise)
                if stop < grid.steps:
                    self._check_stretches(len(parts) + 1, grid.steps)
                scout.leave_draws_to_kernel()
                piece = grid.piece(start, stop)
                parts[start], states = self._kernel.advance(record, piece, states, heard)
                start = stop
        except NotFusableError as error:
            self._fall_back(error)
            if scout and scout.frontier > start and not self.problem.own:
                parts = {step: part for step, part in parts.items() if step < scout.origin}
                parts |= enumerate(scout.trajectories, scout.origin)
                start, states = scout.frontier, scout.states
            if start < grid.steps:
                rest = grid.piece(start, grid.steps)
                parts[start], states = self._step_by_step(rest, states, noise, earlier + start)
        return pieces.joined(list(parts.values())), list(states)

    def finish(self) -> None:
        """Leaves the counters in f and g where torchsde would have."""
        if not self._fallback:
            self._count(self.steps_taken, 0)

    def _count(self, earlier: int, coming: int) -> None:
        """Counts the `earlier` steps that a kernel took, before some that count for themselves."""
        missed, self._steps_counted = earlier - self._steps_counted, earlier + coming
        self.watcher.count(self._names, missed)

    def _shaped(self, states: Sequence[Tensor]) -> list[Tensor]:
        """A kernel's states have one axis besides the batch's."""
        pairs = zip(states, self.problem.state_shapes(self.channels), strict=True)
        return [x if x.dim() == len(shape) else x.reshape(shape) for x, shape in pairs]

    def _step_by_step(self, grid: Grid, states: Any, noise: Any, earlier: int) -> Solution:
        assert self._fallback is not None
        self._count(earlier, grid.steps)
        # A search for adaptive steps that began in a kernel may now have to keep its graph.
        keeps_graph = self._grad_enabled and not self.prefers_two_passes
        with torch.set_grad_enabled(torch.is_grad_enabled() or keeps_graph):
            return self._fallback.advance(grid, self._shaped(states), noise)

    def _watched_step(self, offset: int, step: Grid, states: Any, noise: Any) -> Any:
        stages: list[Stage] = []

        def call(name: str, *inputs: Tensor) -> Any:
            result, stage = self._later_call(name, *inputs)
            stages.append(stage)
            return result

        self._count(offset + step.first_step, 1)
        functions = {n: functools.partial(call, n) for n in self.problem.equation.functions}
        take = self._stepwise().take_steps
        if self.problem.own:
            take, step, noise = stand_in(self.problem, self.channels, step)
        run: pieces.Piece = functools.partial(take, functions, step, noise)
        if self.problem.save_memory and self._grad_enabled and step.first_step >= WATCHED_STEPS:
            # So long a watch must not keep its graph. Only the first run of a step is watched.
            plain, first = self.problem.equation.functions, [functions]
            run = functools.partial(
                recomputed,
                lambda x: take(first.pop() if first else plain, step, noise, x),
                plain.values(),
                [],
            )
        gradients = torch.set_grad_enabled(self._grad_enabled)
        with gradients, without_autocast(states[0]), unseen_by_checkpoints(), one_thread():
            solution = run(self._shaped(states))
        return *solution, [stages[position] for position in self._positions]

    def _trust(self, stages: list[Stage], steps: int) -> Trust:
        # An adaptive solve can turn back only in its first attempt, which has two steps.
        return Trust(stages, self.watcher.code, min(steps, 2) if self.problem.control else steps)

    def _asks_for_gradient(self, stages: list[Stage], y: Tensor) -> bool:
        """Whether Python was told that y needs no gradient, which a step may change."""
        was_told = any(stage.trace.saw_no_gradient for stage in stages)
        return was_told and self._grad_enabled and not y.requires_grad

    def _record(self, stages: list[Stage], grid: Grid, noise: Any) -> Record:
        def prepare(record: Record) -> None:
            self._kernel.prepare(record, grid, noise.bm is None)

        return record_of(stages, self.watcher.code, self.draws, prepare)

    def _is_steady(self, grid: Grid, states: Sequence[Tensor], noise: Any) -> bool:
        stages = self._stages
        is_plain = not (self._reads_time or self._asks_for_gradient(stages, states[0]))
        steps = (self.problem.grid if self.problem.own else grid).steps
        if is_plain and self.watcher.is_settled and not self._trust(stages, steps).steps_to_watch:
            self._steady = self._record(stages, grid, noise)
            self.watcher.keep_scripts(self.first.values())
        return self._steady is not None

    def _stretch(
        self, scout: Scout, grid: Grid, start: int, states: Sequence[Tensor], noise: Any
    ) -> tuple[Record, int]:
        """A record for the steps from `start`, and the step before which it ends."""
        problem, watcher, stages, length = self.problem, self.watcher, self._stages, 0
        times = times_of_calls(problem.scheme, *problem.equation.kind, self.draws)

        def calls_at(step: int) -> list[Stage]:
            return scout.calls_at(start + step, watcher.obstacles)

        def prepare(stages: list[Stage], steps: int) -> None:
            piece = grid.piece(start, start + steps)
            self._kernel.prepare(self._record(stages, piece, noise), piece, noise.bm is None)

        # Whether it takes this step's own calls, since earlier ones will not do.
        is_own = start > 0 or not watcher.is_settled or self._asks_for_gradient(stages, states[0])
        while not length:
            stages = shared(calls_at(0)) if is_own else stages
            if problem.own and any(stage.signature.reads_time for stage in stages):
                raise NotFusableError(_OWN_TIMES, "Keep t a tensor.")
            rest = grid.times[start:]
            pairs = zip(stages, times, strict=True)
            tracks = [Track(stage, watcher, rest, at, is_own) for stage, at in pairs]
            limit = min(track.length for track in tracks)
            if self._asks_for_gradient(stages, states[0]) and scout.states[0].requires_grad:
                limit = min(limit, 1)
            length = extent(tracks, limit, self._trust(stages, limit), watcher, calls_at, prepare)
            is_own = True
        watcher.keep_scripts(stage for stage in self.first.values() if stage in stages)
        self._stages, piece = stages, grid.piece(start, start + length)
        return self._record([track.over(length) for track in tracks], piece, noise), start + length

    def _check_stretches(self, count: int, steps: int) -> None:
        """Before yet another."""
        kind, how = NotFusableError, f"more than {_MAX_STRETCHES - 1} times"
        if count < _MAX_STRETCHES:
            if not self._must_pay or count == 1 or count * _STEPS_PER_STRETCH <= steps:
                return
            kind, how = NotWorthFusingError, "too often for fusing to pay"
        problem = f"branches on t, and the branch changes {how}"
        reads = ((s, c) for s in self._stages for c in s.trace.escapes if c.args[0].depends)
        where = (str(stage.recording.refusal(call.entry, problem)) for stage, call in reads)
        raise kind(next(where, f"f or g {problem}"), "Use torch.where, or index a tensor by t.")


def _own(y: Tensor) -> Tensor:
    """As in torchsde it shares y's memory, but f may hold y too, and this must be another.
    Its strides must not decide whether a call such as .contiguous() makes a copy.
    """
    return (y.view_as(y) if torch.is_grad_enabled() else y.detach()).contiguous()
