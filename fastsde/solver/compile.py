"""From a record of f and g to a compiled step, which is looked up by the record's structure."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastsde.brownian import from_normals
from fastsde.cache import CACHE
from fastsde.errors import NotFusableError
from fastsde.program.graph import Program
from fastsde.program.prologue import Prologue, Sizes, Writer, stand_in
from fastsde.program.symbols import BROWNIAN_STREAM, LEVY_AREA_STREAM, Tracer
from fastsde.schemes.base import Field, Functions, Scheme, Step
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
    # As in Field.
    repeats_calls: bool = False

    def piece(self, start: int, stop: int) -> "Record":
        inputs = [x[start:stop] if i in self.tables else x for i, x in enumerate(self.inputs)]
        return self._replace(inputs=inputs)


class Setting(NamedTuple):
    """All else that decides a compiled step."""

    scheme: Scheme
    noise_type: str
    sde_type: str
    # Of y and the scheme's extra state.
    widths: tuple[int, ...]
    channels: int
    # If not, the increments are read from tables.
    draws_noise: bool
    dtype: torch.dtype
    device: torch.device
    time_dtype: torch.dtype
    time_device: torch.device
    grad_enabled: bool


class CompiledStep(NamedTuple):
    """It holds no tensor of the user's. The cache keeps its program's plans beside it."""

    program: Program
    # Gives the program's arrays, with None for tables of increments.
    prologue: Prologue
    # (position among the arrays, 0 for dW or 1 for dU)
    increments: tuple[tuple[int, int], ...]
    draws_dropout: bool
    # Set only if some width equals the batch size, so that the structure cannot tell them apart.
    batch: int | None


def compiled(record: Record, setting: Setting, times: Tensor, batch: int) -> CompiledStep:
    key: tuple[Any, ...] = (record.structure, setting)
    step = CACHE.get(key)
    if step is not None and step.batch not in (None, batch):
        step = CACHE.get(key := (*key, batch))
    if step is not None:
        return step
    if refusal := CACHE.get((key, batch, record.origin)):
        raise NotFusableError(*refusal)
    try:
        step = _compile(record, setting, times, batch)
    except NotFusableError as error:
        CACHE.put((key, batch, record.origin), (str(error), error.advice), 1 << 16)
        raise
    return CACHE.put(key, step, step.program.size + step.prologue.size)


def _compile(record: Record, setting: Setting, times: Tensor, batch: int) -> CompiledStep:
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
                functions = record.functions(inputs, sizes, lowerings)
                program, arrays = build(
                    functions, setting, times, sizes.batch, increments, record.repeats_calls
                )
        except (RuntimeError, TypeError, IndexError) as error:
            if record.origin is None or isinstance(error, torch.OutOfMemoryError):
                raise
            raise NotFusableError(f"compiling f and g raised {error!r}") from error
    kinds = {id(table): kind for kind, table in enumerate(increments)}
    prologue = writer.finish(
        [None if id(array) in kinds else array for array in arrays],
        [table for lowering in lowerings for table in lowering.checks],
    )
    return CompiledStep(
        program,
        prologue,
        tuple((i, kinds[id(array)]) for i, array in enumerate(arrays) if id(array) in kinds),
        any(node.op == "uniform" for node in program.nodes),
        batch if any(lowering.is_tied_to_batch for lowering in lowerings) else None,
    )


def build(
    functions: Functions,
    setting: Setting,
    times: Tensor,
    batch: int,
    increments: Sequence[Tensor] = (),
    repeats_calls: bool = False,
) -> tuple[Program, list[Tensor]]:
    """Takes one step on symbols. Gives the step program, and its arrays for these times."""
    tracer, scheme = Tracer(setting.dtype, setting.device, batch), setting.scheme
    states = [tracer.state(width) for width in setting.widths]
    t0, t1 = times[:-1], times[1:]
    dt = t1 - t0
    noise: Sequence[Any] = [
        tracer.table(table, per_step=True, per_row=True) for table in increments
    ]
    if setting.draws_noise:
        draw = functools.partial(tracer.draw, "normal", setting.channels)
        noise = from_normals(
            draw(BROWNIAN_STREAM), draw(LEVY_AREA_STREAM) if scheme.needs_dU else None, dt
        )
    field = Field(functions, setting.noise_type, setting.sde_type, repeats_calls)
    next_states = scheme.next_states(field, Step(t0, t1, dt, *noise), *states)
    if tuple(state.width for state in next_states) != setting.widths:
        raise ValueError(f"The SDE's functions do not return y0's {setting.widths[0]} channels.")
    return tracer.finish(next_states)


def widths_of(shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    return tuple([int(math.prod(shape[1:])) for shape in shapes])
