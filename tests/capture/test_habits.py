"""How people write f and g. Each habit must fuse, and give torchsde's values and gradients."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchsde
from torch import nn

import fastsde
from fastsde.solver.scout import Scout
from tests.sdes import SIZE, Custom, Neural, assert_equals_torchsde, initial_state, named
from tests.support import assert_matches, assert_same_solve, brownian


def under_no_grad(s, t, y):
    with torch.no_grad():
        scale = y.sin() * (s.vector * t).cos()
    return scale * y


def energy(s, x):
    return s.layer(x).tanh().square().sum(-1) + (x * s.vector).sum(-1).sin()


def potential(s, t, y):
    with torch.enable_grad():
        y = y.requires_grad_()
        return -torch.autograd.grad(energy(s, y).sum(), y, create_graph=True)[0]


def potential_of_a_copy(s, t, y):
    with torch.enable_grad():
        x = y.detach()
        x.requires_grad = True
        (slope,) = torch.autograd.grad(
            -0.5 * (energy(s, x) * y[:, 0]).mean(), [x], create_graph=True
        )
    return slope


def potential_without_a_graph(s, t, y):
    with torch.enable_grad():
        x = y.clone().requires_grad_()
        u = energy(s, x * y)
        return torch.autograd.grad(u, x, torch.ones_like(u))[0] + s.layer(y)


def potential_if_needed(s, t, y):
    with torch.enable_grad():
        if not y.requires_grad:
            y = y.detach().requires_grad_(True)
        return -torch.autograd.grad(energy(s, y).sum(), y, create_graph=True)[0]


def hamiltonian(s, t, y):
    with torch.enable_grad():
        q, p = (part.requires_grad_() for part in (1 * y).chunk(2, 1))
        total = energy(s, torch.cat([q, p], 1)).sum() * t.cos() + (p**2).sum() / 2
        dq, dp = torch.autograd.grad(total, (q, p), create_graph=True)
    return torch.cat([dp, -dq], 1)


POTENTIALS = {
    "autograd.grad": potential,
    "of a detached copy": potential_of_a_copy,
    "without a graph": potential_without_a_graph,
    "only if needed": potential_if_needed,
    "two inputs": hamiltonian,
    "torch.func.grad": lambda s, t, y: -torch.func.grad(lambda x: energy(s, x).sum())(y),
    "vmap of grad": lambda s, t, y: torch.vmap(
        torch.func.grad(lambda x, t: energy(s, x * t)), (0, None)
    )(y, t),
}


@pytest.mark.parametrize("batch", [SIZE, 1])
@pytest.mark.parametrize("method", ["euler", "srk"])
@pytest.mark.parametrize("drift", named(POTENTIALS))
def test_the_gradient_of_a_potential(drift, method, batch):
    assert_equals_torchsde(Custom(drift), initial_state(batch), method=method, backend="cpu")


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("drift", named(POTENTIALS))
def test_a_potential_from_a_start_that_needs_no_gradient(drift, is_training):
    sde, y0 = Custom(drift), initial_state().detach()
    bm, outcomes = brownian(y0), []
    for solve, options in ((torchsde.sdeint, {}), (fastsde.sdeint, {"backend": "cpu"})):
        with torch.set_grad_enabled(is_training):
            ys = solve(sde, y0.clone(), [0, 1], bm, "euler", 0.25, **options)
        outcomes.append(
            [ys, *torch.autograd.grad(ys.sum(), sde.layer.weight)] if is_training else [ys]
        )
    for actual, expected in zip(*outcomes, strict=True):
        assert_matches(actual, expected)


def test_a_graph_that_is_made_only_for_later_steps():
    def drift(s, t, y):
        keeps = y.requires_grad
        y = y.requires_grad_()
        return torch.autograd.grad(energy(s, y).sum(), y, create_graph=keeps)[0]

    sde, y0 = Custom(drift), initial_state().detach()
    bm = brownian(y0)
    for _ in range(2):
        assert_same_solve(
            lambda: fastsde.sdeint(sde, y0.clone(), [0, 1], bm, "euler", 0.25, backend="cpu"),
            lambda: torchsde.sdeint(sde, y0.clone(), [0, 1], bm, "euler", 0.25),
            [sde.layer.weight],
        )


def in_a_variable(s, t, y):
    i = int(torch.searchsorted(s.knots, t))
    return y.sin() * s.context[i]


def in_a_variable_used_twice(s, t, y):
    now = float(t)
    return y.sin() * now if now < 0.5 else y.cos() - now


def while_an_integer_waits(s, t, y):
    return (lambda i, x: x + i)(int(3 * t), y.sin() * 0)


NUMBERS = {
    "float(t)": lambda s, t, y: y.sin() * float(t),
    "t.item()": lambda s, t, y: y.sin() / (1 + t.item()),
    "math": lambda s, t, y: s.layer(y) * math.exp(-t) + math.sin(3 * float(t)),
    "fill and branch": lambda s, t, y: y * torch.full_like(y, now := t.item()) * (0.2 < now < 0.5),
    "fill of a function": lambda s, t, y: y * torch.full_like(y, min(t.item(), 0.5)),
    "NumPy's interp": lambda s, t, y: y * np.interp(t, [0, 0.4, 1], [1, -1, 2]),
    "NumPy's array": lambda s, t, y: y * torch.from_numpy(np.cos(t.numpy() * np.arange(SIZE))),
    "tensor of an array": lambda s, t, y: y * torch.tensor(np.cos(float(t) * np.arange(SIZE))),
    "legacy constructor": lambda s, t, y: y * torch.DoubleTensor([t, 1, 2, -t]),
    "tensor of numbers": lambda s, t, y: (
        s.layer(torch.tensor([math.sin(t), 1, float(t), 0], dtype=y.dtype)) * y
    ),
    "scales a weight": lambda s, t, y: (
        y @ (s.matrix * math.cos(t)) + (s.vector * math.sin(t)).max()
    ),
    "exponent": lambda s, t, y: (1 + y * y) ** (-0.3 - float(t)),
    "index by int": lambda s, t, y: y.sin() * s.context[int(torch.searchsorted(s.knots, t))],
    "index by item": lambda s, t, y: y.sin() * s.context[torch.searchsorted(s.knots, t).item(), :],
    "index in a variable": in_a_variable,
    "index through min": lambda s, t, y: y.sin() * s.context[min(int(5 * t), 3)],
    "index beside a zero": lambda s, t, y: y.sin() * s.context[int(4 * t), 0],
    "index of a list": lambda s, t, y: y.sin() * s.context.unbind()[int(4 * t)],
    "index of a stored list": lambda s, t, y: y.sin() * STORED[int(4 * t)],
    "index that is read again": lambda s, t, y: y * s.knots[min(int(5 * t), 4)].item() ** 2,
    "index of a column": lambda s, t, y: y.sin() * y[:, int(2 * t), None],
    "variable used twice": in_a_variable_used_twice,
    "an integer that waits": while_an_integer_waits,
    "inside vmap": lambda s, t, y: torch.vmap(lambda row: row.sin() * math.cos(t))(y),
    "picks a value of the state": lambda s, t, y: s.layer([y.sin(), y.cos()][float(t) > 0.4]),
    "picks one use of a tensor": lambda s, t, y: y.sin() * STORED[0] + STORED[int(4 * t)],
    "picks the result": lambda s, t, y: [y.sin(), y.cos()][math.sin(t) > 0.4],
}
STORED = list(torch.linspace(-1, 1, 5 * SIZE).double().view(5, SIZE))


@pytest.mark.parametrize(("method", "batch"), [("euler", SIZE), ("srk", 3), ("euler", 1)])
@pytest.mark.parametrize("drift", named(NUMBERS))
def test_t_as_a_python_number(drift, method, batch):
    assert_equals_torchsde(
        Custom(drift, batch=batch), initial_state(batch), method=method, backend="cpu"
    )


@pytest.mark.parametrize(
    "name", ["float(t)", "index by int", "index by item", "index in a variable"]
)
def test_a_number_that_goes_straight_to_pytorch_costs_no_more_calls(name, monkeypatch):
    problem = (Custom(NUMBERS[name]), initial_state(), [0, 1], None, "euler", 0.01)
    fastsde.sdeint(*problem)
    monkeypatch.setattr(Scout, "calls_at", None)
    assert fastsde.sdeint(*problem).isfinite().all()


@pytest.mark.parametrize(
    "name",
    ["math", "NumPy's interp", "NumPy's array", "index through min", "index of a stored list"],
)
def test_what_python_makes_of_t_becomes_a_table(name):
    report = fastsde.explain(
        Custom(NUMBERS[name]), initial_state(), [0, 1], method="euler", dt=1 / 64
    )
    assert str(report).count("Step program") == 1


def test_a_large_matrix_picked_by_t_fuses_in_stretches():
    matrices = (torch.randn(3, 50, 50).double() / 9).requires_grad_()
    sde = Custom(lambda s, t, y: y @ matrices[int(2.5 * t)])
    assert_equals_torchsde(sde, initial_state(3, 50), inputs=[matrices], backend="cpu")


def eval_batch_norm(s, t, y):
    return F.batch_norm(s.layer(y), s.knots[1:], s.knots[1:] + 1, s.vector, s.matrix[0])


def convolution(shape, kernel, **options):
    def drift(s, t, y):
        x = s.wide(F.pad(y, (0, 1))).view(len(y), *shape)
        weight = s.wide.weight.flatten()[: math.prod(kernel)].view(kernel)
        return F.conv1d(x, weight, s.vector[: kernel[0]], **options).flatten(1)[:, -SIZE:].tanh()

    return drift


def columns_by_name(s, t, y):
    a, b, c, d = y.T
    return torch.stack([b * c, -a, d.sin(), a - d]).T.tanh()


def dense_connections(s, t, y):
    features = [y[:, :2]]
    for _ in range(2):
        features.append(torch.cat(features, 1).sum(1, keepdim=True).sin())
    return torch.cat(features, 1)


def assigns_by_list(s, t, y):
    out = s.vector.repeat(len(y), 1)
    out[:, [2, 0]] = y[:, :2].sin()
    return out


OPERATIONS = {
    "no_grad": under_no_grad,
    "inference_mode": lambda s, t, y: torch.inference_mode()(s.layer)(y).clone() * s.vector,
    "vmap": lambda s, t, y: torch.vmap(lambda row: s.layer(row).tanh() * row[0] - row.mean())(y),
    "vmap with a context": lambda s, t, y: torch.vmap(
        lambda a, b, c: a.sin() * b + s.matrix @ a * c, (0, 0, None)
    )(y, s.context[1], t),
    "vmap by columns of the transpose": lambda s, t, y: (
        torch.vmap(torch.outer, 1, 2)(y.T, y.T.cos()).sum(0).T
    ),
    "matrix on the transpose": lambda s, t, y: (s.matrix @ y.T + s.vector[:, None]).tanh().T,
    "columns by name": columns_by_name,
    "addmm": lambda s, t, y: torch.addmm(s.vector, y, s.matrix, beta=0.3, alpha=2).tanh(),
    "einsum with dots": lambda s, t, y: torch.einsum("...i,ij->...j", y, s.matrix),
    "einsum without an output": lambda s, t, y: torch.einsum("bi,ji", y, s.matrix),
    "quadratic form": lambda s, t, y: (
        torch.einsum("bi,ij,bj->b", y, s.matrix, y)[:, None].sin() - y
    ),
    "bilinear": lambda s, t, y: F.bilinear(
        y, y.cos(), s.context[:4, :1] * s.matrix, s.vector
    ).tanh(),
    "softmax": lambda s, t, y: (
        F.softmax(300 * s.layer(y), dim=-1) + y.view(-1, 2, 2).log_softmax(1).flatten(1)
    ),
    "logsumexp": lambda s, t, y: torch.logsumexp(s.wide(F.pad(y, (1, 0))).view(-1, SIZE, 3), 2) - y,
    "norms": lambda s, t, y: (
        y
        / (
            1
            + y.norm(dim=1, keepdim=True)
            + torch.linalg.norm(y, 1, dim=-1)[:, None]
            + torch.linalg.vector_norm(y, math.inf, 1, True)
            + y.norm(3, 1, True)
        )
    ),
    "NumPy's keywords": lambda s, t, y: (
        y.softmax(axis=1) / (1 + torch.linalg.norm(y, 1.5, axis=1, keepdims=True))
    ),
    "rms norm and glu": lambda s, t, y: F.glu(torch.cat([y, F.rms_norm(y, (SIZE,), s.vector)], 1)),
    "norm at zero": lambda s, t, y: y.relu()[:, :2].norm(dim=1, keepdim=True) - y,
    "normalize": lambda s, t, y: F.normalize(s.layer(y)) + F.normalize(y, 1, -1),
    "tied extremes": lambda s, t, y: (
        torch.cat([y, y], 1)[:, 1:].amax(1, True) - y.amin(-1)[:, None] - y
    ),
    "variance": lambda s, t, y: (
        y.var(1, keepdim=True).tanh() - y * y.std(-1, correction=0)[:, None].tanh()
    ),
    "cumsum": lambda s, t, y: y.view(-1, 2, 2).cumsum(1).flatten(1).sin(),
    "roll": lambda s, t, y: (torch.roll(y, -1, dims=1) - y.roll(2, -1)).tanh() * y.roll(1, 1).cos(),
    "convolution": convolution((1, 12), (2, 1, 3), padding=1),
    "strided convolution": convolution((2, 6), (3, 2, 2), stride=2, dilation=2, padding=1),
    "convolution in groups": convolution((2, 6), (4, 1, 3), groups=2, padding="same"),
    "batch norm in eval mode": eval_batch_norm,
    "prelu": lambda s, t, y: F.prelu(y, s.vector) + F.prelu(y, s.vector[:1]),
    "more functions": lambda s, t, y: (
        y.tanh().tan() + y.sin().sinh() * y.cos().cosh() + F.celu(y, 0.25) + (1 + y * y).log2()
    ).tanh(),
    "a list that grows": dense_connections,
    "assignment by a list": assigns_by_list,
    "indices in an array": lambda s, t, y: y[:, np.array([3, 1, 0, 0])].sin(),
    "constants made in f": lambda s, t, y: (
        y * torch.DoubleTensor([1, 2, -1, 0]) + torch.from_numpy(np.ones(SIZE))
    ),
    "a distribution's score": lambda s, t, y: (
        torch.distributions.Normal(s.vector, 2.0, False).log_prob(y).tanh()
    ),
    "index by t and a list": lambda s, t, y: s.context[(3 * t).long(), :, [1, 0, 3, 2]] - y,
    "a long chain on t": lambda s, t, y: sum(t.expand(len(y), 1) / k for k in range(1, 300)) - y,
    "tied maximum of t": lambda s, t, y: -y * (s.vector.sign().abs() * s.vector[0] * (1 + t)).max(),
    "median of t": lambda s, t, y: -y * (s.vector[0] * t.expand(3)).median(),
}


@pytest.mark.parametrize("batch", [SIZE, 1, 3])
@pytest.mark.parametrize("drift", named(OPERATIONS))
def test_operations(drift, batch):
    assert_equals_torchsde(Custom(drift, batch=batch), initial_state(batch), backend="cpu")


@pytest.mark.parametrize("name", ["softmax", "convolution", "vmap", "norms"])
def test_operations_on_every_backend(target, name):
    sde = Custom(OPERATIONS[name]).to(target.device)
    assert_equals_torchsde(sde, initial_state(device=target.device), backend=target.backend, dt=0.5)


DIFFUSIONS = {
    "tall": lambda y: y[:, :, None].sin() * y[:, None, :2] + torch.eye(SIZE, 2),
    "wide": lambda y: y[:, :, None].sin() * y.repeat(1, 2)[:, None, :6] + torch.eye(SIZE, 6),
    "a column of zeros": lambda y: F.pad(2 + y[:, :, None].sin(), (1, 0)),
    "equal columns": lambda y: (2 + y[:, :, None].sin()).expand(-1, -1, 3),
    "constant": lambda y: torch.eye(SIZE, 3).double().cumsum(0).expand(len(y), -1, -1),
}


@pytest.mark.parametrize("g", named(DIFFUSIONS))
def test_logqp_with_general_noise(g):
    sde = Custom(lambda s, t, y: s.layer(y).tanh(), lambda s, t, y: 0.5 * g(y))
    sde.noise_type, sde.h = "general", lambda t, y: -y
    channels = g(initial_state()).shape[2]
    assert_equals_torchsde(sde, channels=channels, logqp=True, backend="cpu", dt=0.3)


class EditsItsNoise(Neural):
    def g_prod(self, t, y, v):
        v[:, -1] = 0
        return self.g(t, y) * v


@pytest.mark.parametrize("backend", ["cpu", "step by step"])
@pytest.mark.parametrize(("method", "sde_type"), [("euler", "ito"), ("heun", "stratonovich")])
def test_a_product_may_edit_its_noise(method, sde_type, backend):
    sde, y0 = EditsItsNoise("diagonal", sde_type), initial_state(5, 3)
    if backend != "cpu":
        sde.drift.register_forward_hook(lambda module, x, out: out + 0 * out.mean(0))
    bm = brownian(y0)
    with torch.no_grad():
        ours = fastsde.sdeint(
            sde, y0, [0, 1], bm, method, 0.25, backend=backend.replace("step by step", "torch")
        )
        assert bm(0.75, 1.0).all()
        assert_matches(ours, torchsde.sdeint(sde, y0, [0, 1], brownian(y0), method, 0.25))


def test_what_f_makes_and_drops_is_no_side_effect():
    class Scratch:
        def __init__(self):
            self.parts, self.named = [], {}

    def drift(s, t, y):
        scratch, weights = Scratch(), np.zeros(SIZE)
        weights[1:] += 0.5
        for i, layer in enumerate([s.layer, s.norm]):
            scratch.parts.append(layer(y))
            scratch.named[f"part {i}"] = scratch.parts[-1].sin()
        if s.is_debugging:
            s.last = y
        s.rows = len(y)
        device = next(s.parameters()).device
        return sum(scratch.named.values()) * torch.tensor(weights, device=device)

    sde = Custom(drift)
    sde.is_debugging, sde.rows = False, SIZE
    assert_equals_torchsde(sde, backend="cpu")


def test_the_old_weight_norm_fuses():
    sde = Custom(lambda s, t, y: s.layer(y))
    with pytest.warns(FutureWarning):
        nn.utils.weight_norm(sde.layer)
    assert_equals_torchsde(sde, backend="cpu")
