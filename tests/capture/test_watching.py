"""Solve after solve, whatever f keeps and whenever it shows, all is as under torchsde."""

import array
import collections
import contextvars
import ctypes
import dataclasses
import functools
import io
import itertools
import json
import logging
import math
import random
import re
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchsde
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fastsde
from fastsde.cache import CACHE
from fastsde.capture.reach import Reach
from fastsde.solver import compile as compiling
from fastsde.solver.fused import Fused
from fastsde.solver.stretches import WATCHED_STEPS
from tests.capture.test_traps import ClipGradient
from tests.sdes import SIZE, Custom, assert_equals_torchsde, initial_state, named
from tests.support import assert_matches, assert_same_solve, brownian, values_and_gradients

pytestmark = pytest.mark.filterwarnings("ignore::fastsde.FallbackWarning")

# Later than new code is watched for, and in the second solve.
LATE = WATCHED_STEPS + 20
STEPS = WATCHED_STEPS + 8


def history(library, make, between=None, solves=3, **options):
    """The values and gradients of some solves in a row, with what else could be told after each."""
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    drift, observe = make()
    sde, y0, found = Custom(drift), initial_state(), []
    options = {"method": "euler", "dt": 1 / STEPS, **options}
    for turn in range(solves):
        ts = (between and between(sde, turn)) or [0, 1]
        ys = library.sdeint(sde, y0, ts, brownian(y0, t1=2.0), **options)
        found.append((values_and_gradients(ys, [y0, sde.layer.weight]), observe()))
    return found


def assert_same_history(make, between=None, backend="auto", **options):
    ours = history(fastsde, make, between, backend=backend, **options)
    theirs = history(torchsde, make, between, **options)
    for (actual, seen), (expected, wanted) in zip(ours, theirs, strict=True):
        assert seen == wanted
        for a, b in zip(actual, expected, strict=True):
            assert_matches(a, b)


def counting_in(place, bump, read):
    def make():
        state = place()

        def drift(s, t, y):
            bump(state)
            return s.layer(y) if read(state) < LATE else -y

        return drift, lambda: float(read(state))

    return make


def add_one(state):
    state.calls += 1


def add_first(state):
    state[0] += 1


class Slotted:
    __slots__ = ("calls",)

    def __init__(self):
        self.calls = 0


@dataclasses.dataclass
class Meter:
    _calls: int = 0

    @property
    def calls(self):
        return self._calls

    @calls.setter
    def calls(self, value):
        self._calls = value


def with_a_default():
    def count(step, box=[0]):  # noqa: B006
        box[0] += step
        return box[0]

    return count


def imports_its_state(step):
    import fastsde_test_settings

    fastsde_test_settings.calls += step
    return fastsde_test_settings.calls


def settings_module():
    module = sys.modules["fastsde_test_settings"] = types.ModuleType("fastsde_test_settings")
    module.calls = 0
    return imports_its_state


def optimiser_schedule():
    optimiser = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    optimiser.step()
    return torch.optim.lr_scheduler.StepLR(optimiser, 5)


NAMESPACE = functools.partial(types.SimpleNamespace, calls=0)
LATE_STATES = {
    "compared": (NAMESPACE, add_one, lambda s: s.calls),
    "scaled by a float": (NAMESPACE, add_one, lambda s: 1.0 * s.calls),
    "read in C": (NAMESPACE, add_one, lambda s: math.hypot(s.calls, 0)),
    "a length": (NAMESPACE, add_one, lambda s: len(range(s.calls))),
    "through NumPy": (NAMESPACE, add_one, lambda s: np.maximum(s.calls, 0)),
    "as text": (NAMESPACE, add_one, lambda s: int(f"{s.calls:d}")),
    "slots": (Slotted, add_one, lambda s: s.calls),
    "a property": (Meter, add_one, lambda s: s.calls),
    "a class": (lambda: type("Stats", (), {"calls": 0}), add_one, lambda s: s.calls),
    "a Counter": (collections.Counter, add_first, lambda s: s.total()),
    "a deque": (collections.deque, lambda s: s.append(0), len),
    "a set": (set, lambda s: s.add(len(s)), len),
    "a long list": (lambda: [0] * 9000, lambda s: s.append(0), lambda s: len(s) - 9000),
    "an item of a long list": (lambda: [0] * 9000, add_first, lambda s: s[0]),
    "an item of a long dict": (lambda: dict.fromkeys(range(9000), 0), add_first, lambda s: s[0]),
    "a huge array": (lambda: np.zeros(300_000), lambda s: np.add.at(s, 1, 1), lambda s: s[1]),
    "beside a data set": (
        lambda: {"pairs": [([], []) for _ in range(2000)], "log": [[[]]]},
        lambda s: s["log"][0][0].append(0),
        lambda s: len(s["log"][0][0]),
    ),
    "an array": (lambda: array.array("i", [0]), add_first, lambda s: s[0]),
    "a large array": (lambda: np.zeros(100_000), lambda s: np.add.at(s, 1, 1), lambda s: s[1]),
    "a tensor's array": (
        lambda: torch.zeros(1),
        lambda s: add_first(s.numpy()),
        lambda s: s.item(),
    ),
    "a tensor's attribute": (
        lambda: (x := torch.zeros(1), setattr(x, "calls", 0))[0],
        add_one,
        lambda s: s.calls,
    ),
    "a C integer": (ctypes.c_int, lambda s: setattr(s, "value", s.value + 1), lambda s: s.value),
    "a context variable": (
        lambda: contextvars.ContextVar("calls", default=0),
        lambda s: s.set(s.get() + 1),
        lambda s: s.get(),
    ),
    "a default argument": (with_a_default, lambda count: count(1), lambda count: count(0)),
    "a module that it imports": (settings_module, lambda count: count(1), lambda count: count(0)),
    "an iterator": (itertools.count, lambda s: next(s), lambda s: int(repr(s)[6:-1])),
    "a file": (io.StringIO, lambda s: s.write("."), lambda s: s.tell()),
    "a schedule": (optimiser_schedule, lambda s: s.step(), lambda s: s.last_epoch),
}


@pytest.mark.parametrize("state", named(LATE_STATES))
def test_state_that_shows_only_in_a_later_solve(state):
    assert_same_history(counting_in(*state), solves=2)


@pytest.mark.parametrize("method", ["euler", "srk"])
def test_a_count_that_is_read_only_once_a_limit_is_set(method):
    def make():
        def drift(s, t, y):
            s.calls = getattr(s, "calls", 0) + 1
            seen[:] = seen or [s]
            return -y if s.limit and s.limit < s.calls else s.layer(y)

        seen = []
        return drift, lambda: (type(seen[0].calls), seen[0].calls)

    def between(sde, turn):
        sde.limit = sde.calls + 7.5 if turn == 2 else None

    assert_same_history(make, between, method=method, dt=0.1)


def rare_draws(draw):
    return lambda: (lambda s, t, y: s.layer(y) * (1 + (draw() > 0.99)), draw)


@pytest.mark.parametrize(
    "draw", [lambda: random.random(), lambda: np.random.rand(), random.random, np.random.rand]
)
def test_draws_that_seldom_matter(draw):
    assert_same_history(rare_draws(draw), solves=2)


def test_state_out_of_reach_shows_in_the_numbers():
    def make():
        # Nothing can be read of it, and its entries are looked up in C.
        source = functools.partial(next, map(math.cos, itertools.count()))
        return lambda s, t, y: s.layer(y) * (1 + s.amplitude * source()), lambda: None

    def between(sde, turn):
        sde.amplitude = 0.5

    assert_same_history(make, between)


@pytest.mark.parametrize("late", [lambda t: t > 1.2, lambda t: float(t) > 1.2])
@pytest.mark.parametrize("method", ["euler", "srk"])
def test_an_effect_beyond_the_times_solved_before(method, late):
    def make():
        kept, counts = [], {"calls": 0}

        def drift(s, t, y):
            counts["calls"] += 1
            if late(t):
                kept.append((counts["calls"], y.detach()))
            return s.layer(y)

        return drift, lambda: [counts["calls"], *((n, round(y.sum().item(), 7)) for n, y in kept)]

    assert_same_history(make, lambda sde, turn: [0, 1 + (turn == 2)], method=method, dt=1 / 16)


class Latent(Custom):
    def forward(self, y0, ts):
        return torchsde.sdeint_adjoint(self, y0, ts)


def test_a_solver_that_forward_names_is_not_followed():
    reach = Reach([Latent(lambda s, t, y: s.layer(y)).f])
    assert {Path(code.co_filename).name for code in reach.codes} == {"sdes.py", Path(__file__).name}


def test_an_iterator_that_a_loop_advances():
    def make():
        source = (n for n in range(1000))

        def drift(s, t, y):
            for count in source:
                return s.layer(y) if count < LATE else -y
            raise AssertionError

        return drift, lambda: None

    assert_same_history(make, solves=2)


def test_a_count_that_f_starts_to_store_is_a_number():
    def make():
        def drift(s, t, y):
            state.calls += 1
            if s.is_on:
                log.append({"calls": state.calls, "pair": (state.calls, [state.calls])})
            return s.layer(y)

        state, log = NAMESPACE(), []
        return drift, lambda: json.dumps(log)

    assert_same_history(make, lambda sde, turn: setattr(sde, "is_on", turn == 2), dt=0.25)


@pytest.mark.parametrize(
    "pick",
    [
        lambda s, t, y: y[:, s.mask],
        lambda s, t, y: y[:, : s.count],
        lambda s, t, y: t.expand(len(y), s.count),
    ],
)
def test_a_size_that_a_tensor_holds_is_not_kept_from_the_last_solve(pick):
    def between(sde, turn):
        sde.count = torch.tensor(2 + (turn == 3))
        sde.mask = torch.arange(SIZE) < sde.count

    def drift(s, t, y):
        part = pick(s, t, y)
        return s.layer(y) * part.sum(1, keepdim=True) / part.shape[1]

    assert_same_history(lambda: (drift, lambda: None), between, "cpu", solves=4, dt=0.25)


def test_an_exception_in_a_warm_solve_holds_real_values():
    def drift(s, t, y):
        hidden = s.layer(y)
        if s.fails:
            raise ValueError(hidden)
        return hidden

    sde, y0 = Custom(drift), initial_state()
    sde.fails = False
    for _ in range(3):
        fastsde.sdeint(sde, y0, [0, 1], dt=0.25)
    sde.fails = True
    with pytest.raises(ValueError, match="tensor") as caught:
        fastsde.sdeint(sde, y0, [0, 1], dt=0.25)
    assert_matches(caught.value.args[0], sde.layer(y0))


def fills_a_cache(s, t, y):
    if s.cached is None:
        s.cached = s.layer.weight.tanh()
    return y @ s.cached


def test_a_cache_that_the_first_call_fills():
    def between(sde, turn):
        sde.cached = None

    assert_same_history(lambda: (fills_a_cache, lambda: None), between, "cpu", dt=0.2)


@pytest.mark.parametrize("solve", [fastsde.sdeint, fastsde.sdeint_adjoint])
def test_lazy_weights_fuse_in_their_first_solve(solve):
    sde, y0 = Custom(lambda s, t, y: s.lazy(y).tanh()), initial_state()
    sde.lazy = nn.LazyLinear(SIZE, dtype=torch.float64)
    arguments = (sde, y0, [0, 1], brownian(y0), "euler")
    solve(*arguments, dt=0.2, backend="cpu").sum().backward()
    (expected,) = torch.autograd.grad(torchsde.sdeint(*arguments, 0.2).sum(), sde.lazy.weight)
    assert_matches(sde.lazy.weight.grad, expected)


def frozen_for_a_while(s, t, y):
    s.layer.requires_grad_(False)
    result = s.layer(y)
    s.layer.requires_grad_(True)
    return result + 0 * s.layer.weight.sum()


def locked_mask(s, t, y):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return F.dropout(s.layer(y))


def with_a_scratch_array(as_tensor):
    def drift(s, t, y):
        scratch = np.ones(SIZE)
        scale = as_tensor(scratch)
        first = y * scale
        scratch[0] = 2
        return s.layer(y) * scale - first

    return drift


def with_an_array_that_is_put_back():
    array = np.ones(1)
    scale = torch.from_numpy(array)

    def drift(s, t, y):
        y = s.layer(y) * scale
        array[0] = 3
        y = y.tanh() * scale
        array[0] = 1
        return y

    return drift


@pytest.mark.parametrize(
    "drift",
    [
        frozen_for_a_while,
        with_an_array_that_is_put_back(),
        locked_mask,
        *map(with_a_scratch_array, (torch.from_numpy, torch.as_tensor)),
    ],
)
def test_what_f_changes_and_puts_back(drift):
    assert_same_history(lambda: (drift, lambda: None), dt=0.25)


@pytest.mark.parametrize("say", [lambda: print("f"), lambda: logging.getLogger("sde").warning("f")])
def test_every_call_is_heard(say, capsys, caplog):
    def make():
        caplog.clear()
        return lambda s, t, y: say() or s.layer(y), lambda: (capsys.readouterr(), caplog.messages)

    assert_same_history(make, dt=0.25)


def test_a_logger_that_is_off_is_no_effect():
    sde = Custom(lambda s, t, y: logging.getLogger("sde").debug("f") or s.layer(y))
    assert_equals_torchsde(sde, backend="cpu")


def test_f_is_not_called_again_after_it_raised():
    calls = []
    with pytest.raises(RuntimeError, match="size of tensor"):
        fastsde.sdeint(
            Custom(lambda s, t, y: calls.append(t) or y + s.knots), initial_state(), [0, 1]
        )
    assert len(calls) == 1


def test_a_call_that_needs_autocast_gets_it():
    sde, y0 = Custom(lambda s, t, y: y * s.layer(s.encoded)).float(), torch.ones(SIZE, SIZE)
    sde.encoded = torch.ones(SIZE).bfloat16()
    with torch.autocast("cpu"):
        ys = [m.sdeint(sde, y0, [0, 1], brownian(y0), "euler", 0.25) for m in (fastsde, torchsde)]
    assert_matches(*ys)


@pytest.mark.parametrize(
    "drift",
    [
        lambda s, t, y: F.dropout(s.layer(y)),
        lambda s, t, y: F.dropout(s.layer(y)) if t > 0.4 else y * math.cos(t),
    ],
)
@pytest.mark.parametrize("has_bm", [False, True])
def test_the_first_solve_is_like_the_later_ones(drift, has_bm):
    sde, y0, outcomes = Custom(drift), initial_state(), []
    CACHE.clear()

    def solve(y):
        return fastsde.sdeint(
            sde, y, [0, 1], brownian(y0) if has_bm else None, dt=0.1, backend="cpu"
        )

    for run in (functools.partial(checkpoint, solve, use_reentrant=False), solve):
        torch.manual_seed(1)
        outcomes.append([*values_and_gradients(run(y0), [y0, sde.layer.weight]), torch.rand(())])
    assert all(map(torch.equal, *outcomes))


def test_a_bm_is_asked_once_for_each_step():
    class Fresh:
        shape, levy_area_approximation = (SIZE, SIZE), "none"

        def __call__(self, t0, t1):
            return torch.randn(self.shape).double() * (t1 - t0).sqrt()

    sde, y0, outcomes = Custom(lambda s, t, y: s.layer(y)), initial_state(), []
    CACHE.clear()
    for library in (fastsde, torchsde):
        torch.manual_seed(1)
        outcomes.append(library.sdeint(sde, y0, [0, 1], Fresh(), "euler", 1 / STEPS))
    assert_matches(*outcomes)


def test_adaptive_steps_with_state_that_the_first_attempt_reveals():
    def make():
        def drift(s, t, y):
            state.calls += 1
            return s.layer(y) * (1 + 1e-3 * state.calls)

        state = NAMESPACE()
        return drift, lambda: state.calls

    assert_same_history(
        make, solves=2, method="milstein", adaptive=True, rtol=0.1, atol=0.1, dt=0.3
    )


def test_a_start_with_other_strides():
    sde = Custom(lambda s, t, y: s.layer(y.contiguous().view(-1, SIZE)))
    CACHE.clear()
    assert_equals_torchsde(sde, initial_state().detach().T.requires_grad_(), backend="cpu")


def test_srk_draws_dropout_anew_for_each_of_its_calls():
    sde = Custom(lambda s, t, y: F.dropout(torch.ones_like(y)) - 2 * y, lambda s, t, y: 0 * y)
    y0 = torch.zeros(5000, SIZE).double()
    ours = fastsde.sdeint(sde, y0, [0, 1], method="srk", dt=1, backend="cpu")[-1]
    theirs = torchsde.sdeint(sde, y0, [0, 1], method="srk", dt=1)[-1]
    assert ours.round(decimals=6).unique().tolist() == theirs.round(decimals=6).unique().tolist()
    assert ours.var().item() == pytest.approx(theirs.var().item(), rel=0.05)


def test_one_row_runs_the_step_of_a_larger_batch(monkeypatch):
    def drift(s, t, y):
        x = torch.cat([t.expand(len(y), 1), y * s.encoded[(3 * t).long()]], 1)
        return s.wide(x).view(len(y), SIZE, 3).sum(2) + s.vector.repeat(len(y), 1)

    sde = Custom(drift)
    for batch in (7, 1):
        sde.encoded = torch.randn(5, batch, SIZE).double().requires_grad_()
        assert_equals_torchsde(sde, initial_state(batch), inputs=[sde.encoded], backend="cpu")
        monkeypatch.setattr(compiling, "build", None)


class Transfers(TorchDispatchMode):
    """With "meta" for a GPU, counts copies either way. A read gives zeros."""

    to_host = to_device = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.ops.aten._to_copy.default and "device" in kwargs:
            self.to_device += args[0].is_cpu and kwargs["device"].type == "meta"
            if args[0].is_meta and kwargs["device"].type == "cpu":
                self.to_host += 1
                return torch.zeros(args[0].shape, dtype=args[0].dtype)
        return func(*args, **kwargs)


@pytest.mark.parametrize(
    "drift",
    [
        lambda s, t, y: F.dropout(s.layer(y)) * t.sin(),
        lambda s, t, y: y[:, s.order] + y[:, torch.arange(SIZE, device=y.device).flip(0)],
        lambda s, t, y: y * math.cos(t) + s.context[int(4 * t)],
        lambda s, t, y: y * (s.vector * t).median() * torch.tensor([1.0, t, 2, 3], device=y.device),
    ],
)
def test_a_warm_solve_reads_nothing_from_a_gpu_and_copies_nothing_for_each_step(drift, monkeypatch):
    def advance(self, record, grid, states, noise):
        self.arrays(*self.prepare(record, grid, True))
        return states[0][None], states

    monkeypatch.setattr(Fused, "advance", advance)
    sde, y0 = Custom(drift).to("meta"), initial_state(device="meta")
    sde.order, copies = torch.arange(SIZE, device="meta"), []
    for steps in (8, 8, 32, 32):
        with Transfers() as seen:
            fastsde.sdeint(
                sde, y0, torch.tensor([0.0, 1.0]), None, "euler", 1 / steps, backend="cuda"
            )
        copies.append((seen.to_host, seen.to_device))
    assert copies[1] == copies[3]
    assert not copies[3][0]


@pytest.mark.parametrize("mixes", [0, 1])
def test_weights_left_out_of_adjoint_params_get_no_gradient(mixes):
    sde = Custom(lambda s, t, y: s.layer(y) * s.encoded - (y.mean(0) if mixes else y))
    start, listed = initial_state(), [sde.layer.weight, sde.vector]
    bm = brownian(start)

    def solve(function, **options):
        sde.encoded = sde.vector.sin() * sde.matrix
        return function(
            sde, start * sde.vector * sde.norm.weight, [0, 1], bm, "euler", dt=0.1, **options
        )

    adjoint = functools.partial(solve, fastsde.sdeint_adjoint, adjoint_params=listed)
    assert_same_solve(adjoint, lambda: solve(torchsde.sdeint), [start, sde.norm.weight, *listed])
    adjoint().sum().backward()
    assert sde.layer.bias.grad is sde.matrix.grad is None


def test_an_unfused_adjoint_keeps_one_node_for_each_piece():
    sde, y0 = Custom(lambda s, t, y: s.layer(y).tanh() - y.mean(0)), initial_state()
    nodes = [fastsde.sdeint_adjoint(sde, y0, [0, 1], method="euler", dt=1 / 64).grad_fn]
    for node in nodes:
        nodes += {edge for edge, _ in node.next_functions if edge and edge not in nodes}
    assert len(nodes) < 40


@pytest.mark.parametrize("mixes", [0, 1])
def test_the_adjoint_after_a_long_watch(mixes):
    def drift(s, t, y):
        return s.layer(y).tanh() * math.cos(t) - (y.mean(0) if mixes and float(t) > 0.9 else y)

    CACHE.clear()
    assert_equals_torchsde(Custom(drift), solve=fastsde.sdeint_adjoint, dt=1 / STEPS)


def switched(s, t, y):
    a, b = s.layer(y).tanh().chunk(2, 1)
    parts = [a * t]
    x = torch.cat(parts, 1).to(y.dtype)
    parts.append(b + torch.zeros_like(x))
    return s.switch(s, torch.cat(parts, 1))


def in_bfloat16(s, x):
    with torch.autocast("cpu", enabled=s.is_on):
        return s.narrow(x.detach().float()).double() if s.is_on else x


SWITCHES = {
    "keeps a value": lambda s, x: (s.is_on and s.kept.append(x)) or x,
    "reads a value": lambda s, x: x * (x.sum().item() if s.is_on else 1),
    "another operation": lambda s, x: x.sin() if s.is_on else x.cos(),
    "one more operation": lambda s, x: x.sin() if s.is_on else x,
    "writes": lambda s, x: (2 * x).relu_() if s.is_on else 2 * x,
    "another shape": lambda s, x: (x[:, None] * (s.matrix if s.is_on else s.matrix[:1])).sum(1),
    "vmap": lambda s, x: torch.vmap(torch.sin)(x) if s.is_on else x.sin(),
    "a custom function": lambda s, x: ClipGradient.apply(x) if s.is_on else x,
    "autocast": in_bfloat16,
}


@pytest.mark.parametrize("switch", named(SWITCHES))
def test_a_call_that_stops_repeating_the_last_solves_has_real_values(switch):
    kept = {}

    def between(sde, turn):
        sde.switch, sde.is_on, sde.narrow = switch, turn == 4, nn.Linear(SIZE, SIZE)
        sde.kept = kept["values"] = []
        kept["weight"] = sde.layer.weight

    def observe():
        first = kept["values"][:1]
        found = first and [*first, *torch.autograd.grad(first[0].sum(), kept["weight"])]
        return [x.round(decimals=8).tolist() for x in found]

    assert_same_history(lambda: (switched, observe), between, solves=6, dt=0.25)


def test_a_warm_solve_leaves_the_arithmetic_on_y_to_the_kernel():
    sde, y0 = Custom(lambda s, t, y: s.layer(y).erf()), initial_state()
    for _ in range(3):
        with torch.profiler.profile() as profile:
            fastsde.sdeint(sde, y0, [0, 1], dt=0.25)
    assert "aten::erf" not in {event.name for event in profile.events()}


def test_a_checkpoint_around_known_code_at_a_new_batch_size():
    sde = Custom(lambda s, t, y: s.layer(y).tanh())
    solve = functools.partial(fastsde.sdeint, sde, ts=[0, 1], dt=0.25, seed=1)
    for y0 in map(initial_state, (9, 10, 11)):
        assert_same_solve(
            functools.partial(checkpoint, solve, y0, use_reentrant=False),
            functools.partial(solve, y0),
            [y0],
        )


def test_no_bytecode_is_read_and_no_hook_is_set():
    hooks = re.compile(r"\bimport dis\b|\bfrom dis\b|co_code|setprofile|settrace|sys\.monitoring")
    sources = Path(fastsde.__file__).parent.rglob("*.py")
    assert not [path for path in sources if hooks.search(path.read_text())]
