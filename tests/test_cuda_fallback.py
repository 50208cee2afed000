"""`auto` moves on from a GPU kernel that does not fit; a named backend raises."""

import sys

import pytest
import torch

from fastsde import GSDE, FallbackWarning
from fastsde.backends import cuda, first_use, registry
from fastsde.errors import KernelUnavailableError
from tests.shim import ShimBackend
from tests.support import model_with_path

TOO_SMALL = r"needs [\d,]+ bytes of shared memory .* this card has 1,000"


@pytest.fixture
def solve(monkeypatch):
    """CPU tensors treated as a GPU's, with the cpu backend as second choice."""
    monkeypatch.setitem(registry.AUTO, "cpu", ("cuda", "cpu"))
    monkeypatch.setattr(registry, "is_installed", lambda name: True)
    monkeypatch.setattr(first_use, "require_checked", lambda backend, device: None)
    sde, _, coeffs, times = model_with_path(GSDE, width=40)
    return lambda backend: sde(coeffs, times, backend=backend, seed=1)


def test_auto_takes_a_kernel_that_fits_in_silence(solve, monkeypatch):
    ShimBackend().install(monkeypatch)
    assert torch.equal(solve("auto"), solve("cuda"))
    assert not torch.equal(solve("auto"), solve("cpu"))


@pytest.mark.parametrize(("order", "taken"), [(("cuda", "cpu"), "cpu"), (("cuda",), "torch")])
def test_auto_moves_on_with_one_warning(solve, monkeypatch, order, taken):
    monkeypatch.setitem(registry.AUTO, "cpu", order)
    ShimBackend(shared_bytes=1000).install(monkeypatch)
    with pytest.warns(FallbackWarning, match=f"{TOO_SMALL}. Using the {taken} backend") as caught:
        result = solve("auto")
    assert len(caught) == 1
    assert torch.equal(result, solve(taken))


def test_a_named_backend_raises(solve, monkeypatch):
    ShimBackend(shared_bytes=1000).install(monkeypatch)
    with pytest.raises(KernelUnavailableError, match=TOO_SMALL):
        solve("cuda")


def test_a_backward_pass_that_does_not_fit_is_refused_before_forward(solve, monkeypatch):
    backend = ShimBackend()
    backend.install(monkeypatch)
    monkeypatch.setattr(backend, "launch", lambda launch: pytest.fail("Forward was launched."))
    fits = backend.choose_block

    def refuse_backward(program, *rest):
        if any(node.op == "collect" for node in program.nodes):
            raise KernelUnavailableError("backward does not fit")
        return fits(program, *rest)

    monkeypatch.setattr(backend, "choose_block", refuse_backward)
    with pytest.raises(KernelUnavailableError, match="backward does not fit"):
        solve("cuda")


def test_cpu_tensors_are_refused(solve):
    with pytest.raises(KernelUnavailableError, match="cannot take tensors on cpu"):
        solve("cuda")


def test_an_engine_that_was_not_built_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "fastsde._cuda", None)
    with pytest.raises(KernelUnavailableError, match="Reinstall fastsde with nvcc on PATH"):
        cuda.for_device(torch.device("cuda", 99))
