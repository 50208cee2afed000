"""Joins the recorded calls of one step into the record from which a solver is built."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from fastsde.capture.stage import Stage
from fastsde.program.prologue import Sizes
from fastsde.program.symbols import Symbol
from fastsde.schemes.base import Functions
from fastsde.solver.compile import Record


def joined(stages: Sequence[Stage], code: Hashable, repeats_calls: bool) -> Record:
    """`stages` are in the order of the scheme's calls, and may repeat."""
    distinct, names = list(dict.fromkeys(stages)), [stage.name for stage in stages]
    inputs = [item for stage in distinct for item in stage.inputs]
    tables: tuple[int, ...] = ()
    if any(s.recording.varying_numbers or s.recording.varying_tensors for s in distinct):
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
    return Record(structure, inputs, functions, tables, code, repeats_calls)
