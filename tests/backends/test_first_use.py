"""A GPU backend is checked before it is trusted. The CPU engine stands in, with planted faults."""

import contextlib
import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from fastsde import GSDE, FallbackWarning
from fastsde.backends import cuda
from fastsde.backends.choosing import first_use, registry
from fastsde.backends.cpu import CpuBackend
from fastsde.errors import KernelUnavailableError
from fastsde.jump import JumpDiffusion
from fastsde.kernels.cuda import source
from fastsde.kernels.cuda.team import Card
from tests.simulated import SimulatedBackend
from tests.support import model_with_path

CPU = torch.device("cpu")
FULL_SIZED = first_use.TRIALS


class StandIn(CpuBackend):
    """Calls fault(its arguments) after each kernel."""

    def __init__(self):
        self.__dict__.update(vars(registry.load("cpu", CPU)))
        self.fault = lambda launch: None

    def forward(self, job, states, finals, trajectory):
        super().forward(job, states, finals, trajectory)
        checkpoints = job.memory if job.plan.replay else None
        self.fault(SimpleNamespace(trajectory=trajectory, checkpoints=checkpoints))

    def backward(self, job, finals, trajectory, earlier, gradients):
        super().backward(job, finals, trajectory, earlier, gradients)
        self.fault(SimpleNamespace(gradients=list(gradients.values())))

    def jump(self, step):
        super().jump(step)
        self.fault(step)


@pytest.fixture
def stand_in(monkeypatch):
    """CPU tensors treated as an untried card's, with the cpu backend as second choice."""
    monkeypatch.setitem(registry.AUTO, "cpu", ("cuda", "cpu"))
    monkeypatch.setattr(registry, "is_installed", lambda name: True)
    monkeypatch.setattr(first_use, "_faults", {})
    small = [t._replace(batch=2) if "batch" in t._fields else t for t in FULL_SIZED[1:]]
    monkeypatch.setattr(first_use, "TRIALS", small)
    backend = StandIn()
    monkeypatch.setattr(cuda, "for_device", lambda device: backend)
    return backend


@pytest.fixture
def checks(monkeypatch):
    """One entry for each time that the trials are run."""
    calls, find = [], first_use._find_fault
    monkeypatch.setattr(first_use, "_find_fault", lambda *a: calls.append(a) or find(*a))
    return calls


@pytest.fixture
def solve():
    sde, _, coeffs, times = model_with_path(GSDE, width=40)
    return lambda backend="auto": sde(coeffs, times, backend=backend, seed=1)


def chosen():
    return registry.first_available("auto", CPU, lambda name: name, lambda message: None)


def spoil(field, when=lambda launch: True, factor=1.001):
    def fault(launch):
        if getattr(launch, field, None) is not None and when(launch):
            getattr(launch, field)[-1].mul_(factor)

    return fault


def fail(error):
    def fault(launch):
        raise error

    return fault


FAULTS = {
    "values": spoil("trajectory"),
    "NaN": spoil("trajectory", factor=math.nan),
    "gradients": spoil("gradients", factor=1.01),
    "checkpoints": spoil("checkpoints", factor=1 + 1e-7),
    "jump": spoil("next", lambda step: not step.backward),
    "jump's gradients": spoil("drift", lambda step: step.backward),
    "launch": fail(RuntimeError("no kernel image is available")),
    "build": fail(KernelUnavailableError("the kernel did not compile")),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_backend_is_passed_over_with_one_warning(stand_in, solve, checks, fault):
    stand_in.fault = FAULTS[fault]
    with pytest.warns(FallbackWarning, match="cuda backend failed its check.*the cpu") as seen:
        results = [solve(), solve()]
    assert (len(seen), len(checks)) == (1, 1)
    assert all(torch.equal(result, solve("cpu")) for result in results)


def test_the_jump_block_passes_over_it_too(stand_in):
    stand_in.fault = FAULTS["jump"]
    block = JumpDiffusion(lambda t, h: -h, 0.5, "additive", 0.3)
    with pytest.warns(FallbackWarning, match=r"relative error of .* in torch\.float32"):
        assert "the cpu backend steps" in block.explain(torch.ones(2, 3, 4))


def test_a_right_backend_is_checked_once(stand_in, solve, checks):
    assert torch.equal(solve(), solve("cuda"))
    assert (chosen(), len(checks)) == ("cuda", 1)


def test_the_generated_kernels_pass_in_every_kind_of_team(stand_in, monkeypatch):
    monkeypatch.setattr(first_use, "TRIALS", FULL_SIZED)
    backend = SimulatedBackend().install(monkeypatch, is_trusted=False)
    assert chosen() == "cuda"
    assert [(w.team.fills_block, w.team.tensor_cores) for w in backend.written] == [
        (False, False),
        (True, True),
        (True, False),
    ]
    assert backend.written[-1].streamed_numbers
    assert backend.launches[0].threads > 32


def test_the_trials_fit_the_smallest_card(stand_in, monkeypatch):
    plans = []
    prepare = stand_in.prepare
    stand_in.prepare = lambda plan, *rest: plans.append((plan, rest[1])) or prepare(plan, *rest)
    monkeypatch.setattr(first_use, "TRIALS", FULL_SIZED)
    assert chosen() == "cuda"
    for plan, dtype in plans:
        assert source.write(plan, dtype.itemsize, Card(75, 40, 64 << 10)).text


def test_triton_passes_them(stand_in, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setitem(registry.AUTO, "cpu", ("triton",))
    assert chosen() == "triton"


def test_a_named_backend_is_checked_too_and_raises(stand_in, solve, checks):
    stand_in.fault = FAULTS["gradients"]
    block = JumpDiffusion(lambda t, h: -h, 0.5, "additive", 0.3, backend="cuda")
    for call in (lambda: solve("cuda"), lambda: block(torch.ones(2, 3, 4))):
        with pytest.raises(KernelUnavailableError, match="cuda backend failed its check"):
            call()
    assert len(checks) == 1


def test_another_kind_of_card_or_tf32_is_checked_afresh(stand_in, checks, monkeypatch):
    chosen()
    monkeypatch.setattr(first_use, "allows_tf32", lambda device: True)
    chosen()
    monkeypatch.setattr(first_use, "_kind_of_card", lambda device: "another")
    stand_in.fault = FAULTS["values"]
    assert (chosen(), len(checks)) == ("cpu", 3)


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


MODES = {
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "hooks": lambda: torch.autograd.graph.saved_tensors_hooks(pytest.fail, pytest.fail),
    "fake": FakeTensorMode,
    "default device": lambda: torch.device("meta"),
    "default dtype": lambda: default_dtype(torch.float16),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("fault", "taken"), [(None, "cuda"), ("gradients", "cpu")])
def test_the_callers_modes_do_not_reach_it(stand_in, mode, fault, taken):
    stand_in.fault = FAULTS.get(fault, stand_in.fault)
    with MODES[mode]():
        assert chosen() == taken


@pytest.mark.parametrize("reentrant", [False, True])
def test_it_can_come_inside_a_checkpoint(stand_in, reentrant):
    sde, _, coeffs, times = model_with_path(GSDE)
    expected = torch.autograd.grad(sde(coeffs, times, backend="cuda", seed=1).sum(), coeffs)[0]
    checkpoint(lambda c: sde(c, times, seed=1), coeffs, use_reentrant=reentrant).sum().backward()
    assert torch.equal(coeffs.grad, expected)


def test_it_can_come_inside_a_compiled_function(stand_in, solve):
    assert torch.equal(torch.compile(lambda: 2 * solve(), backend="eager")(), 2 * solve("cuda"))


def test_it_leaves_the_random_generators_alone(stand_in):
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), str(np.random.get_state())

    before = states()
    assert (chosen(), states()) == ("cuda", before)


def test_threads_wait_for_one_check(stand_in, checks):
    stand_in.fault = FAULTS["jump"]
    together = threading.Barrier(4)

    def choose(_):
        together.wait()
        return chosen()

    with ThreadPoolExecutor(4) as pool:
        assert (set(pool.map(choose, range(4))), len(checks)) == ({"cpu"}, 1)


def test_it_waits_until_a_cuda_graph_is_captured(stand_in, solve, checks, monkeypatch):
    def capturing(answer):
        monkeypatch.setattr(first_use, "is_capturing", lambda device: answer)

    capturing(True)
    with pytest.warns(FallbackWarning, match="Solve once before capturing"):
        solve()
    assert not checks
    capturing(False)
    assert chosen() == "cuda"
    capturing(True)
    assert chosen() == "cuda"


def test_a_full_card_is_no_verdict(stand_in):
    stand_in.fault = fail(torch.OutOfMemoryError("out of memory"))
    with pytest.raises(torch.OutOfMemoryError):
        chosen()
    stand_in.fault = lambda launch: None
    assert chosen() == "cuda"
