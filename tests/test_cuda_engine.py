"""What the parity suite leaves out: every shape of block, large programs, and the shim itself."""

import itertools
import random
import subprocess
import sys

import pytest
import torch

import fastsde
from fastsde import GSDE, LNSDE
from fastsde.backends.cuda_blocks import MAX_WORKERS
from fastsde.errors import KernelUnavailableError
from fastsde.program.symbols import linear
from tests.shim import ShimBackend, build, shaped
from tests.support import assert_same_solve, model_with_path, run_program

# Every (lanes, groups, rows per thread) that `choose_block` can return.
SHAPES = [
    (lanes, groups, rows)
    for lanes, groups, rows in itertools.product((32, 64, 128, 256), (1, 2, 4, 8), (1, 2, 4))
    if lanes * groups == MAX_WORKERS or (lanes * groups < MAX_WORKERS and rows == 1)
]


def check_model(sde, coeffs, times, **options):
    assert_same_solve(
        lambda: sde(coeffs, times, backend="cuda", seed=1, **options),
        lambda: sde(coeffs, times, backend="torch", seed=1, **options),
        [coeffs, *sde.parameters()],
    )


@pytest.mark.parametrize("resident", [0, 99], ids=["streamed", "resident"])
@pytest.mark.parametrize(("lanes", "groups", "rows"), SHAPES)
def test_every_shape_of_block(monkeypatch, dtype, lanes, groups, rows, resident):
    ShimBackend(shaped(lanes, groups, rows, resident)).install(monkeypatch)
    # One full block, and one with a single row.
    sde, _, coeffs, times = model_with_path(GSDE, groups * rows + 1, 37, dtype, points=4)
    check_model(sde, coeffs, times)


def test_a_rows_values_do_not_depend_on_the_block(monkeypatch, dtype):
    sde, _, coeffs, times = model_with_path(GSDE, 9, 37, dtype)
    results = []
    for adjust in (None, shaped(64, 4, 2), shaped(32, 1, 4, resident=1)):
        ShimBackend(adjust).install(monkeypatch)
        results.append(sde(coeffs, times, backend="cuda", seed=1))
    assert all(torch.equal(result, results[0]) for result in results[1:])


def recording(blocks):
    return lambda block, *_: blocks.append(block) or block


def test_a_large_batch_gets_more_rows_to_a_block(monkeypatch):
    blocks = []
    ShimBackend(recording(blocks)).install(monkeypatch)
    sde, _, coeffs, times = model_with_path(LNSDE, 270, 5, points=3)
    check_model(sde, coeffs, times)
    assert blocks[-1].groups * blocks[-1].rows_per_thread == 4


def test_short_of_memory_it_streams_weights_and_then_drops_feeders(monkeypatch):
    sde, _, coeffs, times = model_with_path(GSDE, 2, 40, points=3)
    found = []
    for shared_bytes in (64_000, 24_000, 5_000):
        blocks = []
        ShimBackend(recording(blocks), shared_bytes=shared_bytes).install(monkeypatch)
        check_model(sde, coeffs, times)
        assert max(block.shared_bytes for block in blocks) <= shared_bytes
        backward = blocks[-1]
        streams = backward.resident_bytes < backward.lowered.boundaries[-1]
        found.append((streams, backward.feeder_warps > 0))
    assert found == [(False, True), (True, True), (True, False)]


@pytest.mark.parametrize("fed", [True, False])
@pytest.mark.parametrize(
    ("method", "sde_type"),
    [("srk", "ito"), ("milstein", "ito"), ("reversible_heun", "stratonovich")],
)
def test_long_programs_and_several_states(monkeypatch, memory, method, sde_type, fed):
    ShimBackend(shaped(groups=2, rows_per_thread=2, resident=2, fed=fed)).install(monkeypatch)
    sde, y0, coeffs, _ = model_with_path(GSDE, 5, 35, num_layers=3)
    sde.sde_type = sde_type
    options = {"method": method, "dt": 0.2, "seed": 1}
    assert_same_solve(
        lambda: fastsde.sdeint(sde, y0, [0, 0.5, 1], backend="cuda", **options),
        lambda: fastsde.sdeint(sde, y0, [0, 0.5, 1], backend="torch", **options),
        [y0, coeffs, *sde.parameters()],
    )


def test_wide_regroupings_and_many_weights(monkeypatch):
    ShimBackend().install(monkeypatch)
    y0 = torch.randn(3, 40, dtype=torch.float64, requires_grad=True)
    weights = [
        (torch.randn(n, 40, dtype=y0.dtype) / 6).requires_grad_() for n in [40] * 12 + [1200]
    ]

    def step(tracer, y):
        for weight in weights:
            y = torch.tanh(linear(y, weight))
        return (y * tracer.draw("normal", 30).widen(1200)).sum_runs(30)

    assert_same_solve(
        lambda: run_program("cuda", step, [y0], steps=2),
        lambda: run_program("torch", step, [y0], steps=2),
        [y0, *weights],
    )


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_reuse_registers_safely(monkeypatch, seed):
    ShimBackend(shaped(lanes=64, resident=1, fed=seed % 2 == 0)).install(monkeypatch)
    widths = (1, 5, 70)
    states = [torch.randn(2, width, dtype=torch.float64, requires_grad=True) for width in widths]
    weights = {
        (a, b): (torch.randn(b, a, dtype=torch.float64) / a).requires_grad_()
        for a, b in itertools.product(widths, repeat=2)
    }

    def step(tracer, *symbols):
        choose = random.Random(seed).choice
        latest = dict(zip(widths, symbols, strict=True))
        for _ in range(25):
            source, width = choose(widths), choose(widths)
            shuffle = tuple((choose(range(source)),) for _ in range(width))
            term = choose(
                [
                    linear(latest[source], weights[source, width]),
                    latest[source].regroup(shuffle),
                    tracer.draw("normal", width),
                    latest[1],
                ]
            )
            latest[width] = torch.sin(latest[width]) + 0.5 * term
        return tuple(latest.values())

    assert_same_solve(
        lambda: run_program("cuda", step, states, steps=2),
        lambda: run_program("torch", step, states, steps=2),
        [*states, *weights.values()],
    )


def test_offsets_past_32_bits(monkeypatch, tmp_path):
    ShimBackend().install(monkeypatch)
    stride = 2**31 + 8
    # A sparse file: only the pages that are touched exist.
    storage = torch.from_file(str(tmp_path / "sparse"), shared=True, size=2 * stride + 8)
    y0 = torch.ones(2, 4)
    table = storage.as_strided((2, 2, 4), (stride, stride + 4, 1)).copy_(torch.randn(2, 2, 4))
    _, final = run_program("cuda", lambda t, y: y * t.table(table, True, True), [y0], steps=2)
    assert torch.equal(final, table[0] * table[1])


def test_a_card_that_cannot_be_opened_is_unavailable():
    with pytest.raises(KernelUnavailableError, match=r"cuda:3 .*invalid device ordinal"):
        ShimBackend(index=3)


def test_a_failed_launch_raises(monkeypatch):
    ShimBackend(lambda block, *_: block._replace(register_bytes=1 << 20)).install(monkeypatch)
    with pytest.raises(RuntimeError, match="could not launch a kernel: invalid configuration"):
        run_program("cuda", lambda tracer, y: y * y, [torch.ones(1, 1)])


def solve_without_barrier(monkeypatch, number):
    """Whether the result is still right, and how many barriers the step should have."""
    barriers = []

    def adjust(block, *_):
        loop = list(block.lowered.loop)
        barriers[:] = [position for position, command in enumerate(loop) if command.barrier]
        if number is not None:
            loop[barriers[number]] = loop[barriers[number]]._replace(barrier=False)
        return block._replace(lowered=block.lowered._replace(loop=loop))

    ShimBackend(adjust).install(monkeypatch)
    sde, _, coeffs, times = model_with_path(GSDE, 2, 40, num_layers=2, activation="tanh")
    with torch.no_grad():
        results = [sde(coeffs, times, backend=name, seed=1) for name in ("cuda", "torch")]
    return torch.allclose(*results, rtol=1e-9, atol=0), len(barriers)


@pytest.mark.skipif(build.sanitizer() == "tsan", reason="races on purpose")
def test_every_barrier_is_needed_and_the_shim_notices_its_loss(monkeypatch):
    right, count = solve_without_barrier(monkeypatch, None)
    assert right
    assert count >= 2
    for number in range(count):
        assert not solve_without_barrier(monkeypatch, number)[0]


OVERRUN = """
short = lambda block, *_: block._replace(register_bytes=block.register_bytes - 16)
ShimBackend(short).install(patch)
run_program("cuda", lambda tracer, y: y * y, [torch.ones(1, 8)])
"""
PLANTED = {
    "asan": (OVERRUN, "AddressSanitizer: use-after-poison"),
    "tsan": ("solve_without_barrier(patch, 0)", "ThreadSanitizer: data race"),
}


@pytest.mark.skipif(build.sanitizer() is None, reason="`make cuda-checks` loads the sanitizers")
def test_the_sanitizer_reports_a_planted_fault():
    fault, report = PLANTED[build.sanitizer()]
    script = f"from {__name__} import *\npatch = pytest.MonkeyPatch()\n{fault}"
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=build.ROOT, capture_output=True, text=True
    )
    assert result.returncode
    assert report in result.stderr
