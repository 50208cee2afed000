"""Where a program written for torchsde could tell the difference, other than by its numbers."""

import numpy as np
import pytest
import torch
import torchsde
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fastsde
from fastsde.backends import operators
from tests.sdes import SIZE, Custom, Neural, initial_state, named
from tests.support import assert_matches, assert_same_solve, brownian

pytestmark = pytest.mark.filterwarnings("ignore::fastsde.FallbackWarning")


class Seen(BaseException):
    pass


def first_time(library, y0, ts, **options):
    def drift(s, t, y):
        raise Seen(t.device, t.dtype, t.shape)

    with pytest.raises(Seen) as seen:
        library.sdeint(Custom(drift), y0, ts, dt=0.25, **options)
    return seen.value.args


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize(
    "case",
    named(
        {
            "ts on the CPU": (torch.ones(2, 3, device="meta"), torch.tensor([0.0, 1.0])),
            "wider times": (torch.ones(2, 3), torch.tensor([0.0, 1.0]).double()),
            "half times": (torch.ones(2, 3), torch.tensor([0.0, 1.0]).half()),
            "a list with a half state": (torch.ones(2, 3).bfloat16(), [0.0, 1.0]),
            "a column": (torch.ones(2, 3), torch.tensor([[0.0], [1.0]])),
        }
    ),
)
def test_f_gets_t_as_torchsde_gives_it(case, adaptive):
    assert first_time(fastsde, *case, adaptive=adaptive) == first_time(torchsde, *case)


@pytest.mark.parametrize("adaptive", [False, True])
def test_every_later_t_is_like_the_first(adaptive):
    seen = set()
    sde = Custom(lambda s, t, y: seen.add((t.dtype, t.shape, y.dtype)) or -y)
    ts = torch.tensor([[0.0], [1.0]]).half()
    fastsde.sdeint(sde, torch.ones(2, 3).half(), ts, dt=0.25, adaptive=adaptive, rtol=1, atol=1)
    assert seen == {(torch.float16, (1,), torch.float16)}


def test_times_on_the_cpu_stay_there_in_a_fused_solve(monkeypatch):
    found = []
    monkeypatch.setattr(
        operators,
        "run",
        lambda _, program, states, arrays, schedule, warn: (
            found.append([*arrays, *schedule[:3]]) or (states[0], states)
        ),
    )
    knots = torch.linspace(0, 1, 5)

    def drift(s, t, y):
        return s.context[torch.searchsorted(knots, t)] * np.interp(t, [0, 1], [1, 2]) + y * t.sin()

    sde, y0 = Custom(drift).to("meta"), torch.ones(SIZE, SIZE, device="meta").double()
    fastsde.sdeint(sde, y0, torch.tensor([0.0, 1.0]), dt=0.25, backend="torch")
    assert {tensor.device.type for tensor in found[0]} == {"meta"}


class HostReads(TorchDispatchMode):
    """With "meta" for a GPU, counts copies to the host."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if (
            func.overloadpacket in (torch.ops.aten._to_copy, torch.ops.aten.to)
            and args[0].is_meta
            and str(kwargs.get("device")) == "cpu"
        ):
            self.count += 1
            return torch.arange(10).to(kwargs.get("dtype") or args[0].dtype)
        return func(*args, **kwargs)


@pytest.mark.parametrize("in_inference", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.float16], ids=str)
def test_a_warm_step_reads_nothing_on_the_host(dtype, in_inference, monkeypatch):
    monkeypatch.setattr(
        operators, "run", lambda _, program, states, *rest: (states[0].new_empty(10, 4, 8), states)
    )
    model, coeffs = fastsde.GSDE(2, 8).to("meta"), torch.empty(4, 9, 8, device="meta")
    with torch.inference_mode(in_inference):
        times = torch.arange(10, device="meta").to(dtype)
    counts = []
    for _ in range(2):
        with HostReads() as reads:
            model(coeffs, times)
        counts.append(reads.count)
    assert counts == [1, 0]


@pytest.mark.parametrize(
    "ts", [torch.tensor([[0.0], [0.4], [1.0]]).double(), (0, np.float64(0.4), 1)]
)
@pytest.mark.parametrize("drift", [lambda s, t, y: y * t.sin(), lambda s, t, y: y.mean(0) * t - y])
def test_other_forms_of_ts(drift, ts):
    sde, y0 = Custom(drift), initial_state()
    bm = brownian(y0)
    assert_matches(
        fastsde.sdeint(sde, y0, ts, bm, dt=0.15), torchsde.sdeint(sde, y0, ts, bm, dt=0.15)
    )


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_half_precision_is_solved_in_float32_step_by_step_too(half):
    sde = Custom(lambda s, t, y: 0 * y.mean(0) - y, lambda s, t, y: 0 * y)
    ys = fastsde.sdeint(sde, torch.ones(2, 2, dtype=half), [0.0, 1.0], method="euler")
    assert ys.dtype == half
    assert ys[-1, 0, 0].item() == pytest.approx(0.368, abs=0.004)


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("noise_type", ["diagonal", "additive"])
def test_batch_norm_sees_the_calls_that_torchsde_makes(noise_type, adaptive):
    outcomes = []
    for library in (fastsde, torchsde):
        torch.manual_seed(0)
        sde, y0 = Neural(noise_type, "ito"), initial_state(5, 3)
        sde.drift.append(nn.BatchNorm1d(3).double())
        sde.noise = nn.Sequential(sde.noise, nn.Dropout(0.0 if adaptive else 0.3))
        ys = library.sdeint(
            sde,
            y0,
            [0, 0.5],
            brownian(y0, sde.channels),
            dt=0.25,
            adaptive=adaptive,
            rtol=0.1,
            atol=0.1,
        )
        outcomes.append([ys, *sde.buffers(), torch.rand(())])
    torch.testing.assert_close(*outcomes, rtol=1e-7, atol=1e-7)


def test_a_method_that_lacks_a_function_says_which():
    sde = type("Products", (), {"noise_type": "diagonal", "sde_type": "stratonovich"})()
    sde.f_and_g_prod = lambda t, y, v: (-y, y * v)
    y0 = initial_state()
    with pytest.raises(RuntimeError, match=r"'reversible_heun' needs f.*or f_and_g"):
        fastsde.sdeint(sde, y0, [0, 1], brownian(y0), "reversible_heun")


@pytest.mark.parametrize(
    "drift", [lambda s, t, y: s.layer(y), lambda s, t, y: s.layer(y) - y.mean(0)]
)
def test_an_unused_adjoint_parameter_gets_zeros(drift):
    sde, y0 = Custom(drift), initial_state().detach()
    fastsde.sdeint_adjoint(sde, y0, [0, 1], dt=0.5).sum().backward()
    assert sde.layer.weight.grad.any()
    assert torch.equal(sde.wide.weight.grad, torch.zeros_like(sde.wide.weight))
    sde.zero_grad()
    fastsde.sdeint_adjoint(
        sde, y0, [0, 1], dt=0.5, adjoint_params=iter([sde.vector])
    ).sum().backward()
    assert sde.wide.weight.grad is None
    assert not sde.vector.grad.any()


def test_torchsdes_adjoint_is_not_left_to_lose_a_gradient_in_silence():
    sde, y0 = Custom(lambda s, t, y: s.encoded - y), initial_state()
    sde.sde_type, sde.encoded = "stratonovich", 2 * initial_state()
    with pytest.warns(UserWarning, match="not in adjoint_params"):
        fastsde.sdeint_adjoint(sde, y0, [0, 1], method="log_ode", dt=0.5)


@pytest.mark.parametrize("method", ["euler", "srk"])
def test_our_brownian_motion_is_drawn_in_the_kernel(method, monkeypatch):
    sde, y0 = Custom(lambda s, t, y: s.layer(y)), initial_state()
    bm = fastsde.BrownianInterval(
        0.0, 1.0, y0.shape, y0.dtype, levy_area_approximation="space-time"
    )
    monkeypatch.setattr("fastsde.brownian.increments", None)
    arguments = (sde, y0, [0, 0.4, 1], bm, method, 0.15)
    fastsde.sdeint(*arguments)
    assert_same_solve(lambda: fastsde.sdeint(*arguments), lambda: torchsde.sdeint(*arguments), [y0])


def test_a_module_that_never_called_its_base_init():
    class Bare(torch.nn.Module):
        noise_type, sde_type = "diagonal", "ito"

        def __init__(self):
            self.f, self.g = lambda t, y: -y, lambda t, y: y.sin()

    y0 = initial_state()
    arguments = (Bare(), y0, [0.0, 1.0], brownian(y0), "euler", 0.25)
    torch.testing.assert_close(fastsde.sdeint(*arguments), torchsde.sdeint(*arguments))
