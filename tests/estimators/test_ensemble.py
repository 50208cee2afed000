"""The default architecture of the classifier and the regressor."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, cross_val_score

from fastsde.estimators import NeuralSDEClassifier, NeuralSDERegressor, drop, load
from fastsde.estimators.supervised import members, readout
from fastsde.estimators.supervised.filling import Filler


@pytest.fixture(scope="module", autouse=True)
def small_ensemble():
    """A quarter of the units, at two time scales."""
    with pytest.MonkeyPatch.context() as patch:
        for name, view in members.VIEWS.items():
            patch.setitem(members.VIEWS, name, view._replace(units=np.array(view.units) // 4))
        patch.setattr("fastsde.estimators.supervised.ensemble._SCALES", 2)
        yield


def bursts(count, seed):
    """A fast or a slow burst anywhere, in series with gaps, unequal lengths and uneven times."""
    rng = np.random.default_rng(seed)
    frames, y = [], np.array(["fast", "slow"] * (count // 2))
    for label in y:
        t = np.sort(rng.uniform(0, length := rng.integers(40, 70), 2 * length))
        wave = np.sin(t * {"fast": 1.5, "slow": 0.5}[label] + rng.uniform(0, 7))
        burst = wave * (np.abs(t - rng.uniform(12, length - 12)) < 12)
        values = np.c_[burst, 0 * t] + rng.normal(0, 0.05, (len(t), 2)) + rng.normal(size=2)
        frames.append(
            pd.DataFrame(values, t, ["signal", "noise"]).mask(rng.random(values.shape) < 0.2)
        )
    return frames, y


X, Y = bursts(40, 0)
NEW_X, NEW_Y = bursts(30, 1)


@pytest.fixture(scope="module")
def fitted(small_ensemble):
    return NeuralSDEClassifier(random_state=0, intensity=True).fit(X, Y)


def test_it_finds_a_pattern_anywhere_in_a_series(fitted):
    assert fitted.architecture_ == "ensemble"
    chances = fitted.predict_proba(NEW_X)[np.arange(30), np.arange(30) % 2]
    assert np.mean(chances > 0.5) >= 0.9
    assert 0.75 < chances.mean() < 1


def test_a_prediction_does_not_depend_on_the_batch(fitted, monkeypatch):
    together = fitted.predict_proba(NEW_X)
    long = NEW_X[0].set_axis(5 * NEW_X[0].index)
    apart = fitted.predict_proba([NEW_X[7], long, NEW_X[2], NEW_X[3][:1]])
    np.testing.assert_allclose(apart[[0, 2]], together[[7, 2]], atol=1e-3)
    monkeypatch.setattr("fastsde.estimators.supervised.ensemble._SERIES_AT_ONCE", 1)
    np.testing.assert_allclose(fitted.predict_proba(NEW_X[:2]), together[:2], atol=1e-3)


def test_the_seed_and_a_saved_file_repeat_it(fitted, tmp_path):
    expected = fitted.predict_proba(NEW_X)
    fitted.save(tmp_path / "model.npz")
    for same in (load(tmp_path / "model.npz"), fitted.clone().fit(X, Y)):
        np.testing.assert_array_equal(same.predict_proba(NEW_X), expected)
    other = fitted.clone().set_params(random_state=1).fit(X, Y)
    assert not np.allclose(other.predict_proba(NEW_X), expected)


def test_it_has_the_attributes_of_the_papers_architecture(fitted):
    times, z = fitted.sample_paths(NEW_X[:3], 2)
    assert z.shape == (2, 3, len(times), fitted.hidden_channels)
    ends = np.isfinite(z[0, :, :, 0]).sum(1) - 1
    assert np.abs(times[ends - 1] - [np.ptp(one.index) for one in NEW_X[:3]]).max() <= times[1] / 2
    assert np.nanmax(np.abs(z[0] - z[1])) > 0.01
    losses = pd.DataFrame(fitted.history_)
    assert (losses.train_loss < losses.validation_loss).all()


@pytest.mark.parametrize("kind", [NeuralSDEClassifier, NeuralSDERegressor])
def test_only_a_model_or_the_architecture_selects_the_papers(kind):
    cube = np.eye(2)
    for choice in ({"model": "lnsde"}, {"architecture": "paper"}):
        assert kind(max_epochs=1, **choice).fit(cube, [0, 1]).architecture_ == "paper"
    for name, value in {"hidden_channels": 64, "n_paths": 16, "patience": None}.items():
        with pytest.raises(ValueError, match=f'{name} is .* model= or architecture="paper"'):
            kind(**{name: value}).fit(cube, [0, 1])
    with pytest.raises(ValueError, match="model is an option of the paper's"):
        kind("lsde", architecture="ensemble").fit(cube, [0, 1])


@pytest.mark.filterwarnings("ignore:Series .* no reading")
@pytest.mark.parametrize("cube", [np.eye(2), np.eye(2)[:, :1], np.full((2, 3), np.nan)])
def test_the_smallest_data_sets_train(cube):
    chances = NeuralSDEClassifier(random_state=0).fit(cube, [0, 1]).predict_proba(cube)
    assert (np.diag(chances) > (0.49 if np.isnan(cube).all() else 0.5)).all()


def test_it_trains_whatever_torchs_default_dtype_is():
    torch.set_default_dtype(torch.float64)
    try:
        regressor = NeuralSDERegressor(random_state=0).fit(X[:4], [0, 1, 2, 3])
        assert np.isfinite(regressor.predict(X[:2])).all()
    finally:
        torch.set_default_dtype(torch.float32)


def patients(count, seed):
    """The target depends on an age, given once, and on the last pulse."""
    rng = np.random.default_rng(seed)
    cube = np.full((count, 2, 6), np.nan)
    cube[:, 0], cube[:, 1, 0] = rng.normal(size=(count, 6)), rng.uniform(20, 80, count)
    return cube, cube[:, 1, 0] / 15 + cube[:, 0, -1] + rng.normal(0, 0.2, count)


@pytest.mark.parametrize("tuning_series", [2048, 200])
def test_a_regressor_uses_static_covariates_and_knows_its_errors(tuning_series, monkeypatch):
    monkeypatch.setattr("fastsde.estimators.supervised.ensemble._TUNING_SERIES", tuning_series)
    regressor = NeuralSDERegressor(random_state=0).fit(*patients(400, 0))
    assert regressor.static_channels_ == [1]
    new, truth = patients(500, 1)
    lower, upper = regressor.predict_interval(new, 0.8).T
    assert np.mean(((lower + upper) / 2 - truth) ** 2) < 0.1 * truth.var()
    assert np.mean((lower < truth) & (truth < upper)) == pytest.approx(0.8, abs=0.12)


def test_a_validation_set_is_watched_but_not_learned_from():
    cube, y = patients(30, 0)
    right, wrong = (
        NeuralSDERegressor(random_state=0).fit(cube, y, validation=(cube, each)).history_
        for each in (y, -y)
    )
    assert right["train_loss"] == wrong["train_loss"]
    assert right["validation_loss"] == pytest.approx(right["train_loss"], rel=0.01, abs=1e-5)
    assert wrong["validation_loss"][-1] > 1


@pytest.mark.parametrize(
    "options",
    [{}, {"hidden_channels": 2, "max_epochs": 25, "learning_rate": 0.05, "patience": None}],
)
def test_class_weights_shift_the_odds(options):
    # The series say nothing, so the odds are those of the classes.
    cube, y = np.zeros((60, 2)), np.repeat(["common", "rare"], [48, 12])
    for weights, odds in ((None, 0.2), ("balanced", 0.5), ({"rare": 16}, 0.8)):
        classifier = NeuralSDEClassifier("lnsde", 0, class_weight=weights, batch_size=32, **options)
        assert classifier.fit(cube, y).predict_proba(cube)[0, 1] == pytest.approx(odds, abs=0.14)


@pytest.mark.parametrize("weights", ["equal", {"rara": 2}, {"rare": 0}, {"rare": np.nan}])
def test_bad_class_weights_are_named(weights):
    with pytest.raises(ValueError, match="class_weight"):
        NeuralSDEClassifier(class_weight=weights).fit(np.eye(2), ["common", "rare"])


def test_scikit_learns_tuners_take_it():
    cube, y = patients(60, 0)
    assert cross_val_score(NeuralSDERegressor(random_state=0), cube, y, cv=2).mean() > 0.2
    # Sorted labels, so that only stratified folds can score.
    frames, labels = [pd.DataFrame(one.T) for one in cube[y.argsort()]], np.arange(60) // 30
    grid = {"class_weight": [{0: 1e9}, None]}
    scoring = {"accuracy": "accuracy", "area": "roc_auc"}
    search = GridSearchCV(
        NeuralSDEClassifier(random_state=0), grid, scoring=scoring, refit="accuracy"
    )
    search.set_params(cv=2, error_score="raise").fit(frames, labels)
    assert search.best_params_ == {"class_weight": None}
    assert search.cv_results_["mean_test_area"].min() > 0.6


@pytest.mark.parametrize("streamed", [0, 10])
def test_the_readout_is_ridge_regression_with_exact_held_out_errors(streamed, monkeypatch):
    monkeypatch.setattr(readout, "_PENALTIES", [0.5])
    monkeypatch.setattr(readout, "_CONSTANT", 1e4)
    rng = np.random.default_rng(0)
    x, y = (torch.tensor(rng.normal(size=(30, width))) for width in (50, 2))
    count, groups = 30 - streamed, np.zeros(50, int)
    others = [(x[count:], y[count:])] if streamed else None
    fit = readout.fit_readout((x[:count], y[:count]), others, None, groups, np.ones(1))
    scaled = x * readout._scales(x[:count] - fit.centre, groups)
    expected = Ridge(0.5).fit(scaled, y).predict(scaled)
    np.testing.assert_allclose((x - fit.centre) @ fit.weight + fit.bias, expected, atol=1e-4)
    left_out = Ridge(0.5).fit(scaled[1:], y[1:]).predict(scaled[:1])
    np.testing.assert_allclose(fit.held_out[:1], left_out, atol=1e-4)


def test_the_readout_learns_which_group_matters():
    x = torch.tensor(np.random.default_rng(0).normal(size=(100, 1005)))
    y, groups = x[:, :5].sum(1, keepdim=True), np.r_[[0] * 5, [1] * 1000]
    fit = readout.fit_readout((x, y), None, None, groups, np.array([0.01, 1]))
    assert (fit.held_out - y).square().mean() < 0.1 * y.var()


@pytest.mark.parametrize(("kind", "share"), [("curve", 0.05), ("wave", 0.3), ("walk", 1.1)])
def test_gaps_are_filled_by_the_model_that_suits_them(kind, share):
    rng = np.random.default_rng(0)
    whole = {
        "curve": rng.normal(size=80) + rng.normal(size=(80, 1)),
        "wave": np.sin(1.5 * np.arange(80) + rng.uniform(0, 7, (80, 1))),
        "walk": rng.normal(size=(80, 80)).cumsum(1),
    }[kind] + rng.normal(0, 0.01, (80, 80))
    gappy, ends = drop(whole, 0.5, rng), np.full(40, 80)
    filled = Filler.fit(gappy[:40, :, None], ends, rng).fill(gappy[40:, :, None], ends)[..., 0]
    lines = pd.DataFrame(gappy[40:]).interpolate(axis=1, limit_direction="both").to_numpy()
    assert np.abs(filled - whole[40:]).mean() < share * np.abs(lines - whole[40:]).mean()
    np.testing.assert_allclose(np.where(np.isnan(gappy[40:]), np.nan, filled), gappy[40:])


def test_intervals_cover_large_and_small_answers_alike():
    rng = np.random.default_rng(0)
    sizes = rng.uniform(1, 20, 2400)
    cube, y = sizes[:, None] + rng.normal(0, 0.01, (2400, 3)), sizes * rng.normal(1, 0.1, 2400)
    lower, upper = (
        NeuralSDERegressor(random_state=0).fit(cube[:900], y[:900]).predict_interval(cube).T
    )
    inside = pd.Series((lower < y) & (y < upper))[900:]
    assert inside.groupby(pd.qcut(sizes[900:], 3), observed=True).mean().between(0.85, 0.95).all()


def test_one_long_series_leaves_the_others_their_detail():
    frames = [pd.DataFrame({"a": (-1.0) ** (np.arange(20) // (1 + n % 2))}) for n in range(8)]
    frames[-1] = frames[-1].set_axis(30 * frames[-1].index)
    times, _ = (
        NeuralSDEClassifier(random_state=0).fit(frames, np.arange(8) % 2).sample_paths(frames, 1)
    )
    assert times[1] == 1
