"""The sepsis, speech and search experiments, on made-up data and without Ray."""

import re

import numpy as np
import pandas as pd
import pytest
import scipy.fft
import scipy.signal
from scipy.io import wavfile

from bench.paper import mfcc, protocol, search, sepsis, speech


def write_record(file, hours, heart_rate, septic_from):
    hours = np.array(hours)
    columns = {"HR": heart_rate, "Lactate": np.where(hours == 3, 2.0, np.nan), "Age": 60}
    record = pd.DataFrame({**columns, "ICULOS": hours, "SepsisLabel": 1 * (hours >= septic_from)})
    record.to_csv(file, sep="|", index=False, na_rep="NaN")
    return file


def tone(hertz, samples=16_000):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(samples) / 16_000)


def test_a_stay_is_its_first_three_days(tmp_path):
    stays = [(range(2, 5), 80, 4), (range(1, 3), 80, 1), (range(1, 90), 70, 73)]
    files = [write_record(tmp_path / f"{n}.psv", *stay) for n, stay in enumerate(stays)]
    X, y = sepsis.read_records(files)
    assert y.tolist() == [1, 0]
    assert X.columns.tolist() == ["HR", "Lactate", "Age"]
    np.testing.assert_array_equal(X.loc[0, "HR"], [np.nan, 80, 80, 80])
    assert X.loc[1].index.tolist() == list(range(1, 73))


def test_sepsis_runs_and_resumes(tmp_path, capsys, monkeypatch):
    for n in range(28):
        write_record(tmp_path / f"p{n}.psv", range(1, 6), 70 + 40 * (n % 2), 99 - 95 * (n % 2))
    command = [str(tmp_path), "--results", str(tmp_path), "--seeds", "1", "--max-epochs", "10"]
    command += ["--models", "lnsde", "gru"]
    sepsis.main(command)
    out = capsys.readouterr().out
    assert "28 stays in all, 14 septic" in out
    assert re.findall(r"\| (\w+) +\| 1\.000 +\| 1\.000", out) == ["LNSDE", "GRU"]
    assert out.endswith("alone: 0.500\n")
    monkeypatch.setattr(sepsis, "read_records", None)
    sepsis.main(command)
    assert capsys.readouterr().out == out


def test_mfcc_equals_the_formula_frame_by_frame():
    sound = np.random.default_rng(0).uniform(-1, 1, 16_000)
    features = mfcc.mfcc(sound)
    assert features.shape == (20, 161)
    corners = 700 * (10 ** (np.linspace(0, 2595 * np.log10(1 + 8000 / 700), 66) / 2595) - 1)
    low, peak, high, hertz = *(corners[n : n + 64, None] for n in range(3)), 80 * np.arange(101)
    filters = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clip(0)
    for frame in (0, 77, 160):
        piece = np.pad(sound, 100, "reflect")[100 * frame :][:200]
        power = np.abs(np.fft.rfft(piece * scipy.signal.get_window("hann", 200))) ** 2
        expected = scipy.fft.dct(np.log(filters @ power + 1e-6), norm="ortho")[:20]
        np.testing.assert_allclose(features[:, frame], expected, atol=1e-4)


def test_speech_tells_made_up_words_apart(tmp_path, capsys):
    random = np.random.default_rng(0)
    for place, word in enumerate((*speech.WORDS, "_background_noise_")):
        (tmp_path / word).mkdir()
        for n, samples in enumerate([16_000] * 6 + [9_000]):
            sound = tone(400 + 600 * place, samples) + random.normal(0, 0.01, samples)
            wavfile.write(tmp_path / word / f"{n}_nohash_0.wav", 16_000, np.int16(sound * 2**15))
    small = "--seeds 1 --models lsde --hidden-channels 16 --num-layers 1 --learning-rate 0.03"
    speech.main([str(tmp_path), "--results", str(tmp_path), "--max-epochs", "30", *small.split()])
    out = capsys.readouterr().out
    assert "60 clips in all" in out
    assert float(re.search(r"LSDE +\| (\S+)", out)[1]) > 0.7

    wavfile.write(odd := tmp_path / "odd.wav", 44_100, np.zeros(100, np.int16))
    with pytest.raises(ValueError, match=r"odd\.wav must be mono, 16-bit and 16000 Hz"):
        speech.read_clips([odd])


@pytest.mark.parametrize(("module", "message"), [(sepsis, "no .psv"), (speech, "for: yes, no")])
def test_a_folder_without_the_data_is_refused(tmp_path, capsys, module, message):
    with pytest.raises(SystemExit, match="2"):
        module.main([str(tmp_path)])
    assert message in capsys.readouterr().err


def test_the_objective_prefers_a_rate_that_learns():
    y = np.arange(40) % 2
    X = y[:, None] + np.random.default_rng(0).normal(0, 0.1, (40, 6))
    training, validation, _ = protocol.parts(X, y, 0.0, 0)
    config = {"model": "lnsde", "seed": 0, "max_epochs": 15, "hidden_channels": 8, "num_layers": 2}
    slow, fast = (
        search.objective({**config, "learning_rate": rate}, training, validation)["validation_loss"]
        for rate in (1e-5, 3e-2)
    )
    assert fast < slow / 2


def test_the_trial_with_the_lowest_validation_loss_is_tested(tmp_path, monkeypatch, capsys):
    trials = pd.DataFrame([[16, 1, 0.1, 0.9], [8, 2, 0.01, 0.2]])
    trials.columns = [*search.SEARCHED, "validation_loss"]
    tested = []
    monkeypatch.setattr(search, "find_spec", bool)
    monkeypatch.setattr(search, "search", lambda *_: trials)
    monkeypatch.setattr(
        protocol, "evaluate", lambda model, *_: tested.append(model) or {"accuracy": 0.5}
    )
    search.main([str(tmp_path), "--results", str(tmp_path)])
    settings = [[getattr(model, name) for name in search.SEARCHED] for model in tested]
    assert settings == [[8, 2, 0.01]] * 4
    assert re.findall(r"(\d+)% +\| 0\.500", capsys.readouterr().out) == ["0", "30", "50", "70"]
