import csv
import io
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from fastsde.cli import main
from fastsde.commands import fitting, scores
from fastsde.commands.data import Examples
from fastsde.estimators import NeuralSDEClassifier, NeuralSDEForecaster, load
from fastsde.readers import read
from tests.commands.running import runner

ROOT = Path(__file__).parents[2]
SMALL = "--hidden-channels 4 --max-epochs 1 --max-steps 4 --quiet"
BRIEF = f"--model lnsde {SMALL} -o model.npz"
LABELS = ("=1+1", r"_$\up$")
IDS = ["007", "@SUM(A1)", "-5", *(f"s{number}" for number in range(13))]


def table():
    """Two classes, told apart by the sign of `level`."""
    random = np.random.default_rng(0)
    rows = [
        (name, time, (-1) ** place + 0.1 * random.normal(), random.normal(), LABELS[place % 2])
        for place, name in enumerate(IDS)
        for time in np.sort(random.random(5))
    ]
    return pd.DataFrame(rows, columns=["id", "time", "level", "noise", "label"])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    table().to_csv(folder / "data.csv", index=False)
    paths = [str(folder / name) for name in ("data.csv", "model.npz", "plot.svg")]
    assert main(["train", paths[0], "-o", paths[1], "--plot", paths[2], "--quiet"]) == 0
    return folder


@pytest.fixture
def run(trained, tmp_path, monkeypatch, capsys):
    """Runs a command in a folder with data.csv and model.npz. Returns its two outputs."""
    for name in ("data.csv", "model.npz"):
        shutil.copy(trained / name, tmp_path)
    return runner(tmp_path, monkeypatch, capsys)


def files():
    return {path: path.read_bytes() for path in Path().iterdir()}


def test_predictions_are_right_and_text_stays_text(run):
    out, err = run("predict model.npz data.csv")
    header, *rows = csv.reader(io.StringIO(out))
    assert header == ["series", "prediction", "p(=1+1)", r"p(_$\up$)"]
    names = ["007", "'@SUM(A1)", *IDS[2:]]
    assert {row[0]: row[1] for row in rows} == dict(
        zip(names, ["'=1+1", LABELS[1]] * 8, strict=True)
    )
    assert [row[0] for row in rows[3:]] == IDS[3:]
    assert all(float(row[2]) + float(row[3]) == pytest.approx(1, abs=1e-5) for row in rows)
    assert err.endswith("16 series, accuracy: 1.000\n")


def test_labels_are_drawn_as_they_are(trained):
    # An SVG file has each text as a comment. As mathematics, \up would have stopped the drawing.
    picture = (trained / "plot.svg").read_text()
    assert all(f"<!-- {text} -->" in picture for text in (*LABELS, "Learning curves"))


def test_predict_finds_channels_by_name_and_needs_no_labels(run):
    expected = run("predict model.npz data.csv").out
    other = table()[["noise", "time", "level", "id"]].assign(note="new")[::-1]
    other.rename(columns=str.upper).to_csv("other.csv", index=False, sep=";", decimal=",")
    assert run("predict model.npz other.csv -o out.csv") == ("", "")
    assert Path("out.csv").read_text() == expected

    table().rename(columns={"level": "height"}).to_csv("other.csv", index=False)
    assert "no channel 'level'" in run("predict model.npz other.csv", 1).err
    assert run("predict model.npz other.csv --channels noise height").out == expected


def test_labels_that_the_model_lacks_are_reported(run):
    table().replace({LABELS[0]: "new"}).to_csv("other.csv", index=False)
    warning, score = run("predict model.npz other.csv").err.splitlines()
    assert warning.startswith("fastsde: warning: The labels 'new' count as mistakes")
    assert score.endswith("0.500")


def test_regression_with_dates(run):
    data = table()
    data["label"] = 100 + 10 * data.groupby("id")["level"].transform("mean")
    data["time"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(data["time"], "D")
    data.to_csv("sizes.csv", index=False)
    assert "Pass --regression" in run("train sizes.csv -o model.npz", 1).err
    out = run(
        "train sizes.csv --regression --test-fraction 0.25 --plot p.png --quiet -o model.npz"
    ).out
    assert "12 training series" in out
    assert float(re.search(r"Test RMSE on 4 series: (\S+)", out)[1]) < 5
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")
    predictions = pd.read_csv(io.StringIO(run("predict model.npz sizes.csv").out))
    assert predictions.columns.tolist() == ["series", "prediction"]
    assert predictions["prediction"].between(70, 130).all()
    bounded = pd.read_csv(io.StringIO(run("predict model.npz sizes.csv --coverage 0.5").out))
    expected = load("model.npz").predict_interval(read("sizes.csv", regression=True)[0], 0.5)
    np.testing.assert_allclose(np.sort(bounded[["lower", "upper"]], 0), np.sort(expected, 0))


def test_the_report_on_classes():
    labels = np.array(list("aaabbx"))
    chances = np.array([[6, 3, 1], [5, 4, 1], [3, 6, 1], [4, 5, 1], [1, 2, 7], [8, 1, 1]]) / 10
    model = SimpleNamespace(classes_=np.array(list("abc")), predict_proba=lambda X: chances)
    with pytest.warns(UserWarning, match="'x' count as mistakes"):
        score, text = scores.report(
            model, "ours", Examples(None, labels[2:]), Examples(None, labels)
        )
    assert score == pytest.approx(0.5)
    assert [" ".join(line.split()) for line in text.splitlines()] == [
        "accuracy balanced accuracy AUROC",
        "ours 0.500 0.389 0.528",
        "baseline: always b 0.333 0.333 0.500",
        "",
        "series precision recall F1 AUROC",
        "a 3 0.667 0.667 0.667 0.556",
        "b 2 0.500 0.500 0.500 0.500",
        "c 0 0.000 - 0.000 -",
        "x 1 - 0.000 0.000 -",
    ]


def test_the_report_on_quantities():
    model = SimpleNamespace(
        predict=lambda X: np.array([1.0, 7.0]),
        predict_interval=lambda X, coverage: np.array([[0, 2], [6, 8]]),
    )
    training, test = (Examples(None, np.array(y)) for y in ([0.0, 2.0], [1.0, 5.0]))
    assert [
        " ".join(line.split())
        for line in scores.report(model, "ours", training, test)[1].splitlines()
    ] == [
        "RMSE MAE R2",
        "ours 1.414 1 0.5",
        "baseline: the training mean 2.828 2 -1",
        "",
        "The 90% intervals, 2 wide, hold 50% of the test targets.",
    ]


def test_static_covariates_and_categories(run):
    frame = table().drop(columns="level").assign(age=lambda rows: rows["id"].str.len())
    frame["ward"] = frame["label"].map({LABELS[0]: "east", LABELS[1]: "west"})
    frame.to_csv("wards.csv", index=False)
    out = run("train wards.csv --categories ward --quiet -o model.npz").out
    assert "one value for each series: age, ward=east, ward=west." in out
    frame[frame["ward"] == "west"].to_csv("west.csv", index=False)
    assert run("predict model.npz west.csv").err.endswith("accuracy: 1.000\n")
    assert run("predict model.npz west.csv --channels ward age noise").err.endswith("1.000\n")


def test_the_demo_trains_on_one_split_and_tests_on_the_other(run, monkeypatch):
    demo = re.search(r"demo: install\n.* fastsde (.*) --plot", (ROOT / "Makefile").read_text())[1]
    scored, report = [], scores.report
    monkeypatch.setattr(scores, "report", lambda *each: scored.append(each[-1]) or report(*each))
    out = run(f"{demo} --model lnsde {SMALL}").out
    assert "40 training series of 100 times, 4 classes, 50% missing" in out
    assert re.search(r"Test accuracy on 40 series, with 50% of the values dropped: \d\.\d{3}", out)
    seen = scored[0].X.notna()
    assert seen.mean(axis=None) == 0.5
    assert scored[0].X.equals(read("BasicMotions", split="test")[0].where(seen))

    Path("wide.ts").write_text("@classLabel false\n@data\n" + ":".join(["1,2"] * 7))
    assert "but the model's are" in run("predict demo.npz wide.ts", 1).err


def test_compare_scores_each_model_as_training_it_alone_would(run):
    common = f"train data.csv --test-fraction 0.5 {SMALL} -o model.npz"
    out = run(f"{common} --compare --model lsde").out
    table = dict(re.findall(r"Neural (\w+) +(\d\.\d{3}) ", out))
    assert list(table) == ["ODE", "CDE", "SDE", "LSDE", "LNSDE", "GSDE"]
    assert load("model.npz").model == "lsde"
    for model in ("ode", "cde"):
        assert f"series: {table[model.upper()]}" in run(f"{common} --model {model}").out
        assert run("predict model.npz data.csv").out.count("\n") == len(IDS) + 1
    assert "needs test data" in run("train data.csv --compare -o model.npz", 1).err


def test_the_seed_and_the_options_reach_the_model(run):
    def curve(seed):
        run(f"train data.csv {BRIEF} --model gsde --intensity --seed {seed}")
        return load("model.npz").history_

    assert curve(1) == curve(1) != curve(2)
    options = load("model.npz").get_params()
    assert (options["model"], options["intensity"], options["hidden_channels"]) == ("gsde", True, 4)

    for words, weight in (("balanced", "balanced"), ("=1+1=2.5", {"=1+1": 2.5})):
        run(f"train data.csv --class-weight {words} {BRIEF}")
        assert load("model.npz").class_weight == weight


def test_only_a_named_model_is_the_papers(run):
    assert load("model.npz").get_params() == NeuralSDEClassifier(random_state=0).get_params()
    for command, option in (("train -o new.npz", "--model"), ("robustness", "--models")):
        err = run(f"{command} data.csv --hidden-channels 32 --quiet", 1).err  # even at its default
        assert re.fullmatch(rf"fastsde: error: --hidden-channels .* {option} with one of .*\n", err)
    out = run(f"robustness data.csv --models ensemble gsde --rates 0 --repeats 1 {SMALL}").out
    assert re.search("ensemble +gsde", out)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("train data.csv", "model.npz"),
        ("robustness data.csv", "robustness.png"),
    ],
)
def test_no_file_is_replaced_unasked(run, command, name):
    Path("robustness.png").write_text("precious")
    before = files()
    assert f"Cannot write {name}: it exists. Pass --" in run(command, 1).err
    assert files() == before


def test_a_file_that_is_named_is_replaced(run):
    Path("old.csv").write_text("stale")
    run("predict model.npz data.csv -o old.csv")
    assert Path("old.csv").read_text() == run("predict model.npz data.csv").out


def test_a_model_saved_during_training_is_kept(run, monkeypatch):
    fit, path = fitting.fit, Path("model.npz")
    path.unlink()
    monkeypatch.setattr(fitting, "fit", lambda *a: path.write_text("theirs") and fit(*a))
    out = run(f"train data.csv --model lnsde {SMALL}").out
    assert path.read_text() == "theirs"
    assert load(re.search(r"Saved the model as (.*)\.", out)[1]).hidden_channels == 4


def test_a_model_trained_on_minutes_is_right_on_hours(run):
    frame = table().assign(time=np.tile([0, 30, 45, 90, 120], len(IDS)))
    for name, unit, size in (("a", " min", 1), ("b", " h", 60)):
        times = (frame["time"] / size).astype(str) + unit
        frame.assign(time=times).to_csv(f"{name}.csv", index=False)
    run(f"train a.csv {BRIEF}")
    assert run("predict model.npz b.csv") == run("predict model.npz a.csv")


def test_robustness(run, monkeypatch):
    missing, fit = [], fitting.fit

    def spy(examples, *rest):
        missing.append(examples.X.isna().mean(axis=None))
        return fit(examples, *rest)

    monkeypatch.setattr(fitting, "fit", spy)
    out = run(f"robustness data.csv --repeats 2 -o runs.csv --models lnsde {SMALL}").out
    # Shares of five values, rounded down.
    assert missing == pytest.approx([0, 0.2, 0.4, 0.6] * 2)
    for rate, runs in pd.read_csv("runs.csv").groupby("dropped")["accuracy"]:
        assert f"{rate:.0%} {runs.mean():.3f} +- {runs.std():.3f}" in out
    assert re.findall(r"(\d+)%", out) == ["0", "30", "50", "70"]
    assert Path("robustness.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("train absent.csv", 1, "no file absent.csv"),
        ("train .", 1, "is a folder"),
        ("train data.csv -o data.csv", 1, "one of the inputs"),
        ("train data.csv -o link.csv", 1, "one of the inputs"),
        ("train UnitTest --test data.csv -o data.csv", 1, "one of the inputs"),
        ("train data.csv -o absent/model.npz", 1, "no folder"),
        ("train data.csv -o .", 1, "is a folder"),
        ("train data.csv -o a.png --plot ./a.png", 1, "different names"),
        ("train data.csv --plot a.txt", 1, "must end in"),
        ("train data.csv --test absent.csv", 1, "no file absent.csv"),
        ("train data.csv --test-fraction 0.01", 1, "too few"),
        ("train data.csv --regression", 1, "line 2, target"),
        ("train data.csv --encoding klingon", 1, "not a known encoding"),
        ("train data.csv --drop 50", 2, "'50' is not a share"),
        ("train data.csv --seed -1", 2, "'-1' is not a whole number"),
        ("train data.csv --class-weight rare=3", 1, "not 'rare=3'. The labels are"),
        ("train data.csv --class-weight =1+1=0", 1, "above 0"),
        ("predict model.npz data.csv --coverage 0.9", 1, "is for a regressor"),
        ("forecast data.csv", 1, "--steps 12"),
        ("forecast data.csv --steps 5", 1, "has 5 rows, too few"),
        ("forecast data.csv --steps 2 --coverage 90", 2, "'90' is not a share"),
        ("forecast data.csv --exogenous rain", 1, "no channel 'rain'"),
        ("forecast data.csv --exogenous noise", 1, "Add those rows"),
        ("forecast data.csv --exogenous noise level", 1, "none is left"),
        ("impute data.csv -o link.csv", 1, "one of the inputs"),
        ("robustness data.csv --plot absent/a.png", 1, "no folder"),
        ("robustness data.csv --test-fraction 0 --quiet", 1, "need test data"),
        ("predict data.csv model.npz", 1, "not a saved fastsde estimator"),
        ("predict absent.npz data.csv", 1, "absent.npz: No such file"),
        ("predict model.npz data.csv -o model.npz", 1, "one of the inputs"),
        ("predict model.npz data.csv --device abacus", 1, "not available"),
    ],
)
def test_a_mistake_is_one_line_before_any_training(run, monkeypatch, command, status, message):
    for kind in (NeuralSDEClassifier, NeuralSDEForecaster):
        monkeypatch.setattr(kind, "fit", lambda *_, **__: pytest.fail("Training started."))
    os.symlink("data.csv", "link.csv")
    if command.startswith("train"):
        Path("model.npz").unlink()
    before = files()
    err = run(command, status).err
    assert re.fullmatch(rf"fastsde: error: .*{re.escape(message)}.*\n", err)
    assert files() == before


def test_an_interrupt_is_quiet_and_keeps_the_old_model(run, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    before = files()
    for owner, name in ((np, "savez"), (NeuralSDEClassifier, "_loss")):
        monkeypatch.setattr(owner, name, interrupt)
        assert run(f"train data.csv {BRIEF}", 130).err == "fastsde: interrupted.\n"
        assert files() == before


def test_an_interrupt_during_start_up_is_as_quiet(tmp_path):
    (tmp_path / "torchsde.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)")
    (tmp_path / "torch.py").write_text("import torchsde")

    def interrupted(*words):
        return subprocess.run(
            [sys.executable, *words],
            capture_output=True,
            text=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])},
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    for start in (["-m", "fastsde"], [Path(sys.executable).with_name("fastsde")]):
        result = interrupted(*start, "doctor")
        assert (result.returncode, result.stderr) == (130, "fastsde: interrupted.\n")
    assert interrupted("-c", "import fastsde").stderr.endswith("KeyboardInterrupt\n")


def test_without_the_extra():
    script = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["sktime", "sklearn", "pandas", "pyarrow", "matplotlib"]))
        from fastsde.cli import main
        assert main(["train", "BasicMotions"]) == 1
        assert main(["doctor"]) == 0
        main(["--version"])
    """
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT
    )
    assert result.returncode == 0, result.stderr
    assert re.fullmatch(r"fastsde: error: .* pip install 'fastsde\[estimators\]'\n", result.stderr)
    assert result.stdout.splitlines()[-1].startswith("fastsde ")


def test_predict_remembers_the_columns_and_gap_marks_of_training(run):
    frame = table().rename(columns={"id": "pump"})
    frame.loc[::3, "level"] = np.nan
    frame.to_csv("blank.csv", index=False)
    frame.to_csv("marked.csv", index=False, na_rep="-999")
    run(f"train marked.csv --series-column pump --na-values -999 {BRIEF}")
    assert run("predict model.npz marked.csv") == run("predict model.npz blank.csv")
