from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sktime.utils.estimator_checks import check_estimator

from fastsde.estimators import NeuralSDEForecaster, load, save
from fastsde.estimators.common.calibration import Calibration, earned_share
from fastsde.estimators.common.readings import Readings
from fastsde.estimators.forecasting import paths, structural
from fastsde.estimators.forecasting.seasons import _repeats, likely_seasons
from fastsde.estimators.forecasting.structural import Structural

TINY = {"random_state": 0, "hidden_channels": 4, "window_length": 4, "max_epochs": 1, "n_paths": 2}
SAVED = Path(__file__).parents[1] / "saved" / "forecaster-1.npz"


def tiny(**options):
    return NeuralSDEForecaster(**TINY | options)


def ramp(index, name="load"):
    return pd.Series(np.arange(len(index), dtype=float), index, name=name)


def stores():
    days = pd.date_range("2024-03-10", periods=20, tz="Europe/Paris")
    frame = pd.DataFrame({"sold": np.arange(20.0) % 3, "left": 90 - np.arange(20.0)}, days)
    frame.iloc[[2, -1], 0] = np.nan
    return pd.concat({"north": frame, "east": 2 * frame[:15]}, names=["store", "day"])


def logistic(count, seed, length=16):
    """Series whose next value is a parabola of the last, which no linear model can follow."""
    rng = np.random.default_rng(seed)
    x = [rng.uniform(0.1, 0.9, count)]
    for _ in range(length - 1):
        x.append((3.9 * x[-1] * (1 - x[-1]) + rng.normal(0, 0.02, count)).clip(0.02, 0.98))
    return pd.DataFrame(x).unstack().to_frame("x")


@pytest.fixture(scope="module")
def fitted():
    return tiny().fit(stores(), fh=[1, 3])


def test_sktimes_checks(monkeypatch):
    # They fit hundreds of times, so with fewer models and cuts.
    monkeypatch.setattr(structural, "_DRAWS", structural._DRAWS[:2])
    monkeypatch.setattr(paths, "_BACKTEST_CUTS", np.array([0.8, 1]))
    check_estimator(
        NeuralSDEForecaster.create_test_instance(), raise_exceptions=True, verbose=False
    )


def error_and_coverages(seed, count=2000):
    """On new series: the error over a linear model's, and what 50% and 90% intervals cover."""
    rng = np.random.default_rng(seed)
    options = {"hidden_channels": 16, "learning_rate": 0.02, "batch_size": 64, "dropout": 0}
    forecaster = tiny(**options, max_epochs=12, n_paths=16, random_state=seed)
    forecaster.fit(logistic(130, rng), fh=1, validation=logistic(300, rng))
    new = logistic(count, rng).x.unstack()
    forecaster = forecaster.with_history(new.iloc[:, :-1].stack().to_frame("x"))
    truth, inputs = new[15].to_numpy(), np.c_[new.iloc[:, -5:-1], np.ones(count)]
    error = np.sum((forecaster.predict().x.to_numpy() - truth) ** 2)
    lower, upper = forecaster.predict_interval(coverage=[0.5, 0.9]).to_numpy().reshape(-1, 2, 2).T
    covered = np.mean((lower < truth) & (truth < upper), 1)
    return error / np.linalg.lstsq(inputs, truth)[1][0], *covered


def test_it_forecasts_new_series_and_its_intervals_cover_them():
    # One fit calibrates on 512 windows, which leaves its coverage a standard deviation of 0.03.
    errors, *coverages = np.transpose([error_and_coverages(seed) for seed in range(4)])
    assert np.median(errors) < 1 / 4
    np.testing.assert_allclose(np.mean(coverages, 1), [0.5, 0.9], atol=0.07)


def test_calibration_finds_each_steps_and_channels_errors():
    step, scales = np.arange(20_000) % 2, np.array([[1, 2], [3, 6]])
    errors = np.random.default_rng(0).normal(size=(20_000, 2)) * scales[step]
    errors[::7, 0] = np.nan
    alpha = np.array([0.05, 0.5, 0.75])
    known, cells = [(step[:, None], 2), (np.arange(2), 2)], [(np.c_[:2], 2), (np.arange(2), 2)]
    quantiles = Calibration.fit(errors, known, 20_000, 20_000).quantiles(alpha, cells)
    np.testing.assert_allclose(quantiles, scales[..., None] * stats.norm.ppf(alpha), rtol=0.05)
    few = Calibration.fit(errors[:5], [], 9, 9)
    assert few.quantiles(np.array([0.999]), []) > np.nanmax(np.abs(errors[:5]))


def test_intervals_cover_small_and_large_series_alike():
    sizes = 100.0 ** (np.arange(300) % 3)
    x = (5 + np.random.default_rng(0).normal(size=(300, 1, 21))) * sizes[:, None, None]
    forecaster = tiny(window_length=12, n_paths=16, batch_size=256).fit(x[..., :-1], fh=1)
    lower, upper = forecaster.predict_interval(coverage=0.8).to_numpy().T
    inside = (lower < x[:, 0, -1]) & (x[:, 0, -1] < upper)
    np.testing.assert_allclose(inside.reshape(-1, 3).mean(0), 0.8, atol=0.12)


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(5, 45),
        pd.Index(np.arange(40) / 4),
        pd.period_range("2020-01", periods=40, freq="2M"),
        pd.timedelta_range(0, periods=40, freq="250ms"),
        pd.date_range("2020-01-31", periods=40, freq="ME"),
        pd.date_range("2020-01-15", periods=40, freq=pd.DateOffset(months=1)),
        pd.date_range("2024-01-03", periods=40, freq="B"),
        pd.date_range("2024-01-03", periods=40, freq="W-WED"),
        pd.date_range("2024-02-23", periods=40, tz="Europe/Paris"),
        pd.date_range("2024-10-26", periods=40, freq="h", tz="Europe/Paris"),
    ],
    ids=lambda index: str(getattr(index, "freqstr", index.dtype)),
)
def test_steps_follow_the_calendar_despite_absent_and_unsorted_rows(index, tmp_path):
    y = ramp(index)
    given = y.iloc[:-2].drop(index[[3, 10, 11]]).sample(frac=1, random_state=0)
    forecaster = tiny().fit(given, fh=[1, 2])
    forecast = forecaster.predict()
    assert forecast.index.tolist() == index[-2:].tolist()
    np.testing.assert_allclose(forecast, y.iloc[-2:], atol=0.5)
    save(forecaster, tmp_path / "model")
    pd.testing.assert_series_equal(load(tmp_path / "model").predict(), forecast)


def test_uneven_stamps_are_read_at_their_real_times():
    seconds = np.random.default_rng(0).uniform(1, 100, 60).cumsum().round()
    y = pd.Series(seconds, pd.Timestamp("2024-01-01") + pd.to_timedelta(seconds, "s"))
    later = pd.to_timedelta([20, 130], "s")
    forecaster = tiny().fit(y, fh=later)
    np.testing.assert_allclose(forecaster.predict(), seconds[-1] + np.array([20, 130]), atol=15)
    pd.testing.assert_series_equal(forecaster.predict(y.index[-1] + later), forecaster.predict())


def test_each_series_goes_on_from_its_own_end(fitted):
    forecast = fitted.predict()
    assert forecast.index.names == ["store", "day"]
    days = [(store, day.strftime("%m-%d %H")) for store, day in forecast.index]
    assert days == [
        ("north", "03-30 00"),
        ("north", "04-01 00"),
        ("east", "03-25 00"),
        ("east", "03-27 00"),
    ]
    np.testing.assert_allclose(forecast.left, [70, 68, 150, 146], atol=2)


def test_other_series_leave_the_forecaster_as_it_was(fitted):
    before = fitted.predict_quantiles()
    swapped = fitted.with_history(stores()[["left", "sold"]]).predict_quantiles()
    pd.testing.assert_frame_equal(swapped[before.columns], before)
    assert fitted.with_history(stores().loc["east"][:1]).predict().notna().all(axis=None)
    pd.testing.assert_frame_equal(fitted.predict_quantiles(), before)


def test_an_update_is_the_same_as_the_whole_history(fitted):
    y = stores()
    forecaster = fitted.with_history(y.iloc[:-3])
    with pytest.warns(UserWarning, match="keeps the weights"):
        forecaster.update(y.iloc[-4:])
    pd.testing.assert_frame_equal(forecaster.predict(), fitted.predict())


def test_a_value_from_long_ago_is_remembered():
    y = ramp(pd.RangeIndex(40)).to_frame().assign(rare=[5, 1000] + [np.nan] * 38)
    np.testing.assert_allclose(tiny().fit(y, fh=1).predict().rare, 1000, rtol=0.05)


def test_units_do_not_matter_and_the_seed_does(fitted):
    state = torch.get_rng_state()
    rescaled = tiny().fit(1000 * stores(), fh=[1, 3]).predict()
    pd.testing.assert_frame_equal(rescaled / 1000, fitted.predict(), atol=1e-3)
    assert tiny(random_state=1).fit(stores(), fh=[1, 3]).history_ != fitted.history_
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("is_driven", [False, True])
def test_held_out_rows_reach_neither_the_scales_nor_the_training(is_driven, capsys, monkeypatch):
    # An old tqdm cuts its line to this size.
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setenv("LINES", "50")
    y, X = ramp(pd.RangeIndex(40)) % 7, ramp(pd.RangeIndex(40)) ** 2 % 11
    first, second = (
        tiny(verbose=True).fit(y + shift, X + shift if is_driven else None, fh=[1, 2]).history_
        for shift in (0, 20 * (y.index >= 34))
    )
    assert first["train_loss"] == second["train_loss"]
    assert first["validation_loss"] != pytest.approx(second["validation_loss"])
    assert "validation_loss" in capsys.readouterr().err


def test_a_constant_series_has_no_doubt():
    forecaster = tiny(validation_fraction=0).fit(pd.Series([3.0] * 9), fh=1)
    np.testing.assert_allclose(forecaster.predict_interval(), 3)
    assert list(forecaster.history_) == ["train_loss"]


@pytest.mark.parametrize("held_out", [0.15, 0])
def test_intervals_cover_walks_of_every_size_and_length(held_out):
    rng = np.random.default_rng(0)
    sizes, lengths = 100.0 ** (np.arange(900) % 3), np.repeat([10, 30, 70], 300)
    walks = [size * rng.normal(size=n + 2).cumsum() for size, n in zip(sizes, lengths, strict=True)]
    y = pd.concat([pd.DataFrame(walk[:-2]) for walk in walks], keys=range(900))
    forecaster = tiny(batch_size=1024, validation_fraction=held_out).fit(y, fh=[1, 2])
    lower, upper = forecaster.predict_interval().to_numpy().T
    truth = np.concatenate([walk[-2:] for walk in walks])
    inside = pd.Series((lower < truth) & (truth < upper))
    for trait in (sizes, lengths):
        assert inside.groupby(trait.repeat(2)).mean().between(0.85, 0.95).all()


@pytest.mark.parametrize(("season", "missing"), [(52, 0), (45, 0.2)])
def test_a_season_longer_than_the_window_is_found(season, missing, tmp_path):
    rng = np.random.default_rng(0)
    clean = np.resize(rng.normal(size=season), 4 * season)
    y = pd.Series(clean + rng.normal(0, 0.1, len(clean))).mask(rng.random(len(clean)) < missing)
    tiny(batch_size=256).fit(y[:-20], fh=range(1, 11)).save(tmp_path / "model.npz")
    forecaster = load(tmp_path / "model.npz").update(y[-20:-10], update_params=False)
    assert forecaster.seasons_ == [season]
    assert np.abs(forecaster.predict() - clean[-10:]).median() < 0.12


def test_a_long_smooth_season_is_plain_but_no_walk_or_multiple_is():
    rng, days = np.random.default_rng(0), np.arange(1200)
    peak = 80 * np.exp(-0.5 * ((days % 365 - 330) / 14) ** 2)
    assert dict(likely_seasons([100 + peak + rng.normal(0, 2, 1200)], []))[365.25] > 20
    for y in (*rng.normal(size=(5, 1200)).cumsum(1), days % 12 + rng.normal(0, 0.1, 1200)):
        assert not any(_repeats(y, season) for season in (72, 84, 168, 365))


def test_a_season_that_grows_with_the_level_goes_on_growing():
    t = np.arange(72)
    clean = np.exp(0.03 * t + 0.4 * (t % 12 == 11))
    y = pd.Series(clean * np.random.default_rng(0).normal(1, 0.01, 72))
    np.testing.assert_allclose(tiny().fit(y[:60], fh=range(1, 13)).predict(), clean[60:], rtol=0.06)


def test_the_structural_forecast_is_the_gaussian_processes_and_sees_no_later_row():
    time, y = np.array([0, 1, 2.5, 3, 5, 6, 8]), np.array([-1, 2, 0, 3, 1, 4, 90.0])
    # A random walk of variance 1 under noise of variance 1, whose first level is unknown.
    variances = torch.tensor([[0.0, 0, -30, -30, -30, -30]], dtype=torch.float64)
    model = Structural([], variances, np.zeros(1), np.ones(1))
    readings = Readings(np.zeros(7, int), time, y[:, None])
    found = model.forecast(readings, np.array([4, 6]), np.array([1.5, 1]))[0, 0, 0]
    known = 1e7 + np.minimum.outer(time[:5], time[:5]) + np.eye(5)
    assert found == pytest.approx((1e7 + time[:5]) @ np.linalg.solve(known, y[:5]), abs=1e-5)


def test_a_file_of_the_first_version_still_predicts():
    forecaster = load(SAVED)
    np.testing.assert_allclose(forecaster.predict(), forecaster.metadata_["mean"], atol=1e-3)
    quantiles = forecaster.with_history(stores()).predict_quantiles()
    np.testing.assert_allclose(quantiles, forecaster.metadata_["quantiles"], atol=1e-2)


@pytest.mark.parametrize(
    ("y", "options", "error", "message"),
    [
        (pd.Series([], dtype=float), {}, ValueError, "empty"),
        (pd.Series([1.0, 2.0]), {}, ValueError, "at most 1 can be learned"),
        (pd.Series([np.nan] * 5), {}, ValueError, "nothing but NaN"),
        (pd.Series([1, np.nan, np.nan]), {}, ValueError, "nothing to learn"),
        (pd.Series([1, np.inf, 2]), {}, ValueError, "infinity"),
        (ramp(list("abc")), {}, TypeError, "pd.to_datetime"),
        (ramp([0, np.nan, 2]), {}, ValueError, "time is missing"),
        (ramp(range(9)), {"window_length": 1}, ValueError, "window_length must be"),
        (ramp(range(9)), {"n_paths": 1}, ValueError, "n_paths must be"),
        (ramp(range(9)), {"device": "abacus"}, ValueError, "not available"),
    ],
)
def test_bad_training_data(y, options, error, message):
    with pytest.raises(error, match=message):
        tiny(**options).fit(y, fh=2)


def test_bad_requests_lose_nothing(fitted):
    before, y = fitted.predict(), stores()
    for request, message in [
        (lambda: fitted.predict(4), "trained for 3"),
        (lambda: fitted.with_history(y[["sold"]]), "channels"),
        (lambda: fitted.with_history(y.reset_index(drop=True)), "times are integers"),
        (lambda: fitted.update(y[["sold"]], update_params=False), "channels"),
        (lambda: fitted.update(y.loc["east"], update_params=False), "with_history"),
    ]:
        with pytest.raises(ValueError, match=message):
            request()
        pd.testing.assert_frame_equal(fitted.predict(), before)
        assert fitted.predict_interval().shape == (4, 4)


def test_steps_far_shorter_than_the_rows_spacing_give_a_warning():
    with pytest.warns(UserWarning, match=r"fh=\[3600, 7200"):
        tiny().fit(ramp(1_700_000_000 + 3600 * np.arange(20)), fh=[1, 2, 3])


def test_a_forecast_does_not_depend_on_the_other_series():
    y = logistic(6, 0)
    forecaster = tiny(validation_fraction=0, n_paths=3).fit(y, fh=[1, 2])
    alone = forecaster.with_history(y.loc[[4]])
    found, expected = alone.predict_quantiles(), forecaster.predict_quantiles().loc[[4]]
    pd.testing.assert_frame_equal(found, expected, atol=1e-5)


def test_intervals_cover_short_series_with_trend_and_season():
    covered, t = [], np.arange(84)
    for seed in range(12):
        rng = np.random.default_rng(seed)
        noise = 0.01 * rng.normal(size=84).cumsum() + 0.03 * rng.normal(size=84)
        y = pd.Series(np.exp(0.01 * t + 0.2 * np.sin(t * np.pi / 3) + noise))
        forecaster = tiny(window_length=14, batch_size=128).fit(y[:78], fh=range(1, 7))
        lower, upper = forecaster.predict_interval(coverage=0.8).to_numpy().T
        covered.append((lower < y[78:]) & (y[78:] < upper))
    assert 0.6 < np.mean(covered) < 0.97


def test_a_channel_that_leads_another_is_used():
    walk = np.random.default_rng(0).normal(size=402).cumsum()
    y = pd.DataFrame({"leads": walk[2:], "follows": walk[:-2]})
    forecast = tiny(batch_size=512).fit(y, fh=[1, 2]).predict()
    np.testing.assert_allclose(forecast.follows, walk[-2:], atol=0.1)


def sales():
    """Two shops, whose sales follow the price. The second closes its books earlier."""
    rng = np.random.default_rng(0)
    index = pd.MultiIndex.from_product([["b", "a"], pd.date_range("2024-01-01", periods=43)])
    X = pd.DataFrame({"price": rng.uniform(1, 3, 86), "rain": rng.random(86)}, index)
    y = (100 - 20 * X.price + rng.normal(0, 0.1, 86)).to_frame("sold")
    X.iloc[5, 1] = np.nan
    return y.iloc[np.r_[:40, 43:81]], X, y.iloc[[40, 41, 81, 82]]


def test_exogenous_channels_are_used_at_their_times(tmp_path):
    y, X, truth = sales()
    forecaster = tiny().fit(y, X, fh=[1, 2])
    shuffled = X.sample(frac=1, random_state=0).iloc[:, ::-1]
    forecast = forecaster.predict(X=shuffled)
    pd.testing.assert_frame_equal(forecast, truth, atol=1)
    assert np.ptp(forecaster.predict_interval(X=X).to_numpy(), axis=1).max() < 3

    save(forecaster, tmp_path / "model")
    updated = load(tmp_path / "model").with_history(y[:-3], X).update(y[-3:], shuffled, False)
    pd.testing.assert_frame_equal(updated.predict(X=X.loc[truth.index]), forecast)


def test_exogenous_channels_are_never_dropped_without_a_word(fitted):
    y, X, _ = sales()
    forecaster = tiny().fit(y, X, fh=[1, 2], validation=(y, X))
    with pytest.warns(UserWarning, match="last values are held"):
        np.testing.assert_allclose(forecaster.predict(1), y.iloc[[39, -1]], atol=1)
    with pytest.warns(UserWarning, match="came without"):
        forecaster.with_history(y)
    with pytest.warns(UserWarning, match="X is not used"):
        fitted.predict(X=stores())
    with pytest.raises(ValueError, match=r"X has no row for \('b', Timestamp\('2024-02-10"):
        forecaster.predict(X=X.loc[y.index])
    with pytest.raises(ValueError, match="channels"):
        forecaster.predict(X=X[["price"]])


def test_a_correction_counts_as_far_as_held_out_errors_bear_it_out():
    corrections, noise = np.random.default_rng(0).normal(size=(2, 3000))
    apart = np.arange(3000)
    assert earned_share(0.5 * corrections + noise, corrections, apart) == pytest.approx(
        0.5, abs=0.07
    )
    assert earned_share(noise, corrections, apart) < 0.07
    assert earned_share(-corrections, corrections, apart) == 0
    assert earned_share(corrections, corrections, apart % 6) < 0.05
