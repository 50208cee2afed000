"""Writes docs/performance.md and its chart from the output of `pytest bench/ --benchmark-json`."""

import json
import sys
from importlib.metadata import version
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from bench.tables import NAMES, Results, markdown
from bench.workloads import WORKLOADS
from fastsde.backends import cpu

DOCS = Path(__file__).parents[1] / "docs"

PAGE = """\
# Performance

`make performance` measures everything on this page in one run, and writes it. All figures are
from a CPU; [none exists for a GPU](gpu.md).

![Speed-up of a training step over each peer](performance.svg)

## Method

{hardware}

A training step is an Euler solve of a float32 GSDE, a loss on the final state and the gradients of
all weights, Python included. Each figure is a ratio of median times from the same run, in which the
contenders take turns; below 1, fastsde loses. On a shared virtual machine, a ratio can move by a
third between runs. The first step of `torch.compile` is shortened by its cache from earlier runs.

{workloads}

Every contender draws fresh noise and evaluates the spline within the timed call.

| Peer | Its setting |
| --- | --- |
| torchsde | `dt` a power of two, so no sliver of a last step; Brownian motion told `dt` |
| PyTorch loop | By hand: noise drawn at once, and all that is free of the state computed first |
| torch.compile | That loop with its step compiled. In the grid, only from width 256 and batch 128 |
| JAX scan | The same in one jitted `lax.scan`, with its coefficients already time-major |
| diffrax | Jitted, with noise drawn at once and a checkpoint at every step |

The peak is the rate of a loop of fused multiply-adds on registers, in the widest instruction set
and on every thread. Useful work is 2 B T (3 (layers + 1) H² + 2 C H) flops: noise, activations and
recomputation do not count. Memory is the rise in peak resident size during one step.

Users' modules are recorded at every solve, and that cost is included; their JAX scan is the
built-in model's. The latent SDE has a state of
4, layers of 128 and a batch of 256. With general noise or a controlled term, a layer gives each of
256 rows a 64 x 16 matrix at each of 49 steps, which multiplies 16 Brownian motions or the
derivative of a path; there the PyTorch loop calls the module's own f and g. The grid and the few
rows have 50 points and 8 channels, and leave out torchsde, which does all that the loop does.

The habits are those of a two-layer SDE of batch 32 and width 32, over 128 steps. With a `bm`, each
library builds its own `BrownianInterval` within the timed call. Host time is all of a step but the
engine's calls, and its operations include those of the loss and of autograd.

The ODEs' field is Linear, ReLU, Linear and tanh, with outputs at 50 times from 0 to 5, which are
also rk4's steps. The CDEs' gives a matrix for 8 channels of a Hermite spline. torchdiffeq and
torchcde run without their adjoint, which is slower. diffrax has the same rk4, and its own
controller for dopri5.

Own times are new at every call, and the shared grid beside them has as many steps. A GSDE takes one
step for each interval; the other solves have 12 outputs in each row.

`python -m bench.checkouts FOLDER` times the small solves beside another checkout of fastsde.

Two costs explain the weakest figures. Every solve spends a fixed time in Python and small PyTorch
operations, which is most of a small one. And a solve whose
[tape would pass its budget](solver.md#memory) computes its forward pass twice, a third more work,
so it cannot reach more than three quarters of the peak. That is so of speech, of the grid's largest
shapes, and of the tenfold versions of long, sepsis and mujoco but not of their originals.

{tables}
"""


def draw_chart(results: Results) -> None:
    speedups = results.speedups("training")
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    peers = {peer: label for peer, label in NAMES.items() if peer in speedups["motions"]}
    for offset, (peer, label) in enumerate(peers.items()):
        places = [i + 0.17 * (offset - 2) for i in range(len(speedups))]
        bars = axes.bar(places, [row[peer] for row in speedups.values()], 0.16, label=label)
        axes.bar_label(
            bars, fmt=lambda ratio: f"{ratio:.0f}" if ratio >= 10 else f"{ratio:.1f}", fontsize=7
        )
    axes.set(yscale="log", ylabel="times faster than the peer")
    axes.set_ylim(bottom=0.8)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(speedups)), list(speedups))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.legend(frameon=False, ncols=2)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fastsde"}):
        figure.savefig(DOCS / "performance.svg", metadata={"Date": None})


def main(path: Path) -> None:
    run = json.loads(path.read_text())
    results = Results(
        {"median": b["stats"]["median"], **b["extra_info"]} for b in run["benchmarks"]
    )
    limit, machine = results.limit(), run["machine_info"]
    assert limit is not None
    packages = ", ".join(
        f"{name} {version(name)}"
        for name in ("torch", "torchsde", "torchdiffeq", "torchcde", "jax", "diffrax")
    )
    hardware = (
        f"{machine['cpu']['brand_raw']}, {limit['threads']} threads, "
        f"{cpu.instruction_set()} kernels, "
        f"{machine['system']}.\nPython {machine['python_version']}, {packages}."
    )
    shapes = [list(map(str, workload)) for workload in WORKLOADS.values()]
    workloads = markdown(
        ["Workload", "Batch B", "Points T", "Channels C", "Width H", "Layers"], shapes
    )
    tables = "\n\n".join(f"## {title}\n\n{table}" for title, table in results.all_tables().items())
    draw_chart(results)
    (DOCS / "performance.md").write_text(
        PAGE.format(hardware=hardware, workloads=workloads, tables=tables)
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
