"""Prints the table of docs/triton.md: python -m tests.kernels.triton.figures"""

import os

from bench.workloads import WORKLOADS
from fastsde.kernels.triton.build import A100
from fastsde.kernels.triton.generator import Precision
from tests.kernels.triton.worker import H100, compile_workload

if __name__ == "__main__":
    os.environ["TRITON_DUMP_PTXAS_LOG"] = "1"
    for name in WORKLOADS:
        cells = [name]
        for card in (A100, H100):
            reports = compile_workload(card, Precision(32), name)
            cells.append(f"{max(report.shared_memory for report in reports) / 1024:.1f}")
            cells.append(str(max(report.spilled_bytes for report in reports)))
        print(f"| {' | '.join(cells)} |")
