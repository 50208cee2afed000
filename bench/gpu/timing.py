"""Times one contender's training steps, and prints each result at once as a line of JSON."""

import argparse
import functools
import json
import re
import statistics
import time
from collections.abc import Callable, Iterable

from torch import cuda, profiler
from torch.autograd import DeviceType

from bench import peers
from bench.gpu import cases

_OUR_KERNELS = re.compile(r"^(forward|backward|finish|jump)$|^sde_|^jump_step")

Figures = dict[str, float]


def times(work: peers.Work, budget: float) -> Figures:
    """Each call runs from an idle device until it is idle again."""

    def call() -> tuple[float, float]:
        start = time.perf_counter()
        work()
        queued = time.perf_counter()
        cuda.synchronize()
        return queued - start, time.perf_counter() - start

    _, first = call()
    held = cuda.memory_allocated()
    cuda.reset_peak_memory_stats()
    calls, end = [], time.perf_counter() + budget
    while not calls or time.perf_counter() < end:
        calls.append(call())
    host, wall = (1000 * statistics.median(column) for column in zip(*calls, strict=True))
    peak = (cuda.max_memory_allocated() - held) / 2**20
    return {
        "median_ms": wall,
        "calls": len(calls),
        "host_ms": host,
        "first_s": first,
        "peak_mb": peak,
    }


def kernels(work: peers.Work, device: str) -> Figures:
    activity = getattr(profiler.ProfilerActivity, device.upper())
    with profiler.profile(activities=[activity]) as profile:
        work()
        cuda.synchronize()
    events = [e for e in profile.events() if e.device_type == getattr(DeviceType, device.upper())]
    if not events:
        raise RuntimeError("The profiler saw no kernel.")
    figures = {"our_kernels_ms": 0.0, "other_kernels_ms": 0.0, "launches": len(events)}
    for event in events:
        whose = "our" if _OUR_KERNELS.search(event.name) else "other"
        figures[f"{whose}_kernels_ms"] += event.time_range.elapsed_us() / 1000
    return figures


def run(contender: str, entries: Iterable[cases.Entry], device: str, budget: float) -> bool:
    """Whether everything could be measured."""
    works: dict[str, peers.Work] = {}

    def make_and_time(entry: cases.Entry) -> Figures:
        work = entry.make(contender, entry.workload, device)
        figures = times(work, budget)
        if contender in cases.FUSED:
            works[entry.name] = work
        return figures

    def record(name: str, measure: Callable[[], Figures]) -> bool:
        try:
            figures: Figures | dict[str, str] = measure()
        except Exception as error:
            figures = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps({"case": name, "contender": contender, **figures}), flush=True)
        return "error" not in figures

    chosen = (entry for entry in entries if contender in entry.contenders)
    done = [record(entry.name, functools.partial(make_and_time, entry)) for entry in chosen]
    # Afterwards, since launches can stay slower once the profiler has run.
    done += [record(name, functools.partial(kernels, work, device)) for name, work in works.items()]
    return all(done)


def compile_kernels(contender: str, entries: Iterable[cases.Entry], device: str) -> None:
    """Takes each step once, which leaves Triton's kernels in its cache on disk."""
    for entry in entries:
        entry.make(contender, entry.workload, device)()
        print(f"Compiled {entry.name}.", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender")
    parser.add_argument("--compile", action="store_true", help="time nothing")
    arguments = parser.parse_args()
    if arguments.compile:
        compile_kernels(arguments.contender, cases.entries(), "cuda")
    else:
        raise SystemExit(not run(arguments.contender, cases.entries(), "cuda", budget=0.3))
