"""The diagnostics, against closed forms."""

import copy
import math
import os
import random
import sys
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import fastsde
from fastsde import GSDE, LNSDE, LSDE, NeuralSDE
from fastsde.diagnostics import discretisation_error, experiment, lyapunov_exponent, output_distance
from fastsde.diagnostics.bound import SLOPES
from fastsde.models.base import ACTIVATIONS
from tests.sdes import Custom, Neural, named
from tests.support import model_with_path, random_path

unfused = pytest.mark.filterwarnings("ignore::fastsde.FallbackWarning")
ONE = torch.ones(1, 1)


class Plain:
    def __init__(self, noise_type="diagonal", sde_type="ito", **functions):
        vars(self).update(functions, noise_type=noise_type, sde_type=sde_type)


def geometric(a, sigma, sde_type="ito"):
    return Plain(sde_type=sde_type, f=lambda t, y: a * y, g=lambda t, y: sigma * y)


def ornstein_uhlenbeck(rate=2.0, sigma=0.5, level=0.0):
    return Plain(f=lambda t, y: rate * (level - y), g=lambda t, y: torch.full_like(y, sigma))


def assert_within_error(result, expected):
    assert abs(result.exponent - expected) < 5 * result.stderr


@pytest.mark.parametrize(("a", "sigma"), [(0.5, 0.8), (0.5, 1.0), (0.5, 1.2), (-0.3, 0.5)])
def test_geometric_motion_has_exponent_a_minus_half_sigma_squared(a, sigma):
    result = lyapunov_exponent(
        geometric(a, sigma), ONE, [0, 40], dt=1 / 32, samples=1024, lipschitz=abs(a), sigma=sigma
    )
    assert_within_error(result, a - sigma**2 / 2)
    assert result.stderr == pytest.approx(sigma / math.sqrt(36 * 1024), rel=0.15)
    assert result.bound == pytest.approx(-(sigma**2 - 2 * abs(a)) / 2)


def test_stratonovich_noise_does_not_stabilise():
    sde = geometric(0.3, 1.0, "stratonovich")
    result = lyapunov_exponent(sde, ONE, [0, 10], dt=1 / 64, samples=1024, lipschitz=0.3, sigma=1)
    assert_within_error(result, 0.3)
    assert result.bound == pytest.approx(0.3)


@pytest.mark.parametrize("a", [2.0, -2.0])
def test_growth_far_beyond_the_range_of_float32(a):
    result = lyapunov_exponent(geometric(a, 0.3), ONE, [0, 100], dt=0.05, samples=128)
    assert result.log_growth[-1].abs().min() > 150
    assert_within_error(result, a - 0.045)


def test_a_state_that_overflows_ends_the_measurement_with_a_warning():
    with pytest.warns(RuntimeWarning, match="measured up to there"):
        result = lyapunov_exponent(
            geometric(10.0, 0.0), 1e30 * ONE, [0, 100], dt=0.1, samples=2, method="geometric"
        )
    assert 60 < result.times[-1] < 65
    assert result.exponent == pytest.approx(10)


@unfused
@pytest.mark.parametrize("fuses", [True, False])
def test_a_perturbation_does_not_drown_in_a_large_float32_state(fuses):
    sde = ornstein_uhlenbeck(level=1000.0)
    if not fuses:
        sde.f = lambda t, y: torch.from_numpy(2 * (1000 - y.numpy()))
    result = lyapunov_exponent(sde, 1000 * ONE, [0, 12], dt=1 / 16, samples=4, method="euler")
    assert result.exponent == pytest.approx(16 * math.log(1 - 2 / 16), rel=1e-5 if fuses else 1e-3)


def test_a_chaotic_map_has_its_known_exponent():
    # Euler's step of 1 is the logistic map, y -> 4 y (1 - y).
    sde = Plain(f=lambda t, y: 4 * (y - y * y).abs() - y, g=lambda t, y: 0 * y)
    result = lyapunov_exponent(sde, torch.rand(128, 1), [0, 150], dt=1, samples=1, method="euler")
    assert result.exponent == pytest.approx(math.log(2), abs=0.01)


def test_growth_is_that_of_the_jacobian_along_the_path_that_sdeint_takes(monkeypatch):
    monkeypatch.setattr(experiment, "_NUMBERS_PER_PIECE", 40)
    sde = Plain(f=lambda t, y: (3 * y + t).sin(), g=lambda t, y: y.cos())
    y0 = torch.randn(4, 1, dtype=torch.float64, requires_grad=True)
    result = lyapunov_exponent(sde, y0, [0, 3], dt=0.1, samples=1, burn_in=0, seed=5)
    (slope,) = torch.autograd.grad(fastsde.sdeint(sde, y0, [0, 3], dt=0.1, seed=5)[-1].sum(), y0)
    torch.testing.assert_close(result.log_growth[-1], slope[:, 0].abs().log(), atol=1e-4, rtol=0)


def test_solutions_that_merge_have_exponent_minus_infinity():
    sde = ornstein_uhlenbeck(rate=1.0, sigma=0.0)
    assert lyapunov_exponent(sde, ONE, [0, 3], dt=1, method="euler").exponent == -math.inf


def test_independent_noises_break_the_scalar_bound_but_not_ours():
    width, mixing = 16, torch.full((16, 16), 1 / 16)
    sde = Plain(f=lambda t, y: y @ mixing, g=lambda t, y: 1.5 * y)
    result = lyapunov_exponent(
        sde, torch.ones(1, width), [0, 10], dt=0.02, samples=16, lipschitz=1, sigma=1.5
    )
    assert result.bound == pytest.approx(1 + 1.5**2 * (1 / 2 - 1 / width))
    assert -(1.5**2 - 2) / 2 + 5 * result.stderr < result.exponent < result.bound


@pytest.mark.parametrize("sigma", [[1.0, 2.0], [0.0, 1.5]])
def test_the_bound_for_unequal_noises_is_that_of_the_worst_direction(sigma):
    sde = geometric(0.0, torch.tensor(sigma))
    result = lyapunov_exponent(sde, torch.ones(1, 2), [0, 1], dt=1, lipschitz=0, sigma=sigma)
    p = torch.linspace(0, 1, 2001)
    worst = (sigma[0] ** 2 * (p / 2 - p**2) + sigma[1] ** 2 * ((1 - p) / 2 - (1 - p) ** 2)).max()
    assert result.bound == pytest.approx(float(worst), abs=1e-5)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_slopes_of_the_activations(name):
    x = torch.linspace(-30, 30, 60001, dtype=torch.float64, requires_grad=True)
    (slope,) = torch.autograd.grad(getattr(nn.functional, name)(x).sum(), x)
    assert SLOPES[name] - 1e-3 < slope.abs().max() <= SLOPES[name]


def test_a_model_with_known_weights_attains_its_bound():
    model = LNSDE(2, 1, activation="tanh", affine_sigma=True)
    first, second = model.drift_layers
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        first.weight[0, 2], first.weight[0, 3:], second.weight[0, 0] = 0.5, 9.0, 0.2
        model.diffusion_layers[0].bias.fill_(math.atanh(0.9))
    model.set_X(torch.zeros(1, 1, 8), [0, 20])
    result = lyapunov_exponent(model, 1e-6 * ONE, [0, 20], dt=0.05, samples=1024)
    assert (result.lipschitz, result.sigma) == pytest.approx((0.1, 0.9))
    assert result.bound == pytest.approx(-(0.9**2 - 2 * 0.1) / 2)
    assert_within_error(result, result.bound)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(LSDE, {}), (LNSDE, {"frequencies": 2}), (GSDE, {"activation": "gelu"})]
    + [(NeuralSDE, {"diffusion": name}) for name in ("constant", "multiplicative", "network")],
)
def test_built_in_models_stay_below_their_bounds(kind, options):
    model = kind(2, 3, **options)
    result = lyapunov_exponent(model, *random_path(2, 6, 2, torch.float32), samples=8)
    assert model._path is None
    if options.get("diffusion") == "network":
        assert result.bound is None
        assert "neither additive nor linear" in result.bound_note
    else:
        assert result.exponent < result.bound
        assert (result.sigma == 0) == (kind is LSDE or options.get("diffusion") == "constant")


def test_a_changed_model_has_no_bound_and_keeps_its_path():
    class Doubled(LNSDE):
        def f(self, t, z):
            return 2 * super().f(t, z)

    model, *_ = model_with_path(Doubled)
    path = model._path
    assert lyapunov_exponent(model, *random_path(2, 4, 3), samples=3).bound is None
    assert model._path is path


def test_distance_decays_at_the_rate_of_an_ornstein_uhlenbeck_process():
    y0, ts = torch.zeros(2, 3), torch.linspace(0, 10, 5)
    result = output_distance(
        ornstein_uhlenbeck(), y0, ts, perturbed=y0 + 1, dt=1 / 16, method="euler"
    )
    expected = math.sqrt(3) * (1 - 2 / 16) ** (16 * ts.double())
    for found in (result.mean, result.median, result.rms):
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)


def test_mean_and_median_distance_part_under_linear_noise():
    result = output_distance(
        geometric(0.2, 1.0), ONE, [0, 1], perturbed=2 * ONE, dt=0.1, samples=12_001
    )
    assert result.distances.shape == (2, 12_001)
    assert len(result.distances[1].unique()) == 12_001
    assert abs(result.mean[1] - math.exp(0.2)) < 5 * result.stderr[1] < 0.13
    assert result.median[1] == pytest.approx(math.exp(0.2 - 0.5), rel=0.08)


def test_distance_for_a_model_is_that_of_calling_it_twice():
    model, readout = GSDE(2, 3).double(), nn.Linear(3, 2).double()
    (coeffs, times), (other, _) = random_path(4, 6, 2), random_path(4, 6, 2)
    result = output_distance(model, coeffs, times, perturbed=other, readout=readout, samples=1)
    clean, moved = (readout(model(c, times, seed=0)) for c in (coeffs, other))
    torch.testing.assert_close(result.distances, (clean - moved).norm(dim=2).T.detach())


def test_a_perturbed_context():
    clean, moved = (ornstein_uhlenbeck(level=torch.tensor([[0.0], [x]])) for x in (0.0, 1.0))
    result = output_distance(
        clean, torch.zeros(2, 1), [0, 1], perturbed_sde=moved, dt=0.02, samples=2
    )
    assert result.distances[1].tolist() == pytest.approx([0, 1 - math.exp(-2)] * 2, abs=1e-3)


@pytest.mark.parametrize(
    ("method", "sde_type", "order"),
    [
        ("euler", "ito", 0.5),
        ("milstein", "ito", 1),
        ("srk", "ito", 1.5),
        ("heun", "stratonovich", 1),
    ],
)
def test_known_strong_orders_on_grids_that_do_not_nest(method, sde_type, order, monkeypatch):
    monkeypatch.setattr(experiment, "_NUMBERS_PER_PIECE", 400_000)
    sde = Plain(sde_type=sde_type, f=lambda t, y: -0.1 * y, g=lambda t, y: 1 + 0.3 * y.sin())
    # Its errors are high powers of the increments, with heavy tails.
    samples = 14_000 if method == "srk" else 4000
    result = discretisation_error(
        sde, ONE, [0, 1], dts=[0.023, 0.11, 0.05], method=method, samples=samples
    )
    assert result.strong_order == pytest.approx(order, abs=0.15)


def test_both_errors_of_euler_on_geometric_motion():
    a, sigma, fine = 1.0, 0.3, 64
    y0 = torch.tensor([[1.0], [-1.0]])  # Whose errors would cancel in one mean.
    options = {"dts": [1 / 4], "reference_dt": 1 / fine, "method": "euler", "samples": 8000}
    result = discretisation_error(geometric(a, sigma), y0, [0, 1], **options)

    def square(n):
        return ((1 + a / n) ** 2 + sigma**2 / n) ** n

    growth, parts = 1 + a / fine, fine // 4
    product = ((1 + a / 4) * growth**parts + sigma**2 / 4 * growth ** (parts - 1)) ** 4
    strong = math.sqrt((square(4) - 2 * product + square(fine)) / square(fine))
    mean = 1 - (1 + a / 4) ** 4 / growth**fine
    assert abs(result.strong_error - strong) < 5 * result.strong_stderr < 0.1 * strong
    assert abs(result.mean_error - mean) < 5 * result.mean_stderr < 0.1 * mean


def test_an_exact_scheme_has_no_error():
    result = discretisation_error(
        geometric(0.5, 1.0), ONE, [0, 1], dts=[0.3], method="geometric", relative=False
    )
    assert result.strong_error < 1e-6


def use_every_tool(sde, y0, **options):
    """With the same noise, an input is at no distance from itself."""
    options = {"samples": 2, **options}
    exponent = lyapunov_exponent(sde, y0, [0, 1], dt=0.25, **options)
    distance = output_distance(sde, y0, [0, 1], perturbed=y0.clone(), dt=0.25, **options)
    error = discretisation_error(sde, y0, [0, 1], dts=[0.5], reference_dt=0.25, **options)
    # A mask or a draw that the two solves did not share would show as a vast growth.
    assert abs(exponent.exponent) < 4
    assert not distance.distances.any()
    assert 0 < error.strong_error < 2
    return exponent, distance, error


@pytest.mark.parametrize(
    ("noise_type", "sde_type", "method"),
    [
        ("general", "ito", None),
        ("additive", "ito", "euler"),
        ("scalar", "ito", "milstein"),
        ("general", "stratonovich", "reversible_heun"),
    ],
)
def test_every_kind_of_noise(noise_type, sde_type, method):
    use_every_tool(Neural(noise_type, sde_type).float(), torch.randn(2, 3), method=method)


def potential(sde, t, y):
    return -torch.autograd.grad(y.requires_grad_().cos().sum(), y)[0]


def counting(sde, t, y):
    sde.calls += 1
    return sde.batch_norm(y).tanh() * math.sin(sde.calls)


DRIFTS = {
    "dropout": lambda s, t, y: nn.functional.dropout(s.layer(y)),
    "context": lambda s, t, y: s.layer(y * s.context[0]),
    "torch random": lambda s, t, y: y * torch.rand_like(y),
    "other random": lambda s, t, y: y * np.random.rand() * random.random(),
    "potential": potential,
    "side effects": counting,
}


@unfused
@pytest.mark.parametrize("drift", named(DRIFTS))
def test_awkward_modules_are_measured_and_left_as_found(drift):
    sde, y0 = Custom(drift), torch.randn(4, 4)
    sde.calls, sde.batch_norm = 0, nn.BatchNorm1d(4)
    weights = copy.deepcopy(sde.float().state_dict())
    generators = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    use_every_tool(sde, y0, method="euler")
    torch.testing.assert_close(sde.state_dict(), weights, rtol=0, atol=0)
    assert (sde.calls, sde.training, y0.requires_grad) == (0, True, False)
    assert all(parameter.grad is None for parameter in sde.parameters())
    assert torch.equal(torch.get_rng_state(), generators[0])
    assert (np.random.get_state()[1] == generators[1]).all()
    assert random.getstate() == generators[2]


def test_a_context_that_stretches_to_any_batch_stays_with_its_row():
    rates = torch.tensor([[-1.0], [1.0]])
    sde = Plain(f=lambda t, y: y * rates.repeat_interleave(len(y) // 2, 0), g=lambda t, y: 0 * y)
    result = output_distance(sde, 0 * rates, [0, 1], perturbed=rates, dt=0.05, samples=2)
    assert result.distances[1].log().tolist() == pytest.approx([-1, 1] * 2, abs=1e-3)


@unfused
def test_names_products_and_a_complex_state():
    renamed = Plain(mu=lambda t, y: -y, s=lambda t, y: 0.1 * y)
    y0 = torch.ones(1, 2, dtype=torch.complex64)
    use_every_tool(renamed, y0, names={"drift": "mu", "diffusion": "s"}, method="euler")
    products = Plain("general", f_and_g_prod=lambda t, y, v: (-y, 0.1 * y * v.sum(1, True)))
    use_every_tool(products, ONE, noise_channels=3)
    with pytest.raises(ValueError, match="noise_channels="):
        lyapunov_exponent(products, ONE, [0, 1])


@unfused
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_f_is_called_in_the_callers_grad_mode(mode):
    with mode():
        sde = Custom(lambda s, t, y: torch.from_numpy(s.layer(y).numpy()))
        use_every_tool(sde, torch.randn(4, 4).double(), method="euler")


def test_a_solve_that_is_not_fused_says_so_once():
    sde = Plain(f=lambda t, y: y.mean(0) - y, g=lambda t, y: y)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lyapunov_exponent(sde, torch.ones(2, 1), [0, 1], dt=0.5, samples=2)
    assert [(w.category, w.filename) for w in caught] == [(fastsde.FallbackWarning, __file__)]


REFUSALS = [
    (lyapunov_exponent, {"ts": [0]}, "at least two times"),
    (lyapunov_exponent, {"y0": ONE[:0]}, "no rows"),
    (lyapunov_exponent, {"y0": ONE / 0}, "must be finite"),
    (lyapunov_exponent, {"samples": 0}, "samples must be"),
    (lyapunov_exponent, {"burn_in": 1}, "burn_in must be"),
    (lyapunov_exponent, {"lipschitz": 1}, "needs sigma="),
    (lyapunov_exponent, {"sigma": 1}, "needs lipschitz="),
    (lyapunov_exponent, {"lipschitz": 1, "sigma": 2}, "is not that with sigma=2"),
    (lyapunov_exponent, {"sde": geometric(math.nan, 1.0)}, "NaN or infinite"),
    (
        lyapunov_exponent,
        {"sde": Plain(f=lambda t, y: y + int.from_bytes(os.urandom(2)), g=lambda t, y: y)},
        "cannot share their noise",
    ),
    (output_distance, {}, "nothing to compare"),
    (output_distance, {"perturbed": ONE.double()}, "like the clean input"),
    (output_distance, {"perturbed": ONE, "readout": torch.sum, "dt": 1}, "readout must"),
    (discretisation_error, {"dts": [2]}, "up to the span"),
    (discretisation_error, {"reference_dt": 0.1}, "below all of dts"),
    (discretisation_error, {"samples": 1}, "from 2 to"),
    (discretisation_error, {"method": "log_ode"}, "another method"),
]


@pytest.mark.parametrize(("tool", "arguments", "message"), REFUSALS)
def test_refusals(tool, arguments, message):
    with pytest.raises(ValueError, match=message):
        tool(**{"sde": geometric(1.0, 1.0), "y0": ONE, "ts": [0, 1], **arguments})


def test_times_beyond_the_control_path_are_refused():
    model, y0, *_ = model_with_path(LSDE)
    with pytest.raises(ValueError, match="give a longer path"):
        lyapunov_exponent(model, y0, [0, 2])


def test_plots_show_the_results(monkeypatch):
    from matplotlib.figure import Figure

    model, y0, *_ = model_with_path(LNSDE)
    exponent, distance, error = use_every_tool(model, y0, method="euler")
    lines = exponent.plot(Figure().add_subplot()).lines
    assert lines[0].get_ydata()[-1] == pytest.approx(exponent.exponent)
    assert lines[1].get_ydata()[0] == exponent.bound
    assert list(distance.plot(Figure().add_subplot()).lines[0].get_ydata()) == [0, 0]
    assert error.plot(Figure().add_subplot()).lines[0].get_ydata() == error.strong_error.numpy()
    assert f"{error.mean_error[0]:.2e}" in repr(error)

    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"pip install 'fastsde\[plots\]'"):
        error.plot()


@pytest.mark.parametrize(("level", "is_resolved"), [(0.1, True), (math.exp(-25), False)])
def test_a_perturbation_too_large_to_be_linear_is_reported(level, is_resolved):
    sde = Plain(f=lambda t, y: -y * (y.abs() / level).log(), g=lambda t, y: 0 * y)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = lyapunov_exponent(sde, ONE.double(), [0, 12], dt=0.02, samples=2, burn_in=0.6)
    assert any("half the perturbation" in str(each.message) for each in caught) != is_resolved
    assert (result.exponent == pytest.approx(-1, abs=0.02)) == is_resolved


def test_a_readout_may_hold_something_for_each_row():
    y0, weights = torch.ones(3, 1), torch.tensor([[1.0], [2.0], [3.0]])
    sde = ornstein_uhlenbeck()
    result = output_distance(
        sde, y0, [0, 1], perturbed=2 * y0, readout=lambda y: y * weights, dt=0.25, samples=2
    )
    assert result.distances[0].tolist() == [1, 2, 3] * 2
