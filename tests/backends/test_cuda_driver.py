"""The calls to CUDA's driver, through the real bindings, into a stand-in for its library."""

import ctypes
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

# The bindings ask this one function for all the others.
STAND_IN = """
void* (*find)(const char*);
int cuGetProcAddress_v2(const char* name, void** found, int, unsigned long, int*) {
    *found = find(name);
    return 0;
}
"""
POINTER, NUMBER = ctypes.c_void_p, ctypes.c_uint
CONTEXT, MODULE, STREAM = 0xC0, 0xD0, 0xE0


def test_a_solve_reaches_the_driver_as_its_documentation_asks(tmp_path):
    library = tmp_path / "libcuda.so.1"
    command = ["c++", "-shared", "-fPIC", "-xc++", "-", "-Wl,-soname,libcuda.so.1", "-o", library]
    subprocess.run(command, input=f'extern "C" {{{STAND_IN}}}', text=True, check=True)
    script = f"from {__name__} import solve; solve({str(library)!r})"
    environment = {**os.environ, "LD_LIBRARY_PATH": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


class Card:
    """A method for each function of the driver. Kernels run in the simulator."""

    def __init__(self, load, launch):
        self.load, self.launch = load, launch
        self.contexts, self.kernels, self.limits = [], [], {}
        self.status, self.callbacks = 0, []

    def find(self, name):
        method = getattr(self, name.decode(), None)
        if method is None:
            return None

        def call(*arguments):
            try:
                method(*arguments)
            except Exception:
                sys.excepthook(*sys.exc_info())
                return 1
            return self.status if name == b"cuLaunchKernel" else 0

        self.callbacks.append(
            ctypes.CFUNCTYPE(ctypes.c_int, *method.__annotations__.values())(call)
        )
        return ctypes.cast(self.callbacks[-1], POINTER).value

    def cuInit(self, flags: NUMBER):
        assert flags == 0

    def cuDeviceGet(self, device: POINTER, index: NUMBER):
        NUMBER.from_address(device).value = index

    def cuDevicePrimaryCtxRetain(self, context: POINTER, device: NUMBER):
        POINTER.from_address(context).value = CONTEXT + device

    def cuCtxPushCurrent(self, context: POINTER):
        self.contexts.append(context)

    def cuCtxPopCurrent(self, context: POINTER):
        self.contexts.pop()

    def cuModuleLoadData(self, module: POINTER, image: POINTER):
        assert self.contexts == [CONTEXT + 1]
        assert ctypes.string_at(image, len(self.image)) == self.image
        POINTER.from_address(module).value = MODULE

    def cuModuleGetFunction(self, function: POINTER, module: POINTER, name: ctypes.c_char_p):
        assert module == MODULE
        self.kernels.append(self.load(self.image, [name.decode()])[name.decode()])
        POINTER.from_address(function).value = len(self.kernels)

    def cuFuncSetAttribute(self, function: POINTER, attribute: NUMBER, value: NUMBER):
        assert attribute == 8  # The most dynamic shared memory.
        self.limits[function] = value

    def cuLaunchKernel(
        self,
        function: POINTER,
        blocks: NUMBER,
        grid_y: NUMBER,
        grid_z: NUMBER,
        threads: NUMBER,
        block_y: NUMBER,
        block_z: NUMBER,
        shared: NUMBER,
        stream: POINTER,
        arguments: POINTER,
        extra: POINTER,
    ):
        assert (self.contexts, stream, extra) == ([CONTEXT + 1], STREAM, None)
        assert grid_y == grid_z == block_y == block_z == 1
        assert shared <= self.limits[function]
        module, name = self.kernels[function - 1]
        size = module.kernels[name].parameter_bytes
        argument = ctypes.string_at(POINTER.from_address(arguments).value, size)
        self.launch((module, name), blocks, threads, shared, argument)


def solve(library):
    from fastsde.backends import cuda_driver
    from fastsde.kernels.cuda import compiler
    from fastsde.kernels.cuda.team import H100
    from tests.simulated import SimulatedBackend
    from tests.support import assert_same_solve, run_program

    patch = pytest.MonkeyPatch()
    backend = SimulatedBackend().install(patch)
    card = Card(backend.driver.load, backend.driver.launch)
    find = ctypes.CFUNCTYPE(POINTER, ctypes.c_char_p)(card.find)
    POINTER.in_dll(ctypes.CDLL(library), "find").value = ctypes.cast(find, POINTER).value
    compiled = compiler.compiled
    patch.setattr(compiler, "compiled", lambda *a: vars(card).setdefault("image", compiled(*a)))
    patch.setattr(cuda_driver, "card_of", lambda device: H100)
    streams = {1: SimpleNamespace(cuda_stream=STREAM)}
    patch.setattr(torch.cuda, "current_stream", streams.get)
    real = cuda_driver.Driver(1)
    # The simulated one stays, since it lists the tensors that a kernel may touch.
    backend.driver.load, backend.driver.launch = real.load, real.launch

    y0, scale = (torch.randn(shape, requires_grad=True) for shape in ((9, 5), (5,)))

    def run(name):
        return run_program(name, lambda tracer, y: y * tracer.table(scale), [y0], steps=3)

    assert_same_solve(lambda: run("cuda"), lambda: run("torch"), [y0, scale])
    assert [launch.name for launch in backend.launches] == ["forward", "backward", "finish"]
    card.status = 701
    with pytest.raises(RuntimeError, match="launch a kernel: CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"):
        run("cuda")
    assert not card.contexts
