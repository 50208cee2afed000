"""Threads, processes, signals and memory."""

import concurrent.futures
import importlib.util
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fastsde
from fastsde import GSDE
from tests.sdes import Custom, initial_state
from tests.support import model_with_path, random_path, values_and_gradients

ROOT = Path(__file__).parents[2]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def python(*arguments):
    result = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, cwd=ROOT, timeout=300
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_threads_share_a_model(threads):
    threads(2)
    built_in, captured = GSDE(3, 8).double(), Custom(lambda s, t, y: s.layer(y).tanh() * t)
    paths = [random_path(40, 5 + i, 3) for i in range(12)]
    y0 = initial_state(40)

    def solve(i):
        outputs = [
            built_in(*paths[i], seed=i),
            fastsde.sdeint(captured, y0, paths[i][1], dt=0.1, seed=i),
        ]
        return values_and_gradients(outputs, [*built_in.parameters(), captured.layer.weight])

    expected = [solve(i) for i in range(12)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for i, actual in enumerate(pool.map(solve, [*range(12)] * 3)):
            torch.testing.assert_close(actual, expected[i % 12], rtol=1e-12, atol=1e-12)


class Simulated(torch.utils.data.Dataset):
    def __init__(self):
        self.sde, _, self.coeffs, self.times = model_with_path(GSDE, batch=64)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        with torch.no_grad():
            return self.sde(self.coeffs, self.times, seed=index)


@linux_only
def test_data_loader_workers_forked_after_a_threaded_solve(threads):
    threads(2)
    data = Simulated()
    expected = [data[index] for index in range(4)]
    loader = torch.utils.data.DataLoader(
        data, None, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    assert all(torch.equal(a, b) for a, b in zip(loader, expected, strict=True))


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_an_interrupt_stops_the_kernel(phase, threads):
    threads(2)
    sde, y0, _, _ = model_with_path(GSDE, 256, 256, torch.float32)
    solve = lambda steps: fastsde.sdeint(sde, y0, [0, 1], method="euler", dt=1 / steps)  # noqa: E731
    work = (lambda: solve(2**16)) if phase == "forward" else solve(2**11).sum().backward
    interrupted = []

    def interrupt(number, frame):
        if frame.f_code.co_qualname == "Jobs.run":
            interrupted.append(number)
            if len(interrupted) == 3:
                raise KeyboardInterrupt

    # Python runs the handler at most once on each side of a native call. A third is the kernel's.
    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    try:
        with pytest.raises(KeyboardInterrupt):
            work()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert sde.drift_layers[1].weight.grad is None
    assert solve(4).isfinite().all()


@linux_only
def test_running_out_of_memory_raises():
    script = """
import resource, torch, fastsde
sde = fastsde.GSDE(1, 2048, control=False)
solve = lambda rows: fastsde.sdeint(sde, torch.ones(rows, 2048), [0, 1], None, "euler", 0.5).sum()
solve(64).backward()
loss = solve(64)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 60_000_000, resource.RLIM_INFINITY))
# The first fails on the engine's work space, the second on its outputs.
for attempt in (loss.backward, lambda: solve(4000)):
    try:
        attempt()
    except (RuntimeError, MemoryError) as error:
        print("alloc" in str(error) or isinstance(error, MemoryError))
resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
print(solve(2).isfinite().item())
"""
    assert python("-c", script).split() == ["True"] * 3


@linux_only
def test_memory_is_flat_over_ten_thousand_solves():
    script = """
import torch, fastsde
from tests.sdes import Custom
torch.set_num_threads(1)
sde, captured = fastsde.GSDE(1, 4), Custom(lambda s, t, y: s.layer(y) * t)
for solve in range(10_000):
    if solve % 20:
        sde(torch.randn(4, 3, 4), torch.rand(4).add(0.1).cumsum(0)).sum().backward()
    else:
        y0 = torch.ones(4, 4).double()
        fastsde.sdeint(captured, y0, [0, 1], method="euler", dt=0.5).sum().backward()
    if solve in (999, 9_999):
        print(open("/proc/self/status").read().split("VmRSS:")[1].split()[0])
"""
    early, late = map(int, python("-c", script).split())
    assert late - early < 2000, "kB"


def test_distributed_data_parallel(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    output = python(*launcher, *rendezvous, "-m", "tests.solver.distributed_worker")
    losses = re.findall(r"loss ([\d.]+) -> ([\d.]+)", output)
    assert len(losses) == 2
    assert all(float(last) < 0.3 * float(first) for first, last in losses)


@linux_only
def test_a_preloaded_openmp_runtime_is_the_one_that_the_engine_uses(monkeypatch):
    # scikit-learn's wheel has a runtime under another name, as Intel's would be.
    packages = Path(importlib.util.find_spec("sklearn").origin).parents[1]
    runtimes = list(packages.glob("scikit_learn.libs/libgomp*"))
    if not runtimes:
        pytest.skip("needs a second OpenMP runtime")
    monkeypatch.setenv("LD_PRELOAD", str(runtimes[0]))
    script = """
import os, torch, fastsde
torch.set_num_threads(2)
torch.randn(1 << 20).exp()
before = len(os.listdir("/proc/self/task"))
fastsde.sdeint(fastsde.GSDE(1, 32, control=False), torch.ones(512, 32), [0, 1], dt=0.05)
print(len(os.listdir("/proc/self/task")) - before)
"""
    assert int(python("-c", script)) <= 0
