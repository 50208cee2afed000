import datetime
import errno
import json
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sktime import base as sktime_base
from sktime.exceptions import NotFittedError

from fastsde import files
from fastsde.estimators import NeuralSDEClassifier, NeuralSDERegressor, load, save
from fastsde.estimators.saving import migrations
from fastsde.files import replacing

SAVED = Path(__file__).parents[1] / "saved"
TINY = {"hidden_channels": 4, "max_epochs": 1, "n_paths": 2, "random_state": 0}
TINY |= {"architecture": "paper"}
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


def sample_inputs():
    """A panel with gaps and a static channel; two series of which one leads; and their driver."""
    series, time = np.ogrid[:24, :40]
    waves = np.sin(time * (1 + 0.2 * (series % 2)) + series), np.sin(time**2) + series / 24
    cube = np.stack([*waves, series + 0 * time], 1)
    cube[:, :2, 3::5] = np.nan
    driver, walk = np.cos(np.arange(82) ** 2), np.sin(np.arange(82) ** 3).cumsum()
    y = pd.DataFrame({"leads": walk[2:] + driver[:80], "follows": walk[:-2]})
    y.iloc[[20, 50], 0] = np.nan
    return cube, y, pd.DataFrame({"driver": driver})


def sample_answers(estimator):
    cube, y, driver = sample_inputs()
    calls = {
        "NeuralSDEClassifier": lambda: estimator.predict_proba(cube[..., ::-1]),
        "NeuralSDERegressor": lambda: estimator.predict_interval(cube),
        "NeuralSDEForecaster": lambda: estimator.predict_interval(X=driver),
        "NeuralSDEImputer": lambda: estimator.transform(y),
    }
    return np.asarray(calls[type(estimator).__name__]())


@pytest.mark.filterwarnings("ignore:No data was held out")
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("name", ["classifier", "regressor", "forecaster", "imputer"])
def test_files_of_later_versions_answer_as_they_did(name, version, path):
    save(estimator := load(SAVED / f"{name}-{version}.npz"), path)
    for each in (estimator, load(path)):
        np.testing.assert_allclose(sample_answers(each), estimator.metadata_["answers"], atol=2e-3)


@pytest.mark.filterwarnings("ignore:No data was held out")
@pytest.mark.parametrize("name", ["classifier", "regressor", "forecaster", "imputer"])
def test_pickles_from_the_time_of_the_second_version_answer_as_they_did(name, path):
    if name == "forecaster":
        pytest.importorskip("pandas", "3", "it holds pandas 3's own pickle of a table")
    save(estimator := sktime_base.load(SAVED / f"{name}-pickle.zip"), path)
    for each in (estimator, pickle.loads(pickle.dumps(estimator)), load(path)):
        np.testing.assert_allclose(sample_answers(each), estimator.metadata_["answers"], atol=2e-3)


def test_a_forecaster_of_the_first_version_keeps_its_noise_until_it_is_fitted_again(path):
    save(old := load(SAVED / "forecaster-1.npz"), path)
    pd.testing.assert_frame_equal(load(path).predict_quantiles(), old.predict_quantiles())
    y = sample_inputs()[1]
    old.set_params(max_epochs=1)
    assert old.fit(y, fh=1).history_ == old.clone().fit(y, fh=1).history_
    assert not migrations.has_own_noise(old)


def test_an_old_file_whose_options_chose_the_papers_architecture_can_be_fitted_again(path):
    with np.load(SAVED / "regressor-2.npz") as file:
        header = file["header"].tobytes().replace(b'["model", "lnsde"]', b'["model", null]')
        with path.open("wb") as output:
            np.savez(output, **{**file, "header": np.frombuffer(header, np.uint8)})
    regressor = load(path)
    assert regressor.model is None
    assert regressor.set_params(max_epochs=1).fit(X, [0, 1]).architecture_ == "paper"


def test_a_regressor_of_the_first_version_has_no_intervals():
    with pytest.raises(ValueError, match="Fit it again"):
        load(SAVED / "regressor-1.npz").predict_interval(X)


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


def test_no_flipped_bit_in_the_header_of_a_large_array_loads(path):
    # Larger than one read of zipfile's, so that a shorter array ends before the checksum.
    save(load(SAVED / "classifier-1.npz"), path, metadata={"large": np.arange(9000.0)})
    whole = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        largest = max(archive.infolist(), key=lambda member: member.file_size)
    start = whole.index(b"\x93NUMPY", largest.header_offset)
    for place in (start + 8, start + 10, whole.index(b"9000,", start)):
        for bit in range(8):
            path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << bit]) + whole[place + 1 :])
            with pytest.raises(ValueError, match="damaged"):
                load(path)


def test_the_next_save_removes_a_killed_draft_and_spares_a_live_one(path):
    script = f"""if True:
        import runpy, time
        with runpy.run_path({files.__file__!r})["replacing"]({str(path)!r}) as file:
            print(flush=True)
            time.sleep(60)
    """
    path.write_bytes(b"old")
    other = path.with_name("other")
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        with replacing(other):
            writer.kill()
    assert len(list(path.parent.glob(".*"))) == 1
    with replacing(other):
        pass
    assert (set(path.parent.iterdir()), path.read_bytes()) == ({path, other}, b"old")


def test_a_read_only_file_is_refused_and_a_private_one_stays_private(path):
    classifier = load(SAVED / "classifier-1.npz")
    path.write_bytes(b"old")
    path.chmod(0o444)
    with pytest.raises(PermissionError, match="model: it is read-only"):
        save(classifier, path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]
    path.chmod(0o600)
    with replacing(path) as file:
        assert os.fstat(file.fileno()).st_mode & 0o777 == 0o600


def test_an_error_of_the_disk_names_the_path_that_was_given(path, monkeypatch):
    def refuse(draft, *_):
        raise OSError(errno.EACCES, "Permission denied", str(draft))

    with pytest.raises(OSError, match=r"No space: '.*model'$"), replacing(path):
        raise OSError(errno.ENOSPC, "No space")
    # Root may write in any folder, so the refusal is staged.
    monkeypatch.setattr(Path, "open", refuse)
    with pytest.raises(PermissionError, match=r"denied: '.*model'$"), replacing(path):
        pass
    assert not list(path.parent.iterdir())


def test_a_newer_file_asks_for_an_upgrade(path):
    rewrite(path, header={"version": 4, "contents": {"new": "layout"}})
    with pytest.raises(ValueError, match=r"format version 4.*Upgrade"):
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
