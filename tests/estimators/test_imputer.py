from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sktime.forecasting.naive import NaiveForecaster
from sktime.utils.estimator_checks import check_estimator

from fastsde.estimators import NeuralSDEImputer, load, save
from fastsde.estimators.common.readings import Readings

TINY = {"random_state": 0, "hidden_channels": 4, "window_length": 6, "max_epochs": 1, "n_paths": 2}
SAVED = Path(__file__).parents[1] / "saved" / "imputer-1.npz"


def tiny(**options):
    return NeuralSDEImputer(**TINY | {"batch_size": 128} | options)


def wards():
    hours = np.array([0, 0.5, 2, 2.25, 4, 7, 7.5, 9, 12, 12.5])
    frame = pd.DataFrame({"pulse": 60 + hours, "heat": 37 + hours % 2}, hours)
    frame.iloc[[2, 5], 0] = frame.iloc[[0, 5, 9], 1] = np.nan
    return pd.concat({("b", 1): frame, ("a", 2): frame.iloc[:4].assign(heat=np.nan)})


@pytest.fixture(scope="module")
def fitted():
    return tiny().fit(wards())


def test_sktimes_checks():
    check_estimator(NeuralSDEImputer.create_test_instance(), raise_exceptions=True, verbose=False)


def test_it_beats_a_line_where_another_channel_knows_more():
    rng = np.random.default_rng(0)
    walk = rng.normal(size=900).cumsum()
    whole = pd.DataFrame({"a": walk, "b": -walk})
    gappy = whole.mask(rng.random(whole.shape) < 0.2)
    imputer = tiny(hidden_channels=16, learning_rate=0.01, max_epochs=10).fit(gappy[:600])
    filled, line = imputer.transform(gappy[600:]), gappy[600:].interpolate(limit_direction="both")
    assert np.mean((filled - whole[600:]) ** 2) < 0.7 * np.mean((line - whole[600:]) ** 2)


def test_observations_stay_and_every_gap_is_filled(fitted):
    X = wards()
    filled = fitted.transform(X)
    assert filled.notna().all(axis=None)
    pd.testing.assert_frame_equal(filled.where(X.notna()), X, check_exact=True)
    # Halfway by rows would be 61.4 and 65.75.
    np.testing.assert_allclose(filled.pulse.iloc[[2, 5]], [62, 67], atol=0.3)
    assert filled.heat.between(36, 40).all()


def test_the_order_of_rows_and_columns_does_not_matter(fitted):
    X = wards()
    mixed = X.iloc[[3, 12, 0, 9, 13, 1, 2, 8, 7, 10, 6, 5, 11, 4], ::-1]
    expected = fitted.transform(X).loc[mixed.index, mixed.columns]
    pd.testing.assert_frame_equal(fitted.transform(mixed), expected)


def test_windows_in_many_pieces_fill_a_long_series(monkeypatch):
    time = np.random.default_rng(0).uniform(0, 2, 300).cumsum().round()
    line = pd.Series(time, pd.Timestamp("2024-01-01") + pd.to_timedelta(time, "min"), name="x")
    gappy = line.mask(np.arange(300) % 3 == 1)
    imputer = tiny().fit(gappy)
    monkeypatch.setattr("fastsde.estimators.common.windowed._NUMBERS_AT_ONCE", 2000)
    pd.testing.assert_series_equal(imputer.transform(gappy), line, atol=0.2)


def test_arrays_and_tiny_data():
    cube = np.array([[[0, np.nan, 2]], [[5, 5, np.nan]]])
    np.testing.assert_allclose(tiny().fit_transform(cube)[:, 0], [[0, 1, 2], [5, 5, 5]], atol=0.5)
    np.testing.assert_allclose(tiny().fit_transform(pd.Series([np.nan, 4])), 4, atol=0.1)


def test_resampling_is_numpys_and_stays_within_each_series():
    rng = np.random.default_rng(0)
    series, time = np.repeat([0, 1, 2], 8), np.tile(np.r_[0, rng.uniform(0, 2, 7).cumsum()], 3)
    values = np.where(rng.random((24, 2)) < 0.4, np.nan, rng.normal(size=(24, 2)))
    origins, offsets = np.arange(24), np.linspace(-20, 20, 81)
    resampled, _ = Readings(series, time, values).resample(origins, offsets, origins)
    for origin, channel in np.ndindex(24, 2):
        rows = (series == series[origin]) & (origins <= origin) & ~np.isnan(values[:, channel])
        known = (time[rows], values[rows, channel]) if rows.any() else ([0], [0])
        expected = np.interp(time[origin] + offsets, *known)
        np.testing.assert_allclose(resampled[origin, :, channel], expected, atol=1e-6)


def test_the_seed_and_a_saved_file_repeat_it(fitted, tmp_path):
    expected = fitted.transform(wards())
    save(fitted, tmp_path / "model")
    assert load(tmp_path / "model").transform(wards()).equals(expected)
    assert tiny().fit_transform(wards()).equals(expected)
    assert tiny(random_state=1).fit(wards()).history_ != fitted.history_


def test_a_file_of_the_first_version_still_fills():
    imputer = load(SAVED)
    np.testing.assert_allclose(imputer.transform(wards()), imputer.metadata_["filled"], atol=1e-3)


def test_bad_input(fitted):
    X = wards()
    with pytest.raises(ValueError, match="nothing but NaN"):
        tiny().fit(X * np.nan)
    with pytest.raises(ValueError, match="channels"):
        fitted.transform(X[["pulse"]])
    with pytest.raises(ValueError, match="training data had numbers"):
        fitted.transform(X.set_axis(pd.date_range("2024-01-01", periods=len(X))))
    with pytest.raises(ValueError, match="empty"):
        fitted.transform(X[:0])


def test_it_serves_in_a_forecasting_pipeline():
    y = pd.Series([1, 2, np.nan, 4, 5, 6, 7.0])
    assert (tiny() * NaiveForecaster()).fit(y, fh=[1]).predict().tolist() == [7]


def test_torch_s_default_dtype_may_be_float64():
    torch.set_default_dtype(torch.float64)
    try:
        assert tiny().fit_transform(wards()).notna().all(axis=None)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_network_that_learned_nothing_leaves_straight_lines():
    rng = np.random.default_rng(0)
    gappy = pd.Series(rng.normal(size=40).cumsum()).mask(np.arange(40) % 3 == 1)
    filled = tiny(learning_rate=1, max_epochs=3).fit_transform(gappy)
    np.testing.assert_allclose(filled, gappy.interpolate(), atol=0.1)


def test_a_fill_does_not_depend_on_the_other_series():
    X = wards()
    imputer = tiny(validation_fraction=0, learning_rate=0.1).fit(X)
    pd.testing.assert_frame_equal(imputer.transform(X[10:]), imputer.transform(X)[10:], atol=1e-5)
    assert not np.allclose(imputer.transform(X).pulse.iloc[[2, 5]], [62, 67], atol=1e-3)
