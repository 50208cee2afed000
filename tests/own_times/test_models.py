"""Splines and models with `times` of shape (batch, points), against each series alone."""

import math

import pytest
import torch

import fastsde
from tests.own_times.rows import by_shared_grids, ragged_times
from tests.support import assert_matches, assert_same_solve

BUILDERS = [
    fastsde.hermite_cubic_coefficients_with_backward_differences,
    fastsde.natural_cubic_coeffs,
    fastsde.linear_interpolation_coeffs,
]


def series(device="cpu"):
    times = ragged_times(4, 6).T.contiguous()
    times[2, 1:] += 0.2
    x = torch.randn(4, 6, 2, dtype=torch.float64)
    x[0, 2, 0] = x[1, 2, 1] = x[3, 0, 0] = math.nan
    return x.to(device), times.to(device)


def alone(build, x, times, row):
    length = len(times[row].unique())
    return build(x[row, :length], times[row, :length])


@pytest.mark.parametrize("has_gaps", [False, True])
@pytest.mark.parametrize("build", BUILDERS)
def test_a_path_is_that_of_the_series_alone(build, has_gaps):
    x, times = series()
    x = (x if has_gaps else x.nan_to_num()).requires_grad_()
    rows = [alone(build, x, times, row) for row in range(4)]
    found = build(x, times)
    assert found.isfinite().all()
    assert_same_solve(
        lambda: [a[: len(b)] for a, b in zip(found, rows, strict=True)], lambda: rows, [x]
    )


@pytest.mark.parametrize("value", [0.0, math.nan, None], ids=["falls", "nan", "repeats"])
def test_bad_times_name_their_row(value):
    x, times = series()
    coeffs = BUILDERS[0](x, times)
    times[3, 2] = times[3, 1] if value is None else value
    with pytest.raises(ValueError, match="row 3"):
        BUILDERS[0](x, times)
    if value is not None:
        with pytest.raises(ValueError, match="row 3"):
            fastsde.LSDE(2, 3).double()(coeffs, times)


def each_alone(model, coeffs, times, **options):
    """In a batch of copies, so that each row meets its own noise."""
    rows = []
    for row, own in enumerate(times):
        distinct, positions = own.unique(return_inverse=True)
        copies = coeffs[row, : len(distinct) - 1].expand(len(times), -1, -1)
        rows.append(model(copies, distinct, backend="torch", **options)[row, positions])
    return torch.stack(rows)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (fastsde.LSDE, {"method": "srk"}),
        (fastsde.LNSDE, {"dt": 0.15}),
        (fastsde.GSDE, {}),
        (fastsde.NeuralSDE, {"method": "milstein"}),
    ],
)
def test_models_on_every_backend(target, kind, options):
    x, times = series(target.device)
    model = kind(2, 3, frequencies=2).to(target.device, torch.float64)
    coeffs = BUILDERS[0](x, times).requires_grad_()
    assert_same_solve(
        lambda: model(coeffs, times, backend=target.backend, seed=1, **options),
        lambda: each_alone(model, coeffs, times, seed=1, **options),
        [coeffs, *model.parameters()],
    )


@pytest.mark.parametrize("is_hooked", [False, True])
@pytest.mark.parametrize("own", ["knots", "ts", "both"])
def test_set_x_and_sdeint(own, is_hooked):
    x, times = series()
    knots = times[0] if own == "ts" else times
    model, y0 = fastsde.LNSDE(2, 3).double(), torch.randn(4, 3, dtype=torch.float64)
    coeffs = BUILDERS[1](x, knots).requires_grad_()
    ts = times[0][:, None].expand(-1, 4) if own == "knots" else ragged_times(4)
    options = {"method": "euler", "dt": 0.125, "seed": 1}

    def expected():
        rows = []
        for row in range(4):
            distinct = knots.expand(4, -1)[row].unique()
            model.set_X(coeffs[row, : len(distinct) - 1].expand(4, -1, -1), distinct)
            rows.append(by_shared_grids(model, y0, ts[:, [row] * 4], **options)[:, row])
        return torch.stack(rows, 1)

    def found():
        if is_hooked:
            model.drift_layers[0].register_forward_hook(lambda *_: None)
        model.set_X(coeffs, knots)
        return fastsde.sdeint(
            model, y0, times[0] if own == "knots" else ts, backend="cpu", **options
        )

    assert_same_solve(found, expected, [coeffs, *model.drift_layers.parameters()])


def test_under_torch_compile():
    x, times = series()
    model, coeffs = fastsde.LNSDE(2, 3).double(), BUILDERS[0](x, times)
    compiled = torch.compile(model, backend="eager")
    assert_matches(compiled(coeffs, times, seed=1), model(coeffs, times, seed=1))
