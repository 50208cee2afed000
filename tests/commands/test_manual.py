"""The manual's `fastsde` commands run, and it names every option."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fastsde import estimators
from fastsde.commands import arguments
from tests.commands.running import TINY, runner

ROOT = Path(__file__).parents[2]
run = pytest.fixture(runner, name="run")


def commands_of(page):
    shell = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.S)).replace("\\\n", "")
    lines = re.findall(r"^fastsde (.*)", shell, re.M)
    return [shlex.join(shlex.split(line, comments=True)) for line in lines]


PAGES = [
    page
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
    if page.name != "tutorial.md" and commands_of(page)
]


@pytest.fixture
def readers_files(tmp_path):
    """Small stand-ins for the files that the pages expect a reader to bring."""
    random = np.random.default_rng(0)
    labels = np.arange(12) % 2
    for split in ("TRAIN", "TEST"):
        series = np.c_[labels, random.normal(labels[:, None], 0.3, (12, 10))]
        np.savetxt(tmp_path / f"Coffee_{split}.tsv", series, "%.4g", "\t")

    rows = pd.MultiIndex.from_product([list("abcdefghijkl"), range(8)], names=["id", "time"])
    long = pd.DataFrame({"level": random.normal(size=len(rows))}, rows)
    long.assign(target=long.groupby("id").transform("mean")).to_csv(tmp_path / "yields.csv")
    long.mask(long > 1).assign(notes="seen").to_csv(tmp_path / "visits.csv")

    days = pd.date_range("2024-01-01", periods=40, name="date")
    sales = pd.DataFrame(random.normal(9, 1, (40, 2)), days, ["sales", "price"])
    sales.loc[days[-3:], "sales"] = np.nan
    sales.assign(holiday=days.day_of_week == 6).to_csv(tmp_path / "sales.csv")

    visitors = ",".join(map(str, random.integers(100, 200, 60)))
    (tmp_path / "tourism_monthly_dataset.tsf").write_text(
        "@relation Tourism\n@attribute series_name string\n@attribute start_timestamp date\n"
        f"@frequency monthly\n@data\nT1:1979-01-01 00-00-00:{visitors}\n"
    )


@pytest.fixture
def brief_training(monkeypatch):
    for name in ("Forecaster", "Imputer"):
        defaults = getattr(estimators, f"NeuralSDE{name}").__init__.__kwdefaults__
        monkeypatch.setitem(defaults, "max_epochs", 1)
        monkeypatch.setitem(defaults, "hidden_channels", 4)


@pytest.mark.usefixtures("readers_files", "brief_training")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_commands_run_in_order(page, run):
    for command in commands_of(page):
        printed, named = run(command).out, re.findall(r"(?:-o|--plot) (\S+)", command)
        assert printed or named
        assert all(Path(name).stat().st_size for name in named)


@pytest.mark.parametrize("command", ["train", "predict", "forecast", "impute", "robustness"])
def test_every_option_is_documented(run, command):
    page = (ROOT / "docs/command-line.md").read_text()
    options = set(re.findall(r"--[a-z-]+(?=[ \]])", run(f"{command} --help").out)) - {"--help"}
    assert len(options) > len(arguments.READING)
    assert not {option for option in options if not re.search(rf"{option}[ `]", page)}


def test_the_tutorial(run):
    page = (ROOT / "docs/tutorial.md").read_text().replace("\\\n", "")
    # Shorter than the page's, and with the pictures left to other tests.
    page = re.sub(r"--plot \S+", "", page.replace("--max-epochs 10", TINY))
    printed, names = "", {}
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", page, re.S):
        if language == "python":
            exec(code, names)
        else:
            printed += "".join(run(line.removeprefix("fastsde ")).out for line in code.splitlines())
    assert re.search(r"```text\n(.*\n.*\n)", page)[1] in Path("pumps.csv").read_text()
    assert float(re.search(r"Test accuracy on 10 series: (\S+)", printed)[1]) >= 0.85
    assert pd.read_csv("state.csv")["prediction"].tolist() == ["healthy", "worn"] * 2
    days = pd.read_csv("days.csv")["prediction"]
    np.testing.assert_allclose(days, names["days"])
    np.testing.assert_allclose(days, names["new"].groupby("Pump")["Days left"].first(), atol=30)
    ahead, filled = pd.read_csv("ahead.csv"), pd.read_csv("filled.csv")
    assert len(ahead) == 12 * 40
    assert filled.columns.equals(names["log"].columns)
    assert all(each["Heat"].between(40, 90).all() for each in (ahead, filled))
