"""Times one contender's training step on each workload, and prints a line of JSON for each."""

import argparse
import functools
import json
import statistics
import time
from collections.abc import Callable

import torch

from bench import peers
from bench.workloads import WORKLOADS, Case, Workload

_SECONDS_PER_WORKLOAD = 0.5


def fused(case: Case, backend: str) -> peers.Work:
    return peers.fused(case, train=True, backend=backend)


def loop_in_a_graph(case: Case) -> peers.Work:
    work = peers.plain_loop(case, train=True)
    if not case.y0.is_cuda:
        return work
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    with torch.cuda.graph(graph, stream=stream):
        work()
    return graph.replay


def jax_scan(case: Case) -> peers.Work:
    import jax

    if case.y0.is_cuda and jax.default_backend() != "gpu":
        raise RuntimeError("JAX is installed without GPU support.")
    # On a GPU its default is TF32, which the other contenders do not use.
    jax.config.update("jax_default_matmul_precision", "highest")
    return peers.jax_scan(case, train=True)


CONTENDERS: dict[str, Callable[[Case], peers.Work]] = {
    "cuda": functools.partial(fused, backend="cuda"),
    "triton": functools.partial(fused, backend="triton"),
    "torchsde": functools.partial(peers.with_torchsde, train=True),
    "graph": loop_in_a_graph,
    "jax": jax_scan,
}


def measure(work: peers.Work, device: str, budget: float) -> list[float]:
    """Seconds for each call after the first, from an idle device until it is idle again."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    work()
    wait()
    seconds: list[float] = []
    while not seconds or sum(seconds) < budget:
        start = time.perf_counter()
        work()
        wait()
        seconds.append(time.perf_counter() - start)
    return seconds


def shrunk(workload: Workload) -> Workload:
    return workload._replace(batch=2, points=3, channels=2, width=4, layers=1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", choices=CONTENDERS)
    parser.add_argument("--rehearse", action="store_true", help="tiny shapes on the CPU")
    arguments = parser.parse_args()
    device, budget = ("cpu", 0.0) if arguments.rehearse else ("cuda", _SECONDS_PER_WORKLOAD)
    if arguments.rehearse and arguments.contender == "cuda":
        import pytest

        from tests.shim import ShimBackend

        ShimBackend().install(pytest.MonkeyPatch())

    failed = False
    # Fewest steps first, so that a time limit costs the fewest results.
    for workload in sorted(WORKLOADS.values(), key=lambda workload: workload.points):
        record: dict[str, object] = {"workload": workload.name}
        try:
            case = Case(shrunk(workload) if arguments.rehearse else workload, device)
            seconds = measure(CONTENDERS[arguments.contender](case), device, budget)
            record.update(median_ms=1000 * statistics.median(seconds), calls=len(seconds))
        except Exception as error:
            record["error"] = f"{type(error).__name__}: {error}"
            failed = True
        print(json.dumps(record), flush=True)
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
