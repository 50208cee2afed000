"""Runs commands against a clock, and reports on them. It needs only the standard library."""

import contextlib
import json
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

_LINES_OF_A_FAILURE = 60


class Stage(NamedTuple):
    name: str
    # Time that earlier stages left unused is added to this.
    seconds: float
    command: Sequence[str]
    environment: Mapping[str, str] = {}
    # What its output must hold, since pytest also exits with 0 when it skips every test.
    expected: str = ""


class Outcome(NamedTuple):
    name: str
    status: str
    seconds: float
    output: str

    @property
    def passed(self) -> bool:
        return self.status == "passed"


class Runner:
    """Whatever the stages do, all end within the sum of their limits."""

    def __init__(self, folder: Path, environment: Mapping[str, str]) -> None:
        self.folder = folder
        self.environment = environment
        self.deadline = time.monotonic()
        self.outcomes: list[Outcome] = []

    def run(self, stage: Stage) -> Outcome:
        start = time.monotonic()
        self.deadline += stage.seconds
        log = self.folder / f"{stage.name.replace(' ', '-')}.log"
        try:
            status = self._execute(stage, log)
        except OSError as error:
            status = f"could not start ({error})"
        output = log.read_text(errors="replace")
        if status == "passed" and stage.expected not in output:
            status = "ran nothing"
        outcome = Outcome(stage.name, status, time.monotonic() - start, output)
        self.outcomes.append(outcome)
        print(f"{stage.name}: {status} after {outcome.seconds:.0f} s", flush=True)
        return outcome

    def _execute(self, stage: Stage, log: Path) -> str:
        with log.open("w") as output:
            process = subprocess.Popen(
                stage.command,
                cwd=self.folder,
                env={**self.environment, **stage.environment},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        try:
            code = process.wait(max(0.0, self.deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            return "timed out"
        finally:
            # With its workers, which would otherwise disturb the timings that follow.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        return f"failed (exit {code})" if code else "passed"


def report(title: str, outcomes: Sequence[Outcome]) -> str:
    lines = [f"# {title}", "", "| Stage | Result | Seconds | Last line |", "| --- " * 4 + "|"]
    for outcome in outcomes:
        last = "".join(outcome.output.strip().splitlines()[-1:])
        shown = "" if outcome.name.startswith("time ") else last.replace("|", " ")[:100]
        lines.append(f"| {outcome.name} | {outcome.status} | {outcome.seconds:.0f} | {shown} |")
    lines += _timings(outcomes)
    for outcome in outcomes:
        if outcome.name == "doctor" or not outcome.passed:
            tail = outcome.output.splitlines()[-_LINES_OF_A_FAILURE:]
            lines += ["", f"## {outcome.name}: {outcome.status}", "", "```", *tail, "```"]
    return "\n".join(lines) + "\n"


def _timings(outcomes: Sequence[Outcome]) -> list[str]:
    contenders = {o.name.removeprefix("time "): o for o in outcomes if o.name.startswith("time ")}
    rows: dict[str, dict[str, str]] = {}
    for name, outcome in contenders.items():
        for line in outcome.output.splitlines():
            if line.startswith('{"workload"') and line.endswith("}"):
                record = json.loads(line)
                cell = (
                    "failed" if "error" in record else "{median_ms:.2f} ({calls})".format(**record)
                )
                rows.setdefault(record["workload"], {})[name] = cell
    return [
        *("", "## One training step", "", "Median milliseconds (calls timed), float32.", ""),
        f"| Workload | {' | '.join(contenders)} |",
        "| --- " * (1 + len(contenders)) + "|",
        *(
            f"| {workload} | {' | '.join(cells.get(name, 'not run') for name in contenders)} |"
            for workload, cells in rows.items()
        ),
    ]
