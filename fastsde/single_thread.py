"""Runs the work that leaves the loop on one thread.

MKL rounds a product differently for each thread count, and values must not depend on that count.
This work is also too small to gain from threads.
"""

import torch

from fastsde.torch_internals import native_symbol

# Looked up through torch, so these are the copies that it uses. Both act on the calling thread
# alone, where torch.set_num_threads would change the whole process.
_set_openmp = native_symbol("omp_set_num_threads") or (lambda count: 0)
_swap_mkl = native_symbol("MKL_Set_Num_Threads_Local") or (lambda count: 0)


class one_thread:
    """A class, since a generator would take twice as long to enter."""

    def __enter__(self) -> None:
        # The compiler checks that the count is the same after tracing.
        self._openmp = 1 if torch.compiler.is_compiling() else torch.get_num_threads()
        if self._openmp > 1:
            self._mkl = _swap_mkl(1)
            _set_openmp(1)

    def __exit__(self, *exception: object) -> None:
        if self._openmp > 1:
            _set_openmp(self._openmp)
            _swap_mkl(self._mkl)
