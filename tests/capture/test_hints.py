"""Each refusal names its cause, and doing as it says makes the model fuse."""

import itertools
import math
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Normal

import fastsde
from tests.capture.test_traps import (
    RoundThrough,
    counts_calls,
    derivative_by_t,
    keeps_state,
    scripted,
    transform_under_no_grad,
    write_through_a_view,
)
from tests.capture.test_watching import frozen_for_a_while, locked_mask
from tests.sdes import SIZE, Custom, assert_equals_torchsde, initial_state, named

DRAWN = torch.linspace(-1, 1, 9).double()
COUNT = itertools.count()
LABELS = torch.tensor([0, 2, 1, 0])


def counts(when):
    def drift(s, t, y):
        s.calls += when(t)
        return -y

    return drift


def slope(before):
    def drift(s, t, y):
        x = y.detach()
        x = x.requires_grad_() if before else x
        energy = x.sin().sum() + x.requires_grad_().cos().sum()
        return torch.autograd.grad(energy, x)[0] * y

    return drift


def by_backward(s, t, y):
    x = y.detach().requires_grad_()
    x.sin().sum().backward()
    return x.grad * y


def switched_off(s, t, y):
    return y.detach().requires_grad_().requires_grad_(False) * y


def batch_norm(training):
    return lambda s, t, y: F.batch_norm(y, s.knots[1:], s.knots[1:] + 1, training=training)


def spectral_norm(training):
    layer = torch.nn.utils.parametrizations.spectral_norm(torch.nn.Linear(SIZE, SIZE).double())
    layer.train(training)
    return lambda s, t, y: layer(y)


def frozen_rows(s, t, y):
    slope = -y
    slope[LABELS > 0] = 0
    return slope


def square(y):
    return y.view(-1, 2, 2)


# A few words of the cause, and of the advice; the drift that gets them; the drift that follows it.
HINTS = {
    "branch on y": (
        "hands the state to Python. Use torch.where",
        lambda s, t, y: y if y[0, 0] > 0 else -y,
        lambda s, t, y: torch.where(y[:, :1] > 0, y, -y),
    ),
    "a distribution's sample": (
        "a distribution's check, which branches on the state. Pass validate_args=False",
        lambda s, t, y: Normal(s.vector, 2.0, validate_args=True).log_prob(y),
        lambda s, t, y: Normal(s.vector, 2.0, validate_args=False).log_prob(y),
    ),
    "a distribution's parameter": (
        "Pass validate_args=False",
        lambda s, t, y: Normal(y, 2.0, validate_args=True).log_prob(s.vector),
        lambda s, t, y: Normal(y, 2.0, validate_args=False).log_prob(s.vector),
    ),
    "rows": (
        "mixes batch rows. Treat each row",
        lambda s, t, y: y - y.mean(0),
        lambda s, t, y: y - y.mean(1, keepdim=True),
    ),
    "an index for each row": (
        "differs by row, or mixes batch rows. To pick within each row, multiply by a mask",
        lambda s, t, y: y * y.gather(1, LABELS[:, None]).sin(),
        lambda s, t, y: y * (y * F.one_hot(LABELS, SIZE)).sum(1, True).sin(),
    ),
    "places found in the state": (
        "has a size that depends on the state. Use a mask",
        lambda s, t, y: s.matrix[torch.where(y[:, 0] > -99)[0]] * y,
        lambda s, t, y: torch.where(y[:, :1] > -99, s.matrix, 0) * y,
    ),
    "places found by t, in Python": (
        "has a shape that depends on t. Use a mask",
        lambda s, t, y: y * int(torch.where(s.knots <= t)[0][-1]),
        lambda s, t, y: y * int((s.knots <= t).sum() - 1),
    ),
    "a mask of rows": (
        "or use torch.where",
        frozen_rows,
        lambda s, t, y: torch.where(LABELS[:, None] > 0, 0, -y),
    ),
    "y in NumPy": (
        "hands the state to Python. Keep it a tensor",
        lambda s, t, y: torch.from_numpy(np.sin(y.detach().numpy())),
        lambda s, t, y: y.detach().sin(),
    ),
    "spectral norm": (
        "as spectral norm does in training. Use eval mode",
        spectral_norm(training=True),
        spectral_norm(training=False),
    ),
    "batch norm without statistics": (
        "has no running statistics, so it mixes batch rows. Use LayerNorm",
        lambda s, t, y: F.batch_norm(y, None, None, training=True),
        lambda s, t, y: s.norm(y),
    ),
    "order of normalize": (
        "Use p >= 1",
        lambda s, t, y: F.normalize(y, p=0.5),
        lambda s, t, y: F.normalize(y, p=1.5),
    ),
    "merged axes": (
        "Keep the batch as an axis of its own",
        lambda s, t, y: y.reshape(-1, 2).softmax(-1).view_as(y),
        lambda s, t, y: square(y).softmax(-1).view_as(y),
    ),
    "stored tensor": ("changes Custom.last. Move that out", keeps_state, lambda s, t, y: y.sin()),
    "print": ("prints or logs. Move that out", lambda s, t, y: print() or -y, lambda s, t, y: -y),
    "count that is read": (
        "Custom.calls counts calls, and is read as well. Keep the count out",
        counts_calls,
        counts(lambda t: 1),
    ),
    "uneven count": (
        "counts only some of its calls. Count every call",
        counts(lambda t: 1 if t > 0.5 else 2),
        counts(lambda t: 1 if t > 0.5 else 1),  # noqa: RUF034
    ),
    "NumPy's draws": (
        "draws random numbers from np.random. Draw them before the solve",
        lambda s, t, y: y * np.random.rand(),
        lambda s, t, y: y * DRAWN[(8 * t).long()],
    ),
    "iterator": (
        "the iterator COUNT. Index a tensor by t",
        lambda s, t, y: y / (1 + next(COUNT)),
        lambda s, t, y: y * DRAWN[int(8 * t)],
    ),
    "seed": (
        "sets torch's generator. Seed it before",
        locked_mask,
        lambda s, t, y: F.dropout(s.layer(y), 1e-12),
    ),
    "frozen": (
        "freezes or thaws a tensor that outlives f. Use .detach()",
        frozen_for_a_while,
        lambda s, t, y: F.linear(y, s.layer.weight.detach(), s.layer.bias.detach()),
    ),
    "TorchScript": (
        "Use the code unscripted",
        lambda s, t, y: scripted(y),
        lambda s, t, y: y.sin(),
    ),
    "unseen code": (
        "from unseen code. Keep TorchScript, C extensions and hidden state out",
        lambda s, t, y: torch.autograd.Variable(2 * t) * y,
        lambda s, t, y: 2 * t * y,
    ),
    "custom function": (
        "autograd.Function or a backward hook. Use plain operations",
        lambda s, t, y: RoundThrough.apply(y),
        lambda s, t, y: y + (y.sign() - y).detach(),
    ),
    "backward": ("Use autograd.grad", by_backward, slope(True)),
    "late requires_grad": ("Set requires_grad before any use", slope(False), slope(True)),
    "switched off": ("off in place. Use .detach()", switched_off, lambda s, t, y: y.detach() * y),
    "torch.func under no_grad": (
        "Use .detach() on its result",
        transform_under_no_grad,
        lambda s, t, y: torch.func.grad(lambda x: s.layer(x).sin().sum())(y).detach() * s.vector,
    ),
    "derivative by t": ("Write the derivative out", derivative_by_t, lambda s, t, y: y * t.cos()),
    "write to y": (
        "writes to t or y. Use the out-of-place form",
        lambda s, t, y: y.data.mul_(1) * y,
        lambda s, t, y: y.data.mul(1) * y,
    ),
    "write through a view": (
        "through a view. Use out-of-place",
        write_through_a_view,
        lambda s, t, y: square(y).mul(3).flatten(1).sin(),
    ),
    "batch norm": ("in training mode", batch_norm(True), batch_norm(False)),
    "shape by t": (
        "has a shape that depends on t. Use a mask",
        lambda s, t, y: y * s.knots[s.knots <= t].sum(),
        lambda s, t, y: y * (s.knots * (s.knots <= t)).sum(),
    ),
    "columns by t": (
        "Multiply by a mask",
        lambda s, t, y: y * y[:, (3 * t).long(), None].sin(),
        lambda s, t, y: y * (y * (torch.arange(SIZE) == (3 * t).long())).sum(1, True).sin(),
    ),
    "frequent branch": (
        "Use torch.where, or index a tensor by t",
        lambda s, t, y: y if math.sin(300 * t) > 0 else -y,
        lambda s, t, y: torch.where((300 * t).sin() > 0, y, -y),
    ),
    "t in a comparison": (
        "cannot be followed. Use float(t)",
        lambda s, t, y: y if torch.allclose(t, s.knots[0]) else -y,
        lambda s, t, y: y if math.isclose(float(t), 0) else -y,
    ),
    "dtype": (
        "Stay in y0's dtype",
        lambda s, t, y: y.float().sin().double(),
        lambda s, t, y: y.sin(),
    ),
    "booleans": (
        "Convert them with .to(y.dtype)",
        lambda s, t, y: y * ((y > 0) + (y > 1)),
        lambda s, t, y: y * ((y > 0).to(y.dtype) + (y > 1).to(y.dtype)),
    ),
    "sparse": (
        "Use a plain, dense tensor",
        lambda s, t, y: (s.matrix.detach().to_sparse() @ y.T).T,
        lambda s, t, y: (s.matrix.detach() @ y.T).T,
    ),
    "tensor of the state": (
        "Use torch.stack",
        lambda s, t, y: y * torch.tensor(y[:, :1]),
        lambda s, t, y: y * torch.stack([y[:, 0]], 1),
    ),
    "dropout under vmap": (
        "Apply it outside",
        lambda s, t, y: torch.vmap(F.dropout, randomness="same")(y),
        lambda s, t, y: F.dropout(torch.vmap(torch.sin)(y), 1e-12),
    ),
    "keywords": (
        "Pass them by position",
        lambda s, t, y: torch.cat(tensors=[y[:, 2:], y[:, :2]], dim=1),
        lambda s, t, y: torch.cat([y[:, 2:], y[:, :2]], dim=1),
    ),
    "tolerance": (
        "Leave the tolerance out",
        lambda s, t, y: torch.linalg.pinv(square(y), rtol=0.3).flatten(1).tanh(),
        lambda s, t, y: torch.linalg.pinv(square(y.tanh()) + 3 * torch.eye(2)).flatten(1),
    ),
    "order of a norm": (
        "Use p >= 1",
        lambda s, t, y: y / (1 + y.norm(0.5, 1, True)),
        lambda s, t, y: y / (1 + y.norm(1, 1, True)),
    ),
    "softmax without an axis": (
        "Pass dim",
        lambda s, t, y: F.softmax(y),
        lambda s, t, y: F.softmax(y, dim=1),
    ),
    "einsum's diagonal": (
        "Use torch.diagonal",
        lambda s, t, y: torch.einsum("bii->bi", square(y)).repeat(1, 2),
        lambda s, t, y: torch.diagonal(square(y), 0, 1, 2).repeat(1, 2),
    ),
    "a large matrix of t": (
        "scale its input or output instead",
        lambda s, t, y: (y.repeat(1, 600) @ (s.matrix.repeat(600, 1) * t)).tanh(),
        lambda s, t, y: (y.repeat(1, 600) @ s.matrix.repeat(600, 1) * t / 600).tanh(),
    ),
}


@pytest.mark.parametrize("case", named(HINTS))
def test_following_a_hint_makes_it_fuse(case):
    hint, refused, mended = case
    sde = Custom(refused)
    sde.calls = 0
    with pytest.raises(fastsde.NotFusableError) as error, warnings.catch_warnings(action="ignore"):
        fastsde.sdeint(sde, initial_state(), [0, 1], method="euler", dt=1 / 128, backend="cpu")
    assert hint in str(error.value)
    sde.drift = mended
    assert_equals_torchsde(sde, dt=0.125, backend="cpu")
