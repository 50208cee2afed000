"""The kernels of the simulator's own tests."""

import functools
import struct
from pathlib import Path

import torch
from cuda.bindings import nvrtc

from tests.simulator import Module
from tests.simulator.cache import cached


def _checked(status, *results):
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, status
    return results[0] if results else None


def compile_cubin(source, *flags):
    options = [flag.encode() for flag in ("-std=c++17", "--fmad=false", *flags)]

    def write(path):
        program = _checked(*nvrtc.nvrtcCreateProgram(source, b"kernels.cu", 0, [], []))
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytes(_checked(*nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(*nvrtc.nvrtcGetProgramLog(program, log))
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
        cubin = bytes(_checked(*nvrtc.nvrtcGetCUBINSize(program)))
        _checked(*nvrtc.nvrtcGetCUBIN(program, cubin))
        _checked(*nvrtc.nvrtcDestroyProgram(program))
        path.write_bytes(cubin)

    key = source + repr((options, nvrtc.nvrtcVersion())).encode()
    return cached(key, ".cubin", write).read_bytes()


@functools.cache
def module_of(file_name):
    return Module(compile_cubin(Path(__file__).with_name(file_name).read_bytes(), "-arch=sm_90"))


def launch(module, name, blocks, threads, *arguments, **options):
    """Launches with tensors and ints as arguments. It may write those that are not `read_only`."""
    tensors = [a for a in arguments if torch.is_tensor(a)]
    memory = [t for t in tensors if not any(t is other for other in options.get("read_only", ()))]
    layout = "".join("P" if torch.is_tensor(a) else "i" for a in arguments)
    values = [a.data_ptr() if torch.is_tensor(a) else a for a in arguments]
    return module.launch(name, blocks, threads, 0, struct.pack(layout, *values), memory, **options)
