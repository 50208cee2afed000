"""The Triton kernels as cubins. None of this needs a GPU, and none of it runs on one."""

import math
import re
import struct

import pytest

pytest.importorskip("triton")

from bench.workloads import WORKLOADS
from fastsde.errors import KernelUnavailableError
from fastsde.kernels.triton.build import A100, Architecture
from fastsde.kernels.triton.generator import Precision
from fastsde.program.operations import PRIMITIVES, STRUCTURAL
from tests.kernels.triton import worker
from tests.kernels.triton.worker import H100

CONSUMER = Architecture(89, 99 << 10)
FLOAT32, FLOAT64, TF32 = Precision(32), Precision(64), Precision(32, "tf32")


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    with worker.fresh_process(tmp_path_factory.mktemp("triton")) as call:
        yield call


def assert_fits(reports, card):
    for report in reports:
        assert report.cubin.startswith(b"\x7fELF")
        assert f".target sm_{card.capability}" in report.ptx
        assert report.shared_memory <= card.shared_memory


# Only speech's tiling depends on the card. figures.py, run as a module, compiles every pair.
PAIRS = {
    f"{name}-sm_{card.capability}": (card, name)
    for card, names in ((A100, "motions long sepsis speech"), (H100, "mujoco speech"))
    for name in names.split()
}


@pytest.mark.parametrize(("card", "name"), PAIRS.values(), ids=PAIRS)
def test_workloads_fit_and_do_not_spill(call, card, name):
    reports = call(worker.compile_workload, card, FLOAT32, name)
    assert [report.name.removeprefix("sde_") for report in reports] == [
        *["forward", "forward", "backward"],
        *["replay", "backward"],
    ]
    assert_fits(reports, card)
    if WORKLOADS[name].width <= 64:
        assert [report.spilled_bytes for report in reports] == [0] * 5
        assert [report.streamed_weights for report in reports] == [0] * 5


def test_the_program_of_every_operation_has_them_all():
    found = {node.op for program in worker.every_operation() for node in program.nodes}
    assert found == {*PRIMITIVES, *STRUCTURAL}


def test_every_operation_in_float32_without_approximations(call):
    reports = call(worker.compile_every_operation, H100, FLOAT32)
    assert_fits(reports, H100)
    for report in reports:
        assert not re.findall(r"div\.full|div\.approx|(?:sin|cos|lg2)\.approx|tf32", report.ptx)


def test_every_operation_in_float64_without_rounded_literals(call):
    reports = call(worker.compile_every_operation, A100, FLOAT64)
    assert_fits(reports, A100)
    # float32 holds these exactly. Any other may have lost digits.
    literals = {abs(number) for report in reports for number in _float32_literals(report.ir)}
    assert literals <= {0.5, 0.75, 2, math.inf}
    # From 3.9 Triton uses none of them, so the search is shown to work on one that is planted.
    assert list(_float32_literals("%a = arith.constant 0.1 : f32\n%b = arith.extf %a")) == [0.1]
    assert all(re.search(r"%\w+ = arith\.constant \S+ : f32", report.ir) for report in reports)


def _float32_literals(ir):
    """Those that are used: Triton also makes one of every Python float, only to replace it."""
    for function in ir.split("tt.func"):
        for name, text in re.findall(r"(%\w+) = arith\.constant (\S+) : f32", function):
            if len(re.findall(rf"{name}\b", function)) > 1:
                is_bits = text.startswith("0x")
                yield struct.unpack(">f", bytes.fromhex(text[2:]))[0] if is_bits else float(text)


@pytest.mark.parametrize("width", [64, 130], ids=["resident", "streamed"])
def test_tf32_reaches_the_tensor_cores_rounded(call, width):
    reports = call(worker.compile_model, H100, TF32, 3, width, 1)
    assert_fits(reports, H100)
    for report in reports:
        assert re.search(r"mma\S*tf32", report.ptx)
        assert re.search(r"and\.b32[^;]*-8192", report.ptx)


def test_a_scheme_of_many_stages_keeps_its_weights_on_chip(call):
    reports = call(worker.compile_model, H100, FLOAT32, 3, 64, 2, "srk")
    assert_fits(reports, H100)
    assert [report.streamed_weights for report in reports] == [0, 0]


def test_the_trials_of_a_first_use_fit_a_small_card(call):
    reports = call(worker.compile_trials, CONSUMER)
    assert_fits(reports, CONSUMER)
    # The narrow trial comes first.
    assert [bool(report.streamed_weights) for report in reports] == [False] * 2 + [True] * 5


@pytest.mark.parametrize("width", [128, 1024])
def test_wide_layers_are_streamed_on_a_small_card(call, width):
    reports = call(worker.compile_model, CONSUMER, FLOAT32, 3, width, 1)
    assert_fits(reports, CONSUMER)
    assert all(report.streamed_weights for report in reports)


def test_a_kernel_that_cannot_fit_is_refused(call):
    with pytest.raises(KernelUnavailableError, match=r"shared memory, but this card has 1,024"):
        call(worker.compile_model, Architecture(80, 1024), FLOAT32, 3, 32, 1)
