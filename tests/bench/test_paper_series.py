"""The forecasting and interpolation experiments, on made-up data."""

import json

import numpy as np
import pandas as pd
import pytest

from bench.paper import interpolation, mujoco


def cells(folder):
    return {row["model"]: row for row in (json.loads(f.read_text()) for f in folder.glob("*.json"))}


def test_mujoco(tmp_path, capsys):
    assert mujoco.windows(np.zeros((3, 14, 100))).shape == (120, 14, 60)
    np.save(tmp_path / "mujoco.npy", np.arange(7.0)[:, None, None] + np.arange(62.0)[:, None])
    options = ["--models", "gsde", "--rates", "0", "--seeds", "1", "--max-epochs", "1"]
    mujoco.main([str(tmp_path), "--results", str(tmp_path), *options])
    results = cells(tmp_path / "mujoco")
    assert results["last"]["mse"] == np.mean(np.arange(1, 11) ** 2)
    assert max(results["ridge"]["mse"], results["gsde"]["mse"]) < 2
    assert "38500.00" in capsys.readouterr().out


def test_interpolation(tmp_path, capsys):
    for stay in range(5):
        rows = [f"{hour:02}:30,HR,{60 + hour + 9 * stay}" for hour in range(10)]
        fixed = ["00:00,Age,54", "00:00,Weight,-1", "00:30,pH,7", "00:30,pH,8"]
        (tmp_path / f"{stay}.txt").write_text("\n".join([interpolation.HEADER, *fixed, *rows]))
    X = interpolation.read_records([tmp_path / "0.txt"])
    assert X.iloc[0].to_dict() == {"HR": 60, "pH": 7.5}
    assert X.loc[0].index.tolist() == list(range(30, 600, 60))
    shown = interpolation.hide_times(X, 70, seed=0)
    assert shown.HR.count() == 7
    line = interpolation.interpolate(shown, X.mean()).HR[0]
    pd.testing.assert_series_equal(line, shown.HR[0].interpolate("index", limit_direction="both"))

    (tmp_path / "Outcomes-a.txt").write_text("RecordID,SAPS-I\n")
    options = ["--models", "lsde", "--seeds", "1", "--max-epochs", "1"]
    interpolation.main([str(tmp_path), "--results", str(tmp_path), *options])
    results = cells(tmp_path / "interpolation")
    assert max(results["lsde"]["50%"], results["linear"]["50%"]) < results["mean"]["50%"]
    assert "with 5 stays" in capsys.readouterr().out


@pytest.mark.parametrize("experiment", [mujoco, interpolation])
def test_a_folder_without_the_data(experiment, tmp_path, capsys):
    with pytest.raises(SystemExit):
        experiment.main([str(tmp_path)])
    assert f"{tmp_path} holds" in capsys.readouterr().err
