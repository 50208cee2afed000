"""`auto` checks a GPU backend before it trusts it. The faults are planted in the shim."""

import contextlib
import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from fastsde import GSDE, FallbackWarning
from fastsde.backends import first_use, registry
from fastsde.backends.cuda_blocks import Card
from fastsde.errors import KernelUnavailableError
from fastsde.jump import JumpDiffusion
from tests.shim import ShimBackend
from tests.support import model_with_path

CPU = torch.device("cpu")
FULL_SIZED = first_use.TRIALS


class Shim(ShimBackend):
    """Calls fault(launch or jump step) after each kernel."""

    def __init__(self):
        super().__init__()
        self.fault = lambda launch: None

    def launch(self, launch):
        super().launch(launch)
        self.fault(launch)

    def jump(self, step):
        super().jump(step)
        self.fault(step)


@pytest.fixture
def shim(monkeypatch):
    """CPU tensors treated as an untried card's, with the cpu backend as second choice."""
    monkeypatch.setitem(registry.AUTO, "cpu", ("cuda", "cpu"))
    monkeypatch.setattr(registry, "is_installed", lambda name: True)
    monkeypatch.setattr(first_use, "_faults", {})
    small = [t._replace(batch=2) if "batch" in t._fields else t for t in FULL_SIZED[1:]]
    monkeypatch.setattr(first_use, "TRIALS", small)
    backend = Shim()
    backend.install(monkeypatch)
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
    "values": spoil("trajectory", lambda launch: not launch.reverse),
    "NaN": spoil("trajectory", lambda launch: not launch.reverse, math.nan),
    "gradients": spoil("saved", lambda launch: launch.reverse, 1.01),
    "checkpoints": spoil("checkpoints", factor=1 + 1e-7),
    "jump": spoil("next", lambda step: not step.backward),
    "jump's gradients": spoil("drift", lambda step: step.backward),
    "launch": fail(RuntimeError("no kernel image is available")),
    "build": fail(KernelUnavailableError("the kernel did not compile")),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_backend_is_passed_over_with_one_warning(shim, solve, checks, fault):
    shim.fault = FAULTS[fault]
    with pytest.warns(FallbackWarning, match="cuda backend failed its check.*the cpu") as seen:
        results = [solve(), solve()]
    assert (len(seen), len(checks)) == (1, 1)
    assert all(torch.equal(result, solve("cpu")) for result in results)


def test_the_jump_block_passes_over_it_too(shim):
    shim.fault = FAULTS["jump"]
    block = JumpDiffusion(lambda t, h: -h, 0.5, "additive", 0.3)
    with pytest.warns(FallbackWarning, match=r"relative error of .* in torch\.float32"):
        assert "the cpu backend steps" in block.explain(torch.ones(2, 3, 4))


def test_a_right_backend_is_checked_once_in_every_kind_of_block(shim, solve, checks, monkeypatch):
    monkeypatch.setattr(first_use, "TRIALS", FULL_SIZED)
    blocks = []
    shim.adjust = lambda block, *rest: blocks.append(block) or block
    assert torch.equal(solve(), solve("cuda"))
    assert (chosen(), len(checks)) == ("cuda", 1)
    assert {block.rows_per_thread for block in blocks} == {1, 2, 4}
    assert {b.resident_bytes < b.lowered.boundaries[-1] for b in blocks} == {
        True,
        False,
    }


def test_the_trials_fit_the_smallest_card(shim):
    shim.card = Card(1, 48 << 10)
    assert chosen() == "cuda"


def test_triton_passes_them(shim, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setitem(registry.AUTO, "cpu", ("triton",))
    assert chosen() == "triton"


def test_a_named_backend_is_not_checked(shim, solve, checks):
    solve("cuda")
    assert not checks


def test_another_kind_of_card_or_tf32_is_checked_afresh(shim, checks, monkeypatch):
    chosen()
    monkeypatch.setattr(first_use, "allows_tf32", lambda device: True)
    chosen()
    monkeypatch.setattr(first_use, "_kind_of_card", lambda device: "another")
    shim.fault = FAULTS["values"]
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
def test_the_callers_modes_do_not_reach_it(shim, mode, fault, taken):
    shim.fault = FAULTS.get(fault, shim.fault)
    with MODES[mode]():
        assert chosen() == taken


@pytest.mark.parametrize("reentrant", [False, True])
def test_it_can_come_inside_a_checkpoint(shim, reentrant):
    sde, _, coeffs, times = model_with_path(GSDE)
    expected = torch.autograd.grad(sde(coeffs, times, backend="cuda", seed=1).sum(), coeffs)[0]
    checkpoint(lambda c: sde(c, times, seed=1), coeffs, use_reentrant=reentrant).sum().backward()
    assert torch.equal(coeffs.grad, expected)


def test_it_can_come_inside_a_compiled_function(shim, solve):
    assert torch.equal(torch.compile(lambda: 2 * solve(), backend="eager")(), 2 * solve("cuda"))


def test_it_leaves_the_random_generators_alone(shim):
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), str(np.random.get_state())

    before = states()
    assert (chosen(), states()) == ("cuda", before)


def test_threads_wait_for_one_check(shim, checks):
    shim.fault = FAULTS["jump"]
    together = threading.Barrier(4)

    def choose(_):
        together.wait()
        return chosen()

    with ThreadPoolExecutor(4) as pool:
        assert (set(pool.map(choose, range(4))), len(checks)) == ({"cpu"}, 1)


def test_it_waits_until_a_cuda_graph_is_captured(shim, solve, checks, monkeypatch):
    def capturing(answer):
        monkeypatch.setattr(first_use, "_is_capturing", lambda device: answer)

    capturing(True)
    with pytest.warns(FallbackWarning, match="Solve once before capturing"):
        solve()
    assert not checks
    capturing(False)
    assert chosen() == "cuda"
    capturing(True)
    assert chosen() == "cuda"


def test_a_full_card_is_no_verdict(shim):
    shim.fault = fail(torch.OutOfMemoryError("out of memory"))
    with pytest.raises(torch.OutOfMemoryError):
        chosen()
    shim.fault = lambda launch: None
    assert chosen() == "cuda"
