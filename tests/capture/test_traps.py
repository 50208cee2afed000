"""Code on which a naive recorder is silently wrong. Each must still equal torchsde, and say why."""

import functools
import itertools
import random
import re
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchsde
from torch import nn

import fastsde
from tests.capture.test_habits import under_no_grad
from tests.sdes import SIZE, Custom, assert_equals_torchsde, initial_state, named
from tests.support import assert_matches, brownian

# torch 2.16 has no torch.jit.script, but still runs scripted code.
scripted = torch.jit.CompilationUnit("def scripted(y):\n    return y.sin()\n").scripted


class ClipGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.01, 0.01)


class RoundThrough(ClipGradient):
    @staticmethod
    def forward(ctx, x):
        return x.round()


def tensor_hook(s, t, y):
    h = s.layer(y)
    if h.requires_grad:
        h.register_hook(lambda gradient: 2 * gradient)
    return h


def write_through_a_view(s, t, y):
    h = y.clone()
    h.view(-1, 2, 2).mul_(3)
    return h.sin()


def assigns(index):
    def drift(s, t, y):
        z = s.layer(y)
        z[index] = 0
        return z

    return drift


def transform_under_no_grad(s, t, y):
    with torch.no_grad():
        slope = torch.func.grad(lambda x: s.layer(x).sin().sum())(y)
    return slope * s.vector


def derivative_by_t(s, t, y):
    u = t.clone().requires_grad_()
    return y * torch.autograd.grad(u.sin(), u, create_graph=True)[0]


def swallows_everything(s, t, y):
    try:
        return y - y.mean(0)
    except BaseException:
        return y


def hidden_from_names(function):
    """So that only running it can show what it does."""
    return eval("lambda s, t, y: globals()['f'](y)", {"f": function})


TRAPS = {
    "branch on y": (
        lambda s, t, y: y if y[:, 0].tolist()[0] > 0 else -y,
        "hands the state to Python",
    ),
    "numpy of y": (
        lambda s, t, y: y * torch.from_numpy(y.detach().numpy().copy()).sin(),
        "hands the state",
    ),
    "custom identity": (lambda s, t, y: ClipGradient.apply(y).sin(), "autograd.Function"),
    "custom function, called from C": (
        lambda s, t, y: sum(map(ClipGradient.apply, [y])).sin(),
        "autograd.Function",
    ),
    "writes to y": (lambda s, t, y: y.data.mul_(1).sin() + y, "writes to t or y"),
    "custom function": (lambda s, t, y: RoundThrough.apply(y), "autograd.Function"),
    "custom function of weights": (
        lambda s, t, y: y * RoundThrough.apply(s.vector),
        "autograd.Function",
    ),
    "custom identity of weights": (
        lambda s, t, y: y * ClipGradient.apply(s.vector),
        "autograd.Function",
    ),
    "tensor hook": (tensor_hook, "autograd"),
    "TorchScript": (lambda s, t, y: scripted(y), "TorchScript"),
    "hidden TorchScript": (hidden_from_names(scripted), "TorchScript"),
    "hidden TorchScript of t": (
        lambda s, t, y: y * hidden_from_names(scripted)(s, t, (t > 0.9).to(y)),
        "TorchScript",
    ),
    "a view of t made unseen": (
        lambda s, t, y: torch.autograd.Variable(2 * t) * y * s.vector[int(3 * t)],
        "a new tensor or number",
    ),
    "write through a view": (write_through_a_view, "through a view"),
    "shape by mask of t": (lambda s, t, y: y * s.knots[s.knots <= t].sum(), "getitem"),
    "shape by slice of t": (lambda s, t, y: y * s.knots[: (4 * t).long() + 1].sum(), "getitem"),
    "length alone": (
        lambda s, t, y: y * len(s.knots[(s.knots[1] - t).abs() < 0.1 + 0 * s.knots]),
        "a shape that depends on t",
    ),
    "empty context": (
        lambda s, t, y: (
            y + F.linear(s.context[0, :, :0], s.matrix[:, :0]) + y[:, :0].sum(1, keepdim=True)
        ),
        "columns",
    ),
    "last rows assigned": (assigns(slice(3, None)), "mixes batch rows"),
    "first rows assigned": (assigns((slice(3), ..., 0)), "mixes batch rows"),
    "rows padded": (lambda s, t, y: F.pad(y, (0, 0, 3, -3)), "mixes batch rows"),
    "torch.func under no_grad": (transform_under_no_grad, "under no_grad"),
    "derivative by t": (derivative_by_t, "differentiates by t"),
    "sparse matrix": (lambda s, t, y: (s.matrix.detach().to_sparse() @ y.T).T, "sparse"),
    "pinv with a tolerance": (
        lambda s, t, y: torch.linalg.pinv(y.view(-1, 2, 2), rtol=0.3).flatten(1).tanh(),
        "tolerance",
    ),
    "mean of rows": (lambda s, t, y: y - y.mean(0), "mixes batch rows"),
    "mean of all": (lambda s, t, y: y - y.mean(), "mixes batch rows"),
    "row sums spread over columns": (lambda s, t, y: y.sin() * y.sum(1), "mixes batch rows"),
    "transpose": (lambda s, t, y: y.T.sin(), "mixes batch rows"),
    "flip of rows": (lambda s, t, y: y.flip(0), "mixes batch rows"),
    "roll of all": (lambda s, t, y: y.roll(1), "mixes batch rows"),
    "one row": (lambda s, t, y: y.sin() * y[0], "mixes batch rows"),
    "rows by list": (lambda s, t, y: y[[1, 0, 3, 2]], "mixes batch rows"),
    "matrix on the left": (lambda s, t, y: s.matrix @ y, "mixes batch rows"),
    "state as weights": (lambda s, t, y: F.linear(y, y).tanh(), "mixes batch rows"),
    "einsum over rows": (
        lambda s, t, y: torch.einsum("ib,bj->ij", s.matrix, y),
        "mixes batch rows",
    ),
    "stack of rows": (lambda s, t, y: torch.stack(y.unbind(1)), "mixes batch rows"),
    "layer norm of the batch": (lambda s, t, y: F.layer_norm(y, y.shape), "mixes batch rows"),
    "swallowed": (swallows_everything, "mixes batch rows"),
    "convolution of an image": (
        lambda s, t, y: F.conv2d(y.view(-1, 1, 2, 2), s.vector[:1].view(1, 1, 1, 1)).flatten(1),
        "conv2d",
    ),
    "attention": (lambda s, t, y: F.scaled_dot_product_attention(y, y, y), "attention"),
    "narrower dtype": (lambda s, t, y: y.float().sin().double(), "float32"),
    "sum of booleans": (lambda s, t, y: y * ((y > 0) + (y > 1)), "booleans"),
    "columns picked by t": (lambda s, t, y: y * y[:, (3 * t).long(), None].sin(), "picks columns"),
}


@pytest.mark.parametrize("trap", named(TRAPS))
def test_falls_back_and_says_why(trap):
    drift, reason = trap
    (warning,) = assert_equals_torchsde(Custom(drift))
    assert reason in str(warning.message)
    # TorchScript is found before f runs, so the line is that of f itself.
    assert re.search(r"(test_traps|sdes)\.py:\d+", str(warning.message))
    assert warning.filename.endswith("sdes.py")


def counts_calls(s, t, y):
    s.calls += 1
    return y.sin() * s.calls


def appends(s, t, y):
    s.log.append(1)
    return y.sin() / len(s.log)


def writes_buffer(s, t, y):
    s.knots.add_(0.01)
    return y.sin() * s.knots[0].item()


def writes_buffer_view(s, t, y):
    s.knots[1:][0] += 0.01
    return y.sin() * s.knots[1].item()


def keeps_state(s, t, y):
    s.last = y.detach()
    return y.sin()


def counts_on_class(s, t, y):
    type(s).total += 1
    return y.sin()


def counts_globally(s, t, y):
    global CALLS
    CALLS += 1
    return y.sin()


CONFIG = types.ModuleType("config")


def counts_in_a_module(s, t, y):
    CONFIG.calls += 1
    return y.sin()


EFFECTS = {
    "attribute": counts_calls,
    "list": appends,
    "buffer": writes_buffer,
    "view of a buffer": writes_buffer_view,
    "stored tensor": keeps_state,
    "class attribute": counts_on_class,
    "global": counts_globally,
    "iterator": lambda s, t, y: y * next(s.counter) / 9,
    "module variable": counts_in_a_module,
    "batch norm": lambda s, t, y: s.batch_norm(y),
    "Python's random": lambda s, t, y: y * (random.random() < 0.9),
    "NumPy's random": lambda s, t, y: y * (np.random.rand() < 0.9),
    "own generator": lambda s, t, y: y * (s.generator.random() < 0.9),
    "torch's random": lambda s, t, y: y + torch.randperm(SIZE),
    "cauchy_": lambda s, t, y: y + torch.empty_like(y).cauchy_().tanh(),
    "random weights": lambda s, t, y: y * F.gumbel_softmax(s.vector, dim=0),
    "dropout of weights": lambda s, t, y: y * F.dropout(s.vector.repeat(2), 0.5)[:SIZE],
    "writes to y": lambda s, t, y: y.detach().mul_(1).sin(),
}


def fresh_sde(drift):
    global CALLS
    CALLS = CONFIG.calls = 0
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    sde = type("Counted", (Custom,), {"total": 0})(drift)
    sde.calls, sde.log, sde.generator = 0, [], np.random.default_rng(0)
    sde.counter = itertools.count()
    sde.batch_norm = nn.BatchNorm1d(SIZE).double()
    return sde, initial_state().detach()


def everything_observable(sde):
    tensors = [tensor.tolist() for tensor in sde.state_dict().values()]
    draws = (random.random(), np.random.rand(), torch.rand(()).item(), sde.generator.random())
    return (
        sde.calls,
        sde.log,
        sde.total,
        CALLS,
        CONFIG.calls,
        next(sde.counter),
        hasattr(sde, "last"),
        tensors,
        draws,
    )


@pytest.mark.parametrize("drift", named(EFFECTS))
def test_probing_leaves_no_trace(drift):
    expected = everything_observable(fresh_sde(drift)[0])
    sde, y0 = fresh_sde(drift)
    report = fastsde.explain(sde, y0, [0.0, 1.0], method="euler", dt=0.25)
    assert report.fused == (drift in (counts_on_class, counts_globally, counts_in_a_module))
    assert everything_observable(sde) == expected


@pytest.mark.filterwarnings("ignore::fastsde.FallbackWarning")
@pytest.mark.parametrize("drift", named(EFFECTS))
def test_side_effects_happen_as_under_torchsde(drift):
    outcomes = []
    for library in (fastsde, torchsde):
        sde, y0 = fresh_sde(drift)
        ys = library.sdeint(sde, y0, [0.0, 1.0], brownian(y0), "euler", 0.25)
        outcomes.append((ys, everything_observable(sde)))
    assert_matches(outcomes[0][0], outcomes[1][0])
    assert outcomes[0][1] == outcomes[1][1]


HOOKS = {
    "forward": lambda layer: layer.register_forward_hook(lambda m, x, out: 2 * out),
    "pre": lambda layer: layer.register_forward_pre_hook(lambda m, x: x[0].sin()),
    "backward": lambda layer: layer.register_full_backward_hook(lambda m, x, out: (3 * x[0],)),
    "global": lambda layer: nn.modules.module.register_module_forward_hook(
        lambda m, x, out: 2 * out
    ),
}


@pytest.mark.parametrize("register", named(HOOKS))
def test_module_hooks(register):
    sde = Custom(lambda s, t, y: s.layer(y))
    with register(sde.layer):
        warned = assert_equals_torchsde(sde)
    # A forward hook is just more code of f's.
    assert ["hook" in str(w.message) for w in warned] == [True] * (register is HOOKS["backward"])


def test_a_hook_on_a_layer_that_f_never_calls_does_not_matter():
    sde = type("Decoding", (Custom,), {})(lambda s, t, y: s.layer(y))
    type(sde).forward = lambda self, x: self.wide(x)
    HOOKS["forward"](sde.wide), HOOKS["forward"](sde)
    assert_equals_torchsde(sde, backend="cpu")


def test_a_tensor_stored_out_of_sight():
    stored = []
    (warning,) = assert_equals_torchsde(
        Custom(hidden_from_names(lambda y: stored.append(y) or y.sin()))
    )
    assert "changes stored" in str(warning.message)


def test_a_branch_that_changes_too_often():
    sde = Custom(lambda s, t, y: y if (300 * t).sin() > 0 else -y)
    with pytest.raises(fastsde.NotFusableError, match="changes more than 32 times"):
        fastsde.sdeint(sde, initial_state(), [0, 1], dt=0.01, backend="cpu")
    assert not assert_equals_torchsde(sde, dt=0.01)
    assert "to pay" in fastsde.explain(sde, initial_state(), [0, 1], dt=0.01).reason


def test_the_users_own_error_comes_through():
    def drift(s, t, y):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        fastsde.sdeint(Custom(drift), initial_state(), [0.0, 1.0])


def test_code_that_fused_before_is_not_trusted_with_a_tensor_made_out_of_sight():
    stored = torch.ones(SIZE, SIZE).double()
    source = {"make": lambda y: stored}
    sde = Custom(lambda s, t, y: y * source["make"](y))
    for _ in range(2):
        assert not assert_equals_torchsde(sde)
    source["make"] = functools.partial(hidden_from_names(scripted), None, None)
    assert assert_equals_torchsde(sde)


@pytest.mark.filterwarnings("ignore::fastsde.FallbackWarning")
@pytest.mark.parametrize("g", [under_no_grad, lambda s, t, y: RoundThrough.apply(y)])
def test_milstein_respects_autograd_in_g_even_in_inference(g):
    sde, y0 = Custom(lambda s, t, y: -y, g), initial_state()
    arguments = (sde, y0, [0, 1], brownian(y0), "milstein", 0.2)
    with torch.no_grad():
        assert_matches(fastsde.sdeint(*arguments), torchsde.sdeint(*arguments))


def test_unusual_class_members_are_left_alone():
    class Settings(dict):
        __getattr__ = dict.__getitem__

    class Unusual(Custom):
        settings = Settings(rate=2.0)
        scaled = functools.partialmethod(lambda self, rate, y: rate * y, 0.5)

    assert not assert_equals_torchsde(Unusual(lambda s, t, y: -s.settings.rate * s.scaled(y)))
    assert isinstance(vars(Unusual)["scaled"], functools.partialmethod)
