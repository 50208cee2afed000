"""What the Triton compile tests run in a process of their own, where nothing is interpreted."""

import contextlib
import functools
import io
import itertools
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import pytest
import torch

import fastsde
from bench.workloads import WORKLOADS
from fastsde.backends import node, operators
from fastsde.backends.choosing import first_use, trials
from fastsde.backends.segments import SegmentedBackend
from fastsde.cache import CACHE
from fastsde.kernels.triton import build
from fastsde.kernels.triton.generator import Precision
from fastsde.program.operations import PRIMITIVES
from fastsde.program.plan import make_plan
from fastsde.program.symbols import linear
from tests.backends import test_parity_operations as parity
from tests.support import model_with_path, run_program

H100 = build.Architecture(90, 227 << 10)
# Sources of a width, for each way that `regroup` is written.
REGROUPINGS = {
    "row_sum": (21, (tuple(range(21)),)),
    "broadcast_to": (1, ((0,),) * 21),
    "sum_neighbours": (256, tuple(tuple(range(j, j + 8)) for j in range(0, 256, 8))),
    "sum_at_once": (33, tuple(tuple(range(j, 33, 11)) for j in range(11))),
    "sum_in_turn": (21, tuple(tuple(range(j + 1)) for j in range(21))),
    "pick": (40, ((), (), *((j * j % 37,) for j in range(17)), ())),
}


class Report(NamedTuple):
    name: str
    shared_memory: int
    spilled_bytes: int
    streamed_weights: int
    cubin: bytes
    ptx: str
    # Before any optimisation.
    ir: str


@contextlib.contextmanager
def fresh_process(cache):
    """Yields call(function, *arguments), which runs there with an empty kernel cache."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("TRITON_INTERPRET", raising=False)
            patch.setenv("TRITON_CACHE_DIR", str(cache))
            patch.setenv("TRITON_DUMP_PTXAS_LOG", "1")
            pool.submit(int).result()
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def traced(solve):
    """The step program that `solve` runs, and the arrays that need a gradient."""
    found = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(operators, "choose", lambda *arguments: found.append(arguments))
        patch.setattr(node, "bind", lambda *arguments: None)
        CACHE.clear()
        solve()
    CACHE.clear()
    ((_, program, _, arrays, *_),) = found
    return program, tuple(position for position, array in enumerate(arrays) if array.requires_grad)


def model(channels, width, layers, method="euler"):
    sde, _, coeffs, times = model_with_path(
        fastsde.GSDE, 2, width, torch.float32, channels=channels, num_layers=layers
    )
    return traced(lambda: sde(coeffs.detach(), times, method=method))


def compile_plans(card, precision, plans):
    programs = itertools.chain.from_iterable(map(SegmentedBackend.kernel_programs, plans))
    return [compile_program(card, precision, program) for program in dict.fromkeys(programs)]


# Workloads of one width share their backward kernels.
@functools.cache
def compile_program(card, precision, program):
    with contextlib.redirect_stdout(io.StringIO()) as log, pytest.MonkeyPatch.context() as patch:
        # A cached kernel has no log.
        patch.setenv("TRITON_ALWAYS_COMPILE", "1")
        source, binary = build.compile_for(card, program, precision)
    return Report(
        source.name,
        binary.metadata.shared,
        int(re.findall(r"(\d+) bytes spill stores", log.getvalue())[-1]),
        len(set(source.weights) - source.tiling.resident),
        *(binary.asm[stage] for stage in ("cubin", "ptx", "source")),
    )


def compile_workload(card, precision, name):
    """The kernels for inference, for training from a tape and for training from checkpoints."""
    workload = WORKLOADS[name]
    program, wanted = model(workload.channels, workload.width, workload.layers)
    modes = [(None, False), (wanted, True), (wanted, False)]
    return compile_plans(card, precision, [make_plan(program, *mode) for mode in modes])


def compile_model(card, precision, *shape):
    return compile_plans(card, precision, [make_plan(*model(*shape), True)])


def compile_trials(card):
    plans, reports = [], []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trials, "make_plan", lambda *a: plans.append(make_plan(*a)) or plans[-1])
        for trial in first_use.TRIALS:
            if isinstance(trial, trials.SolveTrial):
                trial.run("cpu", torch.device("cpu"))
                reports += compile_plans(card, Precision(8 * trial.dtype.itemsize), plans[-1:])
    return reports


def every_operation():
    """In several programs, since the compiler's time grows as the square of a program's length."""

    def tensors(*shape):
        return torch.randn(shape, requires_grad=True)

    def structures(tracer, y, *others):
        for case in parity.CASES.values():
            y = case(tracer, y, tensors)
        return y, *others

    def primitives(tracer, y, *others):
        for op, (arity, _) in PRIMITIVES.items():
            y = y + y.apply(op, *[y, y + 1, y * -0.0][:arity])
        return y, *others

    def crossings(tracer, y, *others):
        for x, (_, sources) in zip(others, REGROUPINGS.values(), strict=True):
            y = y + linear(x.regroup(sources), tensors(parity.WIDTH, len(sources)))
        streamed = linear(linear(y, tensors(130, parity.WIDTH)).unary("neg"), tensors(70, 130))
        return y + streamed.sum_runs(70), *others

    widths = [parity.WIDTH, *(width for width, _ in REGROUPINGS.values())]
    states = [tensors(parity.BATCH, width) for width in widths]
    return [
        traced(functools.partial(run_program, "auto", step, states, parity.STEPS))[0]
        for step in (structures, primitives, crossings)
    ]


def compile_every_operation(card, precision):
    """Forward only: a derivative is made of the same operations."""
    plans = [make_plan(program, None, False) for program in every_operation()]
    return compile_plans(card, precision, plans)
