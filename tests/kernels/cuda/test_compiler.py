"""NVRTC, its cache, and the source that `explain` gives."""

import subprocess
import sys

import pytest
import torch

import fastsde
from fastsde.errors import KernelUnavailableError
from fastsde.kernels.cuda import compiler
from tests.support import model_with_path

KERNEL = 'extern "C" __global__ void twice(float* x) { *x *= 2; }'
ELF = b"\x7fELF"


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FASTSDE_CACHE", str(tmp_path))
    return tmp_path / "cuda"


def test_a_kernel_is_compiled_once_for_each_architecture(cache, monkeypatch):
    images = [compiler.compiled(KERNEL, capability) for capability in (75, 90)]
    monkeypatch.setattr(compiler, "_compile", lambda *_: pytest.fail("It was compiled again."))
    assert [compiler.compiled(KERNEL, capability) for capability in (75, 90)] == images
    assert images[0] != images[1]


@pytest.mark.parametrize("kept", [0, 100])
def test_a_damaged_file_is_replaced(cache, kept):
    image = compiler.compiled(KERNEL, 90)
    (file,) = cache.iterdir()
    whole = file.read_bytes()
    file.write_bytes(whole[:kept])
    assert compiler.compiled(KERNEL, 90) == image
    assert file.read_bytes() == whole


def test_a_cache_that_cannot_be_written_stops_nothing(cache):
    cache.write_text("a file is in the way")
    assert compiler.compiled(KERNEL, 90).startswith(ELF)


def test_processes_that_start_at_once_share_one_whole_file(cache):
    script = f"""
import os, sys
from fastsde.kernels.cuda import compiler
children = [os.fork() or os._exit(compiler.compiled({KERNEL!r}, 90)[:4] != {ELF}) for _ in range(6)]
sys.exit(any(os.waitpid(child, 0)[1] for child in children))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    (file,) = cache.iterdir()
    assert file.read_bytes()[32:] == compiler._compile(KERNEL, 90)


def test_a_card_newer_than_nvrtc_gets_ptx_and_an_older_one_a_reason(cache):
    assert b".entry twice" in compiler.compiled(KERNEL, 990)
    with pytest.raises(KernelUnavailableError, match="and later, not sm_35"):
        compiler.compiled(KERNEL, 35)


def test_a_failure_names_the_error(cache):
    with pytest.raises(KernelUnavailableError, match=r'did not compile .*"nothing" is undefined'):
        compiler.compiled(KERNEL.replace("2", "nothing"), 90)
    assert not cache.exists()


@pytest.mark.parametrize(
    ("width", "precision", "capability"),
    [
        pytest.param(
            width,
            precision,
            capability,
            marks=()
            if (width, precision, capability) in ((64, "float32", 75), (8, "float64", 120))
            else pytest.mark.matrix,
        )
        for width in (8, 64, 128)
        for precision in ("float32", "float64")
        for capability in (75, 80, 86, 89, 90, 100, 120)
    ],
)
def test_the_source_stands_alone_on_any_architecture(width, precision, capability):
    sde, y0, _, times = model_with_path(
        fastsde.GSDE, 3, width, getattr(torch, precision), num_layers=2
    )
    text = fastsde.explain(sde, y0, times, method="euler", dt=0.1).cuda_source()
    assert "#include" not in text
    assert all(f"{name}(const __grid_constant__" in text for name in ("forward", "backward"))
    assert "add_products(sheet, products" in text
    assert compiler.compiled(text, capability).startswith(ELF)


def test_a_branch_on_t_gives_one_file_with_both_steps():
    class Switching:
        noise_type, sde_type = "diagonal", "ito"

        def f(self, t, y):
            return y.tanh() if t < 0.5 else -y

        def g(self, t, y):
            return 0.1 * y

    explanation = fastsde.explain(Switching(), torch.ones(2, 3), [0, 1], method="euler", dt=0.01)
    assert explanation.cuda_source().count("void forward_steps") == 2
    assert compiler.compiled(explanation.cuda_source(), 90).startswith(ELF)
