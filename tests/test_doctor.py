import math
import subprocess
import sys

import pytest
import torch

from fastsde import cli, doctor
from fastsde.backends.choosing import registry
from fastsde.backends.cpu import CpuBackend, instruction_set
from fastsde.precision import allows_tf32
from tests.simulated import SimulatedBackend
from tests.support import use_the_backends_methods

CPU = torch.device("cpu")


@pytest.fixture
def only_cpu(monkeypatch):
    monkeypatch.setattr(registry, "FUSED", ("cpu",))


def test_it_reports_this_machine():
    result = subprocess.run(
        [sys.executable, "-m", "fastsde", "doctor"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    lines = {line[:16].strip(): line[17:] for line in result.stdout.splitlines()}
    assert torch.__version__.startswith(lines["torch"])
    assert lines["instruction set"].startswith(instruction_set())
    assert lines["cpu on cpu"].startswith("ok: ")
    if not torch.cuda.is_available():
        assert lines["cuda on cpu"].startswith("unavailable: ")


@pytest.mark.matrix
def test_it_checks_the_cuda_backend_where_that_can_run(monkeypatch):
    backend = SimulatedBackend().install(monkeypatch)
    for outcome, detail in doctor.examine("cuda", CPU):
        streams = any(written.streamed_numbers for written in backend.written)
        assert (outcome, streams) == ("ok", detail.endswith("streamed weights"))
        backend.written.clear()


def test_a_fault_in_recomputed_segments_is_named(monkeypatch):
    right = CpuBackend.forward
    use_the_backends_methods(monkeypatch)

    def without_checkpoints(self, job, *rest):
        right(self, job, *rest)
        if job.plan.replay:
            job.memory.zero_()

    monkeypatch.setattr(CpuBackend, "forward", without_checkpoints)
    (failure,) = (detail for outcome, detail in doctor.examine("cpu", CPU) if outcome != "ok")
    assert failure.endswith("recomputed segments")


@pytest.mark.parametrize("truncates", [False, True])
def test_tf32_may_round_but_not_truncate(monkeypatch, truncates):
    pytest.importorskip("triton")
    from fastsde.backends import triton
    from fastsde.kernels.triton import products

    def truncated(x, precision):
        return (x.to(products.tl.int32, bitcast=True) & -0x2000).to(x.dtype, bitcast=True)

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(triton, "allows_tf32", lambda device: allows_tf32(torch.device("cuda")))
    if truncates:
        monkeypatch.setattr(products, "_rounded", truncated)
    else:
        error, limit = doctor._tf32_error("triton", CPU)
        assert 1e-4 < error < limit / 3
    bias, limit = doctor._tf32_bias("triton", CPU)
    assert bias > 2 * limit if truncates else bias < limit / 2
    assert not allows_tf32(torch.device("cuda"))


def test_a_gpu_gets_every_check():
    names = " ".join(doctor._checks(torch.device("cuda")))
    assert all(word in names for word in ("TF32", "streamed", "recomputed", "captured", "trial 4"))


@pytest.mark.parametrize("factor", [1 + 1e-7, math.nan])
@pytest.mark.parametrize("stage", ["forward", "backward"])
def test_a_wrong_backend_fails(only_cpu, monkeypatch, capsys, stage, factor):
    right = getattr(CpuBackend, stage)
    use_the_backends_methods(monkeypatch)

    def wrong(self, *arguments):
        right(self, *arguments)
        (list(arguments[-1].values())[-1] if stage == "backward" else arguments[-1]).mul_(factor)

    monkeypatch.setattr(CpuBackend, stage, wrong)
    assert cli.main(["doctor"]) == 1
    assert "cpu on cpu       FAILED" in capsys.readouterr().out


def test_a_backend_that_raises_fails_with_its_reason(only_cpu, monkeypatch, capsys):
    monkeypatch.setenv("FASTSDE_ISA", "abacus")
    assert cli.main(["doctor"]) == 1
    assert "FAILED: ValueError: FASTSDE_ISA is 'abacus'" in capsys.readouterr().out


def test_a_command_is_required(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main([])
    assert "required: command" in capsys.readouterr().err
