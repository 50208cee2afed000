import numpy as np
import pandas as pd
import pytest
import torch
import torchcde

from fastsde.estimators import drop
from fastsde.estimators.common.encoding import INTERPOLATIONS, Encoder
from fastsde.estimators.common.panel import Panel

nan = np.nan


def frame(*times, values=None):
    index = pd.MultiIndex.from_tuples([(i, t) for i, one in enumerate(times) for t in one])
    return pd.DataFrame({"a": np.arange(len(index)) if values is None else values}, index)


def on_grid(X, training=None, max_steps=100):
    """In the data's units."""
    encoder = Encoder.fit(Panel.read(X if training is None else training), max_steps=max_steps)
    x, ends = encoder.on_grid(Panel.read(X))
    return (x.numpy() * encoder.scale + encoder.mean).squeeze(-1), ends.tolist()


CLOCKS = {
    "integers": lambda t: 7 + 10 * t,
    "floats": lambda t: 0.1 * t,
    "unix seconds": lambda t: 1.7e9 + t / 4,
    "unix nanoseconds": lambda t: 1_700_000_000_000_000_000 + t,
    "dates": lambda t: pd.Timestamp("2020-02-27") + pd.Timedelta(days=t),
    "plain dates": lambda t: (pd.Timestamp("2020-02-27") + pd.Timedelta(days=t)).date(),
    "over a clock change": lambda t: (
        pd.Timestamp("2021-03-28", tz="Europe/Berlin") + pd.Timedelta(hours=t)
    ),
    "durations": lambda t: pd.Timedelta(milliseconds=t),
    "periods": lambda t: pd.Period("2020-01-01", "D") + t,
}


@pytest.mark.parametrize("clock", CLOCKS.values(), ids=CLOCKS)
def test_every_kind_of_time_gives_the_same_grid(clock):
    x, ends = on_grid(frame(map(clock, [0, 2, 5]), map(clock, [43, 40])))
    expected = [[0, nan, 1, nan, nan, 2], [4, nan, nan, 3, nan, nan]]
    np.testing.assert_allclose(x, expected, atol=1e-6)
    assert ends == [6, 4]


def test_every_container_gives_the_same_panel():
    cube = np.random.default_rng(0).normal(size=(3, 2, 4))
    frames = [pd.DataFrame(one.T) for one in cube]
    nested = pd.DataFrame([[pd.Series(channel) for channel in one] for one in cube])
    for X in (cube, frames, nested, pd.concat(frames, keys=["z", "b", "k"]).astype("Float64")):
        panel = Panel.read(X)
        np.testing.assert_array_equal(panel.values, np.concatenate(cube.transpose(0, 2, 1)))
        assert panel.series.tolist() == [0] * 4 + [1] * 4 + [2] * 4
        assert panel.elapsed.tolist() == [0, 1, 2, 3] * 3


def test_the_grid_is_bounded_and_averages_what_shares_a_point():
    X = frame([0, 0.01, 0.3, 0.49, 0.5, 1], values=[1, 3, 7, nan, 5, 9])
    np.testing.assert_allclose(on_grid(X, max_steps=3)[0], [[2, 6, 9]], rtol=1e-6)
    stamps = np.random.default_rng(0).random((20, 50))
    assert on_grid(frame(*stamps), max_steps=30)[0].shape == (20, 30)


def test_scales_come_from_the_training_data_alone():
    encoder = Encoder.fit(Panel.read(np.array([[1.0, nan, 3]])), max_steps=9, horizon=3)
    x, _ = encoder.on_grid(Panel.read(np.array([[10.0, 20, 30, 40]])))
    assert x.flatten().tolist() == [8, 18, 28, 38]
    assert encoder.path(x)[1].tolist() == [0, 1, 2, 3, 4]


def test_constant_and_empty_channels_give_zeros():
    panel = Panel.read(np.array([[[0.1] * 7, [nan] * 7]]))
    coeffs = Encoder.fit(panel, max_steps=9).encode(panel).coeffs
    assert coeffs[..., 1:3].abs().max() < 1e-9


@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
def test_the_path_passes_through_the_observations(interpolation):
    panel = Panel.read(np.array([[-1, nan, 1, -1, nan, 1]]))
    encoder = Encoder.fit(panel, max_steps=9, interpolation=interpolation, intensity=True)
    coeffs, times, _ = encoder.encode(panel)
    spline = torchcde.CubicSpline(coeffs, times)
    # Just before each point, so that whole intervals are tested.
    _, values, intensity = spline.evaluate(times[:-1] - 1e-6)[0].T
    assert values[[0, 2, 3, 5]].tolist() == pytest.approx([-1, 1, -1, 1], abs=1e-3)
    assert (intensity * 6).tolist() == pytest.approx([1, 1, 2, 3, 3, 4], abs=1e-3)
    assert torch.isclose(values[1], values[0], atol=1e-3) == (interpolation == "causal")


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (np.zeros((0, 1, 3)), "X is empty"),
        (np.zeros(3), "is no panel"),
        ("file.csv", "is no panel"),
        (np.array([[1, np.inf]]), "Channel 0 of X holds infinity"),
        (np.array([[1j, 2]]), "must hold real numbers"),
        (frame([0, 1], values=["low", "high"]), "Channel 'a' of X must hold real numbers"),
        (frame(["noon", "night"]), "times such as 'noon'"),
        (frame([0, nan]), "time is missing"),
        ([pd.DataFrame({"a": [1]}), pd.DataFrame({"a": []})], "Series 1 of X has no rows"),
        (frame([0, 1e300]), "Give times in the same unit"),
        (frame(pd.date_range("2020", periods=2)), "has dates for times"),
        (frame([0, 1]).rename(columns={"a": "b"}), r"channels \['b'\].* had \['a'\]"),
        (np.zeros((1, 2, 2)), "has 2 channels"),
    ],
)
def test_bad_panels_are_refused(X, message):
    with pytest.raises((TypeError, ValueError), match=message):
        on_grid(X, training=frame([0, 1]))


def test_drop_hides_an_exact_share_of_each_channel():
    X = np.random.default_rng(0).normal(size=(4, 3, 90))
    some, more = drop(X, 0.3, 0), drop(X, 0.7, 0)
    assert not np.isnan(X).any()
    assert (np.isnan(some).sum(-1) == 27).all()
    assert (np.isnan(more).sum(-1) == 63).all()
    assert np.isnan(more[np.isnan(some)]).all()
    np.testing.assert_array_equal(some[~np.isnan(some)], X[~np.isnan(some)])
    assert (np.isnan(some[0, 0]) != np.isnan(some[0, 1])).any()
    assert (np.isnan(some) != np.isnan(drop(X, 0.3, 1))).any()


def test_drop_counts_only_what_was_observed():
    X = frame(range(6), range(2), values=[1, nan, 2, nan, 3, 4, 5, 6])
    assert drop(X, 0.5, 0).groupby(level=0).count().a.tolist() == [2, 1]
    with pytest.raises(ValueError, match="rate must be at least 0 and less than 1, not 50"):
        drop(X, 50)
