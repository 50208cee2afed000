import math
import subprocess
import sys

import pytest
import torch

from fastsde import cli, doctor
from fastsde.backends import registry
from fastsde.backends.cpu import CpuBackend, instruction_set
from tests.shim import ShimBackend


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


def test_it_checks_the_cuda_backend_where_that_can_run(monkeypatch):
    ShimBackend().install(monkeypatch)
    assert doctor.check("cuda", torch.device("cpu"))[0] == "ok"


@pytest.mark.parametrize("factor", [1 + 1e-7, math.nan])
@pytest.mark.parametrize("stage", ["forward", "backward"])
def test_a_wrong_backend_fails(only_cpu, monkeypatch, capsys, stage, factor):
    right = getattr(CpuBackend, stage)

    def wrong(self, job, states, trajectory, *gradients):
        right(self, job, states, trajectory, *gradients)
        (list(gradients[0].values())[-1] if gradients else trajectory).mul_(factor)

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
