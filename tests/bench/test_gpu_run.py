"""`make gpu` without a GPU: its clock, its report and a rehearsal of its flow."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from bench.gpu import cases, run, stages
from bench.gpu.report import report
from bench.gpu.stages import Outcome, Runner, Stage


def python(code):
    return (sys.executable, "-c", code)


def record(contender, **figures):
    return json.dumps({"case": "long", "contender": contender, **figures})


def test_the_limits_leave_half_a_minute_of_ten(monkeypatch, tmp_path):
    monkeypatch.setattr(run, "is_missing", lambda name: True)
    for wheels in (None, tmp_path):
        seconds = [stage.seconds for stage in (*run.dependency_stages(wheels), run.BUILD)]
        seconds += [max(stage.seconds for stage in group) for group in run.groups()]
        assert sum(seconds) <= 570


def test_checks_come_first_and_every_contender_is_timed_alone():
    checks, sanitizers, *timings = ([stage.name for stage in group] for group in run.groups())
    assert (checks[0], sanitizers[0]) == ("doctor", "memcheck")
    contenders = {name for entry in cases.entries() for name in entry.contenders}
    assert sorted(timings) == [[f"time {name}"] for name in sorted(contenders)]


def test_the_parity_suite_and_the_gpu_tests_are_chosen():
    names = [f"backends/test_{name}" for name in ("gpu", "parity_models", "parity_operations")]
    names += ["kernels/triton/test_generator", "jump/test_block"]
    assert {f"tests/{name}.py" for name in names} <= set(run.files_with_gpu_tests())


def test_it_carries_on_past_a_hang_a_failure_and_a_missing_program(tmp_path):
    texts = []
    runner = Runner(tmp_path, os.environ, lambda outcomes: texts.append(report("A card", outcomes)))
    line = record("cuda", median_ms=1.5, calls=3)
    assert not runner.run(Stage("hang", 0, python("import signal; signal.pause()")))
    assert not runner.run(
        Stage("time cuda", 600, python(f"print({line!r}); exit('out of memory')")),
        Stage("time jax", 0, (str(tmp_path / "absent"),)),
        Stage("test", 0, python("print('3 skipped')"), expected=" passed"),
    )
    assert runner.run(Stage("last", 0, python("print('fine')")))
    for expected in (
        "| hang | timed out |",
        "| time cuda | failed (exit 1) |",
        "out of memory",
        "| time jax | could not start",
        "| test | ran nothing |",
        "| last | passed |",
        "| long | 1.50 (3) |",
    ):
        assert expected in texts[-1]


def test_a_result_is_written_while_its_stage_still_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "_SECONDS_BETWEEN_REPORTS", 0.02)
    result = tmp_path / "result"
    result.touch()
    code = f"""
import pathlib, time
print({record("cuda", median_ms=1.5, calls=3)!r}, flush=True)
while "1.50 (3)" not in pathlib.Path("result").read_text():
    time.sleep(0.02)
"""
    runner = Runner(tmp_path, os.environ, lambda outcomes: result.write_text(report("", outcomes)))
    assert runner.run(Stage("time cuda", 60, python(code)))


def test_the_report_has_the_ratios_and_the_split():
    lines = [
        record("cuda", median_ms=2, calls=9, host_ms=1.25),
        record("torchsde", median_ms=150, calls=2),
        record("jax", error="ImportError"),
        record("cuda", our_kernels_ms=0.5, other_kernels_ms=0.25, launches=40),
        '{"case": "cut short", "error": "{}',
    ]
    text = report("A card", [Outcome("time", "passed", 1, "\n".join(lines))])
    assert "| long | 2.00 (9) | 150.00 (2) | failed |" in text
    assert "| long | cuda | 75.00 |  |" in text
    assert "| long | cuda | 2 | 1.25 | 0.5 | 0.25 | 40 |" in text


@pytest.mark.matrix
def test_rehearsal(tmp_path):
    result = subprocess.run(
        [sys.executable, Path(run.__file__), "--rehearse", "--installed", "--folder", tmp_path],
        env={**os.environ, "OUT": str(tmp_path / "out")},
        capture_output=True,
        text=True,
    )
    assert (tmp_path / "out/rehearsal.md").exists(), result.stderr
    text = (tmp_path / "out/rehearsal.md").read_text()
    assert result.returncode == 0, text
    assert text.startswith("# REHEARSAL")
    for entry in cases.entries():
        assert re.search(rf"\| {entry.name} \| cuda( \| [\d.e+-]+){{7}} \|", text), entry.name
