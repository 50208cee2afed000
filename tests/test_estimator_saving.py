import datetime
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sktime.exceptions import NotFittedError

from fastsde.estimators import NeuralSDEClassifier, NeuralSDERegressor, load, save

SAVED = Path(__file__).parent / "saved"
TINY = {"hidden_channels": 4, "max_epochs": 1, "n_paths": 2, "random_state": 0}
X = pd.DataFrame(
    {"pulse": [60, np.nan, 75, 90, 85, np.nan, 70], "°C": [36.5, 37, np.nan, 39, np.nan, 38, 37]},
    pd.MultiIndex.from_arrays(
        [list("aaabbbb"), pd.Timestamp("2024-01-01") + pd.to_timedelta([0, 1, 4, 7, 8, 9, 12], "h")]
    ),
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


def rewrite(path, **changes):
    with np.load(SAVED / "classifier-1.npz") as file:
        arrays = dict(file)
    header = {**json.loads(arrays["header"].tobytes()), **changes.pop("header", {})}
    arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    with path.open("wb") as file:
        np.savez(file, **{**arrays, **changes})


def test_files_of_the_first_version_predict_as_they_did():
    classifier = load(SAVED / "classifier-1.npz")
    assert classifier.predict(X).tolist() == ["well", "ill"]
    np.testing.assert_allclose(classifier.predict_proba(X)[:, 0], [0.03066, 0.91343], rtol=1e-3)
    assert classifier.metadata_ == {"ward": 3}
    np.testing.assert_allclose(
        load(SAVED / "regressor-1.npz").predict(X), [0.8451, 5.1351], rtol=1e-3
    )


@pytest.mark.parametrize(
    "y",
    [
        np.array(["Up", "up"]),
        np.array(["é", "1"], object),
        np.array([b"a", b"b"]),
        np.array([2**62 + 1, -1]),
        np.array([3, 1], np.uint8),
        np.array([0.1, 2], np.float32),
        np.array([True, False]),
        pd.Series(["b", "a"], dtype="category"),
        pd.Series(["b", "a"], dtype="string"),
        pd.Series([5, 4], dtype="Int64"),
    ],
    ids=lambda y: str(y.dtype),
)
def test_a_classifier_comes_back_with_its_labels(path, y):
    classifier = NeuralSDEClassifier(**TINY).fit(X, y)
    save(classifier, path)
    loaded = load(path)
    assert loaded.predict(X).dtype == classifier.predict(X).dtype
    assert loaded.classes_.tolist() == sorted(y.tolist())
    np.testing.assert_array_equal(loaded.predict_proba(X), classifier.predict_proba(X))


def test_options_names_history_and_metadata_come_back(path):
    named = X.set_axis([("arm", 1), 7], axis=1)
    options = {"model_options": {"frequencies": np.int64(2)}, "intensity": True}
    regressor = NeuralSDERegressor("gsde", **{**TINY, "random_state": None}, **options)
    metadata = {"columns": ["a", None], "array": (1.5, {2: datetime.date(2024, 1, 1)})}
    save(regressor.fit(named, [1.0, 50.0]), path, metadata=metadata)
    save(load(path), path)
    loaded = load(path)
    assert loaded.get_params() == regressor.get_params()
    assert (loaded.history_, loaded.metadata_) == (regressor.history_, metadata)
    np.testing.assert_array_equal(loaded.predict(named.iloc[:, ::-1]), regressor.predict(named))


def test_what_cannot_be_saved_leaves_the_old_file(path):
    path.write_bytes(b"old")
    with pytest.raises(NotFittedError):
        save(NeuralSDEClassifier(), path)
    with pytest.raises(TypeError, match="and then the path"):
        save(path, NeuralSDEClassifier())
    with pytest.raises(TypeError, match="Cannot save <built-in"):
        save(load(SAVED / "classifier-1.npz"), path, metadata={"f": print})
    with pytest.raises(ValueError, match="several columns"):
        save(NeuralSDERegressor(**TINY).fit(X, np.eye(2)), path)
    with pytest.warns(UserWarning, match="single label"):
        lone = NeuralSDEClassifier().fit(X, ["a", "a"])
    with pytest.raises(ValueError, match="only one class"):
        save(lone, path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_foreign_and_damaged_files_are_refused(path):
    whole = (SAVED / "classifier-1.npz").read_bytes()
    flipped = whole[:400] + bytes([whole[400] ^ 1]) + whole[401:]
    foreign = [b"id,time\n", pickle.dumps({}), (SAVED / "0.1.0.pt").read_bytes()]
    for contents in [*foreign, flipped, *(whole[:size] for size in range(0, len(whole), 997))]:
        path.write_bytes(contents)
        with pytest.raises(ValueError, match="model is not a saved fastsde estimator"):
            load(path)


def test_a_newer_file_asks_for_an_upgrade(path):
    rewrite(path, header={"version": 2, "contents": {"new": "layout"}})
    with pytest.raises(ValueError, match=r"format version 2.*Upgrade"):
        load(path)


def test_pickled_code_is_not_run(path):
    marker = path.with_name("ran")

    class Trap:
        def __reduce__(self):
            return Path.touch, (marker,)

    rewrite(path, array0=np.array([Trap()]))
    with pytest.raises(ValueError, match="not a saved fastsde estimator"):
        load(path)
    assert not marker.exists()
