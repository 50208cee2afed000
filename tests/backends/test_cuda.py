"""The generated kernels' machine code in the simulator, which also checks races and addresses."""

import itertools
import math
import random

import pytest
import torch

import fastsde
from fastsde import GSDE, LNSDE, FallbackWarning, cli
from fastsde.backends import cuda
from fastsde.backends.choosing import registry
from fastsde.errors import KernelUnavailableError
from fastsde.kernels.cuda.team import Team
from fastsde.program.operations import POINTWISE
from fastsde.program.symbols import linear
from tests.simulated import SimulatedBackend
from tests.support import (
    assert_matches,
    assert_same_solve,
    force_replay,
    model_with_path,
    run_program,
    values_and_gradients,
)

SINGLE = torch.float32
TEAMS = {
    "four-lanes": Team(4),
    "warp": Team(32),
    "tensor-cores": Team(24, 2, tensor_cores=True),
    "four-rows": Team(64, 4),
    "one-wide-row": Team(128),
}


def leaves(*shapes, dtype=SINGLE):
    return [(torch.randn(s, dtype=dtype) / s[-1] ** 0.5).requires_grad_() for s in shapes]


def check_model(sde, coeffs, times, **options):
    assert_same_solve(
        lambda: sde(coeffs, times, backend="cuda", seed=1, **options),
        lambda: sde(coeffs, times, backend="torch", seed=1, **options),
        [coeffs, *sde.parameters()],
    )


def check_step(step, states, others=(), **options):
    assert_same_solve(
        lambda: run_program("cuda", step, states, **options),
        lambda: run_program("torch", step, states, **options),
        [*states, *others],
    )


def in_matrix(cases, but):
    return [case if case in but else pytest.param(case, marks=pytest.mark.matrix) for case in cases]


@pytest.mark.parametrize("team", in_matrix(TEAMS, but=["tensor-cores"]))
def test_each_team_with_blocks_that_take_several_tiles(monkeypatch, memory, team):
    backend = SimulatedBackend(TEAMS[team], multiprocessors=1).install(monkeypatch)
    batch = {"four-lanes": 67, "warp": 17}.get(team, 4 * TEAMS[team].all_rows + 1)
    sde, _, coeffs, times = model_with_path(GSDE, batch, 37, SINGLE, activation="tanh", points=6)
    check_model(sde, coeffs, times)
    blocks = {
        name: max(x.blocks for x in backend.launches if x.name == name)
        for name in ("forward", "backward")
    }
    assert blocks["backward"] < blocks["forward"]


@pytest.mark.matrix
def test_an_epoch_of_the_train_command_equals_the_cpus(monkeypatch, tmp_path):
    estimators = pytest.importorskip("fastsde.estimators")

    def trained(name):
        command = "train BasicMotions --drop 0.5 --model gsde --max-epochs 1 --quiet -o"
        assert not cli.main([*command.split(), str(tmp_path / name)])
        return estimators.load(tmp_path / name).history_

    expected = trained("cpu.npz")
    backend = SimulatedBackend().install(monkeypatch)
    monkeypatch.setitem(registry.AUTO, "cpu", ("cuda",))
    for name, losses in trained("cuda.npz").items():
        assert losses == pytest.approx(expected[name], rel=1e-5)
    assert any(launch.name == "backward" for launch in backend.launches)


def test_a_training_step_on_basic_motions_with_gaps_equals_the_cpus(monkeypatch):
    datasets = pytest.importorskip("sktime.datasets")
    x, labels = datasets.load_basic_motions("train", return_type="numpy3D")
    x = torch.from_numpy(x).float().mT[:32]
    x = (x - x.mean((0, 1))) / x.std((0, 1))
    x[torch.rand(x.shape) < 0.5] = math.nan
    times = torch.linspace(0, 1, 100)
    x = torch.cat([times.expand(32, -1)[..., None], x], -1)
    coeffs = fastsde.hermite_cubic_coefficients_with_backward_differences(x, times)
    targets = torch.tensor([sorted(set(labels)).index(label) for label in labels[:32]])
    sde, head = GSDE(7, 32, 2), torch.nn.Linear(32, 4)
    backend = SimulatedBackend().install(monkeypatch)

    def loss(name):
        z = sde(coeffs, times, backend=name, seed=1)
        return z, torch.nn.functional.cross_entropy(head(z[:, -1]), targets)

    assert_same_solve(lambda: loss("cuda"), lambda: loss("cpu"), sde.parameters())
    assert len(backend.launches) <= 6
    assert not any(x.module.stack_bytes(x.name) > 64 for x in backend.launches)


def test_every_pointwise_operation_in_one_kernel(monkeypatch, dtype):
    SimulatedBackend().install(monkeypatch)
    special = [math.nan, math.inf, -math.inf, 0.0, 1.0, -1.0, 2.0, -2.5, 0.3, 25.0, 1e-30]
    pairs = torch.tensor(list(itertools.product(special, repeat=2)), dtype=dtype)
    states = [column.reshape(11, 11) for column in (*pairs.T, pairs.flip(0)[:, 1])]
    states += [states[0]] * len(POINTWISE)

    def step(tracer, *xs):
        return (*xs[:3], *(xs[0].apply(op, *xs[: row.arity]) for op, row in POINTWISE.items()))

    found, expected = (run_program(name, step, states)[4:] for name in ("cuda", "torch"))
    for op, actual, right in zip(POINTWISE, found, expected, strict=True):
        tolerance = 1e-4 if dtype == SINGLE else 1e-10
        torch.testing.assert_close(
            actual,
            right,
            rtol=tolerance,
            atol=tolerance / 100,
            equal_nan=True,
            msg=f"{op}: {{}}".format,
        )


def test_tensor_cores_are_as_exact_as_float32_and_keep_infinities(monkeypatch):
    backend = SimulatedBackend().install(monkeypatch)
    y0, weight = leaves((9, 130), (130, 130))

    def results(name, y, w):
        trajectory, _ = run_program(name, lambda tracer, y: linear(y, w), [y], steps=2)
        return values_and_gradients(trajectory, [y, w])

    exact = results("torch", y0.double(), weight.double())
    for actual, right in zip(results("cuda", y0, weight), exact, strict=True):
        assert_matches(actual.double(), right, tolerance=3e-6)
    assert all(x.run.counts["HMMA"] for x in backend.launches if x.name != "finish")
    with torch.no_grad():
        y0[2, 5], y0[4, 129] = math.inf, math.nan
    assert_matches(results("cuda", y0, weight)[0], results("torch", y0, weight)[0])


def test_a_row_does_not_depend_on_the_batch_or_the_card(monkeypatch):
    y0, weight = leaves((40, 20), (20, 20))

    def solve(rows, multiprocessors):
        SimulatedBackend(multiprocessors=multiprocessors).install(monkeypatch)
        with torch.no_grad():
            return run_program(
                "cuda", lambda t, y: linear(y, weight) * t.draw("normal", 20), [y0[:rows]], steps=6
            )[1]

    assert torch.equal(solve(40, 2)[:3], solve(3, 132))


@pytest.mark.parametrize("shared_bytes", in_matrix([227 << 10, 20_000], but=[20_000]))
def test_weights_go_to_shared_memory_and_then_are_streamed(monkeypatch, shared_bytes):
    force_replay(monkeypatch)
    backend = SimulatedBackend(shared_bytes=shared_bytes).install(monkeypatch)
    y0, *weights = leaves((9, 40), (250, 40), (120, 250), (40, 120))

    def step(tracer, y):
        for weight in weights:
            y = torch.tanh(linear(y, weight))
        return y

    check_step(step, [y0], weights, steps=3)
    (written,) = backend.written
    assert bool(written.streamed_numbers) == (shared_bytes < 100_000)
    assert written.weight_numbers or written.streamed_numbers


def test_work_space_is_bounded_and_launches_are_few(monkeypatch):
    force_replay(monkeypatch)
    backend = SimulatedBackend().install(monkeypatch)
    sizes, allocate = [], backend.allocate
    backend.allocate = lambda like, numbers: sizes.append(numbers) or allocate(like, numbers)
    y0, weight, table = leaves((2, 8), (8, 8), (900, 1, 8))

    def solve(steps):
        backend.launches.clear()
        check_step(
            lambda t, y: y + 0.01 * torch.tanh(linear(y, weight) + t.table(table[:steps], True)),
            [y0],
            [weight, table],
            steps=steps,
        )
        return max(sizes), len(backend.launches)

    assert solve(100)[1] == solve(900)[1] == 2
    # Past its budget, the sums for each step take further launches, and no further memory.
    monkeypatch.setattr(cuda, "_LEAST_ROOM", 4000)
    y0, sizes[:] = leaves((9, 8))[0], []
    (short, few), (long, many) = solve(100), solve(900)
    assert few < many
    assert long < 3 * short


@pytest.mark.matrix
@pytest.mark.parametrize("team", TEAMS)
@pytest.mark.parametrize("noise_type", ["diagonal", "scalar", "additive", "general"])
@pytest.mark.parametrize(
    "method", ["euler", "milstein", "srk", "midpoint", "heun", "euler_heun", "reversible_heun"]
)
def test_each_method_and_noise_type(monkeypatch, method, noise_type, team):
    if noise_type == "general" and method in ("milstein", "srk"):
        pytest.skip("torchsde has no such scheme")
    choose = random.Random(method + noise_type + team).choice
    if choose([False, True]):
        force_replay(monkeypatch)
    SimulatedBackend(TEAMS[team]).install(monkeypatch)
    dtype = SINGLE if TEAMS[team].tensor_cores else choose([SINGLE, torch.float64])
    sde = Noisy(noise_type, "ito" if method in ("euler", "milstein", "srk") else "stratonovich")
    (y0,) = leaves((9, 5), dtype=dtype)
    options = {"method": method, "dt": 0.25, "seed": 1}
    assert_same_solve(
        lambda: fastsde.sdeint(sde.to(dtype), y0, [0, 0.4, 1], backend="cuda", **options),
        lambda: fastsde.sdeint(sde.to(dtype), y0, [0, 0.4, 1], backend="torch", **options),
        [y0, *sde.parameters()],
    )


class Noisy(torch.nn.Module):
    def __init__(self, noise_type, sde_type):
        super().__init__()
        self.noise_type, self.sde_type = noise_type, sde_type
        channels = {"diagonal": 1, "scalar": 1}.get(noise_type, 3)
        self.drift, self.diffusion = torch.nn.Linear(5, 5), torch.nn.Linear(5, 5 * channels)

    def f(self, t, y):
        return self.drift(y).tanh() * t.cos()

    def g(self, t, y):
        x = t.expand_as(y) if self.noise_type == "additive" else y
        g = 0.3 * self.diffusion(x).sigmoid()
        return g if self.noise_type == "diagonal" else g.view(len(y), 5, -1)


@pytest.mark.matrix
@pytest.mark.parametrize("width", [35, 130])
def test_a_long_program(monkeypatch, memory, width):
    SimulatedBackend().install(monkeypatch)
    sde, _, coeffs, times = model_with_path(
        LNSDE, 5, width, SINGLE, num_layers=3, activation="tanh"
    )
    check_model(sde, coeffs, times, method="srk")


@pytest.mark.parametrize("width", in_matrix([1200, 9000], but=[1200]))
def test_wide_regroupings(monkeypatch, width):
    SimulatedBackend().install(monkeypatch)
    y0, weight = leaves((3, 40), (width, 40))

    def step(tracer, y):
        wide = torch.tanh(linear(y, weight)) * tracer.draw("normal", 30).widen(width)
        return wide.sum_runs(width // 40) - 0.01 * wide.sum_runs(width)

    check_step(step, [y0], [weight], steps=2)


@pytest.mark.parametrize("seed", in_matrix(range(20), but=[2, 3]))
def test_random_programs(monkeypatch, seed):
    SimulatedBackend(list(TEAMS.values())[seed % 5]).install(monkeypatch)
    if seed % 2:
        force_replay(monkeypatch)
    widths = (1, 5, 70)
    states = leaves(*[(9, width) for width in widths])
    pairs = list(itertools.product(widths, repeat=2))
    weights = dict(zip(pairs, leaves(*pairs), strict=True))

    def step(tracer, *symbols):
        choose = random.Random(seed).choice
        latest = dict(zip(widths, symbols, strict=True))
        for _ in range(16):
            source, width = choose(widths), choose(widths)
            shuffle = tuple((choose(range(source)),) for _ in range(width))
            term = choose(
                [
                    linear(latest[source], weights[width, source]),
                    latest[source].regroup(shuffle),
                    tracer.draw("normal", width),
                    latest[1],
                ]
            )
            latest[width] = torch.tanh(latest[width]) + 0.5 * term
        return tuple(latest.values())

    check_step(step, states, weights.values(), steps=3)


def test_offsets_past_32_bits(monkeypatch, tmp_path):
    SimulatedBackend().install(monkeypatch)
    stride = 2**31 + 8
    # A sparse file: only the pages that are touched exist.
    storage = torch.from_file(str(tmp_path / "sparse"), shared=True, size=2 * stride + 8)

    def solve(table):
        return run_program("cuda", lambda t, y: y * t.table(table, True, True), [y0], steps=2)[1]

    y0 = torch.ones(2, 4)
    table = storage.as_strided((2, 2, 4), (stride, stride + 4, 1)).copy_(torch.randn(2, 2, 4))
    assert torch.equal(solve(table), table[0] * table[1])
    with pytest.raises(KernelUnavailableError, match="up to 4,294,967,295 numbers apart"):
        solve(storage.as_strided((2, 2, 4), (2 * stride, 4, 1)))


TOO_SMALL = r"needs [\d,]+ bytes of shared memory .* this card has 100"


@pytest.mark.parametrize(("order", "taken"), [(("cuda", "cpu"), "cpu"), (("cuda",), "torch")])
def test_auto_moves_on_from_a_kernel_that_does_not_fit(monkeypatch, order, taken):
    monkeypatch.setitem(registry.AUTO, "cpu", order)
    backend = SimulatedBackend(shared_bytes=100).install(monkeypatch)
    sde, _, coeffs, times = model_with_path(GSDE, width=40)
    with pytest.warns(FallbackWarning, match=f"{TOO_SMALL}. Using the {taken} backend") as caught:
        result = sde(coeffs, times, seed=1)
    assert len(caught) == 1
    assert torch.equal(result, sde(coeffs, times, seed=1, backend=taken))
    with pytest.raises(KernelUnavailableError, match=TOO_SMALL):
        sde(coeffs, times, backend="cuda")
    assert not backend.launches


def test_cpu_tensors_are_refused():
    with pytest.raises(KernelUnavailableError, match="cannot take tensors on cpu"):
        run_program("cuda", lambda tracer, y: y * y, [torch.ones(1, 1)])
