"""Our Brownian motion's law and consistency, and torchsde's values from torchsde's objects."""

import copy
import gc
import itertools
import math
import pickle
import random
import warnings

import numpy as np
import pytest
import torch
import torchsde

import fastsde
from fastsde import brownian
from fastsde.brownian.seeds import spawner
from fastsde.program import philox

CPU = torch.device("cpu")
SIZE = (5, 4)


def ours(size=SIZE, area="space-time", dtype=torch.float64, t0=0.0, t1=1.0):
    return fastsde.BrownianInterval(t0, t1, size, dtype, levy_area_approximation=area)


def grid(steps, start=0.0, end=1.0, dtype=torch.float64):
    return torch.linspace(start, end, steps + 1, dtype=dtype)


def one_by_one(bm, times, needs_dU=True):
    steps = [bm(a, b, return_U=True) for a, b in itertools.pairwise(times)]
    return [torch.stack(kind) for kind in list(zip(*steps, strict=True))[: 1 + needs_dU]]


def random_intervals(count):
    rng = random.Random(0)
    return [sorted((rng.random(), rng.random())) for _ in range(count)]


def assert_close(actual, expected, tolerance=1e-12):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def assert_mean(samples, expected):
    error = samples.std() / math.sqrt(samples.numel())
    assert abs(samples.mean() - expected) <= 6.5 * error


class Growth(torch.nn.Module):
    noise_type = "diagonal"

    def __init__(self, sde_type="ito"):
        super().__init__()
        self.sde_type, self.rate = sde_type, torch.nn.Parameter(torch.tensor(0.3).double())

    def f(self, t, y):
        return -self.rate * y

    def g(self, t, y):
        return self.rate * y.cos()


HISTORIES = {
    "fresh": lambda bm: None,
    "solved": lambda bm: brownian.kernel_seed(bm, grid(300)),
    "middle": lambda bm: brownian.kernel_seed(bm, grid(7, 0.4, 0.6)),
    "whole, then steps": lambda bm: (bm(0.0, 1.0), one_by_one(bm, grid(40), False)),
    "backwards": lambda bm: one_by_one(fastsde.ReverseBrownian(bm), grid(300, -1.0, 0.0), False),
    "scattered": lambda bm: [bm(a, b) for a, b in random_intervals(15)],
}
histories = pytest.mark.parametrize("history", HISTORIES.values(), ids=HISTORIES)


@histories
@pytest.mark.parametrize("area", ["none", "space-time"])
def test_one_path_whatever_is_asked(history, area):
    bm = ours(area=area)
    history(bm)
    asked = {}
    for a, c in random_intervals(60):
        b = a + (c - a) * (1e-9 if len(asked) % 5 == 0 else 0.37)
        (W, U), (W1, U1), (W2, U2) = (bm(*ends, True) for ends in ((a, c), (a, b), (b, c)))
        assert_close(W, W1 + W2)
        if area != "none":
            assert_close(U, U1 + U2 + (c - b) * W1)
        asked[a, c] = W.clone()
        W.zero_()
    for same in (bm, copy.deepcopy(bm), pickle.loads(pickle.dumps(bm))):
        assert all(torch.equal(same(*ends), W) for ends, W in asked.items())


@histories
@pytest.mark.parametrize("area", ["none", "space-time"])
def test_the_law_of_increments_and_space_time_areas(history, area):
    bm = ours((512, 8), area)
    history(bm)
    times = torch.tensor([0.0, 0.013, 0.3, 0.3001, 0.55, 1.0], dtype=torch.float64)
    W, *U = brownian.increments(bm, times, area != "none")
    dt = times.diff()[:, None, None]
    standard = torch.cat([W / dt.sqrt(), *((u / dt - W / 2) / (dt / 12).sqrt() for u in U)])
    for i, x in enumerate(standard):
        assert_mean(x, 0)
        assert_mean(x.abs(), math.sqrt(2 / math.pi))
        for j, y in enumerate(standard[: i + 1]):
            assert_mean(x * y, float(i == j))


@pytest.mark.parametrize("area", ["davie", "foster"])
@pytest.mark.parametrize("earlier", [[], [(0.0, 1.0)], [(0.3, 0.4), (0.6, 0.9)]])
def test_the_law_of_levy_areas(area, earlier):
    bm, h = ours((100_000, 2), area), 0.5
    for ends in earlier:
        bm(*ends)
    W, U, A = bm(0.2, 0.7, return_U=True, return_A=True)
    assert torch.equal(A, -A.mT)
    assert torch.equal(A, bm(0.2, 0.7, return_A=True)[1])
    H, A = U / h - W / 2, A[:, 0, 1]
    explained = H[:, 0] * W[:, 1] - W[:, 0] * H[:, 1]
    assert_mean(A.square(), h**2 / 4)
    assert_mean((A - explained) * explained, 0)
    assert_mean(A * bm(0.7, 0.8, return_A=True)[1][:, 0, 1], 0)
    if area == "foster":
        squares = H.square().sum(1)
        assert_mean(((A - explained).square() - h**2 / 20 - h / 5 * squares) * squares, 0)


def test_tensors_give_the_path_that_arrays_do():
    """Off the CPU, the same formulas run on tensors."""
    bm = ours(area="foster")
    brownian.kernel_seed(bm, grid(300))
    other = copy.deepcopy(bm)
    other._path._on_numpy = False
    for ends in ((0.001, 0.9), (0.5001, 0.5002)):
        assert_close(other(*ends, True, True), bm(*ends, True, True))


def test_areas_of_steps_join_by_chens_relation():
    bm = ours(area="foster")
    (W1, A1), (W2, A2), (_, A) = (bm(*t, return_A=True) for t in ((0, 0.3), (0.3, 1), (0, 1)))
    outer = W1[:, :, None] * W2[:, None]
    assert_close(A, A1 + A2 + (outer - outer.mT) / 2)


@pytest.mark.parametrize("asked_first", [False, True])
@pytest.mark.parametrize(("t0", "t1"), [(0.0, 1.0), (-0.1, 0.1), (0.7, 0.9)])
def test_the_kernels_seed_draws_the_path(dtype, asked_first, t0, t1):
    bm, times = ours(dtype=dtype, t0=t0, t1=t1), grid(9, t0, t1, dtype)
    if asked_first:
        one_by_one(bm, times[:5])
    seed = brownian.kernel_seed(bm, times)
    draws = [philox.draw("normal", torch.tensor(seed), s, range(9), *SIZE, dtype) for s in (0, 1)]
    expected = list(brownian.from_normals(*draws, times.diff()[:, None, None]))
    bm(t0 + 0.01, t1 - 0.03)
    tolerance = 30 * torch.finfo(dtype).eps
    assert_close(one_by_one(bm, times), expected, tolerance)
    assert_close(brownian.increments(bm, times, True), expected, tolerance)
    assert_close(brownian.increments(bm, times[3:], True), [x[3:] for x in expected], tolerance)
    assert brownian.kernel_seed(bm, times) == brownian.kernel_seed(bm, times[:4]) == seed
    assert brownian.kernel_seed(bm, times[1:]) is brownian.kernel_seed(bm, times[::3]) is None


def test_no_seed_where_a_kernel_would_draw_something_else():
    class Doubled(fastsde.BrownianInterval):
        def __call__(self, *args, **kwargs):
            return 2 * super().__call__(*args, **kwargs)

    assert brownian.kernel_seed(ours(), grid(4, dtype=torch.float32)) is None
    assert brownian.kernel_seed(ours(), grid(4, end=1.5)) is None
    assert brownian.kernel_seed(ours(dtype=torch.float32, t1=0.1), grid(4, end=0.1)) is None
    for bm in (Doubled(size=SIZE), torchsde.BrownianInterval(size=SIZE)):
        assert brownian.kernel_seed(bm, grid(4)) is None
        assert torch.equal(brownian.increments(bm, grid(4), False)[0][1], bm(0.25, 0.5))
    assert not isinstance(ours(), Doubled)


@pytest.mark.parametrize("method", ["euler", "srk"])
def test_solves_agree_with_torchsdes_in_either_order(method):
    y0 = torch.ones(SIZE).double()
    for libraries in itertools.permutations((fastsde, torchsde)):
        bm = ours()
        for dt in (0.125, 0.07):
            first, second = (x.sdeint(Growth(), y0, [0, 1], bm, method, dt) for x in libraries)
            assert_close(first, second)


def test_torchsdes_adjoint_retraces_the_path():
    sde, bm, y0 = Growth("stratonovich"), ours(area="none"), torch.ones(SIZE).double()
    solves = (
        solve(sde, y0, [0, 1], bm, "reversible_heun", dt=1 / 16)
        for solve in (fastsde.sdeint, torchsde.sdeint_adjoint)
    )
    assert_close(*(torch.autograd.grad(ys.sum(), sde.rate) for ys in solves), 1e-10)


def test_seeds_repeat_a_path():
    def after_seeding(kind):
        np.random.seed(3)
        return kind(size=SIZE), np.random.rand()

    (bm, later), (theirs, their_later) = map(
        after_seeding, (fastsde.BrownianInterval, torchsde.BrownianInterval)
    )
    assert (repr(bm), later) == (repr(theirs), their_later)
    assert isinstance(bm, torchsde.BrownianInterval)
    assert isinstance(theirs, fastsde.BrownianInterval)
    for again in (
        after_seeding(fastsde.BrownianInterval)[0],
        fastsde.brownian_interval_like(torch.zeros(SIZE), entropy=bm.entropy),
        brownian.seeded(int(bm.entropy), size=SIZE),
    ):
        assert torch.equal(again(0.0, 0.5), bm(0.0, 0.5))
    assert not torch.equal(fastsde.BrownianInterval(size=SIZE)(0.0, 0.5), bm(0.0, 0.5))
    assert brownian.kernel_seed(brownian.seeded(-5, size=SIZE), grid(2)) == -5


@pytest.mark.parametrize("size", [(), (3,), (2, 3), (2, 3, 4), (0, 3)])
@pytest.mark.parametrize("area", ["none", "space-time", "davie"])
def test_results_have_torchsdes_shapes(size, area):
    def shapes(library):
        bm = library.BrownianInterval(size=size, levy_area_approximation=area)
        results = (bm(*ends, True, True) for ends in ((0.1, 0.2), (0.0, 0.15), (0.5, 0.5)))
        return [x if x is None else (x.shape, x.dtype) for result in results for x in result]

    assert shapes(fastsde) == shapes(torchsde)


def test_bad_arguments_and_queries():
    for bad in ({"t0": 2.0}, {"size": None}, {"levy_area_approximation": "x"}, {"dt": "x"}):
        with pytest.raises(ValueError, match=r"should be|[Mm]ust"):
            fastsde.BrownianInterval(**{"size": SIZE, **bad})
    with pytest.raises(RuntimeError, match="ta <= tb"):
        ours()(0.5, 0.4)
    with pytest.raises(ValueError, match="nan"):
        ours()(0.5, math.nan)


def test_a_long_solve_keeps_few_tensors_and_a_shallow_tree(capsys):
    def tensors():
        return sum(type(x) is torch.Tensor for x in gc.get_objects())

    bm, before = ours((2, 2), "none"), tensors()
    whole = bm(0.0, 1.0)
    assert_close(brownian.increments(bm, grid(4000), False)[0].sum(0), whole)
    assert tensors() - before < 2000
    pickle.loads(pickle.dumps(bm)).display_binary_tree()
    assert max(line.index("(") for line in capsys.readouterr().out.splitlines()) < 70


def interval(**options):
    return lambda library: library.BrownianInterval(size=(5, 7), **{"entropy": 7, **options})


THEIRS = {
    "entropy": interval(),
    "areas": interval(levy_area_approximation="foster", dtype=torch.float64, entropy=2**70),
    "dt": interval(dt=0.01, levy_area_approximation="space-time", pool_size=4, cache_size=3),
    "tol": interval(tol=1e-2, entropy=None, levy_area_approximation="space-time"),
    "W": interval(W=torch.ones(5, 7, requires_grad=True), entropy=None),
    "bfloat16": interval(dtype=torch.bfloat16, entropy=None),
    "tree": lambda library: library.BrownianTree(0.0, torch.zeros(5, 7), tol=1e-4),
    "path": lambda library: library.BrownianPath(0.0, torch.zeros(5, 7)),
}


@pytest.mark.parametrize("make", THEIRS.values(), ids=THEIRS)
@pytest.mark.parametrize("library", [fastsde, torchsde])
def test_torchsdes_values_bit_for_bit(make, library):
    bm, expected = (np.random.seed(1) or make(x) for x in (library, torchsde))
    needs_dU = bm.levy_area_approximation != "none"
    # Past the hundredth query, where torchsde reshapes its tree.
    times = grid(110, end=0.9, dtype=torch.float32)
    assert_close(brownian.increments(bm, times, needs_dU), one_by_one(expected, times, needs_dU), 0)
    if type(bm).__module__.startswith("fastsde"):
        bm = pickle.loads(pickle.dumps(bm))
    ask = brownian.asker(fastsde.ReverseBrownian(bm), needs_dU)
    for a, b in random_intervals(4):
        assert_close(ask(-b, -a), expected(a, b, True)[: 1 + needs_dU], 0)
        assert_close(bm(a / 2, b, True, True), expected(a / 2, b, True, True), 0)


@pytest.mark.parametrize("entropy", [0, np.int64(5), 2**127, 2**300, [1, 2]])
@pytest.mark.parametrize("pool_size", [4, 24])
def test_spawned_seeds_are_numpys(entropy, pool_size):
    for key in ((0, 0), (5, 3), (2**32, 33), (2**128 - 1, 128), (2**128, 129)):
        sequence = np.random.SeedSequence(entropy, spawn_key=key, pool_size=pool_size)
        assert spawner(entropy, pool_size)(*key) == sequence.generate_state(4).tolist()


@pytest.mark.filterwarnings("ignore:Should have")
@pytest.mark.parametrize("library", [fastsde, torchsde])
def test_an_interval_below_a_trees_resolution_is_zero(library):
    bm = library.BrownianTree(torch.tensor(0.3), torch.zeros(SIZE), torch.tensor(2.0), entropy=1)
    assert isinstance(bm, fastsde.BrownianTree)
    ask = brownian.asker(bm, False) if library is torchsde else lambda a, b: [bm(a, b)]
    slivers = [(t / 10, t / 10 + 1e-8) for t in range(4, 20)]
    for ends in [(0.0, torch.tensor(0.3)), (2 - 1e-8, 2.0), *slivers]:
        assert ask(*ends)[0].abs().max() < 1e-9
    assert_close(brownian.increments(bm, grid(20, end=2.0), False)[0].sum(0), bm(0.3, 2.0), 1e-5)


def test_a_sliver_does_not_make_torchsde_build_an_endless_tree():
    times = torch.cat([grid(100, end=0.5), torch.tensor([0.5 + 1e-15], dtype=torch.float64)])
    bm = torchsde.BrownianInterval(size=SIZE, dtype=torch.float64)
    (dW,) = brownian.increments(bm, times, False)
    assert 0 < dW[-1].abs().max() < 1e-6


@pytest.mark.parametrize("built", [float, torch.tensor])
@pytest.mark.parametrize(("t0", "t1"), [(-0.1, 0.1), (0.7, 0.9), (0.1234564, 100.1)])
def test_only_times_truly_outside_the_span_warn(dtype, built, t0, t1):
    ends = built(t0), built(t1)
    for bm in (
        fastsde.BrownianInterval(*ends, SIZE),
        fastsde.BrownianInterval(*ends, SIZE, entropy=1),
        torchsde.BrownianInterval(*ends, SIZE),
        fastsde.BrownianTree(ends[0], torch.zeros(SIZE), ends[1]),
    ):
        with warnings.catch_warnings(action="error"):
            brownian.increments(bm, grid(3, t0, t1, dtype), False)
        with pytest.warns(UserWarning, match="Should have tb<=t1"):
            brownian.increments(bm, grid(3, t0, t1 + 1e-4, dtype), False)


class Foreign:
    shape = SIZE

    def __init__(self, *returned):
        self.buffer = torch.empty(returned)

    def __call__(self, t0, t1):
        assert (t0.shape, t0.dtype) == ((), torch.float32)
        return self.buffer.fill_(t1)


@pytest.mark.parametrize(("returned", "rows"), [(SIZE, 5), ((4,), 1), ((), 1), ((5, 1), 5)])
def test_foreign_increments_are_broadcast_and_copied(returned, rows):
    times = grid(3, dtype=torch.float32)
    (dW,) = brownian.increments(Foreign(*returned), times, False)
    assert torch.equal(dW, times[1:, None, None].expand(3, rows, 4))
    with pytest.raises(ValueError, match=r"increments of shape \(2, 4\)"):
        brownian.increments(Foreign(2, 4), times, False)


def test_normals_are_the_defined_ones(dtype):
    expected = philox.draw("normal", torch.tensor(-9), 1, range(3, 8), 9, 6, dtype)
    assert_close(brownian.normals(-9, 1, range(3, 8), 9, 6, dtype, CPU), expected, 1e-5)
    paired = brownian.normals(-9, 1, range(3, 8), 9, 3, dtype.to_complex(), CPU)
    assert_close(torch.cat([paired.real, paired.imag], -1) * math.sqrt(2), expected, 1e-5)


@pytest.mark.parametrize("entropy", [None, 1])
def test_a_path_outlives_the_mode_it_was_first_asked_in(entropy):
    bm, x = fastsde.BrownianInterval(size=SIZE, entropy=entropy), torch.ones(SIZE)
    with torch.inference_mode():
        first = bm(0.0, 0.5)
    gradient = torch.func.grad(lambda x: (x * bm(0.0, 0.25)).sum())(x)
    (x.requires_grad_() * bm(0.25, 0.5)).sum().backward()
    assert_close(gradient + x.grad, first, 1e-5)


@pytest.mark.parametrize("end", [14.614643, 80.0, 500.0])
def test_a_few_float32_steps_past_an_end_are_that_end(end):
    t0, t1 = torch.tensor(0.03), torch.tensor(end)
    for bm in (fastsde.BrownianTree(t0, torch.zeros(4), t1), ours(t0=t0, t1=t1)):
        with warnings.catch_warnings(action="error"):
            for past in (t1.nextafter(2 * t1), t1.log().exp().maximum(t1)):
                assert torch.equal(bm(t0.nextafter(-t0), past), bm(t0, t1))
    with pytest.warns(UserWarning, match="Should have"):
        ours(t0=1e9, t1=1e9 + 10)(1e9, 1e9 + 11)
