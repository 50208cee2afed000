"""`make gpu`: builds, tests and times fastsde on this machine's GPU, and writes one result file.

It installs nothing into the Python that runs it, and carries on past any failure.
"""

import argparse
import datetime
import importlib.util
import math
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).resolve().parents[2])

from bench.gpu.report import report
from bench.gpu.stages import Outcome, Runner, Stage

ROOT = Path(__file__).resolve().parents[2]
PYTHON = sys.executable

# Those that need torch come without their dependencies, so that this machine's torch is kept.
_BESIDE_TORCH = ("torchsde", "torchcde", "trampoline", "torchdiffeq")
_TOOLS = ("setuptools", "pybind11", "cmake", "scipy", "pytest", "hypothesis", "xxhash")
_SOURCES = (
    "fastsde",
    "kernels",
    "csrc",
    "CMakeLists.txt",
    "setup.py",
    "pyproject.toml",
    "README.md",
)
_CHECKS = ("tests", "bench", "csrc", "pyproject.toml")
# A rehearsal may have a sixth of a GPU machine's cores.
_REHEARSAL_SLOWDOWN = 6

_PIP = (PYTHON, "-m", "pip", "install", "--no-compile", "--disable-pip-version-check")
_PYTEST = (PYTHON, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider")
_BUILD = (*_PIP, "--no-index", "--no-deps", "--no-build-isolation", "--target", ".", "./source")
_SANITIZED_TESTS = (*_PYTEST, "tests/backends/test_gpu.py", "-k", "full_sized and (cuda or 32-32)")
_TIMING = (PYTHON, "-m", "bench.gpu.timing")
_ONE_THREAD = {"OMP_NUM_THREADS": "1"}
_DOCTOR = Stage("doctor", 130, (PYTHON, "-m", "fastsde", "doctor"))
# Contender -> seconds. Triton is last, so that it gets all that is left if it must still compile.
_TIMINGS = {"cuda": 40, "torchsde": 50, "graph": 45, "jax": 35, "torch": 20, "triton": 100}

BUILD = Stage("build", 70, _BUILD)


def copy(names: tuple[str, ...], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        if (ROOT / name).is_dir():
            ignore = shutil.ignore_patterns("*.so", "__pycache__")
            shutil.copytree(ROOT / name, folder / name, ignore=ignore)
        else:
            shutil.copy(ROOT / name, folder)


def is_missing(name: str) -> bool:
    return not (shutil.which(name) if name == "cmake" else importlib.util.find_spec(name))


def dependency_stages(wheels: Path | None) -> Iterator[Stage]:
    pip = (*_PIP, "--target", "site")
    if wheels:
        files = sorted(map(str, wheels.resolve().glob("*.whl")))
        yield Stage("install wheels", 15, (*pip, "--no-index", "--no-deps", *files))
        return
    if missing := list(filter(is_missing, _BESIDE_TORCH)):
        yield Stage("install peers", 5, (*pip, "--no-deps", *missing))
    if missing := list(filter(is_missing, _TOOLS)):
        yield Stage("install tools", 10, (*pip, *missing))


def files_with_gpu_tests() -> list[str]:
    """The others take long to collect, and may import what this machine lacks."""
    runs_on_gpu = re.compile(r"mark\.gpu|params=TARGETS|def test\w*\([^)]*\btarget\b")
    files = sorted((ROOT / "tests").rglob("test_*.py"))
    return [str(file.relative_to(ROOT)) for file in files if runs_on_gpu.search(file.read_text())]


def groups() -> Iterator[list[Stage]]:
    """Correctness first. Checks share the card, and each timing has it to itself."""
    files = (*files_with_gpu_tests(), "--continue-on-collection-errors", "-m", "gpu")
    checks = [_DOCTOR]
    # Compiling kernels takes most of the processors.
    for name, selection, share in (("cuda", "not triton", 0.45), ("triton", "triton", 0.45)):
        workers = min(10, math.ceil(share * len(os.sched_getaffinity(0))))
        parallel = () if is_missing("xdist") else ("-n", str(workers))
        command = (*_PYTEST, *parallel, *files, "-k", selection)
        checks.append(Stage(f"test {name}", _DOCTOR.seconds, command, _ONE_THREAD, " passed"))
        checks.append(Stage(f"compile {name}", _DOCTOR.seconds, (*_TIMING, name, "--compile")))
    yield checks
    yield [sanitizer_stage(tool) for tool in ("memcheck", "racecheck", "synccheck")]
    for name, seconds in _TIMINGS.items():
        yield [Stage(f"time {name}", seconds, (*_TIMING, name))]


def sanitizer_stage(tool: str) -> Stage:
    # memcheck takes Triton's kernels too, and sees an overrun only if torch pools no memory.
    everything = tool == "memcheck"
    command = (
        *("compute-sanitizer", "--tool", tool, "--error-exitcode", "1"),
        *(() if everything else ("--kernel-name", "regex=^(forward|backward|finish|jump)$")),
        *_SANITIZED_TESTS,
    )
    environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if everything else {}
    return Stage(tool, 45, command, environment, " passed")


def rehearsed_groups() -> Iterator[list[Stage]]:
    """In few processes, since each takes longer to import torch than to do its work."""
    # No sanitizer can run, but pytest fails unless the selection finds its tests.
    selection = Stage("find the sanitizers' tests", 45, (*_SANITIZED_TESTS, "--collect-only"))
    parity = (
        *_PYTEST,
        "tests/backends/test_parity_models.py",
        "-k",
        "cuda-simulated-chosen and inference",
        "--whole-matrix",
    )
    yield [_DOCTOR, Stage("test", 45, parity, _ONE_THREAD, " passed"), selection]
    contenders = [name for name in _TIMINGS if name != "jax" or not is_missing("jax")]
    yield [Stage("time", 120, (PYTHON, "-m", "bench.gpu.rehearsal", *contenders), _ONE_THREAD)]


def first_line(*command: str) -> str | None:
    try:
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=3)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if result.returncode else result.stdout.partition("\n")[0]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheels", type=Path, help="a folder of wheels for what is missing here")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with tiny shapes")
    parser.add_argument("--installed", action="store_true", help="use the installed fastsde")
    parser.add_argument("--folder", type=Path, default=ROOT / "build", help="where to work")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    rehearse = arguments.rehearse
    folder = arguments.folder.resolve() / "gpu-run"
    shutil.rmtree(folder, ignore_errors=True)
    # The package is installed beside a copy of its tests, which therefore see what a user gets.
    copy(_CHECKS, folder)
    if rehearse:
        # Shares the simulator's build with the test suite.
        (ROOT / "build/simulator").mkdir(parents=True, exist_ok=True)
        (folder / "build").mkdir()
        (folder / "build/simulator").symlink_to(ROOT / "build/simulator")

    paths = (folder / "site/bin", Path(PYTHON).parent, os.environ["PATH"], "/usr/local/cuda/bin")
    os.environ["PATH"] = os.pathsep.join(map(str, paths))
    modules = filter(None, (str(folder / "site"), os.environ.get("PYTHONPATH")))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(modules), "PYTHONUNBUFFERED": "1"}

    card = first_line("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
    name, _, driver = (card or "No GPU found, none").rpartition(", ")
    commit = first_line("git", "describe", "--always", "--dirty") or "unknown"
    title = f"{name}, driver {driver}"
    result = ROOT / "bench/gpu/results" / f"{re.sub(r'[^a-z0-9]+', '-', name.lower())}.md"
    if rehearse:
        title, result = "REHEARSAL on the CPU: no figure here is a GPU's", folder / "rehearsal.md"
    elif card is None:
        result = folder / result.name
    title += f" ({datetime.date.today()}, commit {commit})"
    results = [result, *([Path(os.environ["OUT"]) / result.name] if os.environ.get("OUT") else [])]

    def publish(outcomes: list[Outcome]) -> None:
        for path in results:
            path.parent.mkdir(parents=True, exist_ok=True)
            # Swapped in whole, so that a run which is killed leaves what it had.
            path.with_suffix(".draft").write_text(report(title, outcomes))
            path.with_suffix(".draft").replace(path)

    runner = Runner(folder, environment, publish)

    def run(*group: Stage) -> bool:
        scale = _REHEARSAL_SLOWDOWN if rehearse else 1
        return runner.run(*(stage._replace(seconds=stage.seconds * scale) for stage in group))

    for stage in dependency_stages(arguments.wheels):
        run(stage)
    if not arguments.installed:
        copy(_SOURCES, folder / "source")
        run(BUILD)
    for group in rehearsed_groups() if rehearse else groups():
        run(*group)
    print(f"Wrote {result}. Full logs are in {folder}.")
    return int(not all(outcome.passed for outcome in runner.outcomes.values()))


if __name__ == "__main__":
    raise SystemExit(main())
