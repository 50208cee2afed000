import csv
import io
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fastsde.cli import main
from fastsde.commands import arguments, fitting
from fastsde.estimators import NeuralSDEClassifier, load
from fastsde.readers import read

ROOT = Path(__file__).parents[1]
SMALL = "--hidden-channels 8 --max-epochs 30 --max-steps 8 --learning-rate 0.03 --quiet"
BRIEF = "--hidden-channels 4 --max-epochs 1 --max-steps 4 --quiet"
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
    assert main(["train", paths[0], "-o", paths[1], "--plot", paths[2], *SMALL.split()]) == 0
    return folder


@pytest.fixture
def run(trained, tmp_path, monkeypatch, capsys):
    """Runs a command in a folder with data.csv and model.npz. Returns its two outputs."""
    monkeypatch.chdir(tmp_path)
    for name in ("data.csv", "model.npz"):
        Path(name).write_bytes((trained / name).read_bytes())

    def run(command, status=0):
        capsys.readouterr()
        try:
            actual = main(shlex.split(command))
        except SystemExit as stop:
            actual = stop.code
        outputs = capsys.readouterr()
        assert actual == status, outputs.err
        return outputs

    return run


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
    assert "Pass --regression" in run("train sizes.csv", 1).err
    out = run(f"train sizes.csv --regression --test-fraction 0.25 --plot p.png {SMALL}").out
    assert "12 training series" in out
    assert float(re.search(r"Test RMSE on 4 series: (\S+)", out)[1]) < 5
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")
    predictions = pd.read_csv(io.StringIO(run("predict model.npz sizes.csv").out))
    assert predictions.columns.tolist() == ["series", "prediction"]
    assert predictions["prediction"].between(70, 130).all()


def test_the_demo_trains_on_one_split_and_tests_on_the_other(run, monkeypatch):
    demo = re.search(r"demo: install\n.* fastsde (.*) --plot", (ROOT / "Makefile").read_text())[1]
    scored, score = [], fitting.score
    monkeypatch.setattr(fitting, "score", lambda *both: scored.append(both[1]) or score(*both))
    out = run(f"{demo} {BRIEF}").out
    assert "40 training series of 100 times, 4 classes, 50% missing" in out
    assert re.search(r"Test accuracy on 40 series, with 50% of the values dropped: \d\.\d{3}", out)
    seen = scored[0].X.notna()
    assert seen.mean(axis=None) == 0.5
    assert scored[0].X.equals(read("BasicMotions", split="test")[0].where(seen))

    Path("wide.ts").write_text("@classLabel false\n@data\n" + ":".join(["1,2"] * 7))
    assert "but the model's are" in run("predict demo.npz wide.ts", 1).err


def test_the_seed_and_the_options_reach_the_model(run):
    def curve(seed):
        run(f"train data.csv --model gsde --intensity --seed {seed} {BRIEF}")
        return load("model.npz").history_

    assert curve(1) == curve(1) != curve(2)
    options = load("model.npz").get_params()
    assert (options["model"], options["intensity"], options["hidden_channels"]) == ("gsde", True, 4)


def test_robustness(run, monkeypatch):
    missing, fit = [], fitting.fit

    def spy(examples, *rest):
        missing.append(examples.X.isna().mean(axis=None))
        return fit(examples, *rest)

    monkeypatch.setattr(fitting, "fit", spy)
    out = run(f"robustness data.csv --repeats 2 -o runs.csv {BRIEF}").out
    # Shares of five values, rounded down.
    assert missing == pytest.approx([0, 0.2, 0.4, 0.6] * 2)
    for rate, scores in pd.read_csv("runs.csv").groupby("dropped")["accuracy"]:
        assert f"{rate:.0%} {scores.mean():.3f} +- {scores.std():.3f}" in out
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
        ("robustness data.csv --plot absent/a.png", 1, "no folder"),
        ("robustness data.csv --test-fraction 0 --quiet", 1, "need test data"),
        ("predict data.csv model.npz", 1, "not a saved fastsde estimator"),
        ("predict absent.npz data.csv", 1, "absent.npz: No such file"),
        ("predict model.npz data.csv -o model.npz", 1, "one of the inputs"),
        ("predict model.npz data.csv --device abacus", 1, "not available"),
    ],
)
def test_a_mistake_is_one_line_before_any_training(run, monkeypatch, command, status, message):
    monkeypatch.setattr(fitting, "fit", lambda *_: pytest.fail("Training started."))
    os.symlink("data.csv", "link.csv")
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


@pytest.mark.parametrize("start", [["-m", "fastsde"], [Path(sys.executable).with_name("fastsde")]])
def test_an_interrupt_during_start_up_is_as_quiet(tmp_path, start):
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

    result = interrupted(*start, "doctor")
    assert (result.returncode, result.stderr) == (130, "fastsde: interrupted.\n")
    assert interrupted("-c", "import fastsde").stderr.endswith("KeyboardInterrupt\n")


def test_without_the_extra():
    script = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["sktime", "sklearn", "pandas", "matplotlib"]))
        from fastsde.cli import main
        assert main(["train", "BasicMotions"]) == 1
        assert main(["doctor"]) == 0
        main(["--version"])
    """
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT
    )
    assert result.returncode == 0, result.stderr
    assert re.fullmatch(r"fastsde: error: .* pip install '\.\[estimators\]'\n", result.stderr)
    assert result.stdout.splitlines()[-1].startswith("fastsde ")


@pytest.mark.parametrize("command", ["train", "predict", "robustness"])
def test_every_option_is_documented(run, command):
    page = (ROOT / "docs/command-line.md").read_text()
    options = set(re.findall(r"--[a-z-]+(?=[ \]])", run(f"{command} --help").out)) - {"--help"}
    assert len(options) > len(arguments.READING)
    assert not {option for option in options if not re.search(rf"{option}[ `]", page)}


def test_the_tutorial(run):
    blocks = re.findall(r"```(python|sh)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S)
    printed, names = "", {}
    for language, code in blocks:
        if language == "python":
            exec(code, names)
        else:
            printed += run(code.removeprefix("fastsde ")).out
    assert float(re.search(r"Test accuracy on 16 series: (\S+)", printed)[1]) >= 0.85
    predictions = pd.read_csv("predictions.csv")
    assert predictions["prediction"].tolist() == ["healthy", "worn"] * 2
    assert names["answers"].tolist() == predictions["prediction"].tolist()
    assert Path("pumps.png").exists()


def test_predict_remembers_the_columns_and_gap_marks_of_training(run):
    frame = table().rename(columns={"id": "pump"})
    frame.loc[::3, "level"] = np.nan
    frame.to_csv("blank.csv", index=False)
    frame.to_csv("marked.csv", index=False, na_rep="-999")
    run(f"train marked.csv --series-column pump --na-values -999 {BRIEF}")
    assert run("predict model.npz marked.csv") == run("predict model.npz blank.csv")
