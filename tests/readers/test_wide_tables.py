import io

import numpy as np
import pandas as pd
import pytest

from tests.readers.samples import NAN, loader

load = pytest.fixture(loader, name="load")
ROWS = "a,1.5,,3,up\nb,4,5,6,down\n"
DAYS = list(pd.date_range("2020-01-30", periods=3))


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".parquet"])
@pytest.mark.parametrize(
    ("header", "times"),
    [
        ("id,2020-01-30,2020-01-31,2020-02-01", DAYS),
        ("Country,1/30/20,1/31/20,2/1/20", DAYS),
        (",0,0.5,2", [0, 0.5, 2]),
        ("id,1960,1961,1962", [1960, 1961, 1962]),
        ("V1,V2,V3,V4", [2, 3, 4]),
        ("id,d_9,d_10,d_11", [9, 10, 11]),
        ("id,0 min,90 min,2 h", list(pd.to_timedelta([0, 90, 120], "min"))),
    ],
)
def test_a_column_for_each_time(load, header, times, suffix):
    contents = f"{header},label\n{ROWS}"
    if suffix == ".parquet":
        contents = pd.read_csv(io.StringIO(contents)).to_parquet()
    X, y = load(contents.replace(",", "\t") if suffix == ".tsv" else contents, suffix)
    assert X.index.tolist() == [(name, time) for name in "ab" for time in times]
    np.testing.assert_array_equal(X, [[1.5], [NAN], [3], [4], [5], [6]])
    assert (list(X), y.tolist()) == (["value"], ["up", "down"])


@pytest.mark.parametrize(
    "contents",
    [
        "id,age,hr_1,hr_2,hr_3,bp_1,bp_2,bp_3,class\n0,60,1,2,3,4,5,6,up\n",
        "age,hr1,bp1,hr2,bp2,hr3,bp3,class\n60,1,4,2,5,3,6,up\n",
        "Ward 3\n\nid,age,variable,1,2,3,class\n0,60,hr,1,2,3,up\n0,60,bp,4,5,6,up\n",
    ],
)
def test_several_channels_and_a_covariate(load, contents):
    X, _ = load(contents, channels=["age", "hr", "bp"])
    assert X.index.tolist() == [("0", 1), ("0", 2), ("0", 3)]
    np.testing.assert_array_equal(X, [[60, 1, 4], [60, 2, 5], [60, 3, 6]])


def test_blanks_that_only_end_rows_are_padding_unless_times_are_dates(load):
    def lengths(header):
        X, _ = load(f"{header}\na,1,,\nb,4,5,6\n", unlabelled=True)
        return X.groupby(level=0).size().tolist()

    assert lengths("id,t1,t2,t3") == [1, 3]
    assert lengths("id,2020Q1,2020Q2,2020Q3") == lengths("id,2020,2021,2022") == [3, 3]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("id,cycle,s1,s2,s3\n1,1,5,6,7\n1,2,5,6,7\n", "no time column"),
        ("unit,cycle,s1,s2,s3,label\n1,1,5,6,7,a\n1,2,5,6,7,a\n", "no time column"),
        ("s1,s2,s3\n5,6,7\n8,9,10\n", "no time column.*a column for each time"),
        ("1,0.5,0.25,0.75\n2,0.1,0.2,0.3\n", "not the names of its columns"),
        ("up,0.5,0.25,0.75\ndown,0.1,0.2,0.3\n", "not the names of its columns"),
        ("id,t1,t2,t3\na,1,2,3\nb,4,oops,6\n", "line 3.*'oops'"),
        ("id,t1,t2,t3\na,1,2,3\na,4,5,6\n", "series 'a' has the time 1 twice, on lines 2 and 3"),
    ],
)
def test_what_only_looks_wide_is_refused(load, contents, message):
    with pytest.raises(ValueError, match=message):
        load(contents, unlabelled=True)
