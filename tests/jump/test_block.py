"""The jump-diffusion block: its laws, its gradients, and agreement between routes and backends."""

import copy
import gc
import itertools
import math
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastsde
from fastsde.cache import CACHE
from fastsde.errors import KernelUnavailableError, NotFusableError
from fastsde.jump import JumpDiffusion, override
from fastsde.jump.step import JumpSettings
from fastsde.jump.update import update
from tests.support import assert_matches, assert_same_solve

NOISES = (None, "additive", "multiplicative", "dropout")
JUMPS = (None, "signed", "dropout", "depth")
# Every noise and every jump, alone or with another.
PAIRS = [
    ("additive", None),
    ("multiplicative", "signed"),
    ("dropout", "dropout"),
    (None, "depth"),
]
# Three steps, the last of them short.
SIZES = {"dt": 0.4, "sigma": 0.5, "jump_rate": 0.9, "jump_scale": 0.3}
NOISY = {"noise": "multiplicative", **SIZES}


class Mlp(nn.Module):
    def __init__(self, width=5, middle=None):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(width + 1, 6), middle or nn.Tanh(), nn.Linear(6, width)
        )

    def forward(self, t, h):
        return self.layers(torch.cat([t.expand(len(h), 1), h], 1))


class Convolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Conv2d(3, 3, 3, padding=1)

    def forward(self, t, h):
        return torch.tanh(self.layer(h) + t)


def block_and_state(kind, dtype=torch.float64, device="cpu", **options):
    drift, shape = (Mlp(), (4, 5)) if kind == "mlp" else (Convolution(), (2, 3, 2, 2))
    block = JumpDiffusion(drift, **(NOISY | options)).to(device, dtype)
    return block, torch.randn(shape, dtype=dtype).to(device).requires_grad_()


def step_by_step(block, h):
    """With a further axis, which keeps the drift in PyTorch and leaves the noise as it is."""
    twin = JumpDiffusion(lambda t, x: block.drift(t, x[..., 0])[..., None])
    with override(
        twin, **{n: getattr(block, n) for n in (*JumpSettings._fields, "backend", "seed")}
    ):
        return twin(h[..., None])[..., 0]


def on_torch(block, h):
    with override(block, backend="torch"):
        return block(h)


def assert_same_update(target, shape, noise, jump, dtype, channels_last=False):
    settings = JumpSettings(noise=noise, jump=jump, **SIZES).checked()
    h, f = torch.randn(2, *shape, dtype=dtype).to(target.device)
    h = h.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else h
    inputs = h.requires_grad_(), f.requires_grad_()
    seed = torch.tensor([-(2**62) - 12345], device=target.device)
    assert_same_solve(
        lambda: update(settings, target.backend, *inputs, seed, 1),
        lambda: update(settings, "torch", *inputs, seed, 1),
        inputs,
    )


@pytest.mark.parametrize(("noise", "jump"), PAIRS)
def test_the_kernel_is_the_reference_step(target, dtype, noise, jump):
    assert_same_update(target, (7, 37), noise, jump, dtype)


@pytest.mark.parametrize(
    ("shape", "channels_last"),
    [((), False), ((9,), False), ((2, 601), False), ((2, 19, 2, 6), True), ((2, 3, 3, 3), True)],
)
def test_any_shape_and_memory_format_gets_the_same_noise(target, shape, channels_last):
    assert_same_update(target, shape, "multiplicative", "signed", torch.float32, channels_last)


@pytest.mark.engine
@pytest.mark.parametrize("channels_last", [False, True])
def test_every_combination_on_the_cpu(cpu_target, dtype, channels_last):
    for noise, jump in itertools.product(NOISES, JUMPS):
        assert_same_update(cpu_target, (5, 17, 4, 3), noise, jump, dtype, channels_last)


@pytest.mark.engine
def test_random_depth_on_a_state_too_large_for_the_cache(cpu_target, dtype, threads):
    threads(2)
    assert_same_update(cpu_target, (7, 2**22 // dtype.itemsize // 7 + 4), None, "depth", dtype)


@pytest.mark.engine
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_threads_change_no_bit(threads, layout):
    block = JumpDiffusion(lambda t, h: -h, seed=1, **NOISY)
    h = torch.randn(7, 19, 20, 21).contiguous(memory_format=layout)
    results = []
    for count in (1, 3):
        threads(count)
        results.append(block(h))
    assert torch.equal(*results)
    assert results[1].is_contiguous(memory_format=layout)


@pytest.mark.parametrize(("noise", "jump"), PAIRS[1:3])
def test_an_mlp_drift_fuses_whole_on_every_backend(target, noise, jump):
    options = {"noise": noise, "jump": jump, "backend": target.backend, "seed": 3}
    block, h = block_and_state("mlp", device=target.device, **options)
    assert block.explain(h) == f"The {target.backend} backend runs the whole solve, drift included."
    assert_same_solve(lambda: block(h), lambda: on_torch(block, h), [h, *block.parameters()])


@pytest.mark.parametrize(("noise", "jump"), list(itertools.product(NOISES, JUMPS)))
def test_both_routes_give_the_same_numbers(dtype, memory, noise, jump):
    block, h = block_and_state("mlp", dtype, noise=noise, jump=jump, seed=3)
    assert_same_solve(lambda: block(h), lambda: step_by_step(block, h), [h, *block.parameters()])


def test_the_noise_is_sdeint_s():
    block, h = block_and_state("mlp", jump=None, seed=3)

    class Sde:
        noise_type, sde_type, f = "diagonal", "ito", block.drift

        def g(self, t, y):
            return 0.5 * y

    assert_matches(block(h), fastsde.sdeint(Sde(), h, [0, 1], method="euler", dt=0.4, seed=3)[1])


def exact_moments(noise, jump, rate):
    """Of the Euler chain from 1 with f = rate h: h <- factor h + offset, all independent."""
    sigma, mean, square = SIZES["sigma"], 1.0, 1.0
    for dt in (0.4, 0.4, 0.2):
        p = SIZES["jump_rate"] * dt
        spread = {"multiplicative": sigma**2 * dt, "dropout": (sigma * rate) ** 2 * dt}.get(
            noise, 0
        )
        if jump:
            signed = SIZES["jump_scale"] ** 2 * p
            spread += signed if jump == "signed" else (rate * dt) ** 2 * p / (1 - p)
        mean *= 1 + rate * dt
        square = square * ((1 + rate * dt) ** 2 + spread) + sigma**2 * dt * (noise == "additive")
    return mean, square - mean**2


@pytest.mark.parametrize("shape", [(64_000, 2), (64_000, 2, 1)], ids=["whole", "steps"])
@pytest.mark.parametrize(
    ("noise", "jump"),
    [*((noise, None) for noise in NOISES[1:]), *((None, jump) for jump in JUMPS[1:]), *PAIRS[1:3]],
)
def test_means_and_variances_match_their_closed_forms(shape, noise, jump):
    block = JumpDiffusion(lambda t, h: -0.7 * h, noise=noise, jump=jump, seed=1, **SIZES)
    first, second = block(torch.ones(shape, dtype=torch.float64)).flatten(1).T
    mean, variance = exact_moments(noise, jump, -0.7)
    # Random depth moves a sample's elements together. All else moves them independently.
    covariance = variance if jump == "depth" else 0
    products = (first - mean) ** 2, (first - mean) * (second - mean)
    for samples, expected in zip((first, *products), (mean, variance, covariance), strict=True):
        assert abs(samples.mean() - expected) < 5 * samples.std() / math.sqrt(len(samples))


def test_one_step_takes_the_values_of_the_formula():
    def shares(**options):
        block = JumpDiffusion(lambda t, h: 3 * h, dt=1, jump_rate=0.25, seed=1, **options)
        values, counts = block(torch.full((200, 20, 20), 2.0)).unique(return_counts=True)
        return dict(zip(values.tolist(), (counts / 80_000).tolist(), strict=True))

    assert shares(jump_scale=0.5) == pytest.approx({7: 0.125, 8: 0.75, 9: 0.125}, abs=0.01)
    assert shares(jump="dropout") == pytest.approx({2: 0.25, 10: 0.75}, abs=0.01)


@pytest.mark.parametrize("kind", ["mlp", "convolution"])
@pytest.mark.parametrize(("noise", "jump"), PAIRS)
def test_gradcheck_to_second_order(kind, noise, jump):
    block, h = block_and_state(kind, noise=noise, jump=jump, seed=2)
    inputs = (h, *block.parameters())
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda h, *weights: block(h), inputs, fast_mode=True)


def test_a_step_saves_only_its_seed():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()), lambda x: x):
        JumpDiffusion(lambda t, h: -h, **NOISY)(torch.randn(4, 3, 8, 8, requires_grad=True))
    assert saved == [1, 1, 1]


@pytest.mark.parametrize(
    ("dt", "times"),
    [(0.1, 10), (0.01, 100), (0.3, 4), (1 / 3, 3), (0.009999999776482582, 100), (1, 1), (5, 1)],
)
def test_the_steps_cover_the_unit_interval_with_no_sliver(dtype, dt, times):
    seen = []
    block = JumpDiffusion(lambda t, h: seen.append(t) or torch.ones_like(h), dt)
    assert_matches(block(torch.zeros(2, 1, 1, dtype=dtype)), torch.ones(2, 1, 1, dtype=dtype))
    assert_matches(torch.stack(seen), dt * torch.arange(times, dtype=dtype))


@pytest.mark.parametrize("kind", ["mlp", "convolution"])
class TestWithPyTorch:
    def test_manual_seed_repeats_and_calls_differ(self, kind):
        block, h = block_and_state(kind)
        torch.manual_seed(5)
        first, second = block(h), block.eval()(h)
        torch.manual_seed(5)
        assert torch.equal(block(h), first)
        assert not torch.equal(first, second)

    def test_noise_can_be_turned_off_and_comes_back(self, kind):
        block, h = block_and_state(kind, seed=1)
        noisy, expected = block(h), h
        for t, dt in ((0, 0.4), (0.4, 0.4), (0.8, 0.2)):
            expected = expected + dt * block.drift(h.new_tensor(t), expected)
        generator = torch.get_rng_state()
        for off in ({"noise": None, "jump": None}, {"sigma": 0, "jump_rate": 0}):
            with override(nn.Sequential(block), seed=None, **off):
                assert_matches(block(h), expected)
        assert torch.equal(torch.get_rng_state(), generator)
        with pytest.raises(ValueError, match="sigma"), override(block, noise=None, sigma=-1):
            pass
        assert torch.equal(block(h), noisy)

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_activation_checkpointing(self, kind, reentrant):
        # Capture probes a drift twice the first time, and once when it is recomputed.
        CACHE.clear()
        block, h = block_and_state(kind)
        results = []
        for run in (lambda: checkpoint(block, h, use_reentrant=reentrant), lambda: block(h)):
            torch.manual_seed(1)
            block.zero_grad()
            run().square().sum().backward()
            results.append([weight.grad for weight in block.parameters()])
        assert all(map(torch.equal, *results))

    def test_half_precision_and_autocast(self, kind):
        block, h = block_and_state(kind, torch.float32, seed=1)
        expected = block(h)
        with torch.autocast("cpu", torch.bfloat16):
            mixed = block(h.bfloat16())
        half = copy.deepcopy(block).bfloat16()(h.bfloat16())
        assert half.dtype == torch.bfloat16
        for result in (mixed, half.float()):
            assert_matches(result, expected, tolerance=0.02)
            gradients = (torch.autograd.grad(y.sum(), h, None, True)[0] for y in (result, expected))
            assert_matches(*gradients, tolerance=0.02)

    def test_inference_pickling_and_an_empty_batch(self, kind):
        block, h = block_and_state(kind, seed=1)
        with torch.inference_mode():
            result = pickle.loads(pickle.dumps(block))(h)
        assert torch.equal(result, block(h))
        block(h[:0]).sum().backward()
        assert not h.grad.any()

    def test_nan_stays_in_its_sample_and_the_input_is_left_alone(self, kind):
        block, h = block_and_state(kind, seed=1)
        spoilt = h.detach().clone()
        spoilt[0] = torch.nan
        result = block(spoilt)
        assert result[0].isnan().all()
        assert torch.equal(spoilt[1:], h[1:])
        assert_matches(result[1:], block(h)[1:])

    def test_function_transforms_take_the_torch_backend(self, kind):
        block, h = block_and_state(kind, seed=1)
        with pytest.warns(fastsde.FallbackWarning, match="torch.func"):
            gradient = torch.func.grad(lambda x: block(x).sum())(h.detach())
        assert_matches(gradient, torch.autograd.grad(block(h).sum(), h)[0])
        with override(block, backend="cpu"), pytest.raises(NotFusableError):
            torch.func.grad(lambda x: block(x).sum())(h.detach())

    def test_torch_compile(self, kind):
        block, h = block_and_state(kind, seed=1)
        compiled = torch.compile(lambda x: block(2 * x), backend="eager")
        assert_same_solve(lambda: compiled(h), lambda: block(2 * h), [h])


def test_a_large_result_keeps_its_values_while_later_steps_reuse_memory():
    block = JumpDiffusion(lambda t, h: h.sin(), 0.25, jump="depth", jump_rate=1.0, seed=1)
    h = torch.randn(4, 4, 2**14, requires_grad=True)
    first = block(h)
    part, expected = first[1:], first[1:].clone()
    del first
    block(2 * h).relu_().sum().backward()
    assert torch.equal(part, expected)


def test_the_operators_are_well_formed():
    h, f = torch.randn(2, 3, 8, 2)
    rest = (torch.tensor([1]), "cpu", 2, 0, False, [0, 0.1, 0, 0.25, 0.5, 0, 0.1])
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(torch.ops.fastsde.jump_step, (h, f, *rest), test_utils=checks)
    torch.library.opcheck(torch.ops.fastsde.jump_step_backward, (h, *rest), test_utils=checks)


def test_probing_leaves_batch_norm_and_the_generator_alone():
    drift = Mlp(middle=nn.Sequential(nn.Dropout(0.3), nn.BatchNorm1d(6)))
    probed, unprobed = (JumpDiffusion(copy.deepcopy(drift), **NOISY) for _ in range(2))
    h = torch.randn(8, 5)
    assert "stays with PyTorch" in probed.explain(h)
    torch.manual_seed(1)
    result = probed(h)
    torch.manual_seed(1)
    # The recorded call runs on one thread, where BatchNorm rounds otherwise.
    torch.testing.assert_close(result, step_by_step(unprobed, h))
    assert probed.drift.layers[1][1].num_batches_tracked == 3
    assert all(map(torch.equal, probed.buffers(), unprobed.buffers()))


def test_dropout_in_a_fused_drift_is_independent_of_the_jumps():
    def drift(t, h):
        return nn.functional.dropout(h, 0.5)

    block = JumpDiffusion(drift, dt=1, jump_rate=0.5, jump="dropout", seed=1)
    h = torch.ones(400, 100)
    assert "whole" in block.explain(h)
    assert (block(h) == 5).float().mean() == pytest.approx(0.25, abs=0.015)
    assert torch.equal(block(h), on_torch(block, h))


def test_a_branch_on_t_and_a_program_too_wide_for_triton_take_single_steps(target):
    block = JumpDiffusion(lambda t, h: -h if t % 0.25 else h, backend=target.backend, dt=1 / 8)
    h = torch.ones(1, 1025, device=target.device)
    assert "branches on t" in block.explain(h)
    assert torch.equal(block(h), (9 / 8 * 7 / 8) ** 4 * h)
    block.drift = lambda t, h: -h
    assert torch.equal(block(h), (7 / 8) ** 8 * h)


def test_a_branch_on_t_that_seldom_changes_is_fused_with_the_same_noise():
    def drift(t, h):
        return h.tanh() if t < 0.3 else -h

    block = JumpDiffusion(drift, dt=1 / 32, noise="additive", sigma=0.3)
    h = torch.ones(3, 5)
    assert "whole solve" in block.explain(h)
    torch.manual_seed(1)
    fused = block(h)
    torch.manual_seed(1)
    torch.testing.assert_close(fused, on_torch(block, h))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dt": 0}, ValueError, "dt must be at least"),
        ({"dt": 1e-9}, ValueError, "dt must be at least"),
        ({"sigma": math.nan}, ValueError, "sigma must be finite"),
        ({"jump_rate": -1}, ValueError, "jump_rate must be finite and not negative"),
        ({"sigma": nn.Parameter(torch.ones(()))}, TypeError, "plain number, not Parameter"),
        ({"noise": "gaussian"}, ValueError, "'multiplicative'.*not 'gaussian'"),
        ({"jump": "poisson"}, ValueError, "'depth'.*not 'poisson'"),
        ({"jump_rate": 11, "jump_scale": 1}, ValueError, r"at most 1, but it is 11 \* 0.1"),
        ({"jump_rate": 10, "jump": "depth"}, ValueError, "below 1"),
        ({"backend": "gpu"}, ValueError, "backend must be"),
        ({"seed": 0.5}, TypeError, "seed must be"),
    ],
)
def test_bad_options_are_refused_when_given_and_when_changed(options, error, message):
    with pytest.raises(error, match=message):
        JumpDiffusion(lambda t, h: h, **options)
    block = JumpDiffusion(lambda t, h: h)
    vars(block).update(options)
    with pytest.raises(error, match=message):
        block(torch.ones(2, 2))


@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 4)])
def test_bad_states_and_drifts_are_refused(shape):
    h = torch.ones(shape)
    with pytest.raises(ValueError, match="must match h"):
        JumpDiffusion(lambda t, h: h[:, :1], **NOISY)(h)
    with pytest.raises(TypeError, match="must return a real tensor, not tuple"):
        JumpDiffusion(lambda t, h: (h, h), **NOISY)(h)
    with pytest.raises(TypeError, match=r"not torch\.int64"):
        JumpDiffusion(lambda t, h: h)(h.long())
    with pytest.raises(ValueError, match="the limit is"):
        JumpDiffusion(lambda t, h: h)(h[:1].expand(2**31, *shape[1:]))
    with pytest.raises(KernelUnavailableError, match="cannot take tensors on cpu"):
        JumpDiffusion(lambda t, h: h, backend="cuda")(h)
    with pytest.raises(TypeError, match="sigam"), override(JumpDiffusion(Mlp()), sigam=1):
        pass


@pytest.mark.parametrize("shape", [(3, 4), (3, 2, 2)])
def test_a_drift_that_writes_to_the_state_never_changes_the_result(shape):
    h = torch.randn(shape)
    writer, reader = (JumpDiffusion(f) for f in (lambda t, x: x.relu_(), lambda t, x: x.relu()))
    with pytest.raises(ValueError, match="inplace=False"):
        writer(h.clone())
    with torch.inference_mode():
        assert_matches(writer(h.clone()), reader(h))


@pytest.mark.parametrize(
    ("given", "missing"),
    [
        ({"sigma": 0.5}, {"noise": None}),
        ({"noise": "additive"}, {"sigma": 0}),
        ({"jump_rate": 1.0}, {"jump_scale": 0}),
        ({"jump_scale": 1.0}, {"jump_rate": 0}),
    ],
)
def test_half_of_a_pair_is_refused_unless_the_other_is_switched_off(given, missing):
    h, plain = torch.ones(2, 2, 2), JumpDiffusion(lambda t, h: h, dt=1)
    refused = pytest.raises(ValueError, match=f"does nothing without {next(iter(missing))}")
    with refused:
        JumpDiffusion(plain.drift, **given)(h)
    with override(plain, **given, **missing):
        assert torch.equal(plain(h), 2 * h)
    for name, value in given.items():
        setattr(plain, name, value)
    with refused:
        plain(h)
    for name, value in missing.items():
        setattr(plain, name, value)
    assert torch.equal(plain(h), 2 * h)


def test_times_are_made_as_the_steps_need_them():
    seen = []

    def drift(t, h):
        seen.append(float(t))
        if len(seen) == 300:
            raise KeyError(sum(type(x) is torch.Tensor for x in gc.get_objects()) - before)
        return h

    before = sum(type(x) is torch.Tensor for x in gc.get_objects())
    with pytest.raises(KeyError) as stopped, torch.no_grad():
        JumpDiffusion(drift, dt=2**-20)(torch.ones(2, 2, 2))
    assert stopped.value.args[0] < 1000
    assert seen == [step * 2**-20 for step in range(300)]
