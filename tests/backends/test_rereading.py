"""A tensor that is refilled between a solve and its backward pass gives no wrong gradient."""

import pytest
import torch
import torch.nn.functional as F

import fastsde
from fastsde.backends import rereading
from tests.sdes import SIZE, Custom, initial_state, named


@pytest.mark.parametrize("size", ["copied", "checked"])
@pytest.mark.parametrize(
    "drift",
    [
        lambda s, t, y: (s.layer(y) + s.buffer).tanh(),
        lambda s, t, y: (y - s.buffer * t).square().tanh() * s.vector,
    ],
)
def test_a_context_that_is_refilled_before_backward(drift, size, memory, monkeypatch):
    if size == "checked":
        monkeypatch.setattr("fastsde.backends.rereading._LARGEST_COPY", 0)
    sde, y0, gradients = Custom(drift), initial_state(), []
    for is_refilled in (False, True):
        sde.buffer = torch.linspace(0, 1, SIZE * SIZE).double().view(SIZE, SIZE)
        ys = fastsde.sdeint(sde, y0, [0, 1], dt=0.2, seed=1, backend="cpu")
        if is_refilled:
            sde.buffer.data.copy_(sde.buffer.flip(0))
        try:
            gradients.append(torch.autograd.grad(ys.sum(), y0)[0])
        except RuntimeError as error:
            gradients.append(
                gradients[0] if size == "checked" and "refilled" in str(error) else None
            )
    assert torch.equal(*gradients)


def joined(s, y, context):
    return F.linear(torch.cat([y, context], 1), s.matrix.repeat(1, 2)).tanh()


# Each makes a copy of the buffer for autograd to save, which the fused solve has no use for.
COPYING_DRIFTS = {
    "joined to y": lambda s, t, y: joined(s, y, s.buffer),
    "shared, and joined": lambda s, t, y: joined(s, y, s.buffer[0].expand_as(y)),
    "repeated, times y": lambda s, t, y: s.layer(y) * s.buffer[0].repeat(len(y), 1),
    "repeated, into a layer": lambda s, t, y: y * s.layer(s.buffer[0].repeat(len(y), 1)),
    "repeated, times a weight": lambda s, t, y: y + s.buffer[0].repeat(len(y), 1) * s.vector,
    "repeated, times a function of t": lambda s, t, y: (
        y + s.buffer[0].repeat(len(y), 1) * (t * s.vector).flip(0).cumprod(0)
    ),
    "a bias before a layer": lambda s, t, y: s.layer(F.linear(y, s.matrix, s.buffer[0])).tanh(),
}


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("drift", named(COPYING_DRIFTS))
def test_weights_get_the_gradient_of_a_context_as_it_was(drift, backend):
    sde, y0, gradients = Custom(drift), initial_state(), []
    for is_refilled in (False, True):
        sde.buffer = torch.linspace(0, 1, SIZE * SIZE).double().view(SIZE, SIZE)
        ys = fastsde.sdeint(sde, y0, [0, 1], dt=0.2, seed=1, backend=backend)
        if is_refilled:
            sde.buffer.data.neg_()
        gradients.append(torch.autograd.grad(ys.sum(), [*sde.parameters()], allow_unused=True))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize("way", ["create_graph", "is_grads_batched"])
def test_a_backward_that_solves_again_sees_any_refill(way):
    sde, y0 = Custom(lambda s, t, y: s.layer(y).tanh() + s.buffer), initial_state()
    sde.buffer = torch.rand(SIZE, SIZE).double()
    total = fastsde.sdeint(sde, y0, [0, 1], dt=0.2, backend="cpu").sum()
    seeds = total.new_ones([2] * (way == "is_grads_batched"))
    expected = torch.autograd.grad(total, y0, retain_graph=True)[0]
    found = torch.autograd.grad(total, y0, seeds, retain_graph=True, **{way: True})[0]
    torch.testing.assert_close(found, expected.expand_as(found))
    sde.buffer.data.neg_()
    with pytest.raises(RuntimeError, match="refilled"):
        torch.autograd.grad(total, y0, seeds, **{way: True})


def test_a_built_in_model_keeps_its_coefficients_as_they_were():
    model, times, gradients = fastsde.LNSDE(2, 3), torch.linspace(0, 1, 5), []
    coeffs = fastsde.natural_cubic_coeffs(torch.randn(4, 5, 2), times)
    for is_refilled in (False, True):
        z = model(coeffs, times, seed=1)
        if is_refilled:
            coeffs.data.neg_()
        gradients.append(torch.autograd.grad(z.sum(), [*model.parameters()]))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def swap_rows(context, rows):
    context[rows, :] = context[rows[::-1], :]


REFILLS = {
    "signs": lambda context: context.neg_(),
    "neighbouring rows": lambda context: swap_rows(context, (0, 1)),
    "rows 67 apart": lambda context: swap_rows(context, (3, 70)),
    "the last bit of the last term": lambda context: context.view(torch.int32)[-1, -1].add_(1),
}


@pytest.mark.parametrize("refill", named(REFILLS))
def test_any_refill_of_a_large_context_is_seen(refill):
    context = torch.randn(67 * 512, 32)
    views = context.chunk(4, -1)
    guard, copies = rereading.guard(views, range(4))
    assert not copies
    rereading.as_they_were(views, guard, copies)
    refill(context)
    with pytest.raises(RuntimeError, match="refilled"):
        rereading.as_they_were(views, guard, copies)


def test_views_of_any_layout_come_back_as_they_were():
    base, other = torch.randn(50, 40), torch.arange(7)
    views = [base[3:9, 2:5], base[::25, :2], base[4:, 1].expand(3, -1), other, base[:0], base.T[7]]
    views += [torch.randn(30, 30)[::15, :2], other[2:], torch.randn(4)]
    before = [view.clone() for view in views]
    guard, copies = rereading.guard(views, range(len(views)))
    for view in views:
        view.untyped_storage().fill_(0)
    assert all(map(torch.equal, rereading.as_they_were(views, guard, copies), before))
