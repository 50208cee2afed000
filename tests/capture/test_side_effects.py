"""State that f keeps is seen, and a solve itself leaves the user's objects and tools alone."""

import cProfile
import gc
import heapq
import math
import sys
import threading
import time
import types

import numpy as np
import pytest
import torch
import torchsde
from torch import nn

import fastsde
from tests.sdes import SIZE, Custom, assert_equals_torchsde, initial_state, named
from tests.support import assert_matches, brownian, random_path

pytestmark = pytest.mark.filterwarnings("ignore::fastsde.FallbackWarning")


def warm_up(count):
    return lambda s, t, y: y if count(s) <= 5 else -y


def on_a_function(s):
    on_a_function.calls += 1
    return on_a_function.calls


def by_name(s):
    name = "stats"
    stats = getattr(s, name)
    stats["calls"] += 1
    return stats["calls"]


def in_an_array(s):
    s.visits[0] += 1
    return s.visits[0]


def through_out(s):
    return np.add(s.visits, 1, out=s.visits)[0]


def by_setattr(s):
    setattr(s, "".join("calls"), s.calls + 1)
    return s.calls


def read_as_a_whole(s):
    s.stats["calls"] += 1
    return sum(s.stats.values())


def read_from_a_tensor(s):
    s.tally += 1
    return s.tally.item()


def in_a_nested_dict(s):
    s.nested["drift"]["calls"] += 1
    return sum(s.nested["drift"].values())


def by_key(s, key="calls"):
    s.stats[key] += 1
    return s.stats["calls"]


def bump(stats):
    stats["calls"] += 1


STATES = {
    "function attribute": on_a_function,
    "getattr": by_name,
    "array": in_an_array,
    "out=": through_out,
    "setattr": by_setattr,
    "whole dict": read_as_a_whole,
    "tensor": read_from_a_tensor,
    "a dict in a dict": in_a_nested_dict,
    "a key in a variable": by_key,
    "a dict as an argument": lambda s: bump(s.stats) or s.stats["calls"],
    "register_buffer": lambda s: (
        s.register_buffer("seen", getattr(s, "seen", 0) + s.tally + 1) or s.seen.item()
    ),
    "object.__setattr__": lambda s: object.__setattr__(s, "calls", s.calls + 1) or s.calls,
    "bound method": lambda s: s.note(0) or len(s.log),
    "generator": lambda s: next(s.numbers),
    "clock": lambda s: s.note(time.time() * 0) or len(s.log),
}


@pytest.mark.parametrize("count", named(STATES))
def test_state_in_python_is_seen(count):
    outcomes = []
    for library in (fastsde, torchsde):
        torch.manual_seed(0)
        sde, y0 = Custom(warm_up(count)), initial_state()
        on_a_function.calls = sde.calls = 0
        sde.stats, sde.visits, sde.tally, sde.log = (
            {"calls": 0},
            np.zeros(2000),
            torch.zeros(()),
            [],
        )
        sde.nested = {"drift": {"calls": 0}}
        sde.note, sde.numbers = sde.log.append, (n for n in range(1, 99))
        outcomes.append(library.sdeint(sde, y0, [0, 1], brownian(y0), "euler", 0.1))
    assert_matches(*outcomes)


def doubles_each(s):
    for regime in s.regimes:
        regime.rate *= 1.1
    return s.regimes[0].rate


def through_setdefault(s):
    book = s.stats.setdefault("late", {})
    book["calls"] = book.get("calls", 0) + 1
    return book["calls"]


class Owner:
    def __init__(self):
        self._generator = np.random.default_rng(0)

    @property
    def generator(self):
        return self._generator


LATE_EFFECTS = {
    "through a local": doubles_each,
    "setdefault": through_setdefault,
    "heap": lambda s: heapq.heappop(s.heap),
    "a generator behind a property": lambda s: s.owner.generator.poisson(0.2),
    "a generator from a call": lambda s: (lambda: s.owner.generator)().normal(),
}


@pytest.mark.parametrize("start", [-1, 0.4])
@pytest.mark.parametrize("effect", named(LATE_EFFECTS))
def test_looking_ahead_leaves_no_trace(effect, start):
    outcomes = []
    for library in (fastsde, torchsde):
        torch.manual_seed(0)
        sde, y0 = Custom(lambda s, t, y: y.sin() * (effect(s) if t > start else 1)), initial_state()
        sde.regimes, sde.stats = [types.SimpleNamespace(rate=1.0)], {}
        sde.heap, sde.owner = [0.1 * n for n in range(40)], Owner()
        outcomes.append(library.sdeint(sde, y0, [0, 1], brownian(y0), "euler", 0.05))
    assert_matches(*outcomes)


def test_a_compiled_layer_is_recorded_like_any_other():
    sde = Custom(lambda s, t, y: s.compiled(y))
    sde.compiled = torch.compile(sde.layer, backend="eager")
    assert_equals_torchsde(sde, backend="cpu")
    torch.compiler.reset()


def test_the_adjoint_uses_the_context_of_its_own_solve():
    sde, y0, gradients = Custom(lambda s, t, y: s.contexts[0] * y - y.mean(0)), initial_state(), []
    for solve in (fastsde.sdeint_adjoint, fastsde.sdeint):
        sde.contexts = [torch.ones(SIZE)]
        ys = solve(sde, y0, [0, 1], dt=0.25, seed=1)
        sde.contexts[0] = torch.zeros(SIZE)
        gradients += torch.autograd.grad(ys.sum(), y0)
    assert_matches(*gradients)


def test_auto_does_not_fuse_where_that_would_lose():
    sde, y0 = Custom(lambda s, t, y: y * math.exp(-t)), initial_state()
    for options in ({"dt": 1}, {"dt": 0.3}, {"dt": 0.01, "adaptive": True}):
        assert not fastsde.explain(sde, y0, [0, 1], method="euler", **options).fused
        assert fastsde.explain(sde, y0, [0, 1], method="euler", backend="cpu", **options).fused
    assert fastsde.explain(sde, y0, [0, 1], method="euler", dt=0.01).fused


def test_a_size_that_depends_on_t_is_checked_whatever_was_solved_before():
    def drift(s, t, y):
        return y * s.knots[s.knots < 3 * t].sum() + torch.ones(1 + (t > 0.5).long()).sum()

    sde, y0 = Custom(drift), initial_state()
    bm = brownian(y0)
    for end in (0.05, 1.0):
        assert_matches(
            *(lib.sdeint(sde, y0, [0, end], bm, "euler", 0.1) for lib in (fastsde, torchsde))
        )


def test_a_solve_leaves_alone_what_another_thread_sets_meanwhile():
    def meddle():
        sde.step, sde.layer = sde.step + 1, nn.Linear(SIZE, SIZE).double()
        sde.eval()

    class Slow(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.tanh and not sde.step:
                (thread := threading.Thread(target=meddle)).start()
                thread.join()
            return func(*args, **(kwargs or {}))

    sde = Custom(lambda s, t, y: torch.tanh(y))
    sde.step, first = 0, sde.layer
    with Slow():
        fastsde.sdeint(sde, initial_state(), [0, 1], dt=0.5, backend="cpu")
    assert (sde.step, sde.training, sde.layer is first) == (1, False, False)


def test_a_solve_does_not_look_at_what_f_never_touches():
    class Untouchable(list):
        def __iter__(self):
            pytest.fail("It was searched.")

    sde = Custom(lambda s, t, y: torch.log(1 + y * y))
    sde.log = Untouchable()
    assert_equals_torchsde(sde, backend="cpu")


def test_threads_that_share_a_modified_model_keep_their_own_paths():
    barrier = threading.Barrier(2, timeout=30)

    class Waiting(fastsde.LNSDE):
        def g(self, t, z):
            if threading.current_thread() is not threading.main_thread():
                barrier.wait()
            return 0.5 * super().g(t, z) + 0 * z.mean(0)

    model, (coeffs, times), results = Waiting(3, 4).double(), random_path(2, 4, 3), {}

    def work(scale):
        results[scale] = model(scale * coeffs, times, seed=0, backend="torch")

    threads = [threading.Thread(target=work, args=(scale,)) for scale in (1, 2)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    for scale in (1, 2):
        assert_matches(results[scale], model(scale * coeffs, times, seed=0))


def test_profilers_tracers_and_the_collector_carry_on():
    problem = (Custom(lambda s, t, y: s.layer(y)), initial_state(), [0, 1], None, "euler", 0.5)
    events, previous = [], (sys.getprofile(), sys.gettrace())

    def hook(frame, event, arg):
        events.append(frame.f_code.co_name)

    sys.setprofile(hook), sys.settrace(hook)
    try:
        fastsde.sdeint(*problem, backend="cpu")
        assert (sys.getprofile(), sys.gettrace()) == (hook, hook)
    finally:
        sys.setprofile(previous[0]), sys.settrace(previous[1])
    assert "f" in events
    with cProfile.Profile() as profile:
        fastsde.sdeint(*problem, backend="cpu")
    assert any(getattr(entry.code, "co_name", "") == "finish" for entry in profile.getstats())
    assert gc.isenabled()


def test_explain_lists_every_obstacle_with_its_line_and_rewrite():
    def drift(s, t, y):
        s.last = y
        x = y.sort(1).values
        return x - y.mean(0) + torch.randperm(4)

    report, line = (
        fastsde.explain(Custom(drift), initial_state(), [0, 1]),
        drift.__code__.co_firstlineno,
    )
    for expected in (
        f"f at test_side_effects.py:{line} changes Custom.last. Move that out",
        f"sort at test_side_effects.py:{line + 2} is not among",
        f"mean at test_side_effects.py:{line + 3} mixes batch rows. Treat each row",
        f"randperm at test_side_effects.py:{line + 3} draws random numbers",
    ):
        assert expected in str(report)
