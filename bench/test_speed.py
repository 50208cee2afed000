"""Time. Contenders for one row run next to each other, since a machine's speed drifts."""

import itertools

import pytest
import torch
import torchsde

import fastsde
from bench import peers
from bench.user_models import LatentSDE, PlainGSDE
from bench.workloads import WORKLOADS, Case, Workload

GRID = [
    Workload(f"batch {batch}, width {width}, {layers} deep", batch, 50, 8, width, layers)
    for batch, width, layers in [
        *itertools.product((16, 128, 1024), (16, 32, 64, 128), (1, 2, 3, 4)),
        *itertools.product((16, 1024), (20, 100, 256, 512), (2,)),
    ]
]
# torch.compile takes half a minute for each shape, and can win only where products dominate.
GRID_RUNS = [
    (workload, contender)
    for workload in GRID
    for contender in peers.CONTENDERS
    if contender != "compiled" or workload.width >= 256
]


def test_large_matrix_product(measure):
    matrix = torch.randn(2048, 2048)
    measure(
        lambda: matrix @ matrix,
        "limit",
        "product",
        "torch",
        flops=2 * 2048**3,
        threads=torch.get_num_threads(),
    )


@pytest.mark.parametrize("contender", peers.CONTENDERS)
@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.parametrize("mode", ["training", "inference"])
def test_built_in(measure, mode, name, contender):
    workload = WORKLOADS[name]
    work = peers.CONTENDERS[contender](Case(workload), mode == "training")
    measure(work, mode, name, contender, flops=workload.training_flops)


@pytest.mark.parametrize("contender", ["fastsde", "torchsde"])
@pytest.mark.parametrize(
    ("name", "method"), [*((name, "euler") for name in WORKLOADS), ("motions", "srk")]
)
def test_users_module(measure, name, method, contender):
    case = Case(WORKLOADS[name])
    work = peers.CONTENDERS[contender](case, True, method, PlainGSDE(case))
    measure(work, "captured", f"{name}, {method}", contender)


@pytest.mark.parametrize("contender", ["fastsde", "torchsde"])
def test_latent_sde_with_logqp(measure, contender):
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

    measure(
        peers.as_work(result, sde.parameters(), True), "captured", "latent SDE, logqp", contender
    )


@pytest.mark.parametrize("contender", ["fastsde", "torchsde"])
@pytest.mark.parametrize("name", ["motions", "mujoco"])
@pytest.mark.filterwarnings("ignore::fastsde.FallbackWarning")
def test_a_module_that_cannot_fuse(measure, name, contender):
    case = Case(WORKLOADS[name])
    sde = PlainGSDE(case)
    sde.gamma.register_forward_hook(lambda *args: None)
    measure(
        peers.CONTENDERS[contender](case, True, "euler", sde),
        "captured",
        f"{name}, not fused",
        contender,
    )


@pytest.mark.full
@pytest.mark.parametrize(
    ("workload", "contender"), GRID_RUNS, ids=lambda item: getattr(item, "name", item)
)
def test_grid(measure, workload, contender):
    measure(
        peers.CONTENDERS[contender](Case(workload), True),
        "grid",
        workload.name,
        contender,
        seconds=0.2,
    )


@pytest.mark.full
@pytest.mark.parametrize("change", ["as it is", "steps", "batch"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_scaling(measure, name, change):
    workload = WORKLOADS[name]
    workload = workload.times_ten(change) if change != "as it is" else workload
    measure(peers.fused(Case(workload), True), "scaling", name, change)
