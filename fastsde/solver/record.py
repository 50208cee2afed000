"""Records a problem's f and g: once, and again only where they branch on t."""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastsde.capture import Capture, Stage
from fastsde.errors import NotFusableError, NotWorthFusingError
from fastsde.precision import is_autocasting, without_autocast
from fastsde.program.prologue import Sizes
from fastsde.program.rows import MAX_WIDTH
from fastsde.program.symbols import Symbol
from fastsde.schemes.base import Functions
from fastsde.schemes.calls import call_names, calls_at
from fastsde.solver.compile import Record
from fastsde.solver.problem import Problem
from fastsde.solver.single_thread import one_thread
from fastsde.torch_internals import FAULT, is_transformed

TRANSFORMED = "forward-mode differentiation or a torch.func transform is active"

_MAX_STRETCHES = 33
# A stretch costs about as much as this many steps taken one by one.
_STEPS_PER_STRETCH = 6
_FEWEST_STEPS_TO_FOLLOW = 8


class Recorded:
    """Making it calls each of the user's functions once, as torchsde does to check their shapes."""

    def __init__(self, problem: Problem, is_probe: bool = False, must_pay: bool = False) -> None:
        self.problem, equation, y0 = problem, problem.equation, problem.y0
        self.capture = Capture(problem.scheme.differentiates_g, is_probe, problem.save_memory)
        self.obstacles: list[NotFusableError] = []
        self.grad_enabled = torch.is_grad_enabled()
        self.channels = y0.shape[1]
        self.names: tuple[str, ...] = ()
        self._for_all_times = equation.known
        if FAULT or is_transformed():
            self.obstacles.append(NotFusableError(FAULT or TRANSFORMED))
        if must_pay and _is_one_small_step(problem):
            self.obstacles.append(NotWorthFusingError("one step of this method is quicker unfused"))
        if equation.known:
            self.channels = equation.noise_channels(y0, problem.bm, y0.shape[1])
        elif (self.obstacles or not len(y0) or not self._record(is_probe)) and not is_probe:
            self.channels = equation.check_by_calling(problem.first_time(), y0, problem.bm)
        if problem.dtype not in (torch.float32, torch.float64):
            self.obstacles.insert(0, NotFusableError(f"the state is {y0.dtype}"))
        if y0.shape[1] > MAX_WIDTH:
            self.obstacles.insert(0, NotFusableError(f"the state has over {MAX_WIDTH:,} channels"))

    def _record(self, is_probe: bool) -> bool:
        problem = self.problem
        self.names = call_names(problem.scheme, *problem.equation.kind)
        try:
            with without_autocast(problem.y0), one_thread():
                self.channels = problem.equation.check_by_calling(
                    problem.first_time(), problem.y0, problem.bm, self.capture.call, not is_probe
                )
        except NotFusableError as error:
            self.obstacles.append(error)
            self.capture.first.clear()
            return False
        self.obstacles += self.capture.obstacles(list(dict.fromkeys(self.names)))
        return True

    @property
    def reads_time(self) -> bool:
        """Whether f or g may have to run again, to see what Python does with t."""
        return any(self.capture.first[name].signature.reads_time for name in self.names)

    def check_pays(self) -> None:
        problem = self.problem
        if (problem.control or problem.grid.steps < _FEWEST_STEPS_TO_FOLLOW) and self.reads_time:
            raise NotWorthFusingError(
                "f or g hands t to Python, and with adaptive steps or so few, fusing would not pay",
                "Keep t a tensor.",
            )

    def stretches(
        self, times: Tensor, tabulates: bool, must_pay: bool
    ) -> list[tuple[int, int, Record]]:
        """(first step, end, record) for each run of steps in which f and g make the same calls."""
        steps = times.shape[0] - 1
        if self._for_all_times and tabulates:
            return [(0, steps, self._for_all_times)]
        all_calls = functools.cache(
            lambda: calls_at(self.problem.scheme, *self.problem.equation.kind, times)
        )
        found: list[tuple[int, int, Record]] = []
        start = 0
        while start < steps:
            stages, stop = [], steps
            for position, name in enumerate(self.names):
                at = functools.partial(_times_of, all_calls, position, start, stop)
                stage, length = self.capture.stage(name, at, tabulates)
                stages.append(stage)
                stop = stop if length is None else start + max(1, length)
            record = _joined(self.names, stages)
            self._for_all_times = record if tabulates and not self.reads_time else None
            found.append((start, stop, record.piece(0, stop - start) if record.tables else record))
            start = stop
            if start < steps and len(found) == _MAX_STRETCHES:
                raise self._too_many(
                    stages, NotFusableError, f"more than {_MAX_STRETCHES - 1} times"
                )
            if start < steps and must_pay and len(found) * _STEPS_PER_STRETCH > steps:
                raise self._too_many(stages, NotWorthFusingError, "too often for fusing to pay")
        return found

    def _too_many(
        self, stages: list[Stage], kind: type[NotFusableError], how: str
    ) -> NotFusableError:
        stage, call = next((s, c) for s in stages for c in s.trace.escapes if c.args[0].depends)
        where = stage.recording.refusal(call.entry, f"branches on t, and the branch changes {how}")
        return kind(str(where), "Use torch.where, or index a tensor by t.")

    def first_states(self) -> tuple[Tensor, ...]:
        """For a fused solve, whose f and g at the start are those that were recorded."""
        if self.problem.equation.known:
            return self.problem.first_states(self.channels)
        results = {
            name: lambda t, y, s=stage: s.recording.result
            for name, stage in self.capture.first.items()
        }
        return self.problem.first_states(self.channels, results)

    def count_calls(self, steps: int) -> None:
        """Leaves the counters in f and g where torchsde would have, after so many steps."""
        problem = self.problem
        if any(stage.recording.monitor.counts for stage in self.capture.first.values()):
            names = call_names(problem.scheme, *problem.equation.kind, repeats_calls=True)
            # A scheme with an extra state calls them once more, to start it.
            steps += bool(problem.scheme.extra_state and problem.extra_state is None)
            self.capture.count({name: n * steps for name, n in collections.Counter(names).items()})


def _is_one_small_step(problem: Problem) -> bool:
    """Recording costs more than such a step. Only a fused one obeys `seed` in dropout, or stays
    out of autocast.
    """
    if problem.grid.steps != 1 or problem.equation.known or problem.control:
        return False
    calls = call_names(problem.scheme, *problem.equation.kind)
    return len(calls) <= 2 and problem.seed is None and not is_autocasting(problem.y0)


def _times_of(calls: Callable[[], Any], position: int, start: int, stop: int) -> Tensor:
    return calls()[position][1][start:stop]


def _joined(names: Sequence[str], stages: list[Stage]) -> Record:
    distinct = list(dict.fromkeys(stages))
    inputs = [item for stage in distinct for item in stage.inputs]
    tables: tuple[int, ...] = ()
    if any(
        stage.recording.varying_numbers or stage.recording.varying_tensors for stage in distinct
    ):
        values = [value for stage in distinct for value in stage.signature.inputs]
        tables = tuple(position for position, value in enumerate(values) if value.depends)

    def functions(given: Sequence[Any], sizes: Sizes, lowerings: list[Any]) -> Functions:
        remaining = iter(given)
        own = {stage: list(itertools.islice(remaining, len(stage.inputs))) for stage in distinct}
        in_order = iter(stages)
        # Noise that a product has edited in place stays so for the step's later calls.
        edited: dict[Symbol, Symbol] = {}

        def call(times: Tensor, y: Symbol, *noise: Symbol) -> Any:
            stage, symbols = next(in_order), [y, *(edited.get(v, v) for v in noise)]
            lowerings.append(stage.lowering(own[stage], times, symbols, sizes))
            results = lowerings[-1].results()
            edited.update((v, results.pop()) for v in noise)
            return results[0] if len(results) == 1 else tuple(results)

        return dict.fromkeys(names, call)

    structure = (*names, *map(distinct.index, stages), *[stage.structure for stage in distinct])
    origin = tuple([function for stage in distinct for function in stage.recording.monitor.ran])
    return Record(structure, inputs, functions, tables, origin)
