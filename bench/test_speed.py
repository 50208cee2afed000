"""Time. A machine's speed drifts, so the contenders for one row take turns, three times over."""

import functools
import itertools

import pytest
import torch
import torchsde

import fastsde
from bench import peers
from bench.user_models import LatentSDE, MatrixSDE, PlainGSDE
from bench.workloads import WORKLOADS, Case, Workload
from fastsde.backends import cpu

TURNS = range(3)


def shaped(batch, width, layers=2):
    return Workload(f"batch {batch}, width {width}, {layers} deep", batch, 50, 8, width, layers)


GRID = [
    *itertools.starmap(shaped, itertools.product((16, 128, 1024), (16, 32, 64, 128), (1, 2, 3, 4))),
    *itertools.starmap(shaped, itertools.product((16, 1024), (20, 100, 256, 512))),
    shaped(128, 1024),
]
# torchsde does all that the loop does, and more. torch.compile takes a quarter of a minute for each
# shape, and can win only where products dominate.
GRID_RUNS = [
    (workload, turn, contender)
    for workload, turn, contender in itertools.product(GRID, TURNS, peers.CONTENDERS)
    if contender != "torchsde"
    and (contender != "compiled" or (workload.width >= 256 and workload.batch > 16))
]
USERS_RUNS = [
    (name, method, turn, contender)
    for name, method in [*((name, "euler") for name in WORKLOADS), ("motions", "srk")]
    for turn in TURNS
    for contender in ("fastsde", "built-in", "torchsde", "jax")
    if contender != "jax" or method == "euler"
]
FEW_ROWS = [shaped(batch, width) for width in (32, 128) for batch in (1, 2, 4, 16)]

# A row's contenders share one model and its data.
case_of = functools.lru_cache(maxsize=1)(Case)
in_turns = pytest.mark.parametrize("turn", TURNS)


@in_turns
def test_peak(measure, turn):
    rounds = 1 << 20
    facts = {"flops": cpu.spin(rounds), "threads": torch.get_num_threads()}
    measure(lambda: cpu.spin(rounds), "limit", "peak", "fastsde", seconds=0.4, **facts)


def test_large_matrix_product(measure):
    matrix = torch.randn(2048, 2048)
    measure(lambda: matrix @ matrix, "limit", "product", "torch", seconds=1, flops=2 * 2048**3)


@pytest.mark.parametrize("contender", peers.CONTENDERS)
@in_turns
@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.parametrize("mode", ["training", "inference"])
def test_built_in(take_turn, mode, name, turn, contender):
    workload = WORKLOADS[name]
    take_turn(
        lambda: peers.CONTENDERS[contender](case_of(workload), mode == "training"),
        mode,
        name,
        contender,
        flops=workload.training_flops,
    )


@pytest.mark.parametrize(("name", "method", "turn", "contender"), USERS_RUNS)
def test_users_module(take_turn, name, method, turn, contender):
    def build():
        case = case_of(WORKLOADS[name])
        if contender == "built-in":
            return peers.fused(case, True, method)
        if contender == "jax":
            return peers.jax_scan(case, True)
        return peers.CONTENDERS[contender](case, True, method, PlainGSDE(case))

    take_turn(build, "captured", f"{name}, {method}", contender)


@pytest.mark.parametrize("contender", ["fastsde", "torchsde"])
@in_turns
def test_latent_sde_with_logqp(take_turn, turn, contender):
    dt = 2.0**-7
    ts, y0 = torch.arange(101) * dt, torch.randn(256, 4)
    sde = LatentSDE(ts, len(y0))

    def result():
        if contender == "fastsde":
            ys, divergence = fastsde.sdeint(sde, y0, ts, None, "euler", dt, logqp=True)
        else:
            bm = peers.hinted_brownian(y0, 100 * dt, dt, "euler", extra_channels=1)
            ys, divergence = torchsde.sdeint(sde, y0, ts, bm, "euler", dt, logqp=True)
        return ys.mean() + divergence.mean()

    take_turn(
        lambda: peers.as_work(result, sde.parameters(), True),
        "captured",
        "latent SDE, logqp",
        contender,
    )


@pytest.mark.parametrize("contender", ["fastsde", "torchsde", "loop"])
@in_turns
@pytest.mark.parametrize("row", ["general noise", "controlled term"])
def test_a_matrix_for_each_row(take_turn, row, turn, contender):
    def build():
        case = case_of(Workload("matrix", 256, 50, 16, 64, 1))
        sde = MatrixSDE(case, controlled=row == "controlled term")
        if contender == "loop":
            return peers.module_loop(case, sde)
        return peers.CONTENDERS[contender](case, True, "euler", sde)

    take_turn(build, "captured", row, contender)


@pytest.mark.parametrize("contender", ["fastsde", "torchsde"])
@in_turns
@pytest.mark.parametrize("name", ["motions", "mujoco"])
@pytest.mark.filterwarnings("ignore::fastsde.FallbackWarning")
def test_a_module_that_cannot_fuse(take_turn, name, turn, contender):
    def build():
        case = Case(WORKLOADS[name])
        sde = PlainGSDE(case)
        sde.gamma.register_forward_hook(lambda module, x, out: setattr(module, "last", out))
        return peers.CONTENDERS[contender](case, True, "euler", sde)

    take_turn(build, "captured", f"{name}, not fused", contender)


@pytest.mark.full
@pytest.mark.parametrize(
    ("workload", "turn", "contender"), GRID_RUNS, ids=lambda item: getattr(item, "name", item)
)
def test_grid(take_turn, workload, turn, contender):
    take_turn(
        lambda: peers.CONTENDERS[contender](case_of(workload), True),
        "grid",
        workload.name,
        contender,
        seconds=0.07,
    )


@pytest.mark.full
@pytest.mark.parametrize("contender", ["fastsde", "loop", "jax", "diffrax"])
@in_turns
@pytest.mark.parametrize("workload", FEW_ROWS, ids=lambda workload: workload.name)
@pytest.mark.parametrize("mode", ["training", "inference"])
def test_few_rows(take_turn, mode, workload, turn, contender):
    take_turn(
        lambda: peers.CONTENDERS[contender](case_of(workload), mode == "training"),
        "few rows",
        f"{mode}, width {workload.width}, batch {workload.batch}",
        contender,
        seconds=0.05,
    )


@pytest.mark.full
def test_speech_with_its_whole_tape(measure):
    speech, before = WORKLOADS["speech"], fastsde.set_tape_budget(2**30)
    try:
        work = peers.fused(Case(speech), True)
        measure(work, "limit", "whole tape", "fastsde", flops=speech.training_flops)
    finally:
        fastsde.set_tape_budget(before)


@pytest.mark.full
@pytest.mark.parametrize("change", ["as it is", "steps", "batch"])
@in_turns
@pytest.mark.parametrize("name", WORKLOADS)
def test_scaling(take_turn, name, turn, change):
    workload = WORKLOADS[name]
    workload = workload.times_ten(change) if change != "as it is" else workload
    take_turn(lambda: peers.fused(Case(workload), True), "scaling", name, change)
