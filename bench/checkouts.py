"""Times training steps under this checkout of fastsde and another, beside torchsde and JAX.

    python -m bench.checkouts FOLDER

FOLDER holds the other `fastsde` package, with its engine built. Each contender has a process of its
own, all run this folder's benchmark code, and they take short turns.
"""

import argparse
import importlib
import importlib.util
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from bench.tables import NAMES, figure, markdown

# Row -> the workload, and whether it is written as a user's module.
MODELS = {
    "motions, built in": ("motions", False),
    "motions, a user's module": ("motions", True),
    "sepsis, a user's module": ("sepsis", True),
}
ONE_STEP = "one step in all"
ROWS = [
    *MODELS,
    ONE_STEP,
    "context[int(searchsorted(ts, t))]",
    "a call counter",
    "the gradient of a potential",
    "a bm",
    "adaptive srk, tolerance 1e-3",
    "adaptive srk, default tolerance",
]
_TURN_SECONDS = 0.1

# In a contender's process, its work for the row that is being timed.
_work = None


def _import_from(folder: Path) -> None:
    sys.path.insert(0, str(folder))
    found = Path(importlib.import_module("fastsde").__file__)
    sys.path.pop(0)
    if found.parents[1] != folder:
        raise ImportError(f"fastsde came from {found}, not from {folder}.")


def _prepare(row: str, contender: str) -> None:
    # Imported here, since these import fastsde.
    from bench import habits, peers, user_models, workloads

    global _work
    if contender == "loop":
        _work = habits.one_step_by_hand()
    elif row not in MODELS:
        _work = habits.training_step(row, importlib.import_module(contender))
    else:
        name, is_users = MODELS[row]
        case = workloads.Case(workloads.WORKLOADS[name])
        options = {"sde": user_models.PlainGSDE(case)} if is_users and contender != "jax" else {}
        _work = peers.CONTENDERS[contender](case, True, **options)
    for _ in range(3):
        _work()


def _take_turn() -> float:
    seconds, end = [], time.perf_counter() + _TURN_SECONDS
    while not seconds or time.perf_counter() < end:
        start = time.perf_counter()
        _work()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def compare(other: Path, rows: list[str], turns: int, peers: list[str]) -> str:
    here, context = Path(__file__).resolve().parents[1], multiprocessing.get_context("spawn")
    columns = {"this": "fastsde", "other": "fastsde"} | {peer: peer for peer in peers}
    pools = {
        column: ProcessPoolExecutor(
            1, context, _import_from, (other if column == "other" else here,)
        )
        for column in columns
    }
    lines = []
    for row in rows:
        has_row = {"jax": row in MODELS, "loop": row == ONE_STEP}
        seconds = {column: [] for column in columns if has_row.get(column, True)}
        for column in seconds:
            pools[column].submit(_prepare, row, columns[column]).result()
        for _ in range(turns):
            for column, found in seconds.items():
                found.append(pools[column].submit(_take_turn).result())
        ours = seconds.pop("this")
        ratios = {
            column: figure(statistics.median(a / b for a, b in zip(found, ours, strict=True)))
            for column, found in seconds.items()
        }
        theirs = (ratios.get(column, "") for column in ["other", *peers])
        lines.append([row, figure(1000 * statistics.median(ours)), *theirs])
    for pool in pools.values():
        pool.shutdown()
    return markdown(["Times faster than", "ms", "the other", *map(NAMES.get, peers)], lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", default="", help="only the rows whose names hold this text")
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--no-peers", action="store_true", help="leave out torchsde and JAX")
    given = parser.parse_args()
    if not (given.folder / "fastsde" / "__init__.py").exists():
        parser.error(f"{given.folder} holds no fastsde package.")
    rivals = ["torchsde", *["jax"] * bool(importlib.util.find_spec("jax")), "loop"]
    chosen = [row for row in ROWS if given.rows in row]
    print(compare(given.folder.resolve(), chosen, given.turns, [] if given.no_peers else rivals))
