"""The comparisons with other methods, on made-up data and without numba or statsmodels."""

import numpy as np
import pandas as pd
import pytest

from bench.accuracy import archive, forecasting


def test_the_archive_table_draws_other_masks_for_the_test_split(tmp_path, capsys, monkeypatch):
    (folder := tmp_path / "Steps").mkdir()
    rows = "".join(f"{label}" + f"\t{label}" * 10 + "\n" for label in (0, 1, 0, 1))
    for split in ("TRAIN", "TEST"):
        (folder / f"Steps_{split}.tsv").write_text(rows)
    seen, fill = [], archive.filled
    monkeypatch.setattr(archive, "filled", lambda *frames: seen.append(frames) or fill(*frames))
    options = ["--results", str(tmp_path), "--sets", "Steps", "--models", "neighbour"]
    archive.main([str(tmp_path), *options])
    assert capsys.readouterr().out.count("1.000 / 1.000") == 2
    training, test = (frame.isna() for frame in seen[1])
    assert training.to_numpy().sum() == test.to_numpy().sum() == 20
    assert not training.equals(test)


def test_the_baselines_read_lines_through_gaps():
    X = pd.concat({"b": pd.DataFrame([np.nan, 1, np.nan, 3]), "a": pd.DataFrame([5.0])})
    assert archive.filled(X)[0][:, 0].tolist() == [[1, 1, 2, *[3] * 6], [5] * 9]


def test_forecasts_are_scored_after_the_cut():
    y = pd.Series(np.arange(50.0) + 10 * (np.arange(50) % 4))
    scores = forecasting.evaluate(y, 40, 4, 0, hidden_channels=2, max_epochs=1, window_length=8)
    assert scores["naive"] == 4
    assert scores["ours"] == pytest.approx(0, abs=0.5)
