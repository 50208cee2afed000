"""What is particular to the Triton backend. Parity with the others is in test_parity_*.py."""

import math
import random

import numpy as np
import pytest
import torch
import torchsde

pytest.importorskip("triton")

import fastsde
from fastsde.backends import triton as backend
from fastsde.errors import KernelUnavailableError
from fastsde.kernels.triton import regroup
from fastsde.kernels.triton.generator import Precision
from fastsde.kernels.triton.pointwise import EXPRESSIONS
from fastsde.program import operations, philox
from fastsde.program.regrouping import regrouper
from fastsde.program.symbols import linear
from tests.kernels.triton import worker
from tests.support import assert_matches, assert_same_solve, brownian, model_with_path, run_program
from tests.targets.triton import INTERPRETER, TARGETS


@pytest.fixture(params=TARGETS)
def device(request, monkeypatch):
    request.param.activate(monkeypatch)
    return request.param.device


def final_state(step, *states, **options):
    return run_program("triton", lambda tracer, *xs: (step(*xs), *xs[1:]), states, **options)[1]


def test_every_pointwise_operation_has_an_expression():
    assert EXPRESSIONS.keys() == operations.PRIMITIVES.keys()


@pytest.mark.parametrize("op", ["exp", "expm1", "log1p", "tanh", "sigmoid", "erf"])
def test_functions_are_accurate_from_tiny_arguments_to_large(device, dtype, op):
    sizes = torch.cat([torch.logspace(-30, math.log10(80), 256), torch.linspace(0.01, 3, 256)])
    x = torch.stack([sizes, -sizes / 81 if op == "log1p" else -sizes]).to(dtype).reshape(8, -1)
    actual = final_state(lambda y: y.unary(op), x.to(device)).cpu().double()
    expected = getattr(torch, op)(x.double())
    torch.testing.assert_close(actual, expected, rtol=4 * torch.finfo(dtype).eps, atol=0)


def test_exp_reaches_both_ends_of_float32(device):
    x = torch.tensor([[88.7, 88.8, 1e30, -87.0, -100.0, -110.0, -1e30]], device=device)
    actual = final_state(lambda y: y.unary("exp"), x)
    torch.testing.assert_close(actual, x.exp(), rtol=3e-7, atol=2e-45)


@pytest.mark.parametrize("op", ["normal", "uniform"])
def test_noise_is_that_of_its_definition(device, dtype, op):
    seed, step, (rows, width) = -(2**62) + 9, 2**31 + 5, (19, 70)
    y0 = torch.zeros(rows, width, dtype=dtype, device=device)
    actual = final_state(lambda y: y.tracer.draw(op, width, 7), y0, seed=seed, first_step=step)
    expected = philox.draw(op, torch.tensor([seed]), 7, range(step, step + 1), rows, width, dtype)
    tolerance = 0 if op == "uniform" else 16 * torch.finfo(dtype).eps
    torch.testing.assert_close(actual.cpu(), expected[0], rtol=0, atol=tolerance)


def check_regroup(width, sources, device):
    # Row j has its NaN in column j. The padding is NaN too, once it has been divided by itself.
    x = torch.randn(min(width, 12), width, dtype=torch.float64).fill_diagonal_(math.nan).to(device)
    y0 = x.new_zeros(len(x), len(sources))
    actual = final_state(lambda y, x: (x / x * x).regroup(sources), y0, x)
    assert_matches(actual, regrouper(sources, x.shape[-1], x.device)(x))


@pytest.mark.parametrize("form", worker.REGROUPINGS)
def test_each_form_of_regroup_keeps_nan_where_it_is_sent(device, form):
    width, sources = worker.REGROUPINGS[form]
    assert f"{form}(" in regroup.expression("x", width, sources, "columns", str)
    check_regroup(width, sources, device)


@pytest.mark.parametrize("seed", range(12))
def test_regroup_of_any_pattern(device, seed):
    chance = random.Random(seed)
    width, outputs = chance.choice([1, 2, 16, 23, 70]), chance.choice([1, 3, 16, 40])
    groups = (
        chance.choices(range(width), k=chance.choice([0, 1, 1, 2, 7])) for _ in range(outputs)
    )
    check_regroup(width, tuple(map(tuple, groups)), device)


def test_a_formula_gives_its_numbers():
    chance = random.Random(0)
    for _ in range(300):
        numbers = []
        for _ in range(chance.randint(1, 9)):
            period, stride, leap = (chance.randint(low, 4) for low in (1, -2, -2))
            numbers += [
                j % period * stride + j // period * leap for j in range(chance.randint(1, 20))
            ]
        found = eval(regroup.formula(numbers, "j"), {"tl": np, "j": np.arange(len(numbers))})
        assert found.tolist() == numbers


def test_a_scheme_of_many_stages(device, memory):
    sde, y0, coeffs, _ = model_with_path(fastsde.LNSDE, batch=3, device=device, num_layers=2)
    ts = torch.tensor([0.0, 1.0], dtype=y0.dtype, device=device)
    options = {"bm": brownian(y0), "method": "srk", "dt": 0.4}
    assert_same_solve(
        lambda: fastsde.sdeint(sde, y0, ts, backend="triton", **options),
        lambda: torchsde.sdeint(sde, y0, ts, **options),
        [y0, coeffs, *sde.parameters()],
    )


def test_a_tape_that_a_hook_has_rearranged(device):
    sde, _, coeffs, times = model_with_path(fastsde.GSDE, batch=3, device=device)

    def solve(name):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: x.detach().transpose(0, -1).contiguous(), lambda x: x.transpose(0, -1)
        ):
            return sde(coeffs, times, backend=name, seed=0)

    assert_same_solve(lambda: solve("triton"), lambda: solve("torch"), sde.parameters())


@pytest.mark.skipif(torch.cuda.is_available(), reason="compute-sanitizer checks this on a GPU")
@pytest.mark.parametrize("width", [5, 130])
def test_no_access_falls_outside_its_tensor(monkeypatch, memory, width):
    """The interpreter itself follows any pointer."""
    INTERPRETER.activate(monkeypatch)
    from triton.runtime.interpreter import InterpreterBuilder

    bind, elements, accesses = backend._arguments, set(), []

    def arguments(source, launch):
        values = bind(source, launch)
        elements.clear()
        for tensor in filter(torch.is_tensor, values):
            offsets = torch.arange(tensor.untyped_storage().nbytes())
            offsets = offsets.as_strided(tensor.shape, tensor.stride()).flatten()
            elements.update((tensor.data_ptr() + offsets * tensor.element_size()).tolist())
        return values

    def check(name, mask_position):
        access = getattr(InterpreterBuilder, name)

        def checked(self, pointers, *rest):
            accesses.append(name)
            assert elements.issuperset(pointers.data[rest[mask_position].data].tolist())
            return access(self, pointers, *rest)

        monkeypatch.setattr(InterpreterBuilder, name, checked)

    monkeypatch.setattr(backend, "_arguments", arguments)
    check("create_masked_load", 0)
    check("create_masked_store", 1)
    sde, _, coeffs, times = model_with_path(fastsde.GSDE, batch=3, width=width, points=4)
    sde(coeffs, times, backend="triton").sum().backward()
    assert len(set(accesses)) == 2


def test_the_widest_layer_runs_and_a_wider_one_is_refused(device):
    y0 = torch.randn(2, 3, device=device)

    def solve(name, width):
        torch.manual_seed(0)
        up, down = torch.randn(width, 3).to(device), torch.randn(3, width).to(device)
        return run_program(name, lambda tracer, y: linear(torch.sin(linear(y, up)), down), [y0])[1]

    assert_matches(solve("triton", 1024), solve("torch", 1024))
    with pytest.raises(KernelUnavailableError, match=r"up to 1024 channels.* with 1025"):
        solve("triton", 1025)


def test_cpu_tensors_need_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(KernelUnavailableError, match="TRITON_INTERPRET=1"):
        final_state(lambda y: y * y, torch.ones(1, 1))


def test_tf32_follows_torchs_setting():
    gpu = torch.device("cuda", 0)
    assert backend._precision(torch.float32, gpu) == Precision(32, "ieee")
    torch.set_float32_matmul_precision("high")
    try:
        assert backend._precision(torch.float32, gpu) == Precision(32, "tf32")
        assert backend._precision(torch.float64, gpu) == Precision(64, "ieee")
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.fixture
def tf32(monkeypatch):
    monkeypatch.setattr(backend, "_precision", lambda dtype, device: Precision(32, "tf32"))


@pytest.mark.parametrize("width", [20, 130], ids=["resident", "streamed"])
def test_tf32_rounds_both_factors_to_nearest(device, tf32, width):
    x, identity = torch.randn(width, width, device=device), torch.eye(width, device=device)
    # float16 has as many digits, and breaks ties the other way.
    x = (x.sign() + x).view(torch.int32).bitwise_or(1).view(torch.float32)
    nearest = x.half().float()
    assert torch.equal(final_state(lambda y: linear(y, identity), x[:4]), nearest[:4])
    assert torch.equal(final_state(lambda y: linear(y, x.T), identity[:4]), nearest[:4])


def test_tf32_keeps_nan_infinite_and_finite_numbers_apart(device, tf32):
    bits = [0x7FFFFFFF, -1, 0x7F800001, 0x7F800000, -0x800000, 0x7F7FFFFF]
    x = torch.zeros(len(bits), 16, dtype=torch.int32)
    x[:, 0] = torch.tensor(bits)
    ones = torch.ones(16, 16, device=device)
    result = final_state(lambda y: linear(y, ones), x.view(torch.float32).to(device))[:, 0]
    largest = 2.0**127 * (2 - 2.0**-10)
    np.testing.assert_equal(result.tolist(), [*[math.nan] * 3, math.inf, -math.inf, largest])


def test_source_is_python_with_a_function_for_each_loop():
    program, wanted = worker.model(channels=3, width=8, layers=1)
    for options, names in (
        ({}, ["sde_forward"]),
        ({"wanted": wanted, "keep_tape": False}, ["sde_forward", "sde_replay", "sde_backward"]),
    ):
        namespace = {}
        exec(backend.source(program, **options), namespace)
        assert [name for name in namespace if name.startswith("sde_")] == names
