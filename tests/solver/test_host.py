"""What a warm solve asks of a GPU's host: few launches, no copies, and tables that are ordered."""

import contextlib
import gc
import types
import weakref

import pytest
import torch
from torch.overrides import TorchFunctionMode

import fastsde
from fastsde import GSDE, LNSDE, LSDE, NeuralSDE, device_tables
from fastsde.backends.choosing import registry
from fastsde.backends.interface import Layout
from fastsde.cache import Cache
from fastsde.models.naive import DIFFUSIONS
from fastsde.solver import grid
from tests.sdes import Custom, assert_equals_torchsde, named
from tests.support import assert_same_solve, model_with_path, use_the_backends_methods

META = torch.device("meta")
# ATen operations that start no kernel.
NO_LAUNCH = {
    *("empty", "empty_like", "empty_strided", "new_empty", "resize_", "detach", "alias"),
    *("as_strided", "view", "reshape", "expand", "select", "slice", "narrow", "t", "transpose"),
    *("squeeze", "unsqueeze", "split_with_sizes", "resolve_conj", "to", "linear", "contiguous"),
    *("empty_permuted", "resolve_neg"),
}


class Card:
    """A backend for "meta" tensors that counts what a GPU's would launch, and torch.cuda too."""

    tape_budget = 256 << 20

    def __init__(self):
        self.launches, self.is_capturing, self.log = 0, False, []
        self.stream = self.new_stream("first")

    def prepare(self, *arguments):
        return Layout()

    def forward(self, job, *arguments):
        self.launches += 1
        self.arrays = job.arrays

    def backward(self, *arguments):
        self.launches += 2

    def new_stream(self, name):
        class Stream:
            def record_event(_):
                return f"made on {name}"

            def wait_event(_, event):
                self.log.append(f"{name} waits for what was {event}")

        return Stream()


class Copies(TorchFunctionMode):
    """Notes copies between the host and "meta", which is taken to hold 0, 1, 2, ..."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.Tensor.cpu or func is torch.Tensor.to:
            target = torch.device("cpu") if func is torch.Tensor.cpu else args[1]
            target = getattr(target, "device", target)
            if isinstance(target, torch.device) and target != args[0].device:
                is_waited_for = not kwargs.get("non_blocking")
                self.seen.append((target.type, is_waited_for))
                if target.type == "cpu":
                    values = torch.arange(args[0].numel(), dtype=args[0].dtype)
                    return values.view(args[0].shape)
        return func(*args, **kwargs)


@pytest.fixture
def card(monkeypatch):
    card = Card()
    cuda = types.SimpleNamespace(
        device=contextlib.nullcontext,
        current_stream=lambda device: card.stream,
        is_current_stream_capturing=lambda: card.is_capturing,
    )
    monkeypatch.setattr(device_tables, "cuda", cuda)
    monkeypatch.setattr(device_tables, "_GPUS", ("meta",))
    monkeypatch.setattr(device_tables, "_kept", Cache(64 << 20))
    monkeypatch.setattr(device_tables, "_in_graphs", set())
    monkeypatch.setattr(registry, "load", lambda name, device: card)
    monkeypatch.setattr(registry, "first_available", lambda _, device, attempt, warn: attempt("x"))
    return card


def training_step(model, points, place, how="forward", **options):
    model, coeffs = model.to(META), torch.empty(300, points - 1, 8, device=META)
    times, y0 = torch.arange(float(points), device=place), torch.empty(300, 8, device=META)
    cotangent = torch.empty(300, points, 8, device=META)
    with Copies():
        model.set_X(coeffs, times)

    def step():
        if how == "forward":
            z = model(coeffs, times, **options)
        else:
            z = fastsde.sdeint(model, y0, times, method="euler", dt=0.5).transpose(0, 1)
        torch.autograd.grad(z, list(model.parameters()), cotangent, allow_unused=True)

    step.times = times
    return step


def operations_of(step):
    """The outermost ATen operations that start a kernel."""
    with torch.profiler.profile() as profile, Copies() as copies:
        step()

    def launching(event):
        name = event.name.removeprefix("aten::")
        if name != event.name and name not in NO_LAUNCH:
            return [name]
        return [found for child in event.cpu_children for found in launching(child)]

    roots = [event for event in profile.events() if event.cpu_parent is None]
    return [name for event in roots for name in launching(event)], copies.seen


MODELS = {
    "GSDE": (lambda: GSDE(2, 8, 3), {}),
    "GSDE, dt": (lambda: GSDE(2, 8, frequencies=3, activation="gelu"), {"dt": 0.5}),
    "LSDE": (lambda: LSDE(2, 8, affine_sigma=True), {}),
    "LSDE, srk": (lambda: LSDE(2, 8, activation="silu"), {"method": "srk"}),
    "LNSDE, srk": (lambda: LNSDE(2, 8), {"method": "srk"}),
    "LNSDE, milstein": (lambda: LNSDE(2, 8), {"method": "milstein", "seed": 1}),
    "LNSDE, sdeint": (lambda: LNSDE(2, 8), {"how": "sdeint"}),
    **{name: (lambda name=name: NeuralSDE(2, 8, diffusion=name), {}) for name in DIFFUSIONS},
}


@pytest.mark.parametrize(("points", "place"), [(10, "cpu"), (20_000, "meta")])
@pytest.mark.parametrize("case", named(MODELS))
def test_a_warm_training_step_takes_at_most_12_launches_and_no_copy(case, points, place, card):
    step = training_step(case[0](), points, place, **case[1])
    with Copies():
        step()
    card.launches = 0
    operations, copies = operations_of(step)
    assert card.launches >= 3
    assert card.launches + len(operations) <= 12, " ".join(operations)
    assert not copies


def test_the_count_sees_a_first_step(card):
    operations, copies = operations_of(training_step(GSDE(2, 8), 10, "cpu"))
    assert len(operations) > 12
    assert ("meta", False) in copies


def test_times_on_the_card_are_read_again_once_they_are_written_to(card):
    step, reads = training_step(GSDE(2, 8), 10, "meta"), []
    for writes in (False, True, False):
        if writes:
            step.times.mul_(2)
        with Copies() as copies:
            step()
        reads.append(copies.seen.count(("cpu", True)))
    assert reads == [0, 1, 0]


def test_another_stream_waits_for_kept_tables_and_holds_their_memory(card, monkeypatch):
    lent = []
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: lent.append(stream))
    step = training_step(GSDE(2, 8), 10, "cpu")
    with Copies():
        step(), step()
        assert card.log == lent == []
        card.stream = card.new_stream("second")
        step()
        waits = list(card.log)
        step()
    kept = [entry.value for entry in device_tables._kept._entries.values() if entry.value.on_gpu]
    assert card.log == waits == ["second waits for what was made on first"] * len(kept)
    assert lent == [card.stream] * sum(len(entry.on_gpu) for entry in kept)
    assert lent


@pytest.mark.parametrize("options", [{}, {"dt": 0.5}, {"how": "sdeint"}], ids=str)
@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_a_captured_step_copies_nothing_and_draws_its_seed_on_the_card(place, options, card):
    step = training_step(GSDE(2, 8), 10, place, **options)
    with Copies():
        step()
    entries = dict(device_tables._kept._entries)
    card.stream, card.is_capturing = card.new_stream("capturing"), True
    operations, copies = operations_of(step)
    assert copies == card.log == []
    assert "randint" in operations
    # What it computes exists only once the graph is run.
    assert device_tables._kept._entries == entries
    # Times on the card may be refilled between replays.
    assert ("sin" in operations) == (not options)


def test_a_table_that_a_graph_uses_is_never_freed(card):
    step = training_step(GSDE(2, 8), 10, "cpu", dt=0.5)
    for card.is_capturing in (False, True):
        with Copies():
            step()
        (index,) = (weakref.ref(array) for array in card.arrays if array.dtype == torch.int64)
        card.arrays = None
        if not card.is_capturing:
            device_tables._kept.clear()
            gc.collect()
            assert index() is None
            step()
    device_tables._kept.clear()
    gc.collect()
    assert index() is not None


def test_nothing_is_kept_on_a_device_whose_streams_are_unknown():
    steps = [grid.with_step(torch.arange(3.0), 0.5, META) for _ in range(2)]
    assert steps[0].signature == steps[0].on_host.signature is not None
    assert steps[0].times is not steps[1].times


def test_every_copy_to_the_host_is_waited_for(card):
    times, model = torch.arange(10.0, device=META), GSDE(2, 8)
    with Copies() as copies:
        model.set_X(torch.randn(3, 9, 8), times)
        model.f(times[0], torch.randn(3, 8))
        with torch.inference_mode():
            steps = grid.through(torch.arange(10.0, device=META), META)
            steps.schedule(torch.zeros(1, dtype=torch.int64), torch.float32)
            grid.through(steps.times, torch.device("cpu"))
    assert len(copies.seen) >= 5
    assert set(copies.seen) == {("cpu", True)}


@pytest.mark.parametrize("kind", [GSDE, NeuralSDE])
def test_a_warm_solve_is_one_autograd_node(kind):
    sde, y0, coeffs, times = model_with_path(kind)
    sde.set_X(coeffs.detach(), times)
    ys = fastsde.sdeint(sde, y0, times, dt=0.3)
    before = {type(node).__name__ for node, _ in ys.grad_fn.next_functions if node}
    assert before == {"AccumulateGrad"}


TIME_NETWORKS = {
    "layers": lambda s, t, y: y * s.layer(s.layer(t * s.vector).tanh()).sigmoid(),
    "learned features": lambda s, t, y: (
        y * s.layer(torch.stack([(s.vector[0] * t).sin(), t, t.cos(), s.vector[1] + t]))
    ),
    "an unknown call between": lambda s, t, y: y * s.layer((t * s.vector).cumsum(0).cos()).relu(),
    "numbers": lambda s, t, y: y * torch.nn.functional.elu(2 - s.layer(t * s.vector) / 3, 0.7),
    "one column": lambda s, t, y: y.sin() * (s.vector[:1] * t).exp(),
    "a matrix": lambda s, t, y: (y[:, None] * (s.layer.weight * t + s.vector).tanh()).sum(-1),
    "a block of a weight": lambda s, t, y: s.layer(
        torch.cat([y[:, :2], (t * s.vector[:2]).expand(len(y), 2)], 1)
    ),
    "a detached block": lambda s, t, y: (
        s.layer(torch.cat([y[:, :3], t.expand(len(y), 1)], 1)).detach() + y * (t * s.vector).sin()
    ),
}


@pytest.mark.parametrize("by_addresses", [True, False])
@pytest.mark.parametrize("drift", named(TIME_NETWORKS))
def test_networks_of_time_run_in_the_engine(drift, by_addresses, memory, monkeypatch):
    if not by_addresses:
        use_the_backends_methods(monkeypatch)
    sde = Custom(drift)
    assert_equals_torchsde(sde, backend="cpu")
    ys = fastsde.sdeint(sde, torch.ones(3, 4).double(), [0, 1], dt=0.1, backend="cpu")
    assert ys.grad_fn.facts[0].time_loop


def test_a_weight_that_only_a_detached_table_reads_gets_no_gradient():
    sde = Custom(lambda s, t, y: (y * s.layer(t.expand(4))).detach() + y * (t * s.vector).sin())
    fastsde.sdeint(sde, torch.ones(3, 4).double(), [0, 1], dt=0.1, backend="cpu").sum().backward()
    assert sde.layer.weight.grad is None
    assert sde.vector.grad.any()


def test_second_derivatives_pass_through_the_time_program():
    sde, _, coeffs, times = model_with_path(GSDE, activation="tanh")
    weights = list(sde.parameters())

    def gradients(backend):
        loss = sde(coeffs.detach(), times, seed=1, backend=backend).square().sum()
        return torch.autograd.grad(loss, weights, create_graph=True)

    assert_same_solve(lambda: gradients("cpu"), lambda: gradients("torch"), weights)


@pytest.mark.parametrize("place", ["cpu", "meta"])
@pytest.mark.parametrize("dt", [None, 0.5])
def test_own_times_reach_the_card_and_are_not_read_from_it_again(dt, place, card):
    model, coeffs = GSDE(2, 8).to(META), torch.empty(3, 4, 8, device=META)
    times = torch.arange(15.0, device=place).view(3, 5)

    def step():
        torch.autograd.grad(model(coeffs, times, dt=dt).sum(), list(model.parameters()))

    with Copies():
        step()
    assert {array.device for array in card.arrays} == {META}
    assert not any(is_waited_for for _, is_waited_for in operations_of(step)[1])
