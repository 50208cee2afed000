"""Every operation in the table, on every fused backend, against the `torch` backend."""

import itertools
import math

import pytest
import torch

from fastsde.program.derivatives import RULES
from fastsde.program.indexing import take
from fastsde.program.operations import POINTWISE, STRUCTURAL
from fastsde.program.symbols import Computed, join, linear
from tests.support import assert_matches, assert_same_solve, run_program

SPECIAL = [math.nan, math.inf, -math.inf, 0.0, 1.0, -1.0, 2.0, -2.5]
BATCH, WIDTH, STEPS = 19, 11, 3


def leaf(*shape, dtype, device):
    return torch.randn(shape, dtype=dtype).to(device).requires_grad_()


def check(target, step, states, inputs=(), **options):
    assert_same_solve(
        lambda: run_program(target.backend, step, states, **options),
        lambda: run_program("torch", step, states, **options),
        [*states, *inputs],
    )


def test_every_pointwise_operation_has_a_derivative():
    assert RULES.keys() == POINTWISE.keys()


@pytest.mark.parametrize("op", POINTWISE)
def test_pointwise(target, dtype, op):
    states = [leaf(5, WIDTH, dtype=dtype, device=target.device) for _ in range(POINTWISE[op].arity)]
    with torch.no_grad():
        # Into the function's domain.
        for candidate in (states[0], states[0].abs(), states[0].sigmoid(), 1 + states[0].abs()):
            if not POINTWISE[op].reference(candidate, *states[1:]).isnan().any():
                states[0].copy_(candidate)
                break
        # Ties, and conditions that are false.
        states[-1][0] = states[0][0]
        states[0][1] *= op != "where"
    check(target, lambda tracer, *xs: (xs[0].apply(op, *xs), *xs[1:]), states)


@pytest.mark.parametrize("op", POINTWISE)
def test_nan_and_infinity_spread_as_in_torch(target, dtype, op):
    arity = POINTWISE[op].arity
    # At this pole PyTorch's derivative is the large, finite result of a rounded pi.
    numbers = [-1.5 if (op, x) == ("digamma", -1) else x for x in SPECIAL]
    columns = torch.tensor(
        list(itertools.product(numbers, repeat=arity)), dtype=dtype, device=target.device
    ).T
    states = [column.reshape(8, -1).clone().requires_grad_() for column in columns]
    results = []
    for backend in (target.backend, "torch"):
        final = run_program(backend, lambda tracer, *xs: (xs[0].apply(op, *xs), *xs[1:]), states)[1]
        results.append(
            [
                final,
                *torch.autograd.grad((final + 0 * states[0]).sum(), states, materialize_grads=True),
            ]
        )
    for actual, expected in zip(*results, strict=True):
        assert_matches(actual, expected)


def constants(tracer, y, tensors):
    return y * 0.25 + (y > -math.inf) * -1.5


def loads(tracer, y, tensors):
    for width, per_step, per_row in itertools.product((WIDTH, 1), (False, True), (False, True)):
        table = tensors(STEPS if per_step else 1, BATCH if per_row else 1, width)
        y = torch.tanh(y * tracer.table(table, per_step, per_row))
    return y + tracer.table(tensors(2 * WIDTH)[::2])


def lookups(tracer, y, tensors):
    index = torch.tensor([3, 0, 3], device=tracer.device)
    for terms in (1, 2, 4):
        data = tensors(BATCH, 4, terms * WIDTH).transpose(0, 1).chunk(terms, -1)
        y = torch.sin(y) * tracer.lookup(index, tensors(STEPS, 1, terms).detach(), data)
    return y


def normals(tracer, y, tensors):
    return y * tracer.draw("normal", WIDTH) + tracer.draw("normal", 1)


def uniforms(tracer, y, tensors):
    return y * tracer.draw("uniform", WIDTH) + tracer.draw("uniform", 1)


def products(tracer, y, tensors):
    shared = tensors(WIDTH, WIDTH + 3)[:, 2:-1]
    wide = torch.relu(linear(y, tensors(37, WIDTH), tensors(37)))
    narrow = torch.tanh(linear(wide * 0.1, tensors(1, 37)))
    # A product differentiated within the step uses its weight both ways round.
    twice = torch.tanh(linear(torch.sin(linear(y * 0.3, shared)) * 0.3, shared))
    return twice.vjp(y, torch.cos(y)) + linear(narrow, tensors(WIDTH, 1))


def regroupings(tracer, y, tensors):
    head, flipped = (
        y.regroup(((1,), (2,), (3,))),
        y.regroup(tuple((i,) for i in reversed(range(WIDTH)))),
    )
    matvec = (y.widen(3 * WIDTH) * head.widen(3 * WIDTH)).sum_runs(3)
    wide = join([y, y * 2, y * y, -y]).regroup(tuple((i,) for i in range(5, 42)))
    matvec = matvec + wide.regroup(tuple((i,) for i in range(16, 16 + WIDTH)))
    mixed = join(
        [head, y.sum_runs(WIDTH), y.regroup(((), (0, 0, 5), (10, 4), (), (7,), (7,), (9,)))]
    )
    return torch.tanh(0.2 * (flipped + matvec + mixed))


def takes(tracer, y, tensors):
    for per_step, per_row in itertools.product((False, True), repeat=2):
        table = tensors(STEPS if per_step else 1, BATCH if per_row else 1, 7)
        index = (tracer.draw("uniform", 1 if per_step else WIDTH) * 9 - 1).unary("floor")
        found = take(tracer.table(table, per_step, per_row), index)
        y = torch.tanh(y + found.equals(found).choose(found, 2))
    return y


def row_products(tracer, y, tensors):
    for outputs, transposed in ((100, True), (WIDTH, False), (37, False), (WIDTH, True)):
        arrays = (tracer.array(tensors(BATCH, y.width * outputs + 3)[:, 3:], "own"),)
        product = tracer.graph.add("row_matmul", outputs, [y.value], arrays, (transposed,))
        y = torch.tanh(Computed(tracer, product) * 0.1)
    return y


CASES = {
    "take": takes,
    "row_matmul": row_products,
    "constant": constants,
    "load": loads,
    "lookup": lookups,
    "normal": normals,
    "uniform": uniforms,
    "matmul": products,
    "regroup": regroupings,
}


@pytest.mark.parametrize("op", [op for op in STRUCTURAL if op != "state"])
def test_structural(target, dtype, memory, op):
    made = []

    def step(tracer, y):
        remaining = iter(list(made))

        def tensors(*shape):
            tensor = next(remaining, None)
            if tensor is None:
                made.append(tensor := leaf(*shape, dtype=dtype, device=target.device))
            return tensor

        return CASES[op](tracer, y, tensors)

    y0 = leaf(BATCH, WIDTH, dtype=dtype, device=target.device)
    run_program("torch", step, [y0], steps=STEPS)
    check(target, step, [y0], made, steps=STEPS, seed=-(2**40) - 5, first_step=70_000)


def test_states_of_several_widths_that_swap(target, dtype, memory):
    states = [leaf(3, width, dtype=dtype, device=target.device) for width in (5, 5, 1, 18)]
    check(
        target,
        lambda tracer, a, b, c, d: (b, a, torch.sin(c) + a.sum_runs(5), d * c),
        states,
        steps=5,
    )


def test_a_nan_stays_in_its_row(target, dtype):
    weight = leaf(7, 7, dtype=dtype, device=target.device)
    y0 = torch.randn(BATCH, 7, dtype=dtype).to(target.device)
    y0[4, 2] = math.nan
    y0.requires_grad_()
    trajectory, _ = run_program(
        target.backend, lambda tracer, y: torch.relu(linear(y, weight)), [y0], steps=2
    )
    (gradient,) = torch.autograd.grad(trajectory.square().sum(), y0)
    for result in (trajectory[-1], gradient):
        assert result.isnan().all(1).tolist() == [row == 4 for row in range(BATCH)]
        assert result.isnan().sum() == 7


def test_rows_that_pad_a_tile_reach_no_gradient(target, dtype, memory):
    weight, scale = (leaf(*shape, dtype=dtype, device=target.device) for shape in ((3, 3), (3,)))
    y0 = (torch.rand(3, 3, dtype=dtype) + 1).to(target.device).requires_grad_()

    def step(tracer, y):  # NaN on a row of zeros
        return 2 + torch.tanh(linear(torch.log(y) / y, weight)) * torch.tanh(tracer.table(scale))

    check(target, step, [y0], [weight, scale], steps=2)
