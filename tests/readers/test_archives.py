import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sktime import datasets

from fastsde.readers import read
from tests.readers.samples import FLAT, NAN, RELATIONAL, STAMPED, TS, VALUES, loader

load = pytest.fixture(loader, name="load")


@pytest.mark.parametrize(
    ("suffix", "contents"),
    [
        (".ts", TS),
        (".TS", "\ufeff" + TS.replace("\n", "\r\n")),
        (".ts", TS.replace("@missing ", "@missing\t").replace("?", "NA") + "# The end\n"),
        (".arff", RELATIONAL),
        (".arff", RELATIONAL.replace("',Up", "'\tUp % it's 5%").replace("3,5.75", "3 5.75")),
    ],
)
def test_archive_formats_with_several_channels(load, suffix, contents):
    X, y = load(contents, suffix)
    assert X.index.tolist() == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert X.columns.tolist() == ["dim_0", "dim_1"]
    np.testing.assert_array_equal(X, VALUES)
    assert y.tolist() == ["Up", "Down"]


@pytest.mark.parametrize(
    ("suffix", "contents"),
    [
        (".arff", FLAT.replace("1.5,?", "?,1.5")),
        (".tsv", "01\tNaN\t1.500\na, b\t3\t4\n"),
        (".tsv", "01;;1,5;\na, b;3;4;\n"),
        (".tsv", "id\tt\tx\tlabel\n0\t0\t\t01\n0\t1\t1.5\t01\n1\t0\t3\ta, b\n1\t1\t4\ta, b\n"),
    ],
)
def test_formats_with_one_channel(load, suffix, contents):
    X, y = load(contents, suffix)
    np.testing.assert_array_equal(X, [[NAN], [1.5], [3], [4]])
    assert y.tolist() == ["01", "a, b"]


@pytest.mark.parametrize(
    ("kind", "row", "label"),
    [
        ('{"x, y",z}', '1,2,"x, y"', "x, y"),
        (r"{'it\'s',z}", r"1,2,'it\'s'", "it's"),
        (r"{'a\\b}', z} % {old}", r"'1', 2 ,'a\\b}'% note", r"a\b}"),
        ("{x\tz}", "1\t2\tx", "x"),
        ("{'x y' z}", "1, 2 'x y' % one, two", "x y"),
        ("{x,z}", "1,2,x% note", "x"),
        ("string", "1,2,x % note", "x"),
        ("string", "1,2,'5 % off'", "5 % off"),
        ("{5%,z}", "1,2,5%", "5%"),
        ("{5 %,z}", "1,2,5 %", "5 %"),
        ("{very low,z}", "1,2,very low", "very low"),
    ],
)
def test_labels_and_comments_in_an_arff_file(load, kind, row, label):
    header = f"@relation r\n@attribute 'a\\'s' real % first\n@attribute b real\n@attribute c {kind}"
    X, y = load(f"{header}\n@data% rows\n{row}\n3,4,z\n", ".arff")
    assert (X["dim_0"].tolist(), y.tolist()) == ([1, 2, 3, 4], [label, "z"])


@pytest.mark.parametrize("labels", [None, np.array(["a", "b", "a", "b"])])
@pytest.mark.parametrize("channels", [1, 2])
def test_files_from_sktimes_writer(tmp_path, labels, channels):
    X = np.arange(12.0 * channels).reshape(4, channels, 3)
    datasets.write_panel_to_tsfile(X, str(tmp_path), target=labels)
    found, y = read(next(tmp_path.rglob("*.ts")), require_labels=False)
    np.testing.assert_array_equal(found, X.transpose(0, 2, 1).reshape(12, channels))
    np.testing.assert_array_equal(y, labels)


def test_padding_ends_a_series(load):
    def lengths(rows, suffix):
        if suffix == ".tsv":
            contents = "".join("a\t" + row.replace(",", "\t") + "\n" for row in rows)
        elif suffix == ".ts":
            contents = "@classLabel true a\n@data\n" + "".join(f"{row}:a\n" for row in rows)
        else:
            contents = "@attribute v real\n" * 4 + "@attribute c {a}\n@data\n"
            contents += "".join(f"{row},a\n" for row in rows)
        return load(contents, suffix)[0].groupby(level=0).size().tolist()

    padded, gappy = ["1,2,NaN,NaN", "1,2,3,?", "1,2,3,4"], ["1,?,3,?", "1,2,?,?", "?,?,?,?"]
    for suffix in (".tsv", ".ts", ".arff"):
        assert lengths(padded, suffix) == [2, 3, 4]
        assert lengths(gappy, suffix) == ([3, 2, 4] if suffix == ".tsv" else [4, 4, 4])


def test_time_stamps_in_a_ts_file(load):
    X, _ = load(STAMPED, ".ts")
    assert X.index.tolist() == [(0, 0.5), (0, 1), (0, 2), (1, 0), (1, 1)]
    np.testing.assert_array_equal(X, [[1, 4], [NAN, NAN], [3, NAN], [5, 7], [6, 8]])
    X, y = load("@timeStamps true\n@targetLabel true\n@data\n(2024-01-31 10:30:00,1):2.5", ".ts")
    assert (X.index.tolist(), y.tolist()) == ([(0, pd.Timestamp("2024-01-31 10:30"))], [2.5])


@pytest.fixture
def downloads(monkeypatch, tmp_path):
    """Stands in for sktime's download, which brings only Coffee."""
    asked = []

    def download(name, split, extract_path):
        asked.append(name)
        if name != "Coffee":
            raise RuntimeError("No mirror answered.")
        (folder := Path(extract_path, name)).mkdir(parents=True)
        (folder / "Coffee_TRAIN.ts").write_text(TS)
        shutil.copy(folder / "Coffee_TRAIN.ts", folder / "Coffee_TEST.ts")

    monkeypatch.setattr(datasets, "load_UCR_UEA_dataset", download)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return asked


def test_a_shipped_data_set_equals_sktimes(downloads):
    X, y = read("basicmotions")
    expected, labels = datasets.load_basic_motions(return_type="numpy3D")
    np.testing.assert_array_equal(X.to_numpy().reshape(80, 100, 6), expected.transpose(0, 2, 1))
    assert X.index.unique(0).tolist() == list(range(80))
    assert y[0] == "Standing"
    assert np.char.lower(y).tolist() == labels.tolist()
    assert read("Tecator", split="test")[1].dtype == float
    assert not downloads


def test_only_the_archives_names_are_downloaded_and_only_once(downloads):
    assert len(read("Coffee")[1]) == 2 * len(read("Coffee", split="test")[1]) == 4
    with pytest.raises(OSError, match="could not download Wine"):
        read("Wine")
    with pytest.raises(FileNotFoundError, match="Did you mean BasicMotions"):
        read("BasicMotion")
    with pytest.raises(FileNotFoundError, match=r"no file Wine\.csv"):
        read("Wine.csv")
    assert downloads == ["Coffee", "Wine"]


TSF = """\
# Caf\xe9 sales
@relation Sample
@attribute series_name string
@attribute state string
@attribute start_timestamp date
@frequency monthly
@horizon 2
@missing true
@equallength false
@data
T1:NSW:2020-01-31 00-00-00:1,?,3.5
T2:VIC:1750-12-01 06-30-00:4,5,
"""


@pytest.mark.parametrize(
    ("frequency", "first", "second"),
    [
        ("monthly", "2020-03-31", "1751-01-01 06:30"),
        ("quarterly", "2020-07-31", "1751-03-01 06:30"),
        ("yearly", "2022-01-31", "1751-12-01 06:30"),
        ("weekly", "2020-02-14", "1750-12-08 06:30"),
        ("half_hourly", "2020-01-31 01:00", "1750-12-01 07:00"),
        ("4_seconds", "2020-01-31 00:00:08", "1750-12-01 06:30:04"),
    ],
)
def test_a_tsf_file_has_names_and_dates(load, frequency, first, second):
    X, _ = load(TSF.replace("monthly", frequency).encode("cp1252"), ".tsf", unlabelled=True)
    np.testing.assert_array_equal(X["dim_0"], [1, NAN, 3.5, 4, 5])
    assert X.index[2::2].tolist() == [("T1", pd.Timestamp(first)), ("T2", pd.Timestamp(second))]


def test_other_tsf_files(load):
    X, _ = load(TSF.replace("T2", "T1").replace("@frequency monthly", ""), ".tsf", unlabelled=True)
    assert X.index[2:4].tolist() == [("T1/NSW", 2), ("T1/VIC", 0)]
    for contents, message in [
        (TSF, "it has no labels"),
        (TSF.replace(":VIC", ""), "line 12 has 2 colons"),
        (TSF.replace("monthly", "often"), "@frequency 'often'"),
        (TSF.replace("3.5", "x"), "line 11: 'x'"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(contents, ".tsf")
