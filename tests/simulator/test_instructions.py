"""Compiled kernels give in the simulator what torch and Python give."""

import math
import struct

import numpy as np
import pytest
import torch

from tests.simulator.compiling import launch, module_of

LANES = torch.arange(32)


@pytest.fixture(scope="module")
def module():
    return module_of("instructions.cu")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def results(module, name, *inputs, rows, dtype, threads=32):
    table = torch.full((rows, threads), 77, dtype=dtype)
    launch(module, name, threads // 32, 32, *inputs, table)
    return table


def sin_pi(x):
    nearest = x.round()
    return (math.pi * (x - nearest)).sin() * (1 - 2 * nearest.fmod(2).abs())


def approximate_functions(a, b):
    names = "exp exp2 expm1 log log2 log10 log1p sin cos tan"
    expected = {name: getattr(torch, name)(a) for name in names.split()}
    expected |= {"sinpi": sin_pi(a), "cospi": sin_pi(0.5 - a.fmod(2).abs())}
    names = "sinh cosh tanh asin acos atan asinh acosh atanh erf erfc erfinv lgamma rsqrt"
    expected |= {name: getattr(torch, name)(a) for name in names.split()}
    return expected | {"pow": a.pow(b), "atan2": a.atan2(b), "hypot": a.hypot(b)}


def exact_functions(a, b):
    with np.errstate(all="ignore"):  # torch's own fmod overflows, and its sqrt may be an ULP off
        remainder, root = map(torch.from_numpy, (np.fmod(a.numpy(), b.numpy()), np.sqrt(a.numpy())))
    return {
        **{name: getattr(torch, name)(a) for name in ("floor", "ceil", "trunc", "round", "abs")},
        "sqrt": root,
        "reciprocal": 1 / a,
        "divide": a / b,
        "fmod": remainder,
        "fmin": a.fmin(b),
        "fmax": a.fmax(b),
        "copysign": a.copysign(b),
        "unfused": a * b + a,
        "halved": a * 0.5 * b,
        "less": a < b,
        "unequal": a != b,
        "isnan": a.isnan(),
        "isinf": a.isinf(),
        "float": a.float(),
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_math_functions(module, dtype):
    info = torch.finfo(dtype)
    edges = [0, info.tiny * info.eps, info.tiny / 3, info.tiny, 1e-20, 0.5, 1, 1.5, 2, 3, 88, 1e5]
    edges = torch.tensor([*edges, 1e20, info.max, math.inf, math.nan], dtype=dtype)
    edges = torch.cat([edges, -edges])
    ordinary = torch.randn(512, 2, dtype=dtype) * torch.randn(512, 2, dtype=dtype).mul(2).exp()
    exponents = (2 * torch.rand(256, 2, dtype=dtype) - 1) * math.log(info.max)
    pairs = [torch.cartesian_prod(edges, edges), ordinary, ordinary[:256].sign() * exponents.exp()]
    a, b = torch.cat(pairs).T.contiguous()

    approximate, exact = approximate_functions(a.double(), b.double()), exact_functions(a, b)
    kernel, rows = f"math_float{info.bits}", len(approximate) + len(exact)
    table = results(module, kernel, a, b, rows=rows, dtype=dtype, threads=len(a))
    for (name, expected), row in zip((approximate | exact).items(), table, strict=True):
        # lgamma has zeros among the negative numbers, near which only its absolute error is small.
        floor = 1 if name == "lgamma" else info.tiny
        if name == "hypot":  # which may round up from the greatest number
            row, expected = row.clamp(max=info.max), expected.clamp(max=info.max)
        error = 0 if name in exact else 8 * info.eps
        close = row.isclose(expected.to(dtype), rtol=error, atol=error * floor, equal_nan=True)
        assert close.all(), (name, torch.stack([a, b, row, expected]).T[~close][:5].tolist())


def test_fast_math(module):
    a = torch.rand(32) * 2 + 0.1
    a[0] = 1 + 2**-11  # halfway between two TF32 numbers
    shortened = (a.view(torch.int32) + 0x1000 & ~0x1FFF).view(torch.float32)
    expected = [a.exp(), a.log(), a.sin(), a.cos(), 1 / a, a.clamp(max=1), a.tanh(), shortened]
    expected.append(a.half().float())  # which has as many digits as TF32
    table = results(module, "fast_math", a, rows=len(expected), dtype=a.dtype)
    torch.testing.assert_close(table, torch.stack(expected), rtol=1e-6, atol=1e-6)


def signed(value, bits):
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def integer_functions(a, b, bits):
    def quotient(x, y):
        return abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)

    u, v, shift = a % (1 << bits), b % (1 << bits), b % bits
    narrow = [
        *(quotient(a, b), a - quotient(a, b) * b, u // v, u % v),
        *(quotient(a, 7), a - quotient(a, 12) * 12, quotient(a, 8)),
        *(min(a, b), max(a, b), min(u, v), max(u, v), abs(a)),
        *(u * v, u - v, u << shift, a >> shift, u >> shift, a < b, u < v, a & ~b),
        *(u.bit_count(), 64 - u.bit_length(), (u & -u).bit_length()),
    ]
    quarter = torch.tensor(quotient(a, 4))
    wide = [int(f"{u:064b}"[::-1], 2), u * v >> 64, int(quarter.float()), int(quarter.double())]
    wide += [signed(a, 8), signed(a, 16)]
    return [signed(x, bits) for x in narrow] + [signed(x, 64) for x in wide]


def integer_pairs(bits):
    top = (1 << bits - 1) - 1
    edges = torch.tensor([1, 2, 7, 65536, top >> bits // 2, top // 3, top - 1, top])
    edges = torch.cat([edges, -edges])
    drawn = torch.randint(-top, top, (256, 2)) >> torch.randint(bits - 2, (256, 2))
    drawn[:, 1] += drawn[:, 1] == 0
    return torch.cat([torch.cartesian_prod(edges, edges), drawn]).to(getattr(torch, f"int{bits}"))


@pytest.mark.parametrize("bits", [32, 64])
def test_integers(module, bits):
    pairs = integer_pairs(bits)
    expected = [integer_functions(a, b, bits) for a, b in pairs.tolist()]
    shape = {"rows": len(expected[0]), "dtype": torch.int64, "threads": len(pairs)}
    table = results(module, f"integers_int{bits}", *pairs.T.contiguous(), **shape)
    assert table.T.tolist() == expected


@pytest.mark.parametrize("bits", [32, 64])
def test_uniform_integers(module, bits):
    for a, b in integer_pairs(bits)[::5].tolist():
        expected = integer_functions(a, b, bits)
        table = torch.zeros(len(expected), dtype=torch.int64)
        parameters = struct.pack("iiP" if bits == 32 else "qqP", a, b, table.data_ptr())
        run = module.launch(f"uniform_int{bits}", 1, 1, 0, parameters, [table])
        assert table.tolist() == expected
    assert run.counts["USHF"]


def test_bytes_and_halves(module):
    small = torch.randint(-128, 128, (32,), dtype=torch.int8)
    halves, copy = torch.randint(-32768, 32768, (32,), dtype=torch.int16), torch.zeros_like(small)
    unsigned = small.flip(0).int() & 0xFF, halves.flip(0).int() & 0xFFFF
    expected = [small, halves, *unsigned, small[LANES ^ 1]]
    table = results(module, "narrow", small, halves, copy, rows=5, dtype=torch.float32)
    assert table.tolist() == [row.tolist() for row in expected]
    assert torch.equal(copy, small.flip(0))


def test_extremes_of_words_and_their_halves(module):
    x = torch.randint(-(1 << 31), 1 << 31, (3, 32), dtype=torch.int32)
    a, b, c = x.view(torch.int16)
    greater_unsigned = torch.where(a ^ -32768 > b ^ -32768, a, b)
    halves = torch.stack([a.minimum(b), greater_unsigned, (a + b).maximum(c)]).view(torch.int32)
    expected = torch.stack([x.amin(0), x[:2].amax(0).relu(), *halves])
    assert torch.equal(results(module, "extremes", x, rows=5, dtype=x.dtype), expected)


def ballot(holds):
    return signed(int((holds.long() << LANES).sum()), 32)


@pytest.mark.parametrize("shift", [-100, 0, 100])
def test_shuffles_and_votes(module, shift):
    a = torch.randint(-50, 50, (32,), dtype=torch.int32) + shift
    sources = [LANES * 0 + 5, LANES // 8 * 8 + 3, LANES ^ 9]
    sources += [LANES - 3 * (LANES % width >= 3) for width in (32, 8)]
    sources += [LANES + 3 * (LANES % width + 3 < width) for width in (32, 8)]
    positive = a > 0
    whole = ballot(positive), positive.any(), positive.all(), a.sum(), a.min(), a.max()
    expected = [a[source].tolist() for source in sources] + [[int(x)] * 32 for x in whole]
    expected.append([ballot(a & 3 == x & 3) for x in a])
    expected += [[int(x)] * 32 for x in (positive.sum(), positive.any(), positive.all())]
    assert (
        results(module, "across_lanes", a, rows=len(expected), dtype=a.dtype).tolist() == expected
    )


def collatz_steps(n):
    return 0 if n <= 1 else 1 + collatz_steps(3 * n + 1 if n % 2 else n // 2)


def test_divergent_lanes_meet_again(module):
    x = torch.cat([LANES + 10, torch.tensor([5])]).int()
    steps = torch.tensor([collatz_steps(n) for n in x[:32].tolist()])
    staged = torch.tensor([n if k % 2 else collatz_steps(n) for k, n in enumerate(steps.tolist())])
    total = steps.sum().expand(32)
    expected = torch.stack(
        [steps, steps[LANES % 2], steps[LANES ^ 2], staged + 1 - LANES % 2, total]
    )
    assert results(module, "divergent", x, rows=5, dtype=x.dtype).tolist() == expected.tolist()


def test_recursion(module):
    x = LANES.int() % 8
    launch(module, "recursive", 1, 32, x)
    assert x.tolist() == [0, 1, 1, 2, 3, 5, 8, 13] * 4


def test_big_stack(module):
    order = torch.randint(3000, (32,), dtype=torch.int32)
    (table,) = results(module, "big_stack", order, rows=1, dtype=order.dtype)
    assert table.tolist() == (order**2 + LANES).tolist()
    assert module.stack_bytes("big_stack") == 12000


def test_spills(module):
    x = torch.randn(64, 80)
    expected = x.flip(1)
    run = launch(module, "spills", 1, 64, x)
    assert torch.equal(x, expected)
    assert module.registers("spills") <= 32
    assert module.stack_bytes("spills") >= 4 * (80 - 32)
    assert run.counts["STL"]


@pytest.mark.parametrize(("name", "rows"), [("tables", 4), ("parameter_by_reference", 1)])
def test_large_parameters_and_constant_tables(module, name, rows):
    values, order = torch.randperm(8185).int(), torch.randint(8185, (32,), dtype=torch.int32)
    table = torch.zeros(rows, 32, dtype=torch.int32)
    parameters = struct.pack("8185iPP", *values.tolist(), order.data_ptr(), table.data_ptr())
    module.launch(name, 1, 32, 0, parameters, [table], read_only=[order])
    primes = torch.tensor([2, 3, 5, 7, 11, 13, 17, 19])
    expected = values[order], values[-1].expand(32), primes[order % 8], (order % 8) ** 3
    assert table.tolist() == [row.tolist() for row in expected[:rows]]


def test_generic_pointers(module):
    x = LANES.int()
    launch(module, "generic_pointers", 1, 32, x)
    assert x.tolist() == (2 * LANES + 4).tolist()


def test_atomic_sums(module):
    x, tickets = torch.arange(128.0), torch.zeros(129, dtype=torch.int32)
    total, wide_total = torch.zeros(1), torch.zeros(1, dtype=torch.float64)
    launch(module, "atomics", 2, 64, x, total, wide_total, tickets)
    assert total == wide_total == x.sum()
    assert sorted(tickets.tolist()) == list(range(129))


def test_tensor_cores(module):
    a, b, c, wide = (
        torch.randn(16, 8),
        torch.randn(8, 8),
        torch.zeros(16, 8),
        torch.zeros(8, 8).double(),
    )
    launch(module, "tensor_cores", 1, 32, a, b, c, wide)
    short_a, short_b = (
        (x.view(torch.int32) & ~0x1FFF).view(torch.float32).double() for x in (a, b)
    )
    torch.testing.assert_close(c, (short_a @ short_b).float(), rtol=2e-7, atol=0)
    torch.testing.assert_close(wide, a[:8, :4].double() @ b[:4].double(), rtol=0, atol=1e-14)


def test_matrix_loads_and_stores(module):
    x = torch.arange(128, dtype=torch.int32).view(4, 32)
    table, opposite = torch.zeros_like(x), torch.zeros_like(x)
    launch(module, "matrices", 1, 32, x, table, opposite)
    assert torch.equal(table, x)
    assert torch.equal(opposite, x.flip(0))
