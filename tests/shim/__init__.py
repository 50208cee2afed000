"""The cuda backend on CPU tensors: its unchanged C++, with fibers for the GPU's threads."""

import contextlib

from fastsde.backends import cuda
from fastsde.backends.cuda_blocks import WARP, Card
from fastsde.backends.cuda_lowering import lower
from tests.shim.build import engine


class ShimBackend(cuda.CudaBackend):
    def __init__(self, adjust=None, index=0, shared_bytes=None):
        """adjust(block, itemsize, relower) may replace each block that the backend chooses."""
        super().__init__(engine(), index)
        self.adjust = adjust
        self.card = Card(self.card.multiprocessors, shared_bytes or self.card.shared_bytes)

    def current_stream(self):
        return contextlib.nullcontext(0)

    def choose_block(self, program, itemsize, checkpoints, rows):
        block = super().choose_block(program, itemsize, checkpoints, rows)
        if self.adjust is None:
            return block
        return self.adjust(block, itemsize, lambda fed: lower(program, itemsize, fed, checkpoints))

    def install(self, monkeypatch):
        monkeypatch.setattr(cuda, "for_device", lambda device: self)


def shaped(lanes=WARP, groups=1, rows_per_thread=1, resident=0, fed=True):
    """An `adjust` that forces this block, with up to `resident` weights in shared memory."""

    def adjust(block, itemsize, relower):
        lowered = relower(fed)
        return block._replace(
            lowered=lowered,
            lanes=lanes,
            groups=groups,
            rows_per_thread=rows_per_thread,
            resident_bytes=lowered.boundaries[min(resident, len(lowered.weights))],
            register_bytes=groups * rows_per_thread * lowered.row_columns * itemsize,
        )

    return adjust
