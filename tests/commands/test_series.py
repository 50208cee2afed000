"""`fastsde forecast` and `fastsde impute`."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fastsde.commands.outputs import write_table
from fastsde.estimators import NeuralSDEForecaster, NeuralSDEImputer
from tests.commands.running import TINY, runner

run = pytest.fixture(runner, name="run")
OPTIONS = {"hidden_channels": 4, "window_length": 8, "max_epochs": 1, "batch_size": 512}
NAN = np.nan


def shops():
    rows = pd.MultiIndex.from_product([["s10", "s2"], range(100, 200, 5)], names=["case", "step"])
    random = np.random.default_rng(0)
    return pd.DataFrame(random.normal([0, 50], 1, (40, 2)), rows, [r"=$\up$", "target"])


def test_forecasts_are_the_estimators_at_the_usual_gap(run):
    shops().to_csv("shops.csv")
    out = run(f"forecast shops.csv --steps 2 --coverage 0.5 --seed 3 --plot p.svg {TINY}").out
    table = pd.read_csv(io.StringIO(out), index_col=["case", "step"])
    assert table.index.tolist() == [("s2", 200), ("s2", 205), ("s10", 200), ("s10", 205)]
    assert table.columns[::3].tolist() == [r"'=$\up$", "target"]
    forecaster = NeuralSDEForecaster(random_state=3, **OPTIONS).fit(shops(), fh=[5, 10])
    expected = [forecaster.predict()["target"], forecaster.predict_interval(coverage=0.5)["target"]]
    found = table[["target", "target lower", "target upper"]].sort_index()
    np.testing.assert_allclose(found, np.column_stack(expected), atol=1e-4)
    picture = Path("p.svg").read_text()
    assert all(f"<!-- {text} -->" in picture for text in (r"=$\up$", "s10", "interval"))


@pytest.mark.parametrize(
    ("times", "following"),
    [
        (pd.period_range("2020-01", periods=30, freq="M"), "2022-07-01"),
        (
            pd.date_range("2024-01-01", periods=30, freq="h", tz="Asia/Tokyo"),
            "2024-01-01 21:00:00+00:00",
        ),
        (pd.to_timedelta(range(30), "min"), "0 days 00:30:00"),
    ],
    ids=["months", "zoned", "durations"],
)
def test_one_series_needs_no_id(run, times, following):
    pd.DataFrame({"Date": times, "x": np.sin(np.arange(30))}).to_csv("one.csv", index=False)
    table = pd.read_csv(io.StringIO(run(f"forecast one.csv --steps 1 {TINY}").out))
    assert table.columns.tolist() == ["Date", "x", "x lower", "x upper"]
    assert table["Date"].tolist() == [following]


def test_the_last_rows_give_the_future_of_exogenous_channels(run):
    sale = np.r_[np.random.default_rng(0).random(97) < 0.5, True, False, True]
    sold = np.r_[10 * sale[:97] + np.sin(np.arange(97)) / 10, [NAN] * 3]
    pd.DataFrame({"t": range(100), "sold": sold, "sale": sale}).to_csv("one.csv", index=False)
    table = pd.read_csv(io.StringIO(run(f"forecast one.csv --exogenous SALE {TINY}").out))
    assert table.columns.tolist() == ["t", "sold", "sold lower", "sold upper"]
    assert table["t"].tolist() == [97, 98, 99]
    np.testing.assert_allclose(table["sold"], [10, 0, 10], atol=3)


def test_impute_keeps_the_rows_and_fills_only_the_gaps(run):
    X = shops().set_axis(["a", "b"], axis=1)
    X.iloc[3:20:4, 0] = X.iloc[2:20:5, 1] = NAN
    extras = {"label": "@up", "note": "1,5", "age": [31] + [NAN] * 38 + [64], "spare": NAN}
    table = X.assign(**extras).reset_index().sample(frac=1, random_state=0)
    table.to_csv("gaps.csv", index=False, sep=";", decimal=",")
    err = run(f"impute gaps.csv --ignore note -o full.csv --plot p.svg {TINY}").err
    assert "no reading of 'spare'" in err
    assert f"Filled {X.isna().sum().sum() + 38} of 160 values in 2 series." in err
    full = pd.read_csv("full.csv").set_axis(table.index)
    pd.testing.assert_frame_equal(full.where(table.notna()), table.assign(label="'@up"))
    assert full.sort_index()["age"].tolist() == [31] * 20 + [64] * 20
    X["age"] = np.repeat([31, 64], 20)
    expected = NeuralSDEImputer(random_state=0, **OPTIONS).fit_transform(X)
    np.testing.assert_allclose(full.sort_index()[["a", "b"]], expected[["a", "b"]], atol=1e-4)
    assert "<!-- filled -->" in Path("p.svg").read_text()


def test_impute_writes_other_layouts_as_a_table(run):
    Path("rows.csv").write_text("t,variable,value,unit\n0,a,1,K\n0,b,2,m\n1,a,3,K\n1,b,4,m\n")
    assert run("impute rows.csv --ignore unit").out == '"t","a","b"\n0,1.0,2.0\n1,3.0,4.0\n'
    Path("one.ts").write_text("@classLabel false\n@data\n1,2")
    assert run("impute one.ts").out == '"series","time","dim_0"\n0,0,1.0\n0,1,2.0\n'
    table = pd.DataFrame(
        {"id": 7, "day": pd.date_range("2024", periods=2, tz="UTC"), "x": [1, NAN]}
    )
    table.to_parquet("in.parquet")
    run("impute in.parquet -o out.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet"), table.fillna(1))


@pytest.mark.parametrize("suffix", ["csv.gz", "csv.bz2", "csv.xz", "csv.zip", "parquet"])
def test_an_output_is_what_its_name_says(tmp_path, suffix):
    table, path = pd.DataFrame({"id": ["é", "b"], "x": [0.5, NAN]}), tmp_path / f"out.{suffix}"
    write_table(table, path)
    pd.testing.assert_frame_equal(
        (pd.read_parquet if suffix == "parquet" else pd.read_csv)(path), table
    )
