"""The result file of `make gpu`, from its stages' output so far."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from bench.gpu.stages import Outcome

_LINES_OF_A_FAILURE = 60
_FUSED = ("cuda", "triton")
_SPLIT = {
    "median_ms": "Step, ms",
    "host_ms": "Host, ms",
    "our_kernels_ms": "Our kernels, ms",
    "other_kernels_ms": "Other kernels, ms",
    "launches": "Launches",
    "peak_mb": "Peak, MB",
    "first_s": "First call, s",
}

# Case -> contender -> all that it printed about the case.
Records = dict[str, dict[str, dict[str, Any]]]


def report(title: str, outcomes: Sequence[Outcome]) -> str:
    records = _records(outcomes)
    stages = [[o.name, o.status, f"{o.seconds:.0f}", _last_line(o)] for o in outcomes]
    lines = [f"# {title}", "", *_table(["Stage", "Result", "Seconds", "Last line"], stages)]
    lines += ["", "## One training step", "", "Median milliseconds (calls timed), float32.", ""]
    lines += _times(records)
    lines += ["", "## Against the peers", "", "A peer's time over a backend's.", ""]
    lines += _ratios(records)
    lines += ["", "## Host and kernels", "", "The host queues work while kernels run.", ""]
    lines += _split(records)
    for outcome in outcomes:
        if outcome.name == "doctor" or not outcome.passed:
            tail = outcome.output.splitlines()[-_LINES_OF_A_FAILURE:]
            lines += ["", f"## {outcome.name}: {outcome.status}", "", "```", *tail, "```"]
    return "\n".join(lines) + "\n"


def _last_line(outcome: Outcome) -> str:
    last = outcome.output.strip().rpartition("\n")[2]
    return "" if last.startswith("{") else last.replace("|", " ")[:100]


def _table(header: list[str], rows: Iterable[list[str]]) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]


def _records(outcomes: Sequence[Outcome]) -> Records:
    records: Records = {}
    for outcome in outcomes:
        # The last line may be half written.
        for line in outcome.output.split("\n")[:-1]:
            if line.startswith('{"case"') and line.endswith("}"):
                new = json.loads(line)
                records.setdefault(new["case"], {}).setdefault(new["contender"], {}).update(new)
    return records


def _contenders(records: Records) -> list[str]:
    return list(dict.fromkeys(name for row in records.values() for name in row))


def _times(records: Records) -> list[str]:
    def cell(record: dict[str, Any]) -> str:
        if "median_ms" in record:
            return "{median_ms:.2f} ({calls})".format(**record)
        return "failed" if record else ""

    names = _contenders(records)
    rows = ([case, *(cell(row.get(name, {})) for name in names)] for case, row in records.items())
    return _table(["Case", *names], rows)


def _ratios(records: Records) -> list[str]:
    peers, rows = [name for name in _contenders(records) if name not in _FUSED], []
    for case, row in records.items():
        ms = {name: record["median_ms"] for name, record in row.items() if "median_ms" in record}
        for backend in _FUSED:
            if backend in ms and ms.keys() & peers:
                ratios = (f"{ms[peer] / ms[backend]:.2f}" if peer in ms else "" for peer in peers)
                rows.append([case, backend, *ratios])
    return _table(["Case", "Backend", *peers], rows)


def _split(records: Records) -> list[str]:
    rows = (
        [case, name, *(f"{record[key]:.4g}" if key in record else "" for key in _SPLIT)]
        for case, row in records.items()
        for name, record in row.items()
        if name in _FUSED
    )
    return _table(["Case", "Backend", *_SPLIT.values()], rows)
