"""Benchmark results as Markdown tables of ratios."""

from collections.abc import Iterable, Sequence
from typing import Any

Result = dict[str, Any]

NAMES = {
    "torchsde": "torchsde",
    "original": "torchdiffeq or torchcde",
    "loop": "PyTorch loop",
    "compiled": "torch.compile",
    "jax": "JAX scan",
    "diffrax": "diffrax",
}
_BESIDE_THE_PEAK = {
    "whole tape": "speech, with a tape budget of 1 GB",
    "product": "torch.matmul, 2048 x 2048",
    "peak": "Multiply-adds alone",
}


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, *rows]
    widths = [max(3, *(len(line[i]) for line in lines)) for i in range(len(header))]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 20 else f"{value:.1f}" if value >= 2 else f"{value:.2f}"


class Results:
    def __init__(self, results: Iterable[Result]) -> None:
        """A cell that was timed in several turns gets the median of them."""
        turns: dict[tuple[str, str, str], list[Result]] = {}
        for result in results:
            turns.setdefault((result["table"], result["row"], result["column"]), []).append(result)
        self._tables: dict[str, dict[str, dict[str, Result]]] = {}
        for (table, row, column), found in turns.items():
            middle = sorted(found, key=lambda result: result["median"])[len(found) // 2]
            self._tables.setdefault(table, {}).setdefault(row, {})[column] = middle

    def rows(self, table: str, needing: str = "fastsde") -> dict[str, dict[str, Result]]:
        return {name: row for name, row in self._tables.get(table, {}).items() if needing in row}

    def speedups(self, table: str) -> dict[str, dict[str, float]]:
        return {
            name: {
                peer: row[peer]["median"] / row["fastsde"]["median"]
                for peer in NAMES
                if peer in row
            }
            for name, row in self.rows(table).items()
        }

    def limit(self) -> Result | None:
        return self.rows("limit").get("peak", {}).get("fastsde")

    def all_tables(self) -> dict[str, str]:
        tables = {
            "Training step: times faster than each peer": self._ratios("training"),
            "Inference: times faster than each peer": self._ratios("inference"),
            "Users' own modules, training step: times faster": self._ratios("captured"),
            "Brownian objects, adaptive steps and habits of f: times faster": self._ratios(
                "habits"
            ),
            "Heston and jumps: times faster than each peer": self._ratios("simulation"),
            "odeint and cdeint, training step: times faster": self._ratios("ordinary"),
            "Each row's own times, training step": self._own_times(),
            "Outside the kernel, in a warm training step on motions": self._host(),
            "Share of the processor's peak": self._share_of_limit(),
            "Seconds for the first training step, compilation included": self._first_calls(),
            "Grid of shapes: times faster than the fastest peer": self._grid(),
            "Few rows: times faster than each peer": self._few_rows(),
            "Cost of ten times the work": self._scaling(),
            "Extra peak memory on speech": self._memory(),
        }
        return {title: table for title, table in tables.items() if table.count("\n") > 1}

    def _ratios(self, table: str) -> str:
        speedups = self.speedups(table)
        peers = [peer for peer in NAMES if any(peer in row for row in speedups.values())]
        lines = [
            [name, figure(1000 * row["fastsde"]["median"])]
            + [figure(speedups[name][peer]) if peer in row else "" for peer in peers]
            for name, row in self.rows(table).items()
        ]
        header = ["Workload", "fastsde, ms", *map(NAMES.__getitem__, peers)]
        if any("built-in" in row for row in self.rows(table).values()):
            header.append("Time, of the built-in model's")
            for line, row in zip(lines, self.rows(table).values(), strict=True):
                own = row.get("built-in")
                line.append(figure(row["fastsde"]["median"] / own["median"]) if own else "")
        return markdown(header, lines)

    def _own_times(self) -> str:
        lines = []
        for name, row in self.rows("own times").items():
            own, shared = row["fastsde"]["median"], row.get("shared")
            lines.append(
                [name, figure(1000 * own), figure(own / shared["median"]) if shared else ""]
            )
        return markdown(["Solve", "fastsde, ms", "Time, of a shared grid's"], lines)

    def _host(self) -> str:
        lines = []
        for name, row in self.rows("host").items():
            result = row["fastsde"]
            parts = (result["median"] * result["shares"][part] for part in ("kernel", "host"))
            lines.append(
                [name, *(figure(1000 * part) for part in parts), str(result["operations"])]
            )
        return markdown(["Model", "Kernel, ms", "Host, ms", "PyTorch operations"], lines)

    def _share_of_limit(self) -> str:
        limit = self.limit()
        if limit is None:
            return ""
        rates = {name: _rate(row["fastsde"]) for name, row in self.rows("training").items()}
        for name, label in _BESIDE_THE_PEAK.items():
            for result in self._tables["limit"].get(name, {}).values():
                rates[label] = _rate(result)
        lines = [[name, figure(rate), f"{rate / _rate(limit):.0%}"] for name, rate in rates.items()]
        return markdown(["Workload", "Useful GFLOP/s", "Share"], lines)

    def _first_calls(self) -> str:
        rows = self.rows("training", "compiled")
        columns = [
            c
            for c in ("fastsde", "compiled", "jax", "diffrax")
            if all(c in row for row in rows.values())
        ]
        lines = [
            [name, *(figure(row[c]["first_call"]) for c in columns)] for name, row in rows.items()
        ]
        return markdown(["Workload", *(NAMES.get(column, column) for column in columns)], lines)

    def _grid(self) -> str:
        cells: dict[str, list[str]] = {}
        for name, speedups in self.speedups("grid").items():
            if speedups:
                peer = min(speedups, key=speedups.__getitem__)
                shape, _, depth = name.rpartition(", ")
                line = cells.setdefault(shape, [""] * 4)
                line[int(depth[0]) - 1] = f"{figure(speedups[peer])} ({NAMES[peer]})"
        header = ["Shape", "1 layer", "2 layers", "3 layers", "4 layers"]
        return markdown(header, [[shape, *line] for shape, line in cells.items()])

    def _few_rows(self) -> str:
        rows, peers = self.rows("few rows"), ("loop", "jax", "diffrax")
        lines = []
        for name, speedups in self.speedups("few rows").items():
            ours, full = rows[name]["fastsde"]["median"], rows.get(f"{name.rpartition(' ')[0]} 16")
            share = figure(ours / full["fastsde"]["median"]) if full else ""
            ratios = [figure(speedups[peer]) if peer in speedups else "" for peer in peers]
            lines.append([name, figure(1000 * ours), share, *ratios])
        return markdown(["Solve", "fastsde, ms", "Of batch 16's", *map(NAMES.get, peers)], lines)

    def _scaling(self) -> str:
        lines = [
            [
                name,
                *(
                    figure(row[c]["median"] / row["as it is"]["median"]) if c in row else ""
                    for c in ("steps", "batch")
                ),
            ]
            for name, row in self.rows("scaling", "as it is").items()
        ]
        return markdown(["Workload", "10 x steps", "10 x batch"], lines)

    def _memory(self) -> str:
        peaks = {
            name: row["peak"]["megabytes"] for name, row in self.rows("memory", "peak").items()
        }
        theirs = peaks.get("torchsde, training")
        lines = [
            [name, figure(peak), f"{peak / theirs:.1%}" if theirs else ""]
            for name, peak in peaks.items()
        ]
        return markdown(["Solve", "MB", "Of torchsde's"], lines)


def _rate(result: Result) -> float:
    return float(result["flops"] / result["median"] / 1e9)
