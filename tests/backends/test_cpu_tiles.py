"""Both kinds of tile, whichever the engine would choose, and the memory that a tape takes."""

import math

import pytest
import torch

import fastsde
from fastsde import GSDE
from fastsde.backends import cpu_tiles
from fastsde.backends.interface import Layout
from fastsde.cache import CACHE
from fastsde.program.plan import make_plan
from fastsde.program.symbols import Tracer, linear
from tests.backends import test_parity_operations as parity
from tests.support import (
    assert_matches,
    model_with_path,
    run_program,
    use_the_backends_methods,
    values_and_gradients,
)

# (columns in the lanes, rows or vectors of rows). 17 rows multiply a weight's gradient out at once.
TILES = [(False, 1), (False, 2), (False, 3), (True, 1), (True, 3), (True, 7), (True, 17)]


def solves_by_tile(monkeypatch, solve):
    for columns_in_lanes, size in TILES:

        def choose(plan, batch, lanes, threads, name, columns=columns_in_lanes, size=size):
            if columns and lanes >= 4:
                return Layout(1, (name, 1), lanes)
            return Layout(min(size, 3) * lanes, (name, 1))

        monkeypatch.setattr(cpu_tiles, "choose", choose)
        monkeypatch.setattr(cpu_tiles, "_FEWEST_ROWS", size)
        monkeypatch.setattr(cpu_tiles, "_MOST_ROWS", size)
        CACHE.clear()
        yield solve()
    CACHE.clear()


def test_every_tile_gives_the_same_values(cpu_target, dtype, memory, monkeypatch):
    made = []

    def step(tracer, y, single):
        remaining = iter(list(made))

        def tensors(*shape):
            tensor = next(remaining, None)
            if tensor is None:
                made.append(tensor := parity.leaf(*shape, dtype=dtype, device="cpu"))
            return tensor

        y = sum(torch.tanh(case(tracer, y, tensors)) for case in parity.CASES.values()) * single
        few = y.regroup(((1,), (4,)))
        wide = torch.relu(linear(y * 0.1, tensors(70, parity.WIDTH)))
        wide = wide + torch.sigmoid(linear(few, tensors(70, 2), tensors(70)))
        wide = linear(wide * 0.1, tensors(81, 70)) * tracer.draw("normal", 81)
        return linear(wide * 0.1, tensors(parity.WIDTH, 81)), torch.cos(single)

    states = [parity.leaf(parity.BATCH, n, dtype=dtype, device="cpu") for n in (parity.WIDTH, 1)]

    def solve(backend="cpu"):
        return values_and_gradients(run_program(backend, step, states, parity.STEPS), states + made)

    expected = solve("torch")
    first, *others = solves_by_tile(monkeypatch, solve)
    for results in (first, *others):
        assert torch.equal(results[0], first[0])
        for actual, wanted in zip(results, expected, strict=True):
            assert_matches(actual, wanted)


def test_padding_reaches_no_result(cpu_target, dtype, monkeypatch):
    weight, scale = (parity.leaf(*shape, dtype=dtype, device="cpu") for shape in ((3, 3), (3,)))
    y0 = (torch.rand(19, 3, dtype=dtype) + 1).requires_grad_()

    def step(tracer, y):  # NaN on zeros
        return 2 + torch.tanh(linear(torch.log(y) / y, weight)) * torch.tanh(tracer.table(scale))

    def solve(backend="cpu"):
        return values_and_gradients(run_program(backend, step, [y0], 2), [y0, weight, scale])

    expected = solve("torch")
    for results in solves_by_tile(monkeypatch, solve):
        for actual, wanted in zip(results, expected, strict=True):
            assert_matches(actual, wanted)


def plan_of(step, width):
    tracer = Tracer(torch.float32, torch.device("cpu"))
    program, arrays = tracer.finish([step(tracer, tracer.state(width))])
    return make_plan(program, tuple(range(len(arrays))), True)


@pytest.mark.parametrize(
    ("batch", "width", "columns_in_lanes"), [(1, 128, True), (1024, 64, True), (1024, 2, False)]
)
def test_the_lanes_hold_what_there_is_enough_of(batch, width, columns_in_lanes):
    plan = plan_of(lambda tracer, y: torch.tanh(linear(y, torch.ones(width, width))), width)
    assert (cpu_tiles.choose(plan, batch, 16, 2, "any").tile_columns > 1) == columns_in_lanes


@pytest.mark.parametrize(("inputs", "taped"), [(4, 4), (16, 16 + 32)])
def test_a_tape_holds_no_widened_noise_and_no_layer_that_is_cheap_to_repeat(inputs, taped):
    def step(tracer, y):
        hidden = linear(y, torch.ones(32, inputs), torch.ones(32)).unary("softplus")
        g = torch.tanh(linear(hidden, torch.ones(inputs * 8, 32)))
        return y + (g * tracer.draw("normal", 8).widen(inputs * 8)).sum_runs(8)

    assert plan_of(step, inputs).tape_width == taped + inputs * 8


@pytest.fixture
def budget():
    yield fastsde.set_tape_budget
    fastsde.set_tape_budget(None)


def test_the_budget_bounds_the_tape_and_changes_no_value(budget, monkeypatch):
    # That way the tape is a tensor of its own, the last to be saved.
    use_the_backends_methods(monkeypatch)
    sde, y0, _, times = model_with_path(GSDE, batch=3, width=5)

    def solve():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: sizes.append(tensor.nbytes) or tensor, lambda tensor: tensor
        ):
            z = fastsde.sdeint(sde, y0, times, method="euler", dt=2.0**-8, seed=1)
        return sizes[-1], *values_and_gradients(z, [y0])

    assert budget(math.inf) is None
    whole, values, gradient = solve()
    budget(whole)
    assert solve()[0] == whole
    assert budget(whole - 1) == whole
    smaller, same_values, same_gradient = solve()
    assert smaller < whole / 4
    assert torch.equal(same_values, values)
    assert_matches(same_gradient, gradient)


@pytest.mark.parametrize(
    ("size", "error"), [(-1, ValueError), (math.nan, ValueError), ("1GB", TypeError)]
)
def test_a_budget_is_a_number_of_bytes(budget, size, error):
    with pytest.raises(error, match="tape budget"):
        budget(size)
    assert budget(None) is None
