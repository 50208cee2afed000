"""Builds csrc/cuda for the host, with the sanitizer that this process has loaded, if any."""

import ctypes
import fcntl
import functools
import hashlib
import importlib.util
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11

ROOT = Path(__file__).parents[2]
SHIM, ENGINE, FOLDER = ROOT / "tests/shim", ROOT / "csrc/cuda", ROOT / "build/shim"

_COMPILER = os.environ.get("CXX", "g++")
_FLAGS = [
    *("-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-fcf-protection=none"),
    *("-Wall", "-Wextra", "-Werror", "-Wno-unknown-pragmas", f"-I{SHIM}", f"-I{ROOT / 'csrc'}"),
]
# A misaligned 16-byte access faults on a GPU, and passes unnoticed on a CPU.
_SANITIZER_FLAGS = {
    None: [],
    "asan": [
        "-g1",
        "-fsanitize=address,alignment,signed-integer-overflow",
        "-fno-sanitize-recover",
    ],
    "tsan": ["-g1", "-fsanitize=thread"],
}


def sanitizer():
    process = ctypes.CDLL(None)
    return next((name for name in ("asan", "tsan") if hasattr(process, f"__{name}_init")), None)


@functools.cache
def engine():
    """The module `fastsde._cuda`, as the host compiler builds it."""
    spec = importlib.util.spec_from_file_location("tests.shim._cuda", _library(sanitizer()))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _library(sanitizer):
    python = [f"-isystem{path}" for path in (pybind11.get_include(), sysconfig.get_path("include"))]
    flags = _SANITIZER_FLAGS[sanitizer]
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        objects = [
            _make("bindings.o", "-c", ENGINE / "bindings.cpp", *python),
            _make("fibers.o", "-c", SHIM / "fibers.cpp", "-O2"),
            _make("engine.o", "-c", "-xc++", ENGINE / "engine.cu", "-O1", *flags),
        ]
        return _make("engine.so", "-shared", *objects, *flags)


def _make(name, *arguments):
    """The compiler's output, which is kept until a source or the command changes."""
    command = [_COMPILER, *_FLAGS, *map(str, arguments)]
    # The rehearsal's copy of this file shares the builds: it has another ROOT, and the same Python.
    portable = " ".join(command).replace(sys.prefix, "").replace(str(ROOT), "")
    digest = hashlib.sha256(portable.encode())
    for folder in (SHIM, ENGINE, ROOT / "csrc/shared"):
        for source in sorted(folder.glob("*.[ch]*")):
            digest.update(source.read_bytes())
    output = FOLDER / f"{digest.hexdigest()[:16]}-{name}"
    if not output.exists():
        environment = {key: value for key, value in os.environ.items() if key != "LD_PRELOAD"}
        partial = output.with_suffix(".partial")
        subprocess.run([*command, "-o", partial], check=True, env=environment)
        partial.rename(output)
    return output


if __name__ == "__main__":
    for name in _SANITIZER_FLAGS:
        _library(name)
