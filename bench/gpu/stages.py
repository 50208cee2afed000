"""Runs commands against a clock. It needs only the standard library."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

_SECONDS_BETWEEN_REPORTS = 3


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
    """Whatever the stages do, all end within the sum of their groups' limits."""

    def __init__(
        self, folder: Path, environment: Mapping[str, str], publish: Callable[[list[Outcome]], None]
    ) -> None:
        """`publish` gets the outcomes so far every few seconds, with those of running stages."""
        self.folder = folder
        self.environment = environment
        self.publish = publish
        self.deadline = time.monotonic()
        self.outcomes: dict[str, Outcome] = {}

    def run(self, *group: Stage) -> bool:
        """Runs the stages side by side, within the longest of their limits. True if all pass."""
        start = time.monotonic()
        self.deadline += max(stage.seconds for stage in group)
        running: list[tuple[Stage, subprocess.Popen[bytes]]] = []
        try:
            for stage in group:
                try:
                    running.append((stage, self._start(stage)))
                except OSError as error:
                    self._note(stage, f"could not start ({error})", start)
            while running:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    left = self.deadline - time.monotonic()
                    running[0][1].wait(min(left, _SECONDS_BETWEEN_REPORTS))
                for stage, process in running.copy():
                    if (code := process.poll()) is not None:
                        status = f"failed (exit {code})" if code else "passed"
                    else:
                        status = "running" if time.monotonic() < self.deadline else "timed out"
                    if status != "running":
                        running.remove((stage, process))
                        _stop(process)
                    self._note(stage, status, start)
        finally:
            for _, process in running:
                _stop(process)
        return all(self.outcomes[stage.name].passed for stage in group)

    def _log(self, stage: Stage) -> Path:
        return self.folder / f"{stage.name.replace(' ', '-')}.log"

    def _start(self, stage: Stage) -> subprocess.Popen[bytes]:
        with self._log(stage).open("w") as output:
            return subprocess.Popen(
                stage.command,
                cwd=self.folder,
                env={**self.environment, **stage.environment},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                process_group=0,
            )

    def _note(self, stage: Stage, status: str, start: float) -> None:
        output, seconds = self._log(stage).read_text(errors="replace"), time.monotonic() - start
        if status == "passed" and stage.expected not in output:
            status = "ran nothing"
        if status != "running":
            print(f"{stage.name}: {status} after {seconds:.0f} s", flush=True)
        self.outcomes[stage.name] = Outcome(stage.name, status, seconds, output)
        self.publish(list(self.outcomes.values()))


def _stop(process: subprocess.Popen[bytes]) -> None:
    """With its workers, which would otherwise disturb the timings that follow."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
