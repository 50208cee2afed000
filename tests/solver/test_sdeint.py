"""sdeint's contract: the grid, the noise, bad input and what is handed to torchsde."""

import importlib
import inspect
import math
import warnings

import pytest
import torch
import torchcde
import torchsde
from hypothesis import given
from hypothesis import strategies as st

import fastsde
from fastsde import GSDE
from fastsde.solver import grid
from tests.sdes import SIZE, Custom, Neural, assert_equals_torchsde, initial_state, named
from tests.support import assert_matches, brownian, model_with_path, random_path


def decay(**options):
    return Custom(lambda s, t, y: -y, **options)


def unfusable():
    return Custom(lambda s, t, y: y.mean(0) - y)


@pytest.mark.parametrize("name", ["sdeint", "sdeint_adjoint"])
def test_the_signature_is_torchsdes(name):
    ours, theirs = (
        inspect.signature(getattr(library, name)).parameters for library in (fastsde, torchsde)
    )
    shared = [
        (p.name, p.default, p.kind) for p in ours.values() if p.name not in ("backend", "seed")
    ]
    assert shared == [(p.name, p.default, p.kind) for p in theirs.values()]


def test_all_of_torchsdes_names_are_here():
    names = [
        n for n, value in vars(torchsde).items() if n[0] != "_" and not inspect.ismodule(value)
    ]
    assert set(names) <= set(fastsde.__all__)
    assert importlib.import_module("fastsde.settings").METHODS.srk == "srk"


@given(
    st.lists(st.floats(0.001, 1), min_size=1, max_size=5),
    st.floats(-3, 3),
    st.floats(0.02, 3),
    st.sampled_from([torch.float32, torch.float64]),
    st.booleans(),
)
def test_the_grid_is_torchsdes(gaps, start, dt, dtype, dt_is_tensor):
    ts = torch.tensor([start, *gaps], dtype=torch.float64).cumsum(0).to(dtype)
    dt = torch.tensor(dt, dtype=dtype) if dt_is_tensor else dt
    seen = []
    spy = Custom(lambda s, t, y: seen.append(t) or y.cos(), lambda s, t, y: 0 * y)
    y0 = initial_state()
    expected = torchsde.sdeint(spy, y0, ts, method="euler", dt=dt)
    assert torch.equal(grid.with_step(ts, dt, y0.device).times[:-1], torch.stack(seen[1:]))
    fusable = Custom(lambda s, t, y: y.cos(), lambda s, t, y: 0 * y)
    assert_matches(fastsde.sdeint(fusable, y0, ts, method="euler", dt=dt), expected)


def test_a_sliver_of_a_last_step():
    times = grid.with_step(torch.tensor([0.0, 1.0]), 0.01, torch.device("cpu")).times
    assert len(times) == 102
    assert times[-1] - times[-2] == pytest.approx(6.6e-7, rel=0.01)


def test_twenty_thousand_default_steps_run_without_a_word():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ys = fastsde.sdeint(
            decay(diffusion=lambda s, t, y: 0 * y), torch.ones(1, SIZE).double(), [0, 20]
        )
    assert ys[-1, 0, 0].item() == pytest.approx(math.exp(-20), rel=1e-4)


def test_very_many_default_steps_run_with_one_warning():
    with pytest.warns(UserWarning, match=r"498,00\d steps.*dt") as caught:
        ys = fastsde.sdeint(
            decay(), torch.ones(1, SIZE).double(), torch.arange(1.0, 500).double(), method="euler"
        )
    assert len(caught) == 1
    assert len(ys) == 499


@pytest.mark.parametrize("method", ["euler", "milstein", "srk"])
@pytest.mark.parametrize(
    "zero",
    [
        lambda s, t, y: torch.zeros_like(y),
        lambda s, t, y: 0 * y,
        lambda s, t, y: torch.zeros(SIZE, SIZE),
    ],
)
def test_no_noise_is_drawn_where_g_is_zero(zero, method):
    assert "normal(" in str(fastsde.explain(decay(), initial_state(), [0, 1], method=method))
    assert "normal(" not in str(
        fastsde.explain(decay(diffusion=zero), initial_state(), [0, 1], method=method)
    )


@pytest.mark.filterwarnings("ignore::fastsde.FallbackWarning")
@pytest.mark.parametrize(("make", "adaptive"), [(decay, False), (unfusable, False), (decay, True)])
def test_manual_seed_and_seed_fix_the_path(make, adaptive):
    sde, y0 = make(), initial_state()

    def solve(manual_seed=None, seed=None):
        if manual_seed is not None:
            torch.manual_seed(manual_seed)
        return fastsde.sdeint(
            sde, y0, [0, 1], dt=0.25, adaptive=adaptive, rtol=0.1, atol=0.1, seed=seed
        )

    assert torch.equal(solve(0), solve(0))
    assert not torch.equal(solve(0), solve())
    assert torch.equal(solve(1, seed=5), solve(2, seed=5))
    assert not torch.equal(solve(seed=5), solve(seed=5 + 2**32))


def test_logqp_is_finite_where_g_is_zero():
    sde = decay(diffusion=lambda s, t, y: y.relu())
    sde.h = lambda t, y: -y * (y < 1)
    y0 = initial_state()
    ys, divergence = fastsde.sdeint(sde, y0, [0, 0.5, 1], method="euler", dt=0.1, logqp=True)
    assert (y0 < 0).any()
    assert divergence.isfinite().all()
    assert torch.autograd.grad(divergence.sum() + ys.sum(), y0)[0].isfinite().all()


def test_a_complex_state_runs_unfused():
    sde, y0 = (
        Custom(lambda s, t, y: 1j * y, lambda s, t, y: 0.1 * y),
        initial_state(dtype=torch.complex128),
    )
    (warning,) = assert_equals_torchsde(sde, y0)
    assert "complex128" in str(warning.message)
    assert fastsde.sdeint(sde, y0, [0, 1], dt=0.1, backend="torch").dtype == torch.complex128


@pytest.mark.parametrize(
    "brownian_motion",
    named(
        {
            "path": lambda y0: torchsde.BrownianPath(0.0, torch.zeros_like(y0)),
            "tree": lambda y0: torchsde.BrownianTree(0.0, torch.zeros_like(y0), 1.0, entropy=1),
            "reversed": lambda y0: torchsde.ReverseBrownian(brownian(y0, t0=-1.0, t1=0.0)),
        }
    ),
)
def test_any_brownian_object(brownian_motion):
    y0 = initial_state()
    assert_equals_torchsde(decay(), y0, bm=brownian_motion(y0.detach()), backend="cpu")


class OnePath:
    """The least that torchsde asks of a Brownian motion."""

    shape, levy_area_approximation = (SIZE, SIZE), "none"

    def __init__(self, *returned):
        self.increment = torch.randn(returned).double()

    def __call__(self, t0, t1):
        return self.increment * t1


def test_increments_broadcast_or_are_refused():
    assert_equals_torchsde(decay(), bm=OnePath(SIZE), backend="cpu")
    with pytest.raises(ValueError, match=r"increments of shape \(2, 4\)"):
        fastsde.sdeint(decay(), initial_state(), [0, 1], OnePath(2, SIZE), "euler", 0.5)


def test_one_time_and_no_rows():
    y0 = initial_state()
    assert torch.equal(fastsde.sdeint(decay(), y0, [0.0]), y0[None])
    assert fastsde.sdeint(decay(), y0[:0], [0, 1], dt=0.5).shape == (2, 0, SIZE)


def test_unknown_keywords_only_warn():
    with pytest.warns(UserWarning, match="adjoint_method") as caught:
        fastsde.sdeint(decay(), initial_state(), [0, 1], dt=0.5, adjoint_method="euler")
    assert caught[0].filename == __file__


def test_the_fallback_warning_is_given_once_and_a_named_backend_raises():
    sde, y0 = unfusable(), initial_state()
    with pytest.warns(
        fastsde.FallbackWarning, match=r"mean at test_sdeint.py:\d+ mixes batch rows"
    ) as caught:
        [fastsde.sdeint(sde, y0, [0, 1], dt=0.5) for _ in range(3)]
    assert len(caught) == 1
    with pytest.raises(ValueError, match=r"backend='cpu' cannot run this solve: mean"):
        fastsde.sdeint(sde, y0, [0, 1], dt=0.5, backend="cpu")


def test_log_ode_goes_to_torchsde():
    sde, y0 = Neural("general", "stratonovich"), initial_state(5, 3)
    bm = torchsde.BrownianInterval(0.0, 1.0, (5, 2), y0.dtype, levy_area_approximation="foster")
    (warning,) = assert_equals_torchsde(sde, y0, method="log_ode", bm=bm)
    assert "torchsde" in str(warning.message)


def test_a_sliver_of_a_step_does_not_overflow_torchsdes_stack():
    # The 101st step is the first by which torchsde's Brownian motion would size its tree.
    ts = torch.tensor([0, 100 / 128 + 1e-15], dtype=torch.float64)
    sde, y0 = Neural("diagonal", "stratonovich"), initial_state(2, 3)
    assert (
        fastsde.sdeint(sde, y0, ts, method="log_ode", dt=1 / 128, backend="torch").isfinite().all()
    )


def test_explain():
    sde, y0, _, times = model_with_path(GSDE)
    report = fastsde.explain(sde, y0, times, method="euler", dt=0.125)
    assert (report.fused, report.backend, report.reason) == (True, "cpu", None)
    assert all(
        part in str(report)
        for part in ("8 steps", "(8, 1, 6): for each step", "spline data", "tanh(")
    )
    report = fastsde.explain(unfusable(), initial_state(), times)
    assert (report.fused, report.backend) == (False, "torch")
    assert "Treat each row of the batch alone" in str(report)
    assert fastsde.explain(sde, y0, times, adaptive=True).backend == "cpu"
    sde = Neural("general", "stratonovich")
    assert fastsde.explain(sde, initial_state(2, 3), times, method="log_ode").backend == "torchsde"


def test_explain_shows_the_triton_source():
    pytest.importorskip("triton")
    sde, y0, _, times = model_with_path(GSDE)
    assert "for " in fastsde.explain(sde, y0, times, method="euler", dt=0.125).triton_source()


@pytest.mark.parametrize("adjoint", [False, True])
def test_patch_fuses_torchcde(adjoint, monkeypatch):
    class Field(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(SIZE, SIZE * 3).double()

        def forward(self, t, z):
            return self.layer(z).tanh().view(-1, SIZE, 3)

    path, field, z0 = torchcde.CubicSpline(*random_path(SIZE, 5, 3)), Field(), initial_state()
    solve = lambda **more: torchcde.cdeint(  # noqa: E731
        path, field, z0, path.interval, adjoint, "torchsde", method="midpoint", dt=0.1, **more
    )
    expected, original = solve(), torchsde.sdeint
    with fastsde.patch():
        assert (torchsde.sdeint, torchsde.sdeint_adjoint) == (
            fastsde.sdeint,
            fastsde.sdeint_adjoint,
        )
        assert_matches(solve(), expected)
        # What is handed back to torchsde must not come round again.
        sde = Neural("general", "stratonovich", SIZE)
        fastsde.sdeint(sde, z0, [0, 1], dt=0.5, method="log_ode", backend="torch")
    assert torchsde.sdeint is original


def call(sde=None, y0=None, ts=(0.0, 1.0), **options):
    y0 = initial_state() if y0 is None else y0
    return lambda: fastsde.sdeint(decay() if sde is None else sde, y0, ts, **{"dt": 0.5, **options})


def model(**options):
    return model_with_path(GSDE, SIZE, SIZE, **options)[0]


COEFFS = torch.zeros(2, 2, 12)
BAD = {
    "y0 a list": (call(y0=[[1.0]]), ValueError, "y0 must be a tensor"),
    "y0 1-D": (call(y0=torch.ones(3)), ValueError, r"shape \(batch, channels\)"),
    "y0 integer": (call(y0=torch.ones(2, 2, dtype=torch.int64)), TypeError, "floating point"),
    "y0 rows": (
        call(model(), initial_state(3)),
        ValueError,
        "y0 has 3 rows but the control path has 4",
    ),
    "y0 width": (call(model(), initial_state(4, 5)), ValueError, "y0 has 5 channels"),
    "y0 dtype": (
        call(model(), torch.ones(4, 4)),
        TypeError,
        "y0 is torch.float32 but the model is torch.float64",
    ),
    "y0 device": (
        call(model(), initial_state(device="meta"), torch.tensor([0.0, 1.0])),
        ValueError,
        "y0 is on meta",
    ),
    "no path": (call(GSDE(3, SIZE).double()), ValueError, "set_X"),
    "ts for each row": (
        call(ts=torch.rand(4, 3)),
        ValueError,
        "for each row.s own times",
    ),
    "ts falling": (call(ts=[1, 0]), ValueError, "strictly increasing.*negate time"),
    "ts repeated": (call(ts=[0, 1, 1]), ValueError, r"ts\[1\] = 1.0 is followed by 1.0"),
    "ts NaN": (call(ts=[0, math.nan]), ValueError, "finite"),
    "ts infinite": (call(ts=[0, math.inf]), ValueError, "finite"),
    "ts empty": (call(ts=[]), ValueError, "at least"),
    "ts with gradient": (
        call(ts=torch.tensor([0.0, 1.0], requires_grad=True)),
        ValueError,
        "gradient",
    ),
    "dt zero": (call(dt=0), ValueError, "positive"),
    "dt negative": (call(dt=-0.1), ValueError, "positive"),
    "dt NaN": (call(dt=math.nan), ValueError, "positive"),
    "dt None": (call(dt=None), TypeError, "one number"),
    "dt several": (call(dt=torch.ones(2)), TypeError, "one number"),
    "stuck": (call(ts=torch.tensor([1.7e9, 1.7e9 + 1e4]), dt=1), ValueError, "Shift time.*float64"),
    "stuck later": (
        call(ts=torch.tensor([2.0**24 - 9, 2.0**24 + 8]), dt=1),
        ValueError,
        "cannot advance",
    ),
    "too many steps": (
        call(dt=1e-9),
        ValueError,
        "1,000,000,000 steps, and the limit is 10,000,000",
    ),
    "far too many steps": (call(dt=1e-320), ValueError, "the limit"),
    "method": (call(method="rk4"), ValueError, "method must be one of"),
    "calculus": (call(method="heun"), ValueError, "Use one of.*euler"),
    "srk, general": (
        call(Neural("general", "ito", SIZE), method="srk"),
        ValueError,
        r"Use one of \['euler'\]",
    ),
    "backend": (call(backend="tpu"), ValueError, "backend must be one of"),
    "backend's device": (call(backend="cuda"), RuntimeError, "cuda backend"),
    "seed": (call(seed=1.5), TypeError, "integer"),
    "seed too large": (call(seed=2**64), ValueError, "64 bits"),
    "not an SDE": (call(object()), ValueError, "noise_type"),
    "drift's shape": (
        call(Custom(lambda s, t, y: y[:, :2])),
        ValueError,
        r"drift from f has shape \(4, 2\)",
    ),
    "diffusion's shape": (
        call(decay(diffusion=lambda s, t, y: y[..., None])),
        ValueError,
        "diagonal noise",
    ),
    "bm's shape": (call(bm=brownian(initial_state(3))), ValueError, r"bm has shape \(3, 4\)"),
    "bm's dtype": (
        call(y0=torch.ones(4, 4), bm=brownian(initial_state())),
        TypeError,
        "bm is torch.float64",
    ),
    "bm's area": (call(bm=torchsde.BrownianInterval(0.0, 1.0, (4, 4))), ValueError, "space-time"),
    "bm a tensor": (call(bm=torch.ones(4, 4)), TypeError, "Brownian motion"),
    "coeffs' shape": (lambda: GSDE(2, 4)(COEFFS, [0, 1, 2]), ValueError, r"\(batch, 2, 8\)"),
    "coeffs' times": (lambda: GSDE(3, 4)(COEFFS, [0, 1]), ValueError, "for 2 times"),
    "coeffs' dtype": (
        lambda: GSDE(3, 4)(COEFFS.double(), [0, 1, 2]),
        TypeError,
        "coeffs is torch.float64",
    ),
    "times falling": (
        lambda: GSDE(3, 4).set_X(COEFFS, [0, 2, 1]),
        ValueError,
        "times must be strictly",
    ),
    "width": (lambda: GSDE(3, 0), ValueError, "hidden_channels must be a positive integer"),
    "activation": (lambda: GSDE(3, 4, activation="step"), ValueError, "activation must be one of"),
}


@pytest.mark.parametrize("case", named(BAD))
def test_bad_input_is_named(case):
    attempt, error, message = case
    with pytest.raises(error, match=message):
        attempt()
