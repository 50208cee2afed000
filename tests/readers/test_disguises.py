"""Numbers that are no readings: marks for a gap, and series ids."""

import numpy as np
import pandas as pd
import pytest

from tests.readers.samples import TS, loader, semicolons

load = pytest.fixture(loader, name="load")
SMALL = [5.25, 4.5, 6]
WEIGHTS = list(range(60, 90))


@pytest.mark.parametrize(
    ("readings", "marker"),
    [
        *((SMALL, each) for each in (-999, -9999, -99.99, -999.25, 999.9, 65535, -32768, 1e20)),
        ([0, 2500, 9000], -999),
        ([-40, 35], -999),
        ([0, 180, 360], 999),
        (WEIGHTS, -1),
        (WEIGHTS, -200),
        (WEIGHTS, 88888),
        (list(range(-9, 9)), -9998),
        (list(range(-9, 9)), 1e36),
        ([], -999),
    ],
)
def test_a_mark_for_a_gap_is_not_taken_for_a_reading(load, readings, marker):
    contents = semicolons(*readings, marker, marker)
    with pytest.raises(ValueError, match=r"channel 'x' holds .* --na-values=.* --real-values="):
        load(contents)
    assert load(contents, na_values=[str(marker)])[0]["x"].dropna().tolist() == readings
    assert load(contents, real_values=[marker])[0]["x"].tolist() == [*readings, marker, marker]


@pytest.mark.parametrize(
    "readings",
    [[95, 97, 99], [799, 999], [9.99, 99.99, 45], [-999, -700, 400], [-1, *range(-1, 30)], [99]],
)
def test_the_same_number_among_its_like_is_a_reading(load, readings):
    assert load(semicolons(*readings), decimal=".")[0]["x"].tolist() == readings


def test_marks_in_other_formats_and_in_targets(load):
    table = pd.DataFrame({"id": 1, "t": range(3), "x": np.float32([1, 2, -999.9]), "label": "a"})
    with pytest.raises(ValueError, match=r"--na-values=-999\.9 "):
        load(table.to_parquet(), ".parquet")
    assert load(table.to_parquet(), ".parquet", na_values=["-999.9"])[0]["x"].count() == 2
    with pytest.raises(ValueError, match="'dim_1' holds -999,"):
        load(TS.replace("-0.25", "-999"), ".ts")
    with pytest.raises(ValueError, match="the target holds -999,"):
        load("1\t2\t3\n-999\t4\t5\n", ".tsv", regression=True)


def three_series(times):
    random = np.random.default_rng(0)
    ids = np.repeat([11, 12, 15], 40)
    times = random.choice(10**5, 120, replace=False) if times is None else times
    table = pd.DataFrame({"g": ids, "time": times, "x": 10 * ids + random.normal(size=120)})
    return table.sort_values(["g", "time"])


@pytest.mark.parametrize(
    ("table", "options"),
    [
        (three_series(None), {}),
        (three_series(None), {"channels": ["x"]}),
        (three_series(None).astype({"g": str}).replace("11", "north"), {"channels": ["x"]}),
        (three_series(None).sort_values("time"), {}),
        (three_series(np.tile(range(40), 3)), {"repeated_times": "mean"}),
        (three_series(3 * np.arange(120)).rename(columns={"g": "Store No"}), {}),
    ],
)
def test_series_are_not_merged(load, table, options):
    contents, name = table.to_csv(index=False), table.columns[0]
    with pytest.raises(ValueError, match=f"ids of 3 series. Pass --series-column '{name}'"):
        load(contents, unlabelled=True, **options)
    X, _ = load(contents, unlabelled=True, series_column=name)
    assert X.groupby(level=0).size().tolist() == [40] * 3
    X, _ = load(
        contents, unlabelled=True, channels=[name, "x"][-1:], ignore=[name], repeated_times="last"
    )
    assert X.index.unique(0).tolist() == ["1"]


def test_counts_flags_and_calendars_are_channels(load):
    random, days = np.random.default_rng(0), pd.bdate_range("2020", periods=400)
    table = pd.DataFrame({"date": days, "year": days.year, "weekday": days.day_of_week})
    table = table.assign(sale=random.integers(0, 2, 400), visits=random.poisson(3, 400))
    table["x"] = 50 * table["sale"] + 20 * table["weekday"] + random.normal(size=400)
    for rows in (table, table[::-1], table.sample(frac=0.5, random_state=0)):
        assert load(rows.to_csv(index=False), unlabelled=True)[0].shape == (len(rows), 5)
