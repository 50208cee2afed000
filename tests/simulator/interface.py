"""Builds and loads the C++ in native/. The structures are those of native/launch.h."""

import ctypes
import functools
import os
import subprocess
from ctypes import POINTER, c_char, c_char_p, c_int64, c_uint64, c_void_p
from pathlib import Path

from tests.simulator.cache import cached

SOURCES = Path(__file__).with_name("native")
FLAGS = [
    *("-std=c++17", "-O2", "-march=native", "-shared", "-fPIC", "-fvisibility-inlines-hidden"),
    *("-Wall", "-Wextra", "-Werror"),
    *("-frounding-math", "-ffp-contract=off", "-fno-math-errno"),
]
RESERVED_SHARED = 1024
SHARED_WINDOW, LOCAL_WINDOW = 0xFFF00000 << 32, 0xFFE00000 << 32
CONSTANT_BANKS = 5
COUNTERS = ("cycles", "wavefronts", "conflicts", "l2_sectors", "taken_branches")


def _integers(*names):
    return [(name, c_int64) for name in names]


class Range(ctypes.Structure):
    _fields_ = (("begin", c_uint64), ("end", c_uint64))


class Latencies(ctypes.Structure):
    _fields_ = _integers("shared", "l1", "l2", "constant", "slow_unit", "taken_branch", "barrier")


class Launch(ctypes.Structure):
    _fields_ = (
        *_integers("blocks", "threads", "together", "shared_bytes", "stack_bytes", "l1_bytes"),
        ("latencies", Latencies),
        ("banks", Range * CONSTANT_BANKS),
        ("ranges", POINTER(Range)),
        *_integers("range_count", "writable_count"),
    )


class Report(ctypes.Structure):
    _fields_ = (
        *_integers(*COUNTERS),
        ("issued_by_warp", c_int64 * 32),
        ("executed", c_void_p),
        ("waited", c_void_p),
        ("fault_instruction", c_int64),
        ("fault", c_char * 256),
    )


@functools.cache
def library():
    command = [os.environ.get("CXX", "g++"), *FLAGS]
    # The predefined macros tell the compiler's version and what -march=native means here.
    target = subprocess.check_output([*command, "-dM", "-E", "-x", "c++", os.devnull])
    sources = [path.read_bytes() for path in sorted(SOURCES.iterdir())]

    def build(path):
        subprocess.run([*command, SOURCES / "interface.cpp", "-o", path], check=True)

    key = b"".join([repr(command).encode(), target, *sources])
    loaded = ctypes.CDLL(str(cached(key, ".so", build)))
    loaded.parse_code.argtypes, loaded.parse_code.restype = [c_char_p], c_void_p
    loaded.free_code.argtypes, loaded.free_code.restype = [c_void_p], None
    loaded.run_code.argtypes = [c_void_p, POINTER(Launch), POINTER(Report)]
    loaded.run_code.restype = None
    return loaded
