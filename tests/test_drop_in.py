"""Where a program written for torchsde could tell the difference, other than by its numbers."""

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
from torch.utils._python_dispatch import TorchDispatchMode

import fastsde
from fastsde.backends import operators
from tests.sdes import SIZE, Custom, Neural, assert_equals_torchsde, initial_state, named
from tests.support import assert_matches, assert_same_solve, brownian, random_path

pytestmark = pytest.mark.filterwarnings("ignore::fastsde.FallbackWarning")


class Seen(BaseException):
    pass


def first_time(library, y0, ts, **options):
    def drift(s, t, y):
        raise Seen(t.device, t.dtype, t.shape)

    with pytest.raises(Seen) as seen:
        library.sdeint(Custom(drift), y0, ts, dt=0.25, **options)
    return seen.value.args


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize(
    "case",
    named(
        {
            "ts on the CPU": (torch.ones(2, 3, device="meta"), torch.tensor([0.0, 1.0])),
            "wider times": (torch.ones(2, 3), torch.tensor([0.0, 1.0]).double()),
            "half times": (torch.ones(2, 3), torch.tensor([0.0, 1.0]).half()),
            "a list with a half state": (torch.ones(2, 3).bfloat16(), [0.0, 1.0]),
            "a column": (torch.ones(2, 3), torch.tensor([[0.0], [1.0]])),
        }
    ),
)
def test_f_gets_t_as_torchsde_gives_it(case, adaptive):
    assert first_time(fastsde, *case, adaptive=adaptive) == first_time(torchsde, *case)


@pytest.mark.parametrize("adaptive", [False, True])
def test_every_later_t_is_like_the_first(adaptive):
    seen = set()
    sde = Custom(lambda s, t, y: seen.add((t.dtype, t.shape, y.dtype)) or -y)
    ts = torch.tensor([[0.0], [1.0]]).half()
    fastsde.sdeint(sde, torch.ones(2, 3).half(), ts, dt=0.25, adaptive=adaptive, rtol=1, atol=1)
    assert seen == {(torch.float16, (1,), torch.float16)}


def test_times_on_the_cpu_stay_there_in_a_fused_solve(monkeypatch):
    found = []
    monkeypatch.setattr(
        operators,
        "run",
        lambda _, program, states, arrays, schedule, warn: (
            found.append([*arrays, *schedule[:3]]) or (states[0], states)
        ),
    )
    knots = torch.linspace(0, 1, 5)

    def drift(s, t, y):
        return s.context[torch.searchsorted(knots, t)] * np.interp(t, [0, 1], [1, 2]) + y * t.sin()

    sde, y0 = Custom(drift).to("meta"), torch.ones(SIZE, SIZE, device="meta").double()
    fastsde.sdeint(sde, y0, torch.tensor([0.0, 1.0]), dt=0.25, backend="cuda")
    assert {tensor.device.type for tensor in found[0]} == {"meta"}


class HostReads(TorchDispatchMode):
    """With "meta" for a GPU, counts copies to the host."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if (
            func.overloadpacket in (torch.ops.aten._to_copy, torch.ops.aten.to)
            and args[0].is_meta
            and str(kwargs.get("device")) == "cpu"
        ):
            self.count += 1
            return torch.arange(10).to(kwargs.get("dtype") or args[0].dtype)
        return func(*args, **kwargs)


@pytest.mark.parametrize("in_inference", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.float16], ids=str)
def test_a_warm_step_reads_nothing_on_the_host(dtype, in_inference, monkeypatch):
    monkeypatch.setattr(
        operators, "run", lambda _, program, states, *rest: (states[0].new_empty(10, 4, 8), states)
    )
    model, coeffs = fastsde.GSDE(2, 8).to("meta"), torch.empty(4, 9, 8, device="meta")
    with torch.inference_mode(in_inference):
        times = torch.arange(10, device="meta").to(dtype)
    counts = []
    for _ in range(2):
        with HostReads() as reads:
            model(coeffs, times)
        counts.append(reads.count)
    assert counts == [1, 0]


@pytest.mark.parametrize(
    "ts", [torch.tensor([[0.0], [0.4], [1.0]]).double(), (0, np.float64(0.4), 1)]
)
@pytest.mark.parametrize("drift", [lambda s, t, y: y * t.sin(), lambda s, t, y: y.mean(0) * t - y])
def test_other_forms_of_ts(drift, ts):
    sde, y0 = Custom(drift), initial_state()
    bm = brownian(y0)
    assert_matches(
        fastsde.sdeint(sde, y0, ts, bm, dt=0.15), torchsde.sdeint(sde, y0, ts, bm, dt=0.15)
    )


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_half_precision_is_solved_in_float32_step_by_step_too(half):
    sde = Custom(lambda s, t, y: 0 * y.mean(0) - y, lambda s, t, y: 0 * y)
    ys = fastsde.sdeint(sde, torch.ones(2, 2, dtype=half), [0.0, 1.0], method="euler")
    assert ys.dtype == half
    assert ys[-1, 0, 0].item() == pytest.approx(0.368, abs=0.004)


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("noise_type", ["diagonal", "additive"])
def test_batch_norm_sees_the_calls_that_torchsde_makes(noise_type, adaptive):
    outcomes = []
    for library in (fastsde, torchsde):
        torch.manual_seed(0)
        sde, y0 = Neural(noise_type, "ito"), initial_state(5, 3)
        sde.drift.append(nn.BatchNorm1d(3).double())
        sde.noise = nn.Sequential(sde.noise, nn.Dropout(0.0 if adaptive else 0.3))
        ys = library.sdeint(
            sde,
            y0,
            [0, 0.5],
            brownian(y0, sde.channels),
            dt=0.25,
            adaptive=adaptive,
            rtol=0.1,
            atol=0.1,
        )
        outcomes.append([ys, *sde.buffers(), torch.rand(())])
    torch.testing.assert_close(*outcomes, rtol=1e-7, atol=1e-7)


def test_a_method_that_lacks_a_function_says_which():
    sde = type("Products", (), {"noise_type": "diagonal", "sde_type": "stratonovich"})()
    sde.f_and_g_prod = lambda t, y, v: (-y, y * v)
    y0 = initial_state()
    with pytest.raises(RuntimeError, match=r"'reversible_heun' needs f.*or f_and_g"):
        fastsde.sdeint(sde, y0, [0, 1], brownian(y0), "reversible_heun")


@pytest.mark.parametrize(
    "drift", [lambda s, t, y: s.layer(y), lambda s, t, y: s.layer(y) - y.mean(0)]
)
def test_an_unused_adjoint_parameter_gets_zeros(drift):
    sde, y0 = Custom(drift), initial_state().detach()
    fastsde.sdeint_adjoint(sde, y0, [0, 1], dt=0.5).sum().backward()
    assert sde.layer.weight.grad.any()
    assert torch.equal(sde.wide.weight.grad, torch.zeros_like(sde.wide.weight))
    sde.zero_grad()
    fastsde.sdeint_adjoint(
        sde, y0, [0, 1], dt=0.5, adjoint_params=iter([sde.vector])
    ).sum().backward()
    assert sde.wide.weight.grad is None
    assert not sde.vector.grad.any()


def test_torchsdes_adjoint_is_not_left_to_lose_a_gradient_in_silence():
    sde, y0 = Custom(lambda s, t, y: s.encoded - y), initial_state()
    sde.sde_type, sde.encoded = "stratonovich", 2 * initial_state()
    with pytest.warns(UserWarning, match="not in adjoint_params"):
        fastsde.sdeint_adjoint(sde, y0, [0, 1], method="log_ode", dt=0.5)


@pytest.mark.parametrize("method", ["euler", "srk"])
def test_our_brownian_motion_is_drawn_in_the_kernel(method, monkeypatch):
    sde, y0 = Custom(lambda s, t, y: s.layer(y)), initial_state()
    bm = fastsde.BrownianInterval(
        0.0, 1.0, y0.shape, y0.dtype, levy_area_approximation="space-time"
    )
    monkeypatch.setattr("fastsde.brownian.increments", None)
    arguments = (sde, y0, [0, 0.4, 1], bm, method, 0.15)
    fastsde.sdeint(*arguments)
    assert_same_solve(lambda: fastsde.sdeint(*arguments), lambda: torchsde.sdeint(*arguments), [y0])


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
    assert any(getattr(entry.code, "co_name", "") == "_forward" for entry in profile.getstats())
    assert gc.isenabled()


def test_explain_lists_every_obstacle_with_its_line_and_rewrite():
    def drift(s, t, y):
        s.last = y
        x = y.sort(1).values
        return x - y.mean(0) + torch.randn_like(y)

    report, line = (
        fastsde.explain(Custom(drift), initial_state(), [0, 1]),
        drift.__code__.co_firstlineno,
    )
    for expected in (
        f"s.last is assigned at test_drop_in.py:{line + 1}. Move it out",
        f"sort at test_drop_in.py:{line + 2} is not among",
        f"mean at test_drop_in.py:{line + 3} mixes batch rows. Treat each row",
        f"randn_like at test_drop_in.py:{line + 3} draws random numbers",
    ):
        assert expected in str(report)
