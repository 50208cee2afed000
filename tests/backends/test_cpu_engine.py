"""What the CPU engine promises beyond parity."""

import os
import subprocess
import sys

import pytest
import torch

import fastsde
from fastsde import GSDE, LNSDE, LSDE
from tests.support import assert_matches, model_with_path, run_program, values_and_gradients


@pytest.mark.parametrize("kind", [LSDE, LNSDE, GSDE])
def test_gradcheck_with_the_kernels_noise(cpu_target, memory, kind):
    sde, _, coeffs, times = model_with_path(
        kind, batch=2, width=3, channels=2, points=4, activation="tanh"
    )
    names, parameters = zip(*sde.named_parameters(), strict=True)

    def solve(coeffs, *weights):
        weights = dict(zip(names, weights, strict=True))
        return torch.func.functional_call(
            sde, weights, (coeffs, times), {"seed": 1, "backend": "cpu"}
        )

    assert torch.autograd.gradcheck(solve, (coeffs, *parameters))


@pytest.mark.parametrize("batch", [13, 150])
def test_results_repeat_bit_for_bit(cpu_target, dtype, memory, threads, batch):
    sde, _, coeffs, times = model_with_path(GSDE, batch, 19, dtype, points=20)

    def solve(count):
        threads(count)
        return values_and_gradients(sde(coeffs, times, seed=1), [coeffs, *sde.parameters()])

    single = solve(1)
    for count in (2, 5):
        first, second = solve(count), solve(count)
        assert torch.equal(first[0], single[0])
        assert all(map(torch.equal, first, second))
        for threaded, expected in zip(first, single, strict=True):
            assert_matches(threaded, expected)


def test_a_row_does_not_depend_on_the_rows_after_it(cpu_target):
    sde, y0, coeffs, times = model_with_path(GSDE, 70, 8, torch.float32)
    results = []
    for rows in (3, 70):
        sde.set_X(coeffs[:rows], times)
        results.append(fastsde.sdeint(sde, y0[:rows], times, dt=0.1, seed=1)[:, :3])
    assert torch.equal(*results)


def test_the_thread_count_may_change_before_backward(cpu_target, memory, threads):
    sde, _, coeffs, times = model_with_path(GSDE, 13, 5)
    expected = values_and_gradients(sde(coeffs, times, seed=1, backend="torch"), [coeffs])
    threads(1)
    z = sde(coeffs, times, seed=1)
    threads(4)
    assert_matches(values_and_gradients(z, [coeffs])[1], expected[1])


@pytest.mark.parametrize("flush", [False, True])
def test_the_floating_point_mode_is_left_as_it_was(flush):
    sde, _, coeffs, times = model_with_path(GSDE, 64, 5)
    torch.set_flush_denormal(flush)
    try:
        sde(coeffs, times).sum().backward()
        # Large enough to reach every thread of the pool, unless only this one was told to flush.
        product = torch.full((1 if flush else 200_000,), 1e-30) * 1e-10
    finally:
        torch.set_flush_denormal(False)
    assert product.ne(0).eq(not flush).all()


@pytest.mark.engine
def test_a_lookup_outside_its_data_is_refused():
    def step(tracer, y):
        return y + tracer.lookup(torch.tensor([2]), torch.ones(1, 1, 1), [torch.ones(2, 3, 4)])

    with pytest.raises(IndexError, match="outside its data"):
        run_program("cpu", step, [torch.ones(3, 4)])


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("FASTSDE_ISA", "mmx")
    sde, _, coeffs, times = model_with_path(GSDE)
    with pytest.raises(ValueError, match="can run only"):
        sde(coeffs, times)


@pytest.mark.threads
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_solve_uses_torchs_threads_survives_a_fork_and_loads_no_optional_package():
    script = """
import importlib.util, multiprocessing, sys, time, torch

def solve():
    if "fastsde._cpu" not in sys.modules:
        spec = importlib.util.spec_from_file_location("fastsde._cpu", sys.argv[1])
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    import fastsde
    # Small enough that PyTorch's own operations, which would hang after a fork, use one thread.
    sde = type("Decay", (), dict(noise_type="diagonal", sde_type="ito"))()
    sde.f, sde.g = lambda t, y: -y, lambda t, y: 0.1 * y
    before = time.process_time() - time.thread_time()
    y = fastsde.sdeint(sde, torch.ones(512, 16), [0, 1], None, "euler", 2**-10, seed=1)
    return y.sum().item(), time.process_time() - time.thread_time() - before

def in_a_child():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(solve).get(100)

torch.set_num_threads(2)
torch.ones(1 << 20).exp()
import torchsde
early = in_a_child()
results = [early, solve(), in_a_child()]
print(len({total for total, _ in results}), all(elsewhere > 1e-3 for _, elsewhere in results))
print(sys.modules["fastsde.backends.cpu"]._threads()[1] != 0)
print(len({line.split()[-1] for line in open("/proc/self/maps") if "omp." in line}))
print([name for name in ("sktime", "matplotlib", "triton") if name in sys.modules])
"""
    result = subprocess.run(
        [sys.executable, "-c", script, sys.modules["fastsde._cpu"].__file__],
        capture_output=True,
        text=True,
        env={**os.environ, "OMP_WAIT_POLICY": "passive"},
    )
    assert result.stdout.split() == ["1", "True", "True", "1", "[]"], result.stderr


@pytest.mark.engine
def test_an_array_too_small_for_the_program_is_refused():
    with pytest.raises(ValueError, match="does not have the shape"):
        run_program(
            "cpu",
            lambda tracer, y: y + tracer.table(torch.ones(2, 4), per_row=True),
            [torch.ones(3, 4)],
        )


def test_a_tape_is_reused_only_once_nothing_can_read_it():
    sde, y0, _, times = model_with_path(GSDE, batch=64, width=32, points=40)

    def solve(seed):
        z = fastsde.sdeint(sde, y0, times, method="euler", dt=2.0**-6, seed=seed)
        return z, z.grad_fn.saved_tensors[-1].data_ptr()

    def gradient(z):
        return torch.autograd.grad(z.square().sum(), y0, retain_graph=True)[0]

    first, address = solve(1)
    expected = gradient(first)
    second, other_address = solve(2)
    assert other_address != address
    assert torch.equal(gradient(first), expected)
    del first, second
    # Were the memory back with malloc, this would take its place.
    rival = torch.empty(64, 64, 32 * 3 + 3, dtype=y0.dtype)
    again, last_address = solve(1)
    assert last_address == other_address != rival.data_ptr()
    assert torch.equal(gradient(again), expected)
