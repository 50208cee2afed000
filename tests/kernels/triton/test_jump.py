"""The jump-diffusion kernel as a cubin, and on its way to a mock driver. No GPU runs it."""

import contextlib
import ctypes
import io
import re

import pytest
import torch

pytest.importorskip("triton")

from fastsde.errors import KernelUnavailableError
from fastsde.jump import JumpDiffusion
from fastsde.kernels.triton import jump
from tests.kernels.triton.test_launch import STREAM, on_mock_gpu, pytestmark  # noqa: F401


def _compile(gpu, patch):
    patch.setenv("TRITON_DUMP_PTXAS_LOG", "1")
    for capability, bits, variant in [
        (80, 32, jump.Variant(False, True, True, False, True, True, 1, 512)),
        (90, 64, jump.Variant(True, True, True, True, False, False, 64, 8)),
    ]:
        with contextlib.redirect_stdout(io.StringIO()) as log:
            binary = jump.compile_for(capability, variant, bits)
        assert binary.asm["cubin"].startswith(b"\x7fELF")
        assert f".target sm_{capability}" in binary.asm["ptx"]
        assert set(re.findall(r"(\d+) bytes spill stores", log.getvalue())) == {"0"}
        assert (".f64" in binary.asm["ptx"]) == (bits == 64)


def test_it_compiles_in_both_dtypes_without_spills(on_mock_gpu):  # noqa: F811
    on_mock_gpu(_compile)


def _arguments_arrive(gpu, patch):
    # The mock reads as many arguments as were last sent, each as 64 bits.
    gpu.sent.append([[None] * 15])
    block = JumpDiffusion(lambda t, h: -h, 0.5, "multiplicative", 0.3, backend="triton")
    with patch.context() as broken:
        broken.setattr(jump, "compile_for", lambda *arguments: 1 / 0)
        with pytest.raises(KernelUnavailableError, match="did not compile or load"):
            block(torch.randn(3, 5, 205))
    block(torch.randn(3, 5, 205, dtype=torch.float64, requires_grad=True)).sum().backward()
    assert gpu.loads == 3, "a trial, then forward and backward"
    for (*grid, numbers), step in zip(gpu.received, (0, 1, 1, 0), strict=True):
        assert grid == [9, 128, STREAM]
        assert [ctypes.c_int32(number).value for number in numbers[4:8]] == [3, 1025, 1, step]
        coefficients = torch.tensor(numbers[8:]).view(torch.float64).tolist()
        assert coefficients == [0, 0.3 * 0.5**0.5, 0, 0, 0, 0, 0.5]


def test_the_driver_receives_the_arguments_and_the_current_stream(on_mock_gpu):  # noqa: F811
    on_mock_gpu(_arguments_arrive)
