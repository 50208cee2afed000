"""sdeint_adjoint, second derivatives and other ways to differentiate."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchsde
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations

import fastsde
from fastsde import GSDE
from fastsde.torch_internals import without_hooks
from tests.sdes import SIZE, Custom, Neural, assert_equals_torchsde, initial_state, named
from tests.support import (
    assert_matches,
    assert_same_solve,
    brownian,
    force_replay,
    model_with_path,
    values_and_gradients,
)

pytestmark = pytest.mark.filterwarnings("ignore::fastsde.FallbackWarning")

DRIFTS = {
    "fused": lambda s, t, y: s.layer(y * s.encoded).tanh(),
    "fused in stretches": lambda s, t, y: s.layer(y) if t < 0.5 else y.cos() * s.encoded,
    "step by step": lambda s, t, y: s.layer(y * s.encoded).tanh() - y.mean(0),
}


@pytest.mark.parametrize("method", ["euler", "milstein", "srk"])
@pytest.mark.parametrize("drift", named(DRIFTS))
def test_the_adjoint_gradient_is_that_of_the_discrete_solve(drift, method, memory):
    sde, y0 = Custom(drift), initial_state()
    bm = brownian(y0)

    def solve(function, **options):
        # A context made from the same parameters must not have its gradient counted twice.
        sde.encoded = sde.layer(sde.vector)
        return function(sde, y0, [0, 0.33, 1], method=method, dt=0.09, **options)

    inputs = [y0, *sde.parameters()]
    assert_same_solve(
        lambda: solve(fastsde.sdeint_adjoint, bm=bm), lambda: solve(torchsde.sdeint, bm=bm), inputs
    )
    assert_same_solve(
        lambda: solve(fastsde.sdeint_adjoint, seed=1), lambda: solve(fastsde.sdeint, seed=1), inputs
    )


def test_the_adjoint_with_extra_state_and_logqp():
    options = {
        "method": "reversible_heun",
        "logqp": True,
        "extra": True,
        "solve": fastsde.sdeint_adjoint,
    }
    assert not assert_equals_torchsde(
        Neural("diagonal", "stratonovich"), initial_state(5, 3), 4, **options
    )


def test_the_adjoint_repeats_torchs_random_numbers():
    sde, y0 = Custom(lambda s, t, y: F.dropout(s.layer(y)) - y.mean(0)), initial_state()

    def solve(function):
        torch.manual_seed(0)
        return function(sde, y0, [0, 1], method="euler", dt=0.1)

    assert_same_solve(
        lambda: solve(fastsde.sdeint_adjoint), lambda: solve(fastsde.sdeint), [y0, sde.layer.weight]
    )


def test_the_adjoint_refuses_an_sde_that_changed_before_backward():
    sde = Custom(DRIFTS["step by step"])
    sde.encoded = torch.ones(SIZE)
    ys = fastsde.sdeint_adjoint(sde, initial_state(), [0, 1], dt=0.1)
    sde.encoded.zero_()
    with pytest.raises(RuntimeError, match="got another result"):
        ys.sum().backward()


def with_spectral_norm(sde):
    parametrizations.spectral_norm(sde.layer)
    sde.drift = lambda s, t, y: s.layer(y).tanh()


def with_batch_norm(sde):
    sde.norm = torch.nn.BatchNorm1d(SIZE).double()
    sde.drift = lambda s, t, y: s.norm(s.layer(y))


STATEFUL = {
    "spectral norm": with_spectral_norm,
    "batch norm": with_batch_norm,
    "NumPy's random": lambda sde: setattr(
        sde, "drift", lambda s, t, y: s.layer(y) * np.random.rand()
    ),
    "torch.func": lambda sde: setattr(
        sde, "drift", lambda s, t, y: -torch.func.grad(lambda x: s.layer(x).sin().sum())(y)
    ),
    "context replaced": lambda sde: None,
}


@pytest.mark.parametrize("prepare", named(STATEFUL))
def test_the_adjoint_of_an_sde_with_state(prepare):
    outcomes = []
    for solve in (fastsde.sdeint_adjoint, fastsde.sdeint):
        torch.manual_seed(0), np.random.seed(0)
        sde, y0 = Custom(DRIFTS["step by step"]), initial_state()
        sde.encoded = torch.ones(SIZE)
        prepare(sde)
        ys = solve(sde, y0, [0, 1], method="euler", dt=0.1)
        sde.encoded = torch.zeros(SIZE)
        results = values_and_gradients(ys, [y0, *sde.parameters()])
        outcomes.append([*results, *sde.buffers(), sde.encoded, torch.tensor(np.random.rand())])
    torch.testing.assert_close(*outcomes, rtol=1e-12, atol=1e-12)


def live_bytes():
    gc.collect()
    tensors = [item for item in gc.get_objects() if type(item) is torch.Tensor]
    return sum(
        {
            t.untyped_storage().data_ptr(): t.untyped_storage().nbytes()
            for t in tensors
            if t.is_cpu
        }.values()
    )


@pytest.mark.parametrize("with_bm", [False, True])
@pytest.mark.parametrize("name", ["fused", "step by step"])
def test_what_the_adjoint_keeps_grows_as_the_root_of_the_steps(name, with_bm, monkeypatch):
    force_replay(monkeypatch)
    sde, y0 = Custom(DRIFTS[name]), initial_state(2048)
    sde.encoded = torch.ones(SIZE)

    def kept(steps):
        bm = (
            torchsde.BrownianInterval(0.0, 1.0, y0.shape, y0.dtype, cache_size=2)
            if with_bm
            else None
        )
        saved = []
        before = live_bytes()
        # Holding them here makes what autograd saves visible to the garbage collector.
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: saved.append(t.detach()) or saved[-1], lambda t: t
        ):
            ys = fastsde.sdeint_adjoint(sde, y0, [0, 1], bm, "euler", dt=1 / steps)
        return live_bytes() - before - ys.nbytes

    assert y0.nbytes <= kept(256) < 5 * kept(16)


def test_the_adjoint_frees_its_graph_without_the_garbage_collector():
    sde = Custom(DRIFTS["step by step"])
    sde.encoded = torch.ones(SIZE)
    gc.disable()
    try:
        ys = fastsde.sdeint_adjoint(sde, initial_state(), [0, 1], dt=0.1)
        ys.sum().backward()
        reference = weakref.ref(ys)
        del ys
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("solve", [fastsde.sdeint, fastsde.sdeint_adjoint])
def test_second_derivatives(solve, memory):
    sde, y0, coeffs, times = model_with_path(GSDE, activation="tanh")
    bm, inputs = brownian(y0), [y0, coeffs, *sde.parameters()]

    def gradients(function):
        # The start depends on the drift's weights, so two of the kernel's inputs are related.
        start = sde.drift_layers[1](y0)
        loss = function(sde, start, times, bm, "euler", dt=0.2).square().sum()
        return torch.autograd.grad(loss, [y0, sde.drift_layers[1].weight], create_graph=True)

    assert_same_solve(lambda: gradients(solve), lambda: gradients(torchsde.sdeint), inputs)


def test_second_derivatives_with_the_kernels_noise():
    sde, _, coeffs, times = model_with_path(
        GSDE, batch=2, width=2, channels=1, points=3, activation="tanh"
    )
    assert torch.autograd.gradgradcheck(lambda c: sde(c, times, seed=1), coeffs)


def test_forward_mode_and_function_transforms_are_right():
    sde, y0, _, times = model_with_path(GSDE)
    direction = torch.randn_like(y0)

    def loss(y):
        return fastsde.sdeint(sde, y, times, method="euler", dt=0.2, seed=1).square().sum()

    (gradient,) = torch.autograd.grad(loss(y0), y0)
    assert_matches(torch.func.grad(loss)(y0), gradient)
    with torch.no_grad(), forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(loss(forward_ad.make_dual(y0.detach(), direction))).tangent
    assert_matches(tangent, (gradient * direction).sum())


@pytest.mark.filterwarnings("ignore::fastsde.FallbackWarning")
@pytest.mark.parametrize("is_listed", [False, True])
@pytest.mark.parametrize("mixes", [False, True])
def test_the_adjoint_gives_hooks_their_gradient_once(mixes, is_listed):
    sde, y0 = (
        Custom(lambda s, t, y: s.held - s.vector * y + (y.mean(0) if mixes else 0)),
        initial_state(),
    )
    sde.vector.register_hook(lambda gradient: gradient / 3)
    bm, found = fastsde.BrownianInterval(0.0, 1.0, y0.shape, y0.dtype), []
    for is_adjoint in (False, True):
        sde.zero_grad()
        sde.held = sde.matrix.sin()
        sde.held.register_hook(lambda gradient: gradient / 2)
        sde.held.retain_grad()
        options = {"adjoint_params": [sde.held, sde.vector]} if is_adjoint and is_listed else {}
        solve = fastsde.sdeint_adjoint if is_adjoint else fastsde.sdeint
        solve(sde, y0, [0, 1], bm, method="euler", dt=1 / 40, **options).sum().backward()
        found.append([x.grad for x in (sde.held, sde.matrix, sde.vector)])
    torch.testing.assert_close(*found)


def test_a_hook_that_one_thread_mutes_is_heard_by_another():
    weight = torch.ones(1, requires_grad=True)
    handle = weight.register_hook(lambda gradient: gradient / 2)

    def gradient():
        return torch.autograd.grad(weight * 1, weight)[0].item()

    with without_hooks(weight), ThreadPoolExecutor(1) as other:
        assert (gradient(), other.submit(gradient).result()) == (1, 0.5)
    assert gradient() == 0.5
    handle.remove()
    assert gradient() == 1
