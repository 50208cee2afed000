"""A repeated solve finds its step compiled, and must notice all that compiling afresh would."""

import concurrent.futures
import gc
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
import torchcde
import torchsde
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fastsde
from fastsde import GSDE, NeuralSDE
from fastsde.cache import CACHE, Cache
from fastsde.solver import compile as compiling
from tests.sdes import SIZE, Custom, assert_equals_torchsde, initial_state, named
from tests.support import assert_matches, assert_same_solve, brownian, model_with_path, random_path


def tie_weights(sde, times):
    sde.drift_layers[2].weight = sde.drift_layers[1].weight


def new_path(sde, times):
    sde.set_X(random_path(5, 6, 3)[0], times)


CHANGES = {
    "nothing": lambda sde, times: None,
    "weights": lambda sde, times: [p.data.normal_() for p in sde.parameters()],
    "new layer": lambda sde, times: sde.drift_layers.__setitem__(1, nn.Linear(6, 6).double()),
    "no bias": lambda sde, times: sde.drift_layers.__setitem__(
        1, nn.Linear(6, 6, bias=False).double()
    ),
    "tied weights": tie_weights,
    "activation": lambda sde, times: setattr(sde, "activation", "tanh"),
    "path": new_path,
    "times in place": lambda sde, times: times.numpy().__imul__(0.5),
}


@pytest.mark.parametrize("change", named(CHANGES))
@pytest.mark.parametrize(("kind", "options"), [(GSDE, {}), (NeuralSDE, {"diffusion": "constant"})])
@pytest.mark.parametrize("through_forward", [False, True])
def test_a_change_to_a_built_in_model(kind, options, change, through_forward, monkeypatch):
    sde, y0, coeffs, times = model_with_path(kind, num_layers=2, **options)

    def solve():
        if through_forward:
            return sde(coeffs, times, seed=1)
        return fastsde.sdeint(sde, y0, [0.0, 1.0], dt=0.2, seed=1)

    def compiled_afresh():
        with monkeypatch.context() as patch:
            patch.setattr(compiling, "CACHE", Cache(0))
            return solve()

    with torch.no_grad():
        solve(), solve()
    change(sde, times)
    for _ in range(3):
        assert_same_solve(solve, compiled_afresh, [coeffs, *sde.parameters()])


def test_a_later_solve_is_not_compiled_and_inference_mode_leaves_nothing_behind(monkeypatch):
    sde, y0, _, times = model_with_path(GSDE)
    with torch.inference_mode():
        for _ in range(2):
            fastsde.sdeint(sde, y0, times, dt=0.2)
    for _ in range(2):
        fastsde.sdeint(sde, y0, times, dt=0.2)
    monkeypatch.setattr(compiling, "_compile", None)
    fastsde.sdeint(sde, y0, times, dt=0.2).sum().backward()
    assert sde.drift_layers[0].weight.grad.any()


@pytest.fixture
def compilations(monkeypatch):
    made, real = [], compiling._compile
    monkeypatch.setattr(compiling, "_compile", lambda *args: made.append(1) or real(*args))
    CACHE.clear()
    return made


def test_no_batch_grid_or_number_compiles_again(compilations):
    def drift(s, t, y):
        features = torch.stack([t.sin(), (s.rate * t).cos()]).repeat(len(y), 1)
        x = torch.cat([features[:, :1], y * s.path.evaluate(t).view(y.shape[0], -1)], 1)
        return F.leaky_relu(s.wide(x), s.rate)[:, :SIZE] / s.epoch + features[:, 1:]

    sde = Custom(drift, lambda s, t, y: torch.full((len(y), SIZE), s.rate, dtype=y.dtype))
    for epoch, (batch, points) in enumerate([(7, 6), (9, 6), (23, 11), (6, 15)], 1):
        coeffs, times = random_path(batch, points, SIZE)
        sde.path, sde.rate, sde.epoch = torchcde.CubicSpline(coeffs, times), 0.3 / epoch, epoch
        assert_equals_torchsde(sde, initial_state(batch), dt=1 / points, backend="cpu")
    assert len(compilations) == 1


def test_a_built_in_model_compiles_once(compilations):
    sde = GSDE(3, 6).double()
    for batch, points in [(6, 6), (1, 3), (3, 9)]:
        coeffs, times = random_path(batch, points, 3)
        assert_matches(sde(coeffs, times, seed=1), sde(coeffs, times, seed=1, backend="torch"))
    assert len(compilations) == 1


@pytest.mark.parametrize(
    "drift",
    named(
        {
            "width": lambda s, t, y: (
                y[:, :1] * torch.ones(len(y), dtype=y.dtype).cumsum(0)[None].sin().sum(1) - y
            ),
            "layer": lambda s, t, y: (y @ s.square[:SIZE]).tanh() @ s.square[:, :SIZE],
            "shift": lambda s, t, y: y.roll(len(y), 1).sin(),
            "power": lambda s, t, y: y.sin() ** len(y),
            "rows rolled by all": lambda s, t, y: y.roll(5, 0),
            "triangle": lambda s, t, y: y.triu(-4),
            "first rows": lambda s, t, y: F.pad(y[:5], (0, 0, 0, len(y) - 5)),
        }
    ),
)
def test_a_size_that_equals_the_batch_is_not_taken_for_it(drift):
    sde = Custom(drift)
    for batch in (5, 6, 7, 5):
        sde.square = torch.randn(batch, batch).double()
        assert_equals_torchsde(sde, initial_state(batch), dt=0.5)


def scaled(y, has_gradient):
    with torch.set_grad_enabled(has_gradient):
        scale = y.cos()
    return scale * y


@pytest.mark.parametrize(
    "drift",
    named(
        {
            "keyword": lambda s, t, y: F.gelu(y, approximate="tanh" if s.flag else "none"),
            "grad mode": lambda s, t, y: scaled(y, s.flag),
            "result": lambda s, t, y: (y.sin(), y.cos())[s.flag],
            "output": lambda s, t, y: y * (t * s.vector).unbind()[s.flag],
        }
    ),
)
def test_calls_that_differ_in_one_respect_get_a_step_each(drift):
    sde = Custom(drift)
    for flag in (False, True):
        sde.flag = flag
        assert_equals_torchsde(sde, dt=0.5, backend="cpu")


def test_a_parameter_that_is_thawed_gets_its_gradient():
    sde = Custom(lambda s, t, y: y * (s.path.evaluate(t) * s.gain))
    sde.path = torchcde.CubicSpline(*random_path(SIZE, 5, SIZE))
    sde.gain = nn.Parameter(torch.tensor(0.7).double(), requires_grad=False)
    CACHE.clear()
    fastsde.sdeint(sde, initial_state(), sde.knots, brownian(initial_state()), "euler", 0.5)
    assert_equals_torchsde(sde.requires_grad_(), dt=0.5, backend="cpu")


def test_indices_and_zeros_are_read_again_at_each_solve():
    sde = Custom(lambda s, t, y: y[:, s.order].sin(), lambda s, t, y: s.noise)
    sde.order, sde.noise = torch.arange(SIZE), torch.zeros(SIZE, SIZE).double()
    assert_equals_torchsde(sde, backend="cpu")
    # One at a time, or the step that is compiled for one would serve for both.
    for tensor, value in ((sde.order, 3), (sde.noise, 0.5)):
        tensor.numpy()[1:] = value
        assert_equals_torchsde(sde, backend="cpu")


def test_knots_that_are_refilled_are_seen():
    sde = Custom(lambda s, t, y: y * s.context[torch.bucketize(t, s.knots[1:])] * s.knots[2])
    for _ in range(3):
        assert_equals_torchsde(sde, backend="cpu")
        sde.knots.numpy()[1:4] *= 0.6


def test_the_cache_keeps_no_tensor_of_the_users():
    sde = Custom(
        lambda s, t, y: s.layer(y) * s.context[torch.bucketize(t, s.knots[1:])] * s.knots[:4]
    )
    y0 = initial_state()
    gc.disable()
    try:
        for _ in range(2):
            fastsde.sdeint(sde, y0, [0, 1], dt=0.25).sum().backward()
        storages = [weakref.ref(x.untyped_storage()) for x in (y0, sde.knots, *sde.parameters())]
    finally:
        gc.enable()
    del sde, y0
    gc.collect()
    assert not any(storage() for storage in storages)


def test_the_cache_is_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(CACHE, "capacity", 1 << 20)
    sde = Custom(lambda s, t, y: y.repeat(1, s.copies)[:, -SIZE:].sin())
    for sde.copies in range(1, 12):
        assert_equals_torchsde(sde, dt=0.5, backend="cpu")
        assert 0 < CACHE.size <= CACHE.capacity


def test_an_expanded_noise_matrix_is_one_layer():
    sde = Custom(lambda s, t, y: -y, lambda s, t, y: (0.1 * s.matrix[:, :3]).expand(len(y), -1, -1))
    sde.noise_type = "additive"
    assert_equals_torchsde(sde, initial_state(9), 3, backend="cpu")
    report = str(fastsde.explain(sde, initial_state(9), [0, 1], method="euler"))
    assert "matmul" in report
    assert "for each row" not in report


class Changing(Custom):
    """Every part of it that a solve might wrongly remember can be changed."""

    def __init__(self):
        super().__init__(None)
        self.rate, self.switch, self.shift, self.activation = 0.5, 0.45, 1, torch.tanh

    def f(self, t, y):
        x = self.layer(y.roll(self.shift, 1)) * self.rate * math.cos(t)
        active = torch.ones(1 + (t > 1.2).long(), dtype=y.dtype).sum() if self.shift == 3 else 1
        x = self.activation(x) if t < self.switch else self.norm(x)
        return (
            active * x * (1 if self.training else -1) + self.context[(t > self.knots).sum() - 1, 0]
        )


ACTIONS = {
    "nothing": lambda sde: None,
    "rate": lambda sde: setattr(sde, "rate", 0.0 if sde.rate > 0.6 else sde.rate + 0.25),
    "switch": lambda sde: setattr(sde, "switch", (sde.switch + 0.7) % 2),
    "shift": lambda sde: setattr(sde, "shift", sde.shift % 3 + 1),
    "activation": lambda sde: setattr(sde, "activation", nn.Softsign()),
    "mode": lambda sde: sde.train(not sde.training),
    "weights": lambda sde: sde.layer.weight.data.normal_(),
    "layer": lambda sde: setattr(sde, "layer", nn.Linear(SIZE, SIZE, bias=False).double()),
    "freeze": lambda sde: sde.layer.requires_grad_(not sde.layer.weight.requires_grad),
    "knots": lambda sde: sde.knots.numpy().__imul__(1.3),
}
MODES = {"train": torch.enable_grad, "no_grad": torch.no_grad, "inference": torch.inference_mode}
solves = st.tuples(
    st.sampled_from([*ACTIONS]),
    st.sampled_from([0.3, 1.0, 1.6]),
    st.sampled_from([1, 2, 3, SIZE, 5]),
    st.sampled_from([*MODES]),
    st.sampled_from(["euler", "milstein"]),
    st.booleans(),
)


@settings(max_examples=20)
@given(st.lists(solves, min_size=3, max_size=6))
def test_any_sequence_of_solves_equals_torchsdes(sequence):
    torch.manual_seed(0)
    sde = Changing()

    def compare(end, batch, mode, method):
        y0, ts = initial_state(batch), torch.tensor([0, end / 3, end]).double()
        arguments = (sde, y0, ts, brownian(y0, t1=2.0), method, 0.2)
        # Only where a size depends on t does it have to go step by step.
        backend = "torch" if sde.shift == 3 else "cpu"
        if mode == "train":
            inputs = [y0, *(p for p in sde.parameters() if p.requires_grad)]
            assert_same_solve(
                lambda: fastsde.sdeint(*arguments, backend=backend),
                lambda: torchsde.sdeint(*arguments),
                inputs,
            )
        else:
            expected = torchsde.sdeint(*arguments)
            with MODES[mode]():
                assert_matches(fastsde.sdeint(*arguments, backend=backend), expected)

    with concurrent.futures.ThreadPoolExecutor(1) as other_thread:
        for action, *solve, in_other_thread in sequence:
            ACTIONS[action](sde)
            other_thread.submit(compare, *solve).result() if in_other_thread else compare(*solve)
