"""The simulator's estimate of one Euler step of each workload, on one multiprocessor of an H100.

    python -m bench.gpu.cycles [--profile FOLDER] [WORKLOAD ...]

These are no card's timings. A step's cost is that of 36 steps less that of 12, over 24.
"""

import argparse
import re
from pathlib import Path

import pytest
import torch

import fastsde
from bench.workloads import WORKLOADS, Case
from fastsde.kernels.cuda.team import H100, divide_up
from tests.simulated import SimulatedBackend

FEW, MANY = 12, 36


class WithoutSums(SimulatedBackend):
    """Backward takes its steps and fills its sheet, but does not add the sheet up."""

    def write(self, plan, itemsize):
        written = super().write(plan, itemsize)
        text, calls = re.subn(
            r" (add_gradients|add_blocks)\(task,", r" if (!task.one) \1(task,", written.text
        )
        assert calls or plan.backward is None
        return written._replace(text=text)


def runs(backend, workload, steps):
    """Those of the steps' own kernels. The time program's come first and last."""
    rows = divide_up(workload.batch, H100.multiprocessors)
    case = Case(workload._replace(batch=rows, points=steps + 1))
    backend.launches.clear()
    with pytest.MonkeyPatch.context() as patch:
        backend.install(patch)
        ys = fastsde.sdeint(case.model, case.y0, case.ts, None, "euler", case.dt, backend="cuda")
        ys[-1].sum().backward()
    names = [launch.name for launch in backend.launches]
    first_backward = names.index("backward")
    return [launch.run for launch in backend.launches[first_backward - 1 : first_backward + 1]]


def per_step(backend, workload):
    """For forward and backward: cycles, warp instructions, and the longer run."""
    return [
        (
            *(
                round((b.counts[k] - a.counts[k]) / (MANY - FEW))
                for k in ("cycles", "instructions")
            ),
            b,
        )
        for a, b in zip(runs(backend, workload, FEW), runs(backend, workload, MANY), strict=True)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["motions", "sepsis", "mujoco", "speech"])
    parser.add_argument("--profile", type=Path, help="a folder for the kernels' annotated listings")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("Simulated cycles (warp instructions) for one step\n")
    print(
        "| Workload | Forward | Backward | Backward, with the gradients' sums |\n"
        + "| --- " * 4
        + "|"
    )
    for name in arguments.workloads:
        forward, whole = per_step(SimulatedBackend(multiprocessors=1), WORKLOADS[name])
        _, backward = per_step(WithoutSums(multiprocessors=1), WORKLOADS[name])
        cells = [f"{cycles:,} ({issued:,})" for cycles, issued, _ in (forward, backward, whole)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
        if arguments.profile:
            for label, (_, _, run) in (("forward", forward), ("backward", whole)):
                (arguments.profile / f"{name}.{label}.txt").write_text(run.profile())


if __name__ == "__main__":
    main()
