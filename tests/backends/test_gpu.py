"""What only a real GPU can show: streams, synchronisation, CUDA graphs and full-sized batches."""

import copy
import warnings

import pytest
import torch

import fastsde
from fastsde import GSDE, LNSDE, LSDE
from fastsde.backends.choosing import first_use, registry
from fastsde.errors import KernelUnavailableError
from tests.support import assert_matches, assert_same_solve, model_with_path

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


@pytest.fixture(params=["cuda", "triton"])
def backend(request):
    return request.param


def on_gpu(kind=GSDE, batch=19, width=24, dtype=torch.float32, device="cuda", **options):
    # Smooth, because among many rows some ReLU would be rounded to the other side of its kink.
    return model_with_path(kind, batch, width, dtype, device, activation="tanh", **options)


def training_step(sde, coeffs, times, **options):
    z = sde(coeffs, times, **options)
    return [z.detach(), *torch.autograd.grad(z.square().sum(), list(sde.parameters()))]


def count_synchronisations(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(("batch", "width"), [(32, 32), (1025, 32), (1025, 64), (1025, 128)])
def test_full_sized_batches(backend, batch, width):
    sde, _, coeffs, times = on_gpu(GSDE, batch, width, points=4, num_layers=3)
    assert_same_solve(
        lambda: sde(coeffs, times, backend=backend, seed=1),
        lambda: sde(coeffs, times, backend="torch", seed=1),
        [coeffs, *sde.parameters()],
    )


@pytest.mark.parametrize("tf32", ["ieee", "tf32"])
def test_the_first_use_check_passes_and_draws_nothing(backend, tf32, monkeypatch):
    monkeypatch.setattr(first_use, "_faults", {})
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", tf32)
    before = torch.cuda.get_rng_state()
    first_use.require_checked(backend, torch.device("cuda", 0))
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_the_first_use_check_stays_out_of_a_cuda_graph(backend, monkeypatch):
    monkeypatch.setattr(first_use, "_faults", {})
    x, graph = torch.ones(1, device="cuda"), torch.cuda.CUDAGraph()
    registry.load(backend, x.device)
    with torch.cuda.graph(graph):
        x += 1
        with pytest.raises(KernelUnavailableError, match="Solve once before capturing"):
            first_use.require_checked(backend, x.device)
    graph.replay()
    assert x.item() == 2


def test_a_seed_gives_the_noise_of_the_cpu(backend, dtype):
    sde, _, coeffs, times = on_gpu(dtype=dtype)
    expected = copy.deepcopy(sde).cpu()(coeffs.cpu(), times.cpu(), backend="cpu", seed=9)
    assert_matches(sde(coeffs, times, backend=backend, seed=9), expected)


def test_results_repeat_bit_for_bit(backend, memory):
    sde, _, coeffs, times = on_gpu(batch=300)
    first, second = (training_step(sde, coeffs, times, backend=backend, seed=1) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_a_side_stream_is_followed(backend, memory):
    sde, _, coeffs, times = on_gpu()
    coeffs = coeffs.detach()
    expected = training_step(sde, coeffs, times, backend=backend, seed=1)
    late = torch.full_like(coeffs, torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would run during this wait, and read NaN.
        torch.cuda._sleep(500_000_000)
        actual = training_step(sde, late.copy_(coeffs), times, backend=backend, seed=1)
    torch.cuda.synchronize()
    for a, e in zip(actual, expected, strict=True):
        assert_matches(a, e)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_the_tensors_device_is_used_and_the_current_one_kept(backend):
    sde, _, coeffs, times = on_gpu(device="cuda:1")
    actual = sde(coeffs, times, backend=backend, seed=1)
    assert torch.cuda.current_device() == 0
    assert_matches(actual, sde(coeffs, times, backend="torch", seed=1))


def test_synchronisations_can_be_counted():
    assert count_synchronisations(torch.ones(1, device="cuda").item) == 1


def test_sdeint_synchronises_at_most_once(backend, memory):
    sde, y0, coeffs, times = on_gpu()
    sde.set_X(coeffs.detach(), times)

    def work():
        fastsde.sdeint(sde, y0, times, method="euler", dt=0.1, backend=backend).sum().backward()

    work()
    assert count_synchronisations(work) <= 1


@pytest.mark.parametrize("kind", [LSDE, LNSDE, GSDE])
def test_forward_never_synchronises_once_its_times_are_known(backend, kind):
    sde, _, coeffs, times = on_gpu(kind)
    sde(coeffs, times, backend=backend)
    assert count_synchronisations(lambda: sde(coeffs, times, backend=backend)) == 0


def test_a_cuda_graph_replays_a_training_step_with_fresh_noise(backend, memory):
    sde, _, coeffs, times = on_gpu()
    coeffs = coeffs.detach()

    def work():
        fresh = sde(coeffs, times, backend=backend).detach()
        return fresh, training_step(sde, coeffs, times, backend=backend, seed=1)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    with torch.cuda.graph(graph, stream=stream):
        fresh, seeded = work()

    graph.replay()
    first = fresh.clone()
    graph.replay()
    assert first.isfinite().all()
    assert not torch.equal(fresh, first)

    # A replay reads the weights as they are then.
    with torch.no_grad():
        sde.drift_layers[1].weight.mul_(0.5)
    graph.replay()
    expected = training_step(sde, coeffs, times, backend="torch", seed=1)
    for a, e in zip(seeded, expected, strict=True):
        assert_matches(a, e)
