import gc
import importlib.util
import os
import sys
import zlib
from pathlib import Path

import pytest
import torch
from hypothesis import settings

# One in so many tests of the matrix runs by default.
MATRIX_SHARE = 101

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--engine", type=Path, help="a build folder whose CPU engine replaces the installed one"
    )
    parser.addoption("--emulated-engine", help="a command that runs tests/arm/server.cpp instead")
    parser.addoption("--whole-matrix", action="store_true", help="all tests marked `matrix`")


def pytest_configure(config):
    # The default has imports and tracing stop for the collector every 700 objects.
    gc.set_threshold(50_000)
    config.addinivalue_line(
        "markers", "engine: exercises the CPU engine, so it also runs under sanitizers"
    )
    config.addinivalue_line("markers", "threads: checks how the CPU engine gets its threads")
    config.addinivalue_line("markers", "gpu: needs a CUDA device")
    config.addinivalue_line("markers", "matrix: compiles a CUDA kernel, so only a seeded few run")
    os.environ.setdefault("FASTSDE_CACHE", str(config.rootpath / "build/kernels"))
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)
    if folder := config.getoption("--engine"):
        (library,) = folder.glob("_cpu.*.so")
        spec = importlib.util.spec_from_file_location("fastsde._cpu", library)
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    if command := config.getoption("--emulated-engine"):
        from tests import arm

        arm.install(command.split())


def pytest_collection_modifyitems(config, items):
    def is_left_out(item):
        return item.get_closest_marker("matrix") and zlib.crc32(item.name.encode()) % MATRIX_SHARE

    if not config.getoption("--whole-matrix"):
        config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
        items[:] = [item for item in items if not is_left_out(item)]


def pytest_collection_finish():
    # What has been imported stays to the end, so no later collection need walk through it.
    gc.freeze()


def pytest_generate_tests(metafunc):
    # Imported here so that --engine takes effect first.
    from tests.targets import cpu, cuda, triton

    for name, targets in (
        ("target", cpu.TARGETS + triton.TARGETS + cuda.TARGETS),
        ("cpu_target", cpu.TARGETS),
    ):
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, targets, indirect=True)


@pytest.fixture
def target(request, monkeypatch):
    request.param.activate(monkeypatch)
    return request.param


@pytest.fixture
def cpu_target(request, monkeypatch):
    request.param.activate(monkeypatch)
    return request.param


@pytest.fixture(params=[torch.float32, torch.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture(params=["tape", "replay"])
def memory(request, monkeypatch):
    """Backward from a kept tape, or from checkpoints."""
    from tests.support import force_replay

    if request.param == "replay":
        force_replay(monkeypatch)


@pytest.fixture
def threads():
    """Call it to set torch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
