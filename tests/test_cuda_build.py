"""What nvcc and CMake make of the engine, and how the benchmark's workloads fit real cards."""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
import pytest
import torch

from bench.workloads import WORKLOADS
from fastsde import GSDE
from fastsde.backends.cuda_blocks import Card, choose_block, rows_to_fill
from fastsde.backends.segments import SegmentedBackend
from tests.shim import ShimBackend
from tests.shim.build import ROOT
from tests.support import model_with_path

CARDS = {
    "RTX 4090": Card(128, 99 << 10),
    "A100": Card(108, 163 << 10),
    "H100": Card(132, 227 << 10),
}


def cmake(*arguments):
    program = shutil.which("cmake", path=sysconfig.get_path("scripts")) or "cmake"
    result = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def configure(folder, *options):
    cmake(
        *("-S", ROOT, "-B", folder, "-DCMAKE_BUILD_TYPE=Release", "-DFASTSDE_WERROR=ON"),
        *(f"-DPython_EXECUTABLE={sys.executable}", f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"),
        *options,
    )


def installed_build():
    """nvcc's report and its module, if `make install` asked for one and no source has changed."""
    log, module = Path(sys.prefix, "install.log"), next(ROOT.glob("fastsde/_cuda.*.so"), None)
    if not (module and log.exists() and "entry function" in log.read_text()):
        return None
    changed = max(
        path.stat().st_mtime for path in (ROOT / "CMakeLists.txt", *ROOT.glob("csrc/*/*"))
    )
    is_current = changed <= module.stat().st_mtime <= log.stat().st_mtime
    return (log.read_text(), module) if is_current else None


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")
def test_the_default_build_spills_nothing_and_loads_without_a_driver(tmp_path, monkeypatch):
    if built := installed_build():
        log, module = built
        shutil.copy(module, tmp_path)
    else:
        monkeypatch.delenv("CUDAARCHS", raising=False)
        configure(tmp_path, "-DCMAKE_CUDA_FLAGS=--resource-usage")
        log = cmake("--build", tmp_path, "--target", "_cuda")

    solvers = re.findall(r"entry function '\w+solveI(\w)Li(\d)\w+' for 'sm_(\d+)'", log)
    assert set(solvers) == {(t, r, a) for t in "fd" for r in "124" for a in ("80", "90")}
    spills = re.findall(r"(\d+) bytes spill (?:stores|loads)", log)
    assert len(spills) >= 2 * len(solvers)
    assert set(spills) == {"0"}, log

    # No card has this number, so CUDA fails with or without a driver.
    result = subprocess.run(
        [sys.executable, "-c", "import _cuda; _cuda.open_card(999)"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert "RuntimeError: CUDA could not select the device" in result.stderr


@pytest.mark.parametrize("option", ["-DFASTSDE_CUDA=OFF", "-DCMAKE_CUDA_COMPILER=NOTFOUND"])
def test_without_nvcc_only_the_cpu_engine_is_built(tmp_path, option):
    configure(tmp_path, option)
    targets = cmake("--build", tmp_path, "--target", "help")
    assert "_cpu" in targets
    assert "_cuda" not in targets


def training_programs(workload, monkeypatch):
    plans = []
    backend = ShimBackend()
    backend.install(monkeypatch)
    prepare = backend.prepare
    monkeypatch.setattr(
        backend, "prepare", lambda plan, *rest: plans.append(plan) or prepare(plan, *rest)
    )
    sde, _, coeffs, times = model_with_path(
        GSDE,
        1,
        workload.width,
        torch.float32,
        "cpu",
        workload.channels,
        3,
        num_layers=workload.layers,
    )
    sde(coeffs.detach(), times, method="euler", backend="cuda")
    return SegmentedBackend.kernel_programs(plans[0])


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
@pytest.mark.parametrize("workload", WORKLOADS.values(), ids=WORKLOADS)
def test_the_workloads_fit_each_card(monkeypatch, memory, workload, card):
    for program in training_programs(workload, monkeypatch):
        block = choose_block(program, 4, True, card, rows_to_fill(card, workload.batch))
        rows = block.groups * block.rows_per_thread
        assert block.shared_bytes <= card.shared_bytes
        assert block.feeder_warps
        assert rows == 1 if workload.batch == 32 else rows >= 4
        if workload.width <= 64 and card.shared_bytes > 99 << 10:
            assert block.resident_bytes == block.lowered.boundaries[-1]
