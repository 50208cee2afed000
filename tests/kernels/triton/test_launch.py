"""The path to a GPU, through Triton's own compiler, loader and launcher, down to a mock driver."""

import contextlib
import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

import triton
from triton.backends.nvidia import driver as nvidia

from fastsde import GSDE
from fastsde.backends import triton as backend
from fastsde.errors import KernelUnavailableError
from fastsde.kernels.triton import build
from tests.kernels.triton import worker
from tests.support import force_replay, model_with_path, skip_first_use_check

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is loaded")

STREAM = 0x5EED
OnLoad = ctypes.CFUNCTYPE(None)
OnLaunch = ctypes.CFUNCTYPE(
    None, *[ctypes.c_uint] * 3, ctypes.c_void_p, ctypes.POINTER(ctypes.POINTER(ctypes.c_int64))
)


@pytest.fixture(scope="module")
def on_mock_gpu(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    includes = [f"-I{path}" for path in nvidia.include_dirs]
    source = Path(__file__).with_name("triton_driver.c")
    options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1"]
    subprocess.run([os.environ.get("CC", "cc"), source, *includes, *options], check=True)
    with worker.fresh_process(folder / "cache") as call:
        yield lambda scenario: call(_with_mock_gpu, folder, scenario)


class MockGpu:
    """Keeps what the backend meant to send beside what the driver received."""

    def __init__(self, library, patch):
        self.loads, self.sent, self.received = 0, [], []
        self._callbacks = {"on_load": OnLoad(self._load), "on_launch": OnLaunch(self._launch)}
        for name, callback in self._callbacks.items():
            ctypes.c_void_p.in_dll(library, name).value = ctypes.cast(
                callback, ctypes.c_void_p
            ).value
        bind = backend._arguments

        def arguments(source, launch):
            values = bind(source, launch)
            numbers = [v.data_ptr() if isinstance(v, torch.Tensor) else v for v in values]
            blocks = len(range(0, len(launch.states[0]), source.tiling.rows))
            self.sent.append((blocks, 32 * source.tiling.warps, STREAM, numbers))
            return values

        patch.setattr(backend, "_arguments", arguments)

    def _load(self):
        self.loads += 1

    def _launch(self, blocks, threads, shared, stream, arguments):
        numbers = [arguments[i][0] for i in range(len(self.sent[-1][-1]))]
        self.received.append((blocks, threads, stream, numbers))


def _with_mock_gpu(folder, scenario):
    library = ctypes.CDLL(str(folder / "libcuda.so.1"))
    # The mock defines only the functions that are called.
    sys.setdlopenflags(os.RTLD_LAZY)
    card = SimpleNamespace(major=8, minor=0, shared_memory_per_block_optin=163 << 10)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_LIBCUDA_PATH", str(folder))
        patch.delenv("TRITON_DUMP_PTXAS_LOG")
        patch.setattr(torch.cuda, "device", contextlib.nullcontext)
        patch.setattr(torch.cuda, "current_device", lambda: 0)
        patch.setattr(torch.cuda, "get_device_properties", lambda device: card)
        patch.setattr(backend, "for_device", lambda device: backend.TritonBackend(interpret=False))
        driver = nvidia.CudaDriver()
        driver.get_current_stream = lambda device: STREAM
        triton.runtime.driver.set_active(driver)
        skip_first_use_check(patch)
        scenario(MockGpu(library, patch), patch)


def _solve(width, batch=5, points=6, seed=1, sliced=False):
    sde, _, coeffs, times = model_with_path(GSDE, batch, width, torch.float32, points=points)
    if sliced:  # Odd strides, from an address that is no multiple of 16.
        coeffs = torch.nn.functional.pad(coeffs, (1, 0))[..., 1:]
    return sde(coeffs, times, backend="triton", seed=seed)


def _arguments_arrive(gpu, patch):
    force_replay(patch)
    z = _solve(width=6, batch=9)
    # The time program and the steps each have a forward, a replay and a backward kernel.
    assert (gpu.loads, len(gpu.received)) == (6, 2), "backward's kernels must load before forward"
    z.sum().backward()
    # Five steps make two segments and the time program one, each replayed and then differentiated.
    assert (gpu.loads, len(gpu.received)) == (6, 8)
    assert gpu.received == gpu.sent


def test_the_driver_receives_the_arguments_and_the_current_stream(on_mock_gpu):
    on_mock_gpu(_arguments_arrive)


def _one_compilation(gpu, patch):
    compile_, binaries = triton.compile, []
    patch.setattr(
        triton, "compile", lambda *a, **k: binaries.append(compile_(*a, **k)) or binaries[-1]
    )
    changes = [{}, {"batch": 1}, {"batch": 16}, {"points": 2}, {"points": 17}, {"seed": 2**63}]
    for change in [*changes, {"sliced": True}]:
        _solve(width=7, **change).sum().backward()
    # Forward and backward, of the time program and of the steps.
    assert (len(binaries), gpu.loads, len(gpu.received)) == (4, 4, 28)
    assert gpu.received == gpu.sent
    taken = [re.findall(r"\.param \.\w(\d+) .*_param_\d+", b.asm["ptx"]) for b in binaries]
    # The launcher adds two pointers of Triton's own.
    assert sorted(taken) == sorted(["64"] * (len(numbers) + 2) for *_, numbers in gpu.received[:4])


def test_batch_steps_strides_and_seed_cause_no_recompile(on_mock_gpu):
    on_mock_gpu(_one_compilation)


def _backward_does_not_compile(gpu, patch):
    compile_for, attempts = build.compile_for, []

    def fail_for_backward(card, program, precision):
        attempts.append(program)
        if any(node.op == "collect" for node in program.nodes):
            raise RuntimeError("a long listing\nptxas gave up")
        return compile_for(card, program, precision)

    patch.setattr(build, "compile_for", fail_for_backward)
    for _ in range(2):
        with pytest.raises(KernelUnavailableError, match="RuntimeError: ptxas gave up"):
            _solve(width=8)
    assert (len(attempts), gpu.received) == (2, [])


def test_a_backward_kernel_that_fails_is_refused_before_forward_and_remembered(on_mock_gpu):
    on_mock_gpu(_backward_does_not_compile)
