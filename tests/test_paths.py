from functools import partial

import numpy as np
import pytest
import torch
import torchcde
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.interpolate import CubicSpline
from torch.testing import assert_close

import fastsde

NAN = float("nan")
BUILDERS = [
    "hermite_cubic_coefficients_with_backward_differences",
    "natural_cubic_coeffs",
    "linear_interpolation_coeffs",
]
each_builder = pytest.mark.parametrize("build", [getattr(fastsde, name) for name in BUILDERS])
seeded = settings(max_examples=30, derandomize=True, deadline=None, database=None)
shapes = st.tuples(st.lists(st.integers(1, 2), max_size=2), st.integers(2, 19), st.integers(1, 3))
rates = st.sampled_from([0, 0.3, 0.7, 0.95])


def series(shape, missing, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(shape, generator=generator, dtype=torch.float64)
    x[torch.rand(shape, generator=generator) < missing] = NAN
    return x, (0.1 + torch.rand(shape[-2], generator=generator, dtype=torch.float64)).cumsum(0)


@each_builder
@seeded
@given(shapes, rates, st.booleans(), st.integers(0, 1000))
def test_values_are_torchcdes(build, shape, missing, has_times, seed):
    x, t = series((*shape[0], *shape[1:]), missing, seed)
    t = t if has_times else None
    original = x.clone()
    assert_close(build(x, t), getattr(torchcde, build.__name__)(x, t), rtol=1e-10, atol=1e-10)
    assert_close(x, original, equal_nan=True)


@seeded
@given(shapes, rates, st.integers(0, 1000))
@pytest.mark.filterwarnings("ignore:.*causal")
def test_rectilinear_values_are_torchcdes(shape, missing, seed):
    x, t = series((*shape[0], shape[1], shape[2] + 1), missing, seed)
    channel = seed % x.shape[-1]
    x[..., channel] = t
    assert_close(
        fastsde.linear_interpolation_coeffs(x, rectilinear=channel),
        torchcde.linear_interpolation_coeffs(x, rectilinear=channel),
    )


@each_builder
def test_gaps_at_the_ends_and_empty_channels(build):
    x = torch.tensor([[1, 2, NAN, NAN], [NAN] * 4, [NAN, NAN, 3, NAN], [NAN, NAN, 1, 2]]).T
    coeffs = build(x)
    assert_close(coeffs, getattr(torchcde, build.__name__)(x))
    assert not coeffs[:, 1::4].any()


def test_a_long_natural_spline_in_single_precision():
    x, t = series((2844, 1), 0.5)
    x[[0, -1]] = 1.0
    seen = ~x[:, 0].isnan()
    spline = CubicSpline(t[seen], x[seen, 0], bc_type="natural")
    expected = np.stack([spline(t[:-1], order) for order in range(4)], -1) / [1, 1, 1, 2]
    coeffs = fastsde.natural_cubic_coeffs(x.float(), t)
    assert_close(coeffs, torch.tensor(expected).float(), rtol=1e-4, atol=1e-4)


@each_builder
@pytest.mark.parametrize("missing", [0, 0.5])
def test_gradients_of_values_and_times(build, missing):
    x, t = series((7, 3), missing)
    if missing:
        x[:, 0] = x[0, 1] = x[-1, 2] = NAN
    # A missing entry stays NaN when it is nudged, so its gradient must be 0.
    assert torch.autograd.gradcheck(build, (x.requires_grad_(), t.requires_grad_()))


def test_gradients_of_the_causal_paths():
    x, t = series((6, 3), 0.5)
    x[0], x[:, 0] = 1.0, t
    rectilinear = partial(fastsde.linear_interpolation_coeffs, rectilinear=0)
    assert torch.autograd.gradcheck(rectilinear, x.requires_grad_())
    assert torch.autograd.gradcheck(fastsde.causal_fill, series((6, 3), 0.6)[0].requires_grad_())


@each_builder
def test_time_stamps_keep_their_precision(build):
    x = series((5, 2), 0.3)[0].float()
    seconds = torch.tensor([0, 1, 3, 4, 9])
    stamps = seconds + 1_700_000_000
    for t in (stamps, stamps.double(), stamps.tolist(), stamps.numpy()):
        assert_close(build(x, t), build(x, seconds.float()))


@each_builder
def test_half_precision_and_empty_batches(build):
    x = series((300, 2), 0.3)[0].bfloat16()
    assert_close(build(x), build(x.float()).bfloat16())
    assert build(torch.zeros(0, 300, 2)).shape == (0, *build(x).shape)


def test_interpolation_looks_ahead_and_the_causal_fill_does_not():
    x = torch.tensor([[0, NAN, 2], [NAN, 5, NAN]]).T
    assert fastsde.linear_interpolation_coeffs(x).T.tolist() == [[0, 1, 2], [5, 5, 5]]
    assert fastsde.causal_fill(x).T.tolist() == [[0, 0, 2], [0, 5, 5]]
    assert fastsde.observation_intensity(x).T.tolist() == [[1, 1, 2], [0, 1, 1]]
    with pytest.warns(UserWarning, match="not causal"):
        fastsde.linear_interpolation_coeffs(torch.tensor([[0, NAN], [1, 2]]), rectilinear=0)


def test_a_filled_hermite_path_does_not_change_when_data_arrives():
    x, t = series((2, 12, 3), 0.5)
    build = fastsde.hermite_cubic_coefficients_with_backward_differences
    whole = build(fastsde.causal_fill(x), t)
    for length in range(2, 12):
        assert_close(build(fastsde.causal_fill(x[:, :length]), t[:length]), whole[:, : length - 1])


@each_builder
@pytest.mark.parametrize(
    ("x", "t", "error", "message"),
    [
        (np.zeros((3, 1)), None, TypeError, "not ndarray"),
        (torch.zeros(3, 1).long(), None, TypeError, "not torch.int64"),
        (torch.zeros(3), None, ValueError, "time, channels"),
        (torch.zeros(1, 3), None, ValueError, "two times"),
        (torch.full((3, 1), torch.inf), None, ValueError, "infinite"),
        (torch.zeros(3, 1), [0, 1], ValueError, "3 knots"),
        (torch.zeros(3, 1), [0, 1, 1], ValueError, r"t\[2\] is 1.0 and t\[1\] is 1.0"),
        (torch.zeros(3, 1), [NAN, 1, 2], ValueError, r"t\[0\] is nan"),
    ],
)
def test_bad_input(build, x, t, error, message):
    with pytest.raises(error, match=message):
        build(x, t)


@pytest.mark.parametrize(
    ("channel", "error", "message"),
    [(True, TypeError, "index"), (2, ValueError, "0 to 1"), (1, ValueError, "must not hold NaN")],
)
def test_bad_time_channel(channel, error, message):
    with pytest.raises(error, match=message):
        fastsde.linear_interpolation_coeffs(torch.tensor([[0, 1], [1, NAN]]), rectilinear=channel)
