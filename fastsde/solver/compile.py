"""From a record of f and g to a `Solver`, which is looked up by the record's structure."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastsde.brownian import from_normals
from fastsde.cache import CACHE
from fastsde.errors import NotFusableError
from fastsde.own_times import resting
from fastsde.precision import without_autocast
from fastsde.program.graph import Program
from fastsde.program.prologue import Sizes, Writer, stand_in
from fastsde.program.symbols import BROWNIAN_STREAM, LEVY_AREA_STREAM, Tracer
from fastsde.program.time_program import translate
from fastsde.program.wiring import wire
from fastsde.schemes.base import Field, Functions, Scheme, Step
from fastsde.single_thread import one_thread
from fastsde.solver.solver import Solver
from fastsde.torch_internals import unseen_by_checkpoints

# Enough to tell the axis of the steps from one that broadcasts.
_PROBE_STEPS = 3


class Record(NamedTuple):
    """An SDE's functions over a stretch of time."""

    structure: Hashable
    # The tensors and numbers that they use.
    inputs: Sequence[Any]
    # (inputs, sizes, a list to which each Lowering is added) -> the functions on symbols
    functions: Callable[[Sequence[Any], Sizes, list[Any]], Functions]
    # The positions of the inputs that have an entry for each step.
    tables: tuple[int, ...] = ()
    # Equal for the same lines of code, which a refusal names. None for a built-in model.
    origin: Hashable = None
    # Whether a step makes every call that torchsde would, since each draws anew.
    repeats_calls: bool = False

    def piece(self, start: int, stop: int) -> "Record":
        if not self.tables:
            return self
        inputs = [x[start:stop] if i in self.tables else x for i, x in enumerate(self.inputs)]
        return self._replace(inputs=inputs)


class Setting(NamedTuple):
    """All else that decides a solver."""

    scheme: Scheme
    noise_type: str
    sde_type: str
    # Of y and the scheme's extra state.
    widths: tuple[int, ...]
    channels: int
    dtype: torch.dtype
    device: torch.device
    grad_enabled: bool
    # If not, the increments are read from tables.
    draws_noise: bool
    time_dtype: torch.dtype
    time_device: torch.device
    # If so, the record's inputs end with each row's first time and state.
    has_own_times: bool = False


def compiled(record: Record, setting: Setting, times: Tensor, batch: int) -> Solver:
    key: tuple[Any, ...] = (record.structure, record.repeats_calls, setting)
    solver: Solver | None = CACHE.get(key)
    if solver is not None and solver.batch not in (None, batch):
        solver = CACHE.get(key := (*key, batch))
    if solver is not None:
        return solver
    if refusal := CACHE.get((key, batch, record.origin)):
        raise NotFusableError(*refusal)
    try:
        with one_thread(), without_autocast(torch.empty(0, device=setting.device)):
            solver = _compile(record, setting, times, batch)
    except NotFusableError as error:
        CACHE.put((key, batch, record.origin), (str(error), error.advice), 1 << 16)
        raise
    return CACHE.put(key, solver, solver.size)


def _compile(record: Record, setting: Setting, times: Tensor, batch: int) -> Solver:
    def at_start(table: Tensor, length: int) -> Tensor:
        return table[:1].expand(length, *table.shape[1:]).contiguous()

    with torch.set_grad_enabled(setting.grad_enabled), unseen_by_checkpoints():
        inputs = [
            stand_in(at_start(item, _PROBE_STEPS) if position in record.tables else item)
            for position, item in enumerate(record.inputs)
        ]
        times, sizes = (
            at_start(times, _PROBE_STEPS + 1),
            Sizes(stand_in(_PROBE_STEPS), stand_in(batch)),
        )
        increments = [
            torch.empty(1, 1, setting.channels, dtype=setting.dtype, device=setting.device)
            for _ in range(0 if setting.draws_noise else 1 + setting.scheme.needs_dU)
        ]
        lowerings: list[Any] = []
        try:
            with Writer(times, sizes, inputs, record.tables) as writer:
                count = len(inputs) - 2 * setting.has_own_times
                functions = record.functions(inputs[:count], sizes, lowerings)
                program, arrays = build(
                    functions,
                    setting,
                    times,
                    sizes.batch,
                    increments,
                    record.repeats_calls,
                    inputs[count:],
                )
                time = translate(writer, program, arrays, Tracer(setting.dtype, setting.device))
                wiring, names = wire(writer, program, arrays, time)
        except (RuntimeError, TypeError, IndexError) as error:
            if record.origin is None or isinstance(error, torch.OutOfMemoryError):
                raise
            raise NotFusableError(f"compiling f and g raised {error!r}") from error
    kinds = {id(table): kind for kind, table in enumerate(increments)}
    checks = [table for lowering in lowerings for table in lowering.checks]
    # A built-in model's structure has its weights' shapes as they are.
    is_tied = bool(lowerings and time and batch > 1 and batch in time.widths)
    return Solver(
        wiring,
        writer.finish(names, checks),
        writer.finish(list(map(writer.name_of, arrays)), checks),
        [kinds[id(array)] for array in arrays if id(array) in kinds],
        batch if is_tied or any(lowering.is_tied_to_batch for lowering in lowerings) else None,
        is_users=record.origin is not None,
    )


def build(
    functions: Functions,
    setting: Setting,
    times: Tensor,
    batch: int,
    increments: Sequence[Tensor] = (),
    repeats_calls: bool = False,
    origin: Sequence[Tensor] = (),
) -> tuple[Program, list[Tensor]]:
    """Takes one step on symbols. Gives the step program, and its arrays for these times."""
    tracer, scheme = Tracer(setting.dtype, setting.device, batch), setting.scheme
    states = [tracer.state(width) for width in setting.widths]
    t0, t1 = times[:-1], times[1:]
    dt = t1 - t0
    if origin:
        t0, t1, dt = resting.times_of_steps(times, origin[0])
    noise: Sequence[Any] = [
        tracer.table(table, per_step=True, per_row=True) for table in increments
    ]
    if setting.draws_noise and setting.channels:
        draw = functools.partial(tracer.draw, "normal", setting.channels)
        noise = from_normals(
            draw(BROWNIAN_STREAM),
            draw(LEVY_AREA_STREAM) if scheme.needs_dU else None,
            tracer.lift(dt) if origin else dt,
        )
    field = Field(functions, setting.noise_type, setting.sde_type, repeats_calls)
    step = Step(t0, t1, dt, *noise)
    if origin:
        y0, rests = tracer.table(origin[1], per_row=True), tracer.lift(dt).equals(resting.INSTANT)
        next_states = resting.next_states(scheme, field, step, states, y0, rests.choose)
    else:
        next_states = scheme.next_states(field, step, *states)
    if tuple(state.width for state in next_states) != setting.widths:
        raise ValueError(f"The SDE's functions do not return y0's {setting.widths[0]} channels.")
    return tracer.finish(next_states)


def widths_of(shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    return tuple([int(math.prod(shape[1:])) for shape in shapes])
