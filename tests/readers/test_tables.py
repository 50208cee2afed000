import gzip
import zipfile

import numpy as np
import pandas as pd
import pytest
from sktime.datatypes import check_is_mtype

from fastsde.readers import cells, read, text
from tests.readers.samples import (
    CSV,
    FLAT,
    HEADER,
    NAN,
    READINGS,
    RELATIONAL,
    ROWS,
    STAMPED,
    TS,
    VALUES,
    loader,
    semicolons,
    with_times,
)

load = pytest.fixture(loader, name="load")
SAVED = {
    "clean": CSV,
    "German Excel": "\ufeff" + CSV.replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
    "thousands points": CSV.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
    "thousands spaces": CSV.replace(",", ";").replace(".", ",").replace("1200", "1\xa0200"),
    "thousands commas": CSV.replace("1200.5", '"1,200.5"'),
    "tabs, old Mac": CSV.replace(",", "\t").replace("\n", "\r"),
    "blank rows": "\n" + HEADER + " \n" + ",,,,\n".join(ROWS) + "\n\n",
    "titles": 'sep=,\nExported by "Lab, 2\n\n' + CSV,
    "letter case": "Series ID,TIME,pulse,heat,Label\n" + "".join(ROWS),
    "unsorted": HEADER + "".join(ROWS[n] for n in (3, 1, 2, 0)),
    "spaces": CSV.replace(",", " , "),
    "NA spellings": CSV.replace(",,1", ",#N/A,1").replace(",,D", ",null,D"),
    "trailing separator": CSV.replace("\n", ",\n"),
    "quoted": "".join('"' + row.strip().replace(",", '","') + '"\n' for row in [HEADER, *ROWS]),
    "spaces before quotes": CSV.replace(",Up", ', "Up"'),
    "a separator after one row": CSV.replace("1.5,Up", "1.5,Up,,"),
    "no last line end": CSV.strip(),
    "a row for each reading": READINGS,
    "label given once": CSV.replace("1.5,Up", "1.5,"),
    "typography": CSV.replace("-0.25", "\u22122.5E-1").replace(",3,", ",\uff13,"),
    "times with points": CSV.replace(",0,", ",0.0,"),
}


@pytest.mark.parametrize("contents", SAVED.values(), ids=SAVED)
def test_a_csv_reads_the_same_however_it_was_saved(load, contents):
    X, y = load(contents)
    assert X.index.tolist() == [("007", 0), ("007", 2), ("7", 0), ("7", 1)]
    assert X.columns.tolist() == ["pulse", "heat"]
    np.testing.assert_array_equal(X, VALUES)
    assert y.tolist() == ["Up", "Down"]
    assert check_is_mtype(X, "pd-multiindex")


CURED = [
    (CSV.encode("utf-16"), "not utf-8-sig text.*--encoding", {"encoding": "utf-16"}),
    (CSV.replace(",", ":"), "--separator", {"separator": ":"}),
    (CSV.replace("series", "who"), "no series column.*--series-column", {"series_column": "WHO"}),
    (CSV.replace("time", "hour"), "no time column.*--time-column", {"time_column": "hour"}),
    (CSV.replace("label", "way"), "no label column.*--label-column", {"label_column": "way"}),
    (CSV.replace("heat", "T"), "'time', 'T' could be.*--time-column", {"time_column": "time"}),
    (CSV.replace("\n", ",note\n"), "'note' holds no numbers.*--ignore", {"ignore": ["note"]}),
    (HEADER + ",s,bpm,K,\n" + "".join(ROWS), "line 2 .*--skip-lines 2", {"skip_lines": [2]}),
    (CSV + "Total,,1209.25,5.25,\n", "line 6 holds totals", {"skip_lines": [6]}),
    (
        CSV.replace(",,1", ",#REF!,1"),
        "line 3, column 'pulse'.*--na-values",
        {"na_values": ["#REF!"]},
    ),
    (CSV.replace(",,1", ",inf,1"), "'inf' is not a finite", {"na_values": ["inf"]}),
    (READINGS + "7,1,pulse,9,\n", "lines 2 and 9.*of 'pulse'", {"repeated_times": "first"}),
    (READINGS + "7,1,mood,fine,\n", "line 9, variable 'mood'", {"ignore": ["mood"]}),
    (READINGS.replace("1,pulse", "1,Pulse"), "variables 'pulse'.*'Pulse'", {"spellings": "merge"}),
    (READINGS.replace("variable", "what"), "--variable-column", {"variable_column": "what"}),
    (
        READINGS.replace("pulse", "11").replace("heat", "12"),
        "twice.*--variable-column",
        {"variable_column": "variable"},
    ),
    (CSV + "7,1,9,,Down\n", "time 1 twice, on lines 5 and 6", {"repeated_times": "first"}),
    (CSV.replace("25,Up", "25,Down"), "'Down' on line 2, but 'Up'", {"changing_labels": "last"}),
    (CSV.replace("1.5,Up", "1.5,up"), "'Up' .line 2. and 'up' .line 3.", {"spellings": "merge"}),
]


@pytest.mark.parametrize(("contents", "message", "options"), CURED, ids=range(len(CURED)))
def test_an_error_names_the_option_that_gives_the_clean_result(load, contents, message, options):
    with pytest.raises(ValueError, match=rf"sample\.csv: .*{message}"):
        load(contents)
    X, y = load(contents, **options)
    np.testing.assert_array_equal(X, VALUES)
    assert y.tolist() == ["Up", "Down"]


REFUSED = [
    (".csv", "", "is empty"),
    (".csv", HEADER, "no rows"),
    (".csv", "".join(ROWS), "starts with '007'.*not the names of"),
    (".csv", CSV.replace("1200.5", "1200,5"), "line 2 has 6 cells"),
    (".csv", CSV.replace("3,4,", "4,"), "line 4 has 4 cells"),
    (".csv", CSV.replace("3,4", '"3,4'), "line 4 opens a quotation"),
    (".csv", CSV.replace("Up\n", '"U\np"\n').replace(",3,", ",x,"), "line 6, column 'pulse'"),
    (".csv", CSV.replace("heat", "pulse"), "two columns are named 'pulse'"),
    (".csv", CSV.replace("heat", ""), "column 4 has values but no name"),
    (".csv", CSV.replace("Down", "NA"), "series '7' has no label"),
    (".csv", CSV.replace("Up", "1").replace("Down", "1.0"), "'1.0' .* differ only"),
    (".csv", CSV.replace("007,0", "a,0").replace("007,2", "A,2"), "series ids 'A'.*'a'"),
    (".csv", semicolons("1,5", "2.5"), "line 3.*decimal mark"),
    (".csv", with_times("2024-01-01", "soon"), "line 3: the time 'soon'"),
    (".csv", with_times("2024-01-01", "now"), "line 3: the time 'now'"),
    (".csv", with_times("13/01/2024", "01/14/2024"), "line 3: the time"),
    (".csv", with_times("2024-01-01 10:00Z", "2024-01-01 11:00"), "line 3.*no time zone"),
    (".csv", semicolons("1", "1e999"), "line 3.*not a finite number"),
    (".csv", semicolons("1", "1-2"), "line 3.*not a finite number"),
    (".csv", CSV.replace(",,Down\n", ',,"Down\n'), "line 5 opens a quotation"),
    (".csv", semicolons("True", "False", "2"), "line 2.*'True' is not a finite"),
    (".csv", semicolons("5m", "6m"), "holds no numbers"),
    (".csv", semicolons("1 h", "2 h", "1,5 h"), "line 4.*no duration"),
    (".csv", semicolons("1:00:10", "59:30"), "line 3.*hours or minutes"),
    (".csv", with_times("23:00:00", "01:00:00"), "line 3 goes back.*midnight"),
    (".csv", READINGS.replace("1,pulse", "1,"), "line 2 does not say what its value is of"),
    (".gz", CSV, "cannot be unpacked"),
    (".gz", gzip.compress(CSV.encode())[:-9], "cannot be unpacked"),
    (".parquet", CSV, "not a Parquet file"),
    (".arff", FLAT.replace("1.5,?,01", "1.5,?,01,{2}"), "line 6 ends in a weight"),
    (".arff", FLAT.replace("b'}", "b}"), "unclosed quote"),
    (".xlsx", b"PK", "save it as CSV"),
    (".ts", TS.replace("@classLabel", "@clasLabel"), "line 9.*Did you mean @classLabel"),
    (".ts", TS.replace("@equalLength", "@equalLenght"), "Did you mean @equalLength"),
    (".ts", TS.replace("@data\n", ""), "@data"),
    (".ts", TS.replace("missing true", "missing yes"), "'yes', not true or false"),
    (".ts", TS.replace("univariate false", "univariate true"), "2 channels, but .*@univariate"),
    (".ts", TS.replace("dimensions 2", "dimensions 3"), "line 11 has 2 channels.*@dimensions 3"),
    (".ts", TS.replace("Length 2", "Length 3"), "2 values, but .*@seriesLength 3"),
    (".ts", TS.replace("@seriesLength 2", "").replace("\n3,", "\n"), "line 12.*@equalLength"),
    (".ts", TS.replace("missing true", "missing false"), "a gap, but .*@missing false"),
    (".ts", TS.replace(":Down", ":Left"), "line 12 has the label 'Left'"),
    (".ts", TS.replace(":Down", ":up"), "'Up' .* and 'up'"),
    (".ts", TS.replace("5.75", "five"), "line 12: 'five'"),
    (".ts", TS.replace("5.75", "inf"), "line 12: 'inf'"),
    (".ts", TS.replace("Stamps false", "Stamps true"), "line 11"),
    (".ts", STAMPED.replace("(1,6)", "(0,6)"), "time 0.0 twice, on line 12"),
    (".tsv", "1\t2\t3\n2\t4\n", "line 2 has 2 cells"),
    (".tsv", "a\t2\t3\nb\t4\t5\nTotal\t6\t8\n", "line 3 holds totals"),
    (".tsv", "Up\t2\t3\nup\t4\t5\n", "'Up' .* and 'up'"),
    (".arff", FLAT.replace("@DATA", "@DAAT"), "line 5.*Did you mean @data"),
    (".arff", FLAT.replace("1.5,?", "1.5"), "line 6 has 1 values, but the header lists 2"),
    (".arff", FLAT.replace(",01\n", ",02\n"), "line 6 has the label '02'"),
    (".arff", FLAT.replace("REAL", "STRING"), "'first' is not numeric"),
    (".arff", RELATIONAL.replace("\\n4,?", ""), "line 10 has 1 channels"),
    (".arff", RELATIONAL.replace("',Up", "'"), "line 9 must be a series in quotes, then a label"),
]


@pytest.mark.parametrize(("suffix", "contents", "message"), REFUSED, ids=range(len(REFUSED)))
def test_a_fault_is_one_line_with_the_file_and_the_cause(load, suffix, contents, message):
    with pytest.raises(ValueError, match=rf"sample\{suffix}: .*{message}") as caught:
        load(contents, suffix)
    assert "\n" not in str(caught.value)


def test_a_large_table_is_exact_and_a_late_fault_has_its_line(load):
    # The long label makes it more than one of Arrow's blocks.
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"id": "a", "t": np.arange(3000) / 7, "label": "two\nlines" + "." * 400})
    frame["x"] = random.normal(size=len(frame)) * 10.0 ** random.integers(-30, 30, len(frame))
    frame.loc[2900, "x"] = NAN
    for saving in ({}, {"sep": ";", "decimal": ","}):
        contents = frame.to_csv(index=False, na_rep="NA", **saving)
        X, _ = load(contents)
        np.testing.assert_array_equal(X.reset_index()[["time", "x"]], frame[["t", "x"]])
        with pytest.raises(ValueError, match="line 5802, column 'x': 'oops'"):
            load(contents.replace("NA", "oops"))


@pytest.mark.parametrize("suffix", ["csv.gz", "csv.bz2", "csv.xz", "csv.zip", "parquet"])
def test_what_pandas_saves_reads_as_its_csv_does(tmp_path, suffix):
    frame = pd.DataFrame(
        {
            "id": [7, 7, 10],
            "time": pd.date_range("2024-03-31", periods=3, freq="90min", tz="Europe/Paris"),
            "x": [0.1, NAN, 1.234],
            "count": pd.array([1, None, 3], "Int64"),
            "on": [True, False, None],
            "wait": pd.to_timedelta([90, None, 1.5], "s"),
            "label": pd.Categorical(["\xe9", None, "b"]),
        }
    ).set_index(["id", "time"])
    frame.to_csv(tmp_path / "plain.csv")
    (frame.to_parquet if suffix == "parquet" else frame.to_csv)(tmp_path / f"table.{suffix}")
    X, y = read(tmp_path / f"table.{suffix}")
    pd.testing.assert_frame_equal(X, read(tmp_path / "plain.csv")[0])
    np.testing.assert_array_equal(X, [[1.234, 3, NAN, 1.5], [0.1, 1, 1, 90], [NAN, NAN, 0, NAN]])
    assert y.tolist() == ["b", "\xe9"]


def test_a_fault_in_a_parquet_file_has_its_row(load):
    frame = pd.DataFrame({"id": 1, "t": [0.5, 1, 2], "x": [NAN, 1, np.inf], "label": 2.5})
    with pytest.raises(ValueError, match="line 3, column 'x': 'inf' is not a finite"):
        load(frame.to_parquet(), ".parquet")
    X, y = load(frame.to_parquet(), ".parquet", skip_lines=[3], regression=True)
    assert (X.index.tolist(), y.tolist()) == ([("1", 0.5), ("1", 1)], [2.5])


def test_packed_files_keep_their_format_and_limit(load, tmp_path, monkeypatch):
    np.testing.assert_array_equal(load(gzip.compress(TS.encode()), ".ts.gz")[0], VALUES)
    with zipfile.ZipFile(tmp_path / "two.zip", "w") as archive:
        archive.writestr("a.csv", CSV)
        archive.writestr("b.csv", CSV)
    with pytest.raises(ValueError, match="holds 2 files"):
        read(tmp_path / "two.zip")
    monkeypatch.setattr(text, "MAX_BYTES", 1000)
    with pytest.raises(ValueError, match="limit is 1,000"):
        load(gzip.compress(CSV.encode() * 100), ".csv.gz")


def test_the_result_can_be_changed_in_place(load):
    X, _ = load(semicolons(1, 2))
    X.iloc[0, 0] = 5
    assert X["x"].tolist() == [5, 2]


def test_an_accent_is_the_same_in_either_form(load):
    contents = CSV.replace("25,Up", "25,\xe9").replace("1.5,Up", "1.5,e\u0301")
    assert load(contents)[1].tolist() == ["\xe9", "Down"]


def test_labels_that_differ_in_case_can_be_kept_apart(load):
    assert load(TS.replace("Down", "up"), ".ts")[1].tolist() == ["Up", "up"]
    assert load(CSV.replace("Down", "up"), spellings="keep")[1].tolist() == ["Up", "up"]


@pytest.mark.parametrize(
    "times",
    [
        ("2024-01-31", "2024-02-01 00:00"),
        ("31/01/2024", "01/02/2024"),
        ("1/31/24 12:00 AM", "2/1/24 12:00 AM"),
        ("31.01.2024", "01.02.2024"),
        ("31 Jan 2024", "1 Feb 2024"),
        ("20240131", "20240201"),
        ("2024-01-31T01:00+01:00", "2024-02-01T02:00+02:00"),
    ],
)
def test_dates(load, times):
    X, _ = load(with_times(*times))
    assert X.loc["a"].index.tolist() == [pd.Timestamp("2024-01-31"), pd.Timestamp("2024-02-01")]


def test_an_ambiguous_date_is_not_guessed(load):
    contents = with_times("01/02/2024", "02/01/2024")
    with pytest.raises(ValueError, match=r"line 2 is ambiguous.*'%d/%m/%Y' or .*'%m/%d/%Y'"):
        load(contents)
    assert load(contents, date_format="%d/%m/%Y")[0]["x"].tolist() == [1, 0]
    assert load(contents, date_format="%m/%d/%Y")[0]["x"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("cell", "point", "comma"), [("1.234", 1.234, 1234), ("1,234", 1234, 1.234)]
)
def test_an_ambiguous_number_is_not_guessed(load, cell, point, comma):
    with pytest.raises(ValueError, match=r"line 3 is ambiguous.*--decimal"):
        load(semicolons(1, cell))
    assert load(semicolons(1, cell), decimal=".")[0]["x"].tolist() == [1, point]
    assert load(semicolons(1, cell), decimal=",")[0]["x"].tolist() == [1, comma]
    assert load(semicolons("0,5", cell))[0]["x"].tolist() == [0.5, comma]


def test_numeric_times_keep_their_precision(load):
    for times in ([1_700_000_000_000_000_001, 1_700_000_000_000_000_002], [0.1, 2.5]):
        assert load(with_times(*times))[0].loc["a"].index.tolist() == times


def test_markers_repeats_and_choice_of_channels(load):
    contents = CSV.replace(",,1", ",-999.0,1") + "7,0,4,-999,Down\n"
    X, _ = load(contents, na_values=["-999"], repeated_times="mean", channels=["HEAT", "pulse"])
    np.testing.assert_array_equal(X, [[-0.25, 1200.5], [1.5, NAN], [4, 3.5], [NAN, 5.75]])
    with pytest.raises(ValueError, match="no channel 'haet'"):
        load(CSV, ignore=["haet"])


def test_labels_may_be_numbers_or_absent(load):
    contents = CSV.replace("Up", "1.5").replace("Down", "-2")
    assert load(contents, regression=True)[1].tolist() == [1.5, -2]
    unlabelled = "".join(line.rpartition(",")[0] + "\n" for line in CSV.splitlines())
    bare_ts = TS.replace("true Up Down", "false").replace(":Up", "").replace(":Down", "")
    for contents, suffix in [
        (unlabelled, ".csv"),
        (CSV.replace("Up", ""), ".csv"),
        (bare_ts, ".ts"),
    ]:
        X, y = load(contents, suffix, require_labels=False)
        np.testing.assert_array_equal(X, VALUES)
        assert y is None


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_CELLS"])
def test_size_limits(load, monkeypatch, limit):
    monkeypatch.setattr(text if limit == "MAX_BYTES" else cells, limit, 20)
    with pytest.raises(ValueError, match=r"limit (is|of) 20"):
        load(CSV)
