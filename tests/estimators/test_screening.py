"""Codes, wild cells, other units and empty series."""

import numpy as np
import pandas as pd
import pytest

from fastsde.estimators import NeuralSDEForecaster, NeuralSDEImputer, NeuralSDERegressor, load
from fastsde.estimators.common.encoding import Encoder
from fastsde.estimators.common.panel import Panel
from fastsde.estimators.common.screening import Bounds, fences, is_outside, tamed

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TINY = {"hidden_channels": 4, "max_epochs": 1, "n_paths": 2, "random_state": 0, "batch_size": 256}
INDEX = pd.MultiIndex.from_product([["ann", "bob", "cy", "di"], range(10, 30)])
X = pd.DataFrame(np.random.default_rng(0).normal([37, 0], 1, (80, 2)), INDEX, ["heat", "sway"])
CELL = "-999999 in channel 'heat' of series 'bob' at time 27"


def with_cell(value):
    changed = X.copy()
    changed.loc[("bob", 27), "heat"] = value
    return changed


@pytest.fixture(scope="module")
def regressor(tmp_path_factory):
    path = tmp_path_factory.mktemp("screening") / "model.npz"
    NeuralSDERegressor("lnsde", **TINY, patience=None).fit(X, [0, 1, 2, 3]).save(path)
    return load(path)


@pytest.mark.parametrize(("codes", "count"), [([-999], 1), ([-999999, 1e30], 4), ([-999999], 100)])
def test_wild_cells_move_no_scale(codes, count):
    clean = np.random.default_rng(0).normal(size=(1, 1000))
    wild = np.c_[clean, np.resize(codes, (1, count))]
    encoder = Encoder.fit(Panel.read(wild), max_steps=9)
    np.testing.assert_allclose([*encoder.mean, *encoder.scale], [clean.mean(), clean.std()])


def test_events_and_switches_are_not_wild():
    rng = np.random.default_rng(0)
    event, volts = np.arange(500) == 7, rng.normal(230, 0.5, 500) * (np.arange(500) % 20 > 0)
    values = np.c_[event, volts, rng.exponential(size=500)]
    assert not is_outside(values, fences(values)).any()


def test_a_wild_cell_is_named_in_training_and_in_prediction(regressor):
    with pytest.warns(UserWarning, match=CELL):
        regressor.clone().fit(with_cell(-999999), [0, 1, 2, 3])
    with pytest.warns(UserWarning, match=CELL):
        regressor.predict(with_cell(-999999)[["sway", "heat"]])


def test_a_forecaster_reads_a_wild_cell_as_a_gap():
    with pytest.warns(UserWarning, match=CELL):
        wild = NeuralSDEForecaster(**TINY, window_length=4).fit(with_cell(-999999), fh=1)
    gappy = wild.clone().fit(with_cell(np.nan), fh=1)
    pd.testing.assert_frame_equal(wild.predict(), gappy.predict())
    with pytest.warns(UserWarning, match="Channel 'heat' runs from"):
        gappy.with_history(X.assign(heat=X.heat + 273))


def test_an_imputer_keeps_a_wild_cell_but_does_not_spread_it():
    wild = with_cell(-999999)
    wild.loc[("bob", 28), "heat"] = np.nan
    with pytest.warns(UserWarning, match=CELL):
        filled = NeuralSDEImputer(**TINY, window_length=4).fit_transform(wild).heat["bob"]
    assert filled[27] == -999999
    assert 32 < filled[28] < 42


@pytest.mark.parametrize(
    ("channel", "convert"), [("heat", lambda x: 1.8 * x + 32), ("sway", lambda x: x / 1000)]
)
def test_other_units_are_named(regressor, channel, convert):
    regressor.predict(X.loc[["cy"]])
    with pytest.warns(UserWarning, match=f"Channel '{channel}' runs from .* other units"):
        regressor.predict(X.assign(**{channel: convert(X[channel])}))


def test_a_series_with_no_reading_is_named(regressor):
    empty = X.copy()
    empty.loc["cy"] = np.nan
    with pytest.warns(UserWarning, match="Series 'cy' has no reading"):
        regressor.predict(empty)


def test_a_code_is_a_gap_even_among_large_readings():
    large = X.assign(heat=300 + 100 * X.sway)
    coded, gappy = large.copy(), large.copy()
    coded.iloc[::9, 0], gappy.iloc[::9, 0] = -999, np.nan
    regressor = NeuralSDERegressor("lnsde", **TINY)
    with pytest.warns(UserWarning, match="-999 in channel 'heat'.* read as missing"):
        found = regressor.fit(coded, [0, 1, 2, 3]).predict(coded)
    np.testing.assert_array_equal(found, regressor.fit(gappy, [0, 1, 2, 3]).predict(gappy))
    depths = np.arange(-1200.0, 0)[:, None]
    np.testing.assert_array_equal(tamed(depths), depths)


def test_a_large_series_that_crosses_the_fence_keeps_its_readings():
    rng = np.random.default_rng(0)
    bounds = Bounds.fit(Panel.read(rng.normal(size=(5, 100))))
    large = Panel.read(bounds.fences[1] + rng.normal(-1, 5, (1, 100)))
    np.testing.assert_array_equal(bounds.blanked(large, None).values, large.values)


def timed(convert):
    return X.set_axis(INDEX.set_levels(convert(INDEX.levels[1]), level=1))


@pytest.fixture(params=["regressor", "forecaster", "imputer"])
def answers(request):
    """Fits to one panel, and gives a function that answers for another."""
    windowed = TINY | {"window_length": 4}

    def fit(panel):
        if request.param == "regressor":
            return NeuralSDERegressor("lnsde", **TINY).fit(panel, [0, 1, 2, 3]).predict
        if request.param == "imputer":
            return NeuralSDEImputer(**windowed).fit(panel).transform
        forecaster = NeuralSDEForecaster(**windowed).fit(panel, fh=1)
        return lambda new: forecaster.with_history(new).predict()

    return fit


def test_bare_times_in_another_unit_are_refused(answers):
    answer = answers(timed(lambda t: 60.0 * t))
    for gap, cause in ((1.0, "60 times closer"), (60 / 7, "7 times"), (720.0, "12 times further")):
        with pytest.raises(ValueError, match=f"{cause} .* another unit"):
            answer(timed(lambda t, gap=gap: gap * t))
    for sampled in (slice(None, None, 3), slice(5)):
        assert np.isfinite(np.asarray(answer(timed(lambda t: 60.0 * t)[sampled]))).all()


def test_a_regressor_tells_quarters_from_months():
    def panel(gap):
        return [pd.DataFrame(np.sin(n * np.arange(8)), gap * np.arange(8)) for n in (1, 2, 3)]

    regressor = NeuralSDERegressor("lsde", 0, max_epochs=1).fit(panel(3), [1, 2, 3])
    for gap in (1, 9):
        with pytest.raises(ValueError, match=r"3 times .* another unit"):
            regressor.predict(panel(gap))


def test_times_with_a_unit_are_converted(answers):
    minutes = timed(lambda t: pd.to_timedelta(60 * t, "min").as_unit("ns"))
    hours = timed(lambda t: pd.to_timedelta(t, "h").as_unit("s"))
    answer = answers(minutes)
    np.testing.assert_array_equal(answer(hours), answer(minutes))
