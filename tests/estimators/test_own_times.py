"""Series with time stamps of their own."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from fastsde.estimators import NeuralSDEClassifier, NeuralSDERegressor, load, save
from fastsde.estimators.common.encoding import Encoder
from fastsde.estimators.common.panel import Panel

SAVED = Path(__file__).parents[1] / "saved"
PAPER = {"architecture": "paper", "hidden_channels": 4, "max_epochs": 2, "random_state": 0}


def bursts(count, seed=0):
    """Pairs of readings a moment apart, which rise in one class and fall in the other."""
    random, y = np.random.default_rng(seed), np.arange(count) % 2
    X = []
    for rises in y:
        times = np.sort(random.uniform(0, 100, random.integers(6, 12)))[:, None] + [0, 0.001]
        values = random.normal(size=(len(times), 1)) + np.array([-0.5, 0.5]) * (2 * rises - 1)
        X.append(pd.DataFrame({"level": values.ravel()}, times.ravel()).sort_index())
    return X, y


def encoder_of(X, **options):
    panel = Panel.read(X)
    return Encoder.fit(panel, **options).keeping_own_times(panel), panel


@pytest.mark.parametrize("interpolation", ["hermite", "natural", "linear", "causal"])
def test_a_path_passes_through_each_reading_at_its_own_time(interpolation):
    stamps = [[0, 1.3, 10], [0, 2.7, 3.1], [0, 0.9, 4.45]]
    X = [pd.DataFrame({"x": [1.0, -2, 4]}, times) for times in stamps]
    encoder, panel = encoder_of(X, max_steps=6, interpolation=interpolation)
    coeffs, times, ends = encoder.encode(panel)
    assert coeffs.isfinite().all()
    assert times.diff().max() <= encoder.dt * (1 + 1e-6)
    for series, own in enumerate(stamps):
        wanted = torch.tensor(own, dtype=times.dtype) / encoder.spacing * encoder.dt
        distances, points = (times[series] - wanted[:, None]).abs().min(1)
        assert distances.max() < 1e-7
        assert points[-1] + 1 == ends[series]
        found = coeffs[series, points, 1].numpy() * encoder.scale + encoder.mean
        assert found == pytest.approx([1, -2, 4], abs=1e-5)


def test_series_that_share_their_times_or_fit_the_grid_stay_on_it():
    long = np.random.default_rng(0).normal(size=(3, 1, 50))
    sparse = [pd.DataFrame({"x": [1.0, 2]}, [0, end]) for end in range(1, 8)]
    assert not any(encoder_of(X, max_steps=10)[0].own_times for X in (long, sparse))


def test_a_long_series_takes_no_more_steps_than_the_grid_has():
    random = np.random.default_rng(0)
    X = [pd.DataFrame(random.normal(size=200), np.sort(random.random(200))) for _ in range(3)]
    encoder, panel = encoder_of(X, max_steps=10)
    assert encoder.own_times
    assert encoder.encode(panel).ends.max() == 10


def test_a_run_of_close_readings_is_thinned_but_keeps_its_course():
    random = np.random.default_rng(0)
    X = [pd.DataFrame([0.0, 1], [0, end]) for end in random.uniform(50, 100, 200)]
    X[0] = pd.DataFrame(np.linspace(0, 1, 80), np.linspace(0, 2, 80))
    encoder, panel = encoder_of(X, max_steps=100)
    _, times, ends = encoder.encode(panel)
    assert 30 < ends[0] < 40
    assert times[0, : ends[0]].diff().min() > encoder.dt / 32


def test_the_ensemble_tells_apart_what_a_grid_would_average():
    assert NeuralSDEClassifier(random_state=0).fit(*bursts(40)).score(*bursts(40, 1)) > 0.9


@pytest.mark.parametrize(
    "options", [{"random_state": 0}, PAPER, {**PAPER, "method": "srk"}, {**PAPER, "model": "ode"}]
)
def test_a_series_answer_depends_on_no_other_and_survives_saving(options, tmp_path):
    X, y = bursts(12)
    X[0] = X[0].iloc[:1]
    regressor = NeuralSDERegressor(**options).fit(X, y)
    assert regressor._encoder.own_times
    save(regressor, tmp_path / "model.npz")
    alone = [load(tmp_path / "model.npz").predict([series])[0] for series in X[:3]]
    assert alone == pytest.approx(regressor.predict(X)[:3], abs=1e-4)


def test_sample_paths_are_given_on_one_grid():
    X, y = bursts(12)
    classifier = NeuralSDEClassifier(**PAPER).fit(X, y)
    times, z = classifier.sample_paths(X, n_paths=2)
    for series, paths in zip(X, z.transpose(1, 0, 2, 3), strict=True):
        known = times[np.isfinite(paths).all((0, 2))]
        assert known[-1] == pytest.approx(np.ptp(series.index), abs=1.5 * times[1])


@pytest.mark.parametrize("architecture", ["ensemble", "paper"])
def test_saved_files_answer_as_they_did(architecture):
    classifier = load(SAVED / f"own-times-{architecture}-3.npz")
    found = classifier.predict_proba(bursts(6, 1)[0])
    np.testing.assert_allclose(found, classifier.metadata_["answers"], atol=2e-3)
