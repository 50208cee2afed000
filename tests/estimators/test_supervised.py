import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.model_selection import KFold, StratifiedKFold
from sktime.classification.dummy import DummyClassifier
from sktime.utils.estimator_checks import check_estimator

from fastsde.estimators import NeuralSDEClassifier, NeuralSDERegressor, load
from fastsde.estimators.common.randomness import SharedBrownian

TINY = {"hidden_channels": 4, "max_epochs": 2, "max_steps": 6, "n_paths": 2, "random_state": 0}
TINY |= {"architecture": "paper"}


def ramps(count, seed):
    """Rising and falling series, with gaps, unequal lengths and uneven times."""
    rng = np.random.default_rng(seed)
    slopes = rng.uniform(0.5, 1.5, count) * (-1) ** np.arange(count)
    frames = []
    for slope in slopes:
        t = np.r_[0, np.sort(rng.uniform(0, 8, rng.integers(8, 14))), rng.uniform(8, 10)]
        values = np.c_[500 + slope * (t - t[-1] / 2), rng.normal(size=len(t))]
        values[rng.random(values.shape) < 0.3] = np.nan
        frames.append(pd.DataFrame(values, t + rng.uniform(0, 1e6), ["level", "noise"]))
    return pd.concat(frames, keys=range(count)), slopes


def labels(slopes):
    return np.where(slopes > 0, "up", "down")


X, SLOPES = ramps(50, 0)
Y = labels(SLOPES)
NEW_X, NEW_SLOPES = ramps(30, 1)


@pytest.fixture(scope="module")
def fitted():
    return NeuralSDEClassifier(**TINY).fit(X, Y)


@pytest.mark.parametrize("kind", [NeuralSDEClassifier, NeuralSDERegressor])
def test_sktime_accepts_it(kind):
    results = check_estimator(kind.create_test_instance(), raise_exceptions=True, verbose=False)
    assert len(results) > 50


@pytest.mark.parametrize("model", ["lsde", "lnsde", "gsde"])
def test_each_model_learns_from_fifty_series(model):
    classifier = NeuralSDEClassifier(model, 0, max_epochs=10, max_steps=16, n_paths=2).fit(X, Y)
    assert classifier.score(NEW_X, labels(NEW_SLOPES)) > 0.95


def test_the_regressor_learns_a_target_of_any_scale():
    regressor = NeuralSDERegressor("lnsde", 0, max_epochs=25, max_steps=16, n_paths=2)
    assert regressor.fit(X, 1e9 + 1e4 * SLOPES).score(NEW_X, 1e9 + 1e4 * NEW_SLOPES) > 0.85


def test_the_last_observation_counts():
    cube = np.zeros((20, 5))
    cube[::2, -1] = 1
    classifier = NeuralSDEClassifier("lnsde", 0, max_epochs=15, n_paths=2).fit(cube, cube[:, -1])
    assert classifier.score(cube, cube[:, -1]) == 1


def test_a_neural_cde_learns_what_a_neural_ode_cannot_see():
    slopes = np.random.default_rng(0).uniform(0.5, 1.5, 32) * (-1) ** np.arange(32)
    cube, y = slopes[:, None, None] * np.arange(8.0), slopes > 0
    options = {"hidden_channels": 8, "max_epochs": 15, "random_state": 0, "method": "rk4"}
    assert NeuralSDEClassifier("cde", **options).fit(cube, y).score(cube, y) == 1
    assert NeuralSDEClassifier("ode", **options).fit(cube, y).score(cube, y) == 0.5


def test_the_naive_model_sees_only_the_first_reading():
    cube = np.random.default_rng(0).normal(size=(4, 5))
    cube[1, 0] = cube[0, 0]
    p = NeuralSDEClassifier("naive", **TINY).fit(cube, [0, 1, 0, 1]).predict_proba(cube)[:, 0]
    assert p[0] == pytest.approx(p[1], abs=1e-6)
    assert p[0] != pytest.approx(p[2], abs=1e-4)


def test_a_prediction_does_not_depend_on_the_rest_of_the_batch(fitted, monkeypatch):
    together = fitted.predict_proba(NEW_X)
    long = pd.DataFrame(1.0, [0.0, 90.0], NEW_X.columns)
    apart = fitted.predict_proba([long, NEW_X.loc[7], NEW_X.loc[2]])
    np.testing.assert_allclose(apart[1:], together[[7, 2]], atol=1e-5)
    monkeypatch.setattr("fastsde.estimators.supervised.final_state._SERIES_AT_ONCE", 16)
    np.testing.assert_allclose(fitted.predict_proba(NEW_X), together, atol=1e-5)


def test_channels_are_matched_by_name(fitted):
    swapped = fitted.predict_proba(NEW_X[["noise", "level"]])
    np.testing.assert_array_equal(swapped, fitted.predict_proba(NEW_X))


def test_predictions_average_the_sample_paths(fitted):
    times, z = fitted.sample_paths(NEW_X, 2)
    assert z.shape == (2, 30, len(times), 4)
    ends = np.isfinite(z[0, :, :, 0]).sum(1) - 1
    durations = [np.ptp(NEW_X.loc[series].index) for series in range(30)]
    assert np.abs(times[ends - 1] - durations).max() <= times[1] / 2
    final = torch.from_numpy(z[:, np.arange(30), ends])
    each = torch.stack([fitted.network_(one, None).softmax(-1) for one in final]).detach()
    assert (each[0] - each[1]).abs().max() > 1e-4
    np.testing.assert_allclose(each.mean(0), fitted.predict_proba(NEW_X), atol=1e-6)


def test_shared_noise_has_brownian_increments():
    motions = [
        SharedBrownian(range(side, side + 1), (2, 20_000), torch.device("cpu"), [0, pair])
        for pair, side in ((0, 0), (0, 1), (1, 0))
    ]
    (dW, dU), (mirror, _), (other, _) = (bm(*torch.tensor([1, 1.5]), True) for bm in motions)
    torch.testing.assert_close(mirror, -dW)
    covariance = torch.stack([dW[0], dU[0], other[0]]).cov()
    expected = torch.tensor([[1 / 2, 1 / 8, 0], [1 / 8, 1 / 24, 0], [0, 0, 1 / 2]])
    torch.testing.assert_close(covariance, expected, rtol=0.03, atol=0.01)


def test_random_state_alone_decides_the_result(fitted):
    def fit(seed):
        return NeuralSDEClassifier(**{**TINY, "random_state": seed}).fit(X, Y).predict_proba(X)

    def global_states():
        return torch.get_rng_state().tolist(), str(np.random.get_state()), random.getstate()

    torch.manual_seed(123)
    before = global_states()
    with ThreadPoolExecutor(2) as pool:
        same, other, fresh, also_fresh = pool.map(fit, [0, 1, None, None])
    assert global_states() == before
    np.testing.assert_array_equal(same, fitted.predict_proba(X))
    assert not np.allclose(same, other)
    assert not np.allclose(fresh, also_fresh)


def test_an_explicit_validation_set_is_watched_but_not_learned_from():
    def fit(*validation):
        return NeuralSDEClassifier(**TINY).fit(X, Y, validation=validation).history_

    first, second = fit(NEW_X, labels(NEW_SLOPES)), fit(NEW_X * 9, labels(-NEW_SLOPES))
    assert first["train_loss"] == second["train_loss"]
    assert first["validation_loss"] != second["validation_loss"]
    with pytest.raises(ValueError, match="30 series but 50"):
        fit(NEW_X, Y)
    with pytest.raises(ValueError, match="the label 'flat'"):
        fit(NEW_X, ["flat"] * 30)


def test_cross_validated_predictions_take_float_times():
    folds = StratifiedKFold(2)
    pooled = NeuralSDEClassifier(**TINY).fit_predict_proba(X, Y, folds, change_state=False)
    kept, held = next(folds.split(Y, Y))
    alone = NeuralSDEClassifier(**TINY).fit(X.loc[kept], Y[kept]).predict_proba(X.loc[held])
    np.testing.assert_array_equal(pooled[held], alone)


@pytest.mark.parametrize("cube", [np.eye(2), np.eye(2)[:, :1], np.full((2, 3), np.nan)])
def test_the_smallest_data_sets_train(cube):
    assert np.isfinite(NeuralSDEClassifier(**TINY).fit(cube, [0, 1]).predict_proba(cube)).all()


def test_it_trains_whatever_torchs_modes_are():
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            classifier = NeuralSDEClassifier(**TINY, method="srk").fit(X, Y)
        assert np.isfinite(classifier.predict_proba(X)).all()
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_path_that_blows_up_gives_no_silent_label():
    cube = np.eye(2)
    classifier = NeuralSDEClassifier("naive", **TINY).fit(cube, [0, 1])
    classifier.network_.sde.initial.bias.data[0] = torch.inf
    with pytest.warns(RuntimeWarning, match="2 of 2 series"):
        classifier.predict(cube)


@pytest.mark.parametrize(
    "option",
    [
        {"model": "rde"},
        {"hidden_channels": 2.5},
        {"learning_rate": float("nan")},
        {"max_steps": 1},
        {"batch_size": 1},
        {"patience": "long"},
        {"dropout": 1},
        {"random_state": -1},
        {"device": "cuda:99"},
        {"method": "rk4"},
    ],
)
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        NeuralSDEClassifier(**{**TINY, **option}).fit(np.eye(2), [0, 1])


@pytest.mark.parametrize(
    ("kind", "y", "message"),
    [
        (NeuralSDEClassifier, ["a", None], "missing values"),
        (NeuralSDEClassifier, [0, 1, 0], "Mismatch in number"),
        (NeuralSDERegressor, [0, np.nan], "missing values"),
        (NeuralSDERegressor, [0, np.inf], "infinity"),
    ],
)
def test_bad_targets_are_refused(kind, y, message):
    with pytest.raises(ValueError, match=message):
        kind(**TINY).fit(np.eye(2), y)


def test_labels_indexed_by_id_are_never_matched_by_position(fitted):
    backwards = pd.Series(Y)[::-1]
    for call in (NeuralSDEClassifier(**TINY).fit, fitted.score):
        with pytest.raises(ValueError, match=r"y\.loc\[X\.index\.unique\(0\)\]"):
            call(X, backwards)
    assert fitted.score(X, backwards.loc[X.index.unique(0)]) == fitted.score(X, Y)


@pytest.mark.parametrize("value", [np.nan, 1000.0])
def test_a_channel_that_never_varied_in_training_moves_no_prediction(value, tmp_path):
    NeuralSDEClassifier(**TINY).fit(X.assign(rare=value), Y).save(tmp_path / "model.npz")
    classifier = load(tmp_path / "model.npz")
    usual, other = (classifier.predict_proba(X.assign(rare=each)) for each in (value, 1020.0))
    np.testing.assert_array_equal(other, usual)
    assert np.ptp(usual[:, 0]) > 0


def test_one_mistyped_time_is_refused():
    series, times = (X.index.get_level_values(level).to_numpy().copy() for level in (0, 1))
    times[-1] += 10_000
    with pytest.raises(ValueError, match=r"Series 49 lasts .* times as long as the median one"):
        NeuralSDEClassifier(**TINY, patience=None).fit(X.set_index([series, times]), Y)


def test_numbered_columns_are_matched_by_number():
    numbered = X.set_axis([0, 1], axis=1)
    classifier = NeuralSDEClassifier(**TINY).fit(numbered, Y)
    np.testing.assert_array_equal(*map(classifier.predict_proba, (numbered[[1, 0]], numbered)))


def test_with_one_class_it_predicts_that_class():
    classifier = NeuralSDEClassifier(**TINY).fit(X, ["up"] * 50)
    assert classifier.predict(NEW_X).tolist() == ["up"] * 30


def test_sktime_s_pickle_is_named_and_not_opened(fitted, tmp_path):
    fitted.save(tmp_path / "model")
    with pytest.raises(ValueError, match="one of sktime's pickles"):
        load(tmp_path / "model.zip")


@pytest.mark.parametrize("method", ["fit_predict", "fit_predict_proba"])
def test_cross_validated_predictions_of_several_outputs_are_laid_out_as_sktimes(method):
    cube = np.random.default_rng(0).normal(size=(12, 2, 3))
    y = pd.DataFrame({"u": [0, 1] * 6, "v": [0, 1, 2] * 4})
    ours, theirs = NeuralSDEClassifier(**TINY), DummyClassifier()
    # sktime shuffles a number of folds at random, and may then leave a class out of training.
    found, expected = (getattr(each, method)(cube, y, KFold(2), False) for each in (ours, theirs))
    pd.testing.assert_index_equal(found.columns, expected.columns, exact=False)
    np.testing.assert_array_equal(found["v"], getattr(ours, method)(cube, y.v, KFold(2), False))


def test_the_networks_intervals_come_from_held_out_errors():
    regressor = NeuralSDERegressor(**TINY).fit(X, SLOPES, validation=(NEW_X, NEW_SLOPES))
    lower, upper = regressor.predict_interval(NEW_X, 0.5).T
    assert np.sum((lower < NEW_SLOPES) & (upper > NEW_SLOPES)) in (15, 16)
    with pytest.raises(ValueError, match="coverage must be"):
        regressor.predict_interval(NEW_X, 90)


def test_intervals_cover_new_series_when_nothing_was_held_out():
    # Noise that the network learns by heart, so that its training errors are far too small.
    rng = np.random.default_rng(0)
    cube, y = rng.normal(size=(540, 8, 2)), rng.normal(size=540)
    options = {"patience": None, "max_epochs": 20, "batch_size": 64, "n_paths": 2, "dropout": 0}
    regressor = NeuralSDERegressor("lnsde", 0, **options).fit(cube[:40], y[:40])
    assert regressor.score(cube[:40], y[:40]) > 0.5
    lower, upper = regressor.predict_interval(cube[40:]).T
    assert np.mean((lower < y[40:]) & (y[40:] < upper)) > 0.8


@pytest.mark.parametrize(("share", "kept"), [(0.15, [51, 17, 1]), (0.99, [1, 1, 1])])
def test_holding_out_is_stratified_and_leaves_every_class_to_train_on(share, kept, monkeypatch):
    classes, seen = np.repeat([0, 1, 2], [60, 20, 1]), []
    monkeypatch.setattr(
        NeuralSDEClassifier, "_train_network", lambda _, part, __: seen.extend(part)
    )
    NeuralSDEClassifier("lnsde", 0, validation_fraction=share).fit(np.zeros((81, 2)), classes)
    assert np.bincount(seen[1]).tolist() == kept
