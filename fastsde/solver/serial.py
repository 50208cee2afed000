"""Runs the work that leaves the loop on one thread.

MKL rounds a product differently for each thread count, and values must not depend on that count.
This work is also too small to gain from threads.
"""

import contextlib
import ctypes
from collections.abc import Iterator

import torch

# Looked up through torch, so these are the copies that it uses. Both act on the calling thread
# alone, where torch.set_num_threads would change the whole process.
_libraries = ctypes.PyDLL(torch._C.__file__)
_set_openmp = getattr(_libraries, "omp_set_num_threads", lambda count: 0)
_swap_mkl = getattr(_libraries, "MKL_Set_Num_Threads_Local", lambda count: 0)


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    if torch.compiler.is_compiling():
        # The compiler checks that the count is the same after tracing.
        yield
        return
    openmp, mkl = torch.get_num_threads(), _swap_mkl(1)
    _set_openmp(1)
    try:
        yield
    finally:
        _set_openmp(openmp)
        _swap_mkl(mkl)
