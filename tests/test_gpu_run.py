"""`make gpu` without a GPU: its clock, its report and a rehearsal of its flow."""

import os
import subprocess
import sys
from pathlib import Path

from bench.gpu import run
from bench.gpu.stages import Runner, Stage, report
from bench.workloads import WORKLOADS


def python(code):
    return (sys.executable, "-c", code)


def test_the_limits_add_up_to_under_eight_minutes(monkeypatch, tmp_path):
    monkeypatch.setattr(run, "is_missing", lambda name: True)
    for wheels in (None, tmp_path):
        stages = [*run.dependency_stages(wheels), *run.BUILDS, *run.check_stages(False)]
        assert sum(stage.seconds for stage in (*stages, *run.timing_stages(False))) <= 470


def test_the_parity_suite_and_the_gpu_tests_are_chosen():
    names = ("gpu", "parity_models", "parity_operations")
    assert {f"tests/test_{name}.py" for name in names} <= set(run.files_with_gpu_tests())


def test_it_carries_on_past_a_hang_a_failure_and_a_missing_program(tmp_path):
    runner = Runner(tmp_path, os.environ)
    record = '{"workload": "long", "median_ms": 1.5, "calls": 3}'
    for stage in (
        Stage("hang", 0, python("import signal; signal.pause()")),
        Stage("time cuda", 600, python(f"print({record!r}); exit('out of memory')")),
        Stage("time jax", 0, (str(tmp_path / "absent"),)),
        Stage("test", 0, python("print('3 skipped')"), expected=" passed"),
        Stage("last", 0, python("print('fine')")),
    ):
        runner.run(stage)
    text = report("A card", runner.outcomes)
    for expected in (
        "| hang | timed out |",
        "| time cuda | failed (exit 1) |",
        "out of memory",
        "| time jax | could not start",
        "| test | ran nothing |",
        "| last | passed |",
        "| long | 1.50 (3) | not run |",
    ):
        assert expected in text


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
    assert all(f"| {name} | " in text for name in WORKLOADS)
