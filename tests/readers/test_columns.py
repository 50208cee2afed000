import numpy as np
import pandas as pd
import pytest

from tests.readers.samples import (
    HEADER,
    NAN,
    READINGS,
    ROWS,
    VALUES,
    loader,
    semicolons,
    with_times,
)

load = pytest.fixture(loader, name="load")


def numbered(name, numbers):
    rows = [f"{number},{row}" for number, row in zip(numbers, ROWS, strict=True)]
    return "".join([name, HEADER, *rows])


@pytest.mark.parametrize(
    "contents",
    [
        numbered(",", range(4)),
        numbered('"",', ['"1"', '"2"', '"3"', '"4"']),
        numbered(",", [0, 1, 0, 1]),
        numbered("", [1, 2, 3, 4]),
        numbered("Unnamed: 0,", [9, 3, 40, 5]),
        numbered(",Unnamed: 0,", ["0,0", "1,1", "2,2", "3,3"]),
        *(numbered(f"{name},", [1, 2, 3, 4]) for name in ("index", "X", "...1", "rownames")),
    ],
)
def test_row_numbers_are_left_out_with_a_note(load, contents):
    with pytest.warns(UserWarning, match="only numbers the rows"):
        X, _ = load(contents)
    np.testing.assert_array_equal(X, VALUES)


def test_unnamed_row_names_are_no_series(load):
    with pytest.raises(ValueError, match="column 1 has values but no name"):
        load(",Month,x\nfirst,2024-01,5\nsecond,2024-02,6\n", unlabelled=True)


def test_row_numbers_are_told_from_measurements(load):
    assert load(numbered("index,", [80, 85, 85, 90]))[0].columns[0] == "index"
    X, _ = load(numbered("index,", range(4)), channels=["index", "heat"])
    assert X["index"].tolist() == [0, 1, 2, 3]
    rows = [f"{n // 5},{n % 5},{n + 1},{n + 50},up\n" for n in range(20)]
    with pytest.warns(UserWarning, match="'Nr' only numbers the rows"):
        assert load("id,t,Nr,km,label\n" + "".join(rows))[0].columns.tolist() == ["km"]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["True", "FALSE", "", "1"], [1, 0, NAN, 1]),
        (["no", "NA", "Yes"], [0, NAN, 1]),
        (["WAHR", "FALSCH"], [1, 0]),
        (["0 days 01:00:00.5", "-1 days +23:00:00", "NaT"], [3600.5, -3600, NAN]),
        (["2 days, 0:00:01", "47:59:00", "-0:00:30"], [172801, 172740, -30]),
        (
            ["1.5 h", "5 mins", "1h30min", "3 secs", "2d", "5ms"],
            [5400, 300, 5400, 3, 172800, 0.005],
        ),
        (["PT1H30M", "P1DT2S"], [5400, 86402]),
    ],
)
def test_truths_and_durations_are_numbers(load, cells, values):
    np.testing.assert_array_equal(load(semicolons(*cells))[0]["x"], values)


def test_times_may_be_durations(load):
    expected = [pd.Timedelta(minutes=7), pd.Timedelta(hours=47)]
    assert (
        load(with_times("1 days 23:00:00", "0 days 00:07:00"))[0].index.unique(1).tolist()
        == expected
    )
    X, _ = load(with_times("00:07", "47:00"), durations="h:m")
    assert X.index.unique(1).tolist() == expected


def test_a_short_duration_is_not_guessed(load):
    contents = semicolons("1:30", "-0:45", "1:00:10")
    with pytest.raises(
        ValueError, match=r"line 2.*'1:30' could count hours or minutes.*--durations"
    ):
        load(contents)
    assert load(contents, durations="h:m")[0]["x"].tolist() == [5400, -2700, 3610]
    assert load(contents, durations="m:s")[0]["x"].tolist() == [90, -45, 3610]


def test_a_table_of_readings_may_have_columns_too_and_lack_a_variable(load):
    contents = (
        READINGS.replace("label", "label,age").replace("Up", "Up,60").replace("Down", "Down,7")
    )
    X, _ = load(contents)
    np.testing.assert_array_equal(X, np.c_[[60, 60, 7, 7], VALUES])
    with pytest.warns(UserWarning, match="No row has a reading of 'salt'"):
        X, _ = load(contents, channels=["salt", "HEAT"])
    np.testing.assert_array_equal(X, np.c_[[NAN] * 4, np.array(VALUES)[:, 1]])
    X, _ = load(READINGS + "7,0,heat,6,\n7,0,heat,8,\n", repeated_times="mean")
    assert X.loc[("7", 0)].tolist() == [3, 6]


def test_categories_become_channels_of_0_and_1(load):
    contents = "id,t,sex,x,label\na,0,M,1,up\na,1,,2,up\nb,0,F,3,down\n"
    X, _ = load(contents, categories=["SEX"])
    assert X.columns.tolist() == ["x", "sex=F", "sex=M"]
    np.testing.assert_array_equal(X, [[1, 0, 1], [2, NAN, NAN], [3, 1, 0]])
    assert load(contents, categories=["sex"], channels=["sex"])[0].equals(X.iloc[:, 1:])
    with pytest.warns(UserWarning, match="'sex=M' is none of 'sex=D', 'sex=F'"):
        X, _ = load(contents, categories=["sex"], channels=["sex=D", "sex=F"])
    np.testing.assert_array_equal(X, [[0, 0], [NAN, NAN], [0, 1]])


@pytest.mark.parametrize("header", ["date,target", "Month,target", ",target"])
def test_an_unlabelled_table_may_be_one_series(load, header):
    X, y = load(f"{header}\n2024-02,\n2024-01,5\n", unlabelled=True)
    assert (X.index.unique(1).month.tolist(), y) == ([1, 2], None)
    np.testing.assert_array_equal(X["target"], [5, NAN])
