"""The runner, the protocol, Table 4 and the studies on BasicMotions."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from bench.paper import basic_motions, protocol, runner, table4
from fastsde.estimators.common.panel import Panel


def test_an_interrupted_run_resumes(tmp_path):
    done, cells = [], [{"n": n} for n in range(4)]

    def work(n):
        done.append(n)
        if done == [0, 1, 2]:
            raise KeyboardInterrupt
        return {"square": n * n}

    with pytest.raises(KeyboardInterrupt):
        runner.run(tmp_path, cells, work)
    assert runner.run(tmp_path, cells, work).square.tolist() == [0, 1, 4, 9]
    assert done == [0, 1, 2, 2, 3]


def test_two_runs_at_once_share_the_cells(tmp_path):
    done, both_busy = [], threading.Barrier(2, timeout=60)

    def work(n):
        both_busy.wait()
        done.append(n)
        return {}

    with ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda _: runner.run(tmp_path, [{"n": 0}, {"n": 1}], work), range(2))
    assert [each.n.tolist() for each in results] == [[0, 1], [0, 1]]
    assert sorted(done) == [0, 1]


def test_the_split_is_70_15_15_of_each_class():
    y = np.repeat(["a", "b"], [60, 40])
    parts = protocol.split(y, 0)
    assert sorted(np.concatenate(parts)) == list(range(100))
    assert [((y[part] == "a").sum(), len(part)) for part in parts] == [(42, 70), (9, 15), (9, 15)]
    assert parts[2].tolist() != protocol.split(y, 1)[2].tolist()


@pytest.mark.parametrize(("model", "gap"), [("gru", 0), ("path-gru", 1)])
def test_the_grus_learn_and_fill_gaps_as_they_say(model, gap):
    X, y = np.array([[1, np.nan, 1], [-1, np.nan, -1]]), [0, 1]
    gru = protocol.make_classifier(model, 0, max_epochs=10).fit(X, y)
    assert gru.score(X, y) == 1
    assert gru._encode(Panel.read(X)).coeffs[0, :, 1].tolist() == pytest.approx([1, gap, 1])


def test_table4_averages_over_sets_and_ranks_within_them():
    accuracies = {("gru", "A"): [1, 0.8], ("gru", "B"): [0.2, 0.2]}
    accuracies |= {("lsde", "A"): [0.9, 0.9], ("lsde", "B"): [0.3, 0.3]}
    rows = [(*key, 0.5, value) for key, values in accuracies.items() for value in values]
    table = table4.averages(pd.DataFrame(rows, columns=["model", "name", "rate", "accuracy"]))
    assert table["50% missing"].to_dict() == {
        "GRU": "0.550 (0.071), 1.8",
        "LSDE": "0.600 (0.000), 1.2",
    }


def test_table4_runs_on_a_folder(tmp_path, capsys):
    (tmp_path / "Steps").mkdir()
    for split in ("TRAIN", "TEST"):
        rows = "".join(f"{n % 2}\t0\t{n % 2}\t{n}\t1\n" for n in range(10))
        (tmp_path / "Steps" / f"Steps_{split}.tsv").write_text(rows)
    shared = [str(tmp_path), "--results", str(tmp_path), "--seeds", "1", "--max-updates", "1"]
    table4.main([*shared, "--sets", "Steps", "--models", "gru", "lsde"])
    assert len(list(tmp_path.glob("table4/*.json"))) == 8
    assert "| Steps |" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        table4.main([*shared, "--sets", "Steps", "Car"])
    assert "lacks Car." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("study", "rows"),
    [("headline", 1), ("table5", 4), ("table7", 4), ("table8", 3), ("figure1", 6)],
)
def test_each_study_prints_its_table(study, rows, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(basic_motions, "MODELS", ["gsde"])
    monkeypatch.setattr(protocol, "STABLE", ["gsde"])
    monkeypatch.setattr(protocol, "RATES", [0.5])
    make = protocol.make_classifier
    small = {"max_steps": 4, "n_paths": 1}
    monkeypatch.setattr(protocol, "make_classifier", lambda *a, **k: make(*a, **k, **small))
    basic_motions.main([study, "--seeds", "1", "--max-epochs", "1", "--results", str(tmp_path)])
    assert capsys.readouterr().out.count("|\n") == 2 + rows
    assert (tmp_path / "figure1.png").exists() == (study == "figure1")
