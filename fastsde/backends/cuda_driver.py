"""One card, through CUDA's driver: loading kernels and launching them on torch's stream."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import torch
from cuda.bindings import driver

from fastsde.kernels.cuda.team import card_of

_MOST_SHARED = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES


class Driver:
    """Each method raises RuntimeError if the driver refuses."""

    def __init__(self, index: int) -> None:
        self._index = index
        _checked(driver.cuInit(0), "start")
        device = _checked(driver.cuDeviceGet(index), "find the device")
        # The context that torch uses.
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(device), "open the device")
        self.card = card_of(torch.device("cuda", index))

    def load(self, image: bytes, names: list[str]) -> dict[str, Any]:
        """Never unloaded, since a CUDA graph may still launch them."""
        with self._current():
            module = _checked(driver.cuModuleLoadData(image), "load a kernel")
            kernels = {
                name: _checked(driver.cuModuleGetFunction(module, name.encode()), "load a kernel")
                for name in names
            }
            for kernel in kernels.values():
                result = driver.cuFuncSetAttribute(kernel, _MOST_SHARED, self.card.shared_bytes)
                _checked(result, "load a kernel")
        return kernels

    def launch(
        self, kernel: Any, blocks: int, threads: int, shared_bytes: int, argument: bytes
    ) -> None:
        """The kernel has one parameter, and the driver copies `argument` into it."""
        arguments = ctypes.c_char_p(argument)
        sizes = (blocks, 1, 1, threads, 1, 1, shared_bytes)
        stream = torch.cuda.current_stream(self._index).cuda_stream
        with self._current():
            result = driver.cuLaunchKernel(kernel, *sizes, stream, ctypes.addressof(arguments), 0)
        _checked(result, "launch a kernel")

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        """A thread may have another device's context, or none."""
        _checked(driver.cuCtxPushCurrent(self._context), "select the device")
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()


def _checked(result: tuple[Any, ...], action: str) -> Any:
    if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError(f"CUDA could not {action}: the card is out of memory")
    if result[0]:
        raise RuntimeError(f"CUDA could not {action}: {result[0].name}")
    return result[-1]
