"""The simulator reports each planted fault, and nothing in its corrected twin."""

import pytest
import torch

from tests.simulator import Fault, Module
from tests.simulator.compiling import compile_cubin, launch, module_of

# The kernel, its blocks and what is reported.
PLANTED = [
    ("shared_read_after_write", 1, "between warps, read after write: shared.*LDS"),
    ("shared_write_after_read", 1, "between warps, write after read: shared.*STS"),
    ("shared_write_after_write", 1, "between warps, write after write: shared.*STS"),
    ("unwritten_shared", 1, "unwritten memory: shared.*LDS"),
    ("global_between_warps", 1, "between warps, read after write: global.*LDG"),
    ("global_overwritten", 1, "between warps, write after read: global.*STG"),
    ("reads_other_block", 2, "between blocks, read after write"),
    ("overwrites_other_block", 2, "between blocks, write after read"),
    ("packs_other_values", 3, "between blocks, write after write"),
    ("packs_twice", 2, "between blocks, write after write"),
    ("packs_without_barrier", 2, "between warps.*block 1"),
    ("bytes_of_one_word", 4, "between blocks, write after write.*STG.E.U8"),
    ("reads_unfinished_sum", 2, "between blocks"),
    ("non_coherent_load", 1, "non-coherent load of what the launch writes"),
    ("global_overrun", 1, "out of bounds: global.*lane 31.*warp 1.*STG"),
    ("shared_overrun", 1, "out of bounds: shared.*STS"),
    ("stack_overrun", 1, "out of bounds: local.*LDL"),
    ("misaligned_global", 1, "misaligned access: global.*STG.E.128"),
    ("misaligned_shared", 1, "misaligned access: shared.*STS.64"),
    ("barrier_deadlock", 1, "deadlock at a barrier.*BAR"),
    ("warp_deadlock", 1, "deadlock within a warp"),
    ("shuffle_from_exited_lane", 1, "takes no part.*SHFL"),
    ("unknown_instruction", 1, "lacks this instruction.*MAX"),
]


@pytest.fixture(scope="module")
def module():
    return module_of("faults.cu")


@pytest.mark.parametrize("together", [1, 4])
@pytest.mark.parametrize(("name", "blocks", "message"), PLANTED, ids=[row[0] for row in PLANTED])
def test_planted_fault_is_reported_and_its_twin_is_not(module, name, blocks, message, together):
    launch(module, name, blocks, 64, torch.zeros(256, dtype=torch.int32), 0, together=together)
    with pytest.raises(Fault, match=message):
        launch(module, name, blocks, 64, torch.zeros(256, dtype=torch.int32), 1, together=together)


def test_read_only_memory_is_read_and_not_written(module):
    source, destination = torch.arange(32.0), torch.zeros(32)
    with pytest.raises(Fault, match=r"write to read-only memory.*STG"):
        launch(module, "copy", 1, 32, source, destination, read_only=[destination])
    assert not destination.any()
    launch(module, "copy", 1, 32, source, destination, read_only=[source])
    assert torch.equal(destination, source)


def test_a_view_ends_before_its_storage_does(module):
    with pytest.raises(Fault, match=r"out of bounds.*LDG"):
        launch(module, "copy", 1, 32, torch.zeros(64)[:31], torch.zeros(32))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"blocks": 0}, "0 blocks"),
        ({"threads": 129}, "bound is 128"),
        ({"shared_bytes": (227 << 10) + 1}, "shared memory"),
        ({"parameters": bytes(8)}, "takes 16"),
        ({"parameters": bytes(24)}, "takes 16"),
        ({"blocks": 2, "together": 2, "shared_bytes": 114 << 10}, "do not fit"),
    ],
)
def test_launch_that_a_card_would_refuse(module, change, message):
    usual = {"blocks": 1, "threads": 32, "shared_bytes": 0, "parameters": bytes(16), "memory": []}
    with pytest.raises(Fault, match=message):
        module.launch("copy", **usual | change)


def test_registers_limit_a_block(module):
    assert 80 < module.registers("many_registers") <= 128
    x = torch.randn(1024, 80)
    with pytest.raises(Fault, match="of 65536"):
        launch(module, "many_registers", 1, 1024, x)
    expected = x[:512].flip(1)
    launch(module, "many_registers", 1, 512, x)
    assert torch.equal(x[:512], expected)


def test_other_architectures_are_refused():
    with pytest.raises(ValueError, match="sm_90"):
        Module(compile_cubin(b"__global__ void nothing() {}", "-arch=sm_80"))
