"""One step of the jump block, as every kernel takes it."""

import struct
from typing import NamedTuple

from torch import Tensor

from fastsde.program.symbols import LEVY_AREA_STREAM

# Euler draws no Levy area, and the later streams belong to dropout in a captured drift.
JUMP_STREAM = LEVY_AREA_STREAM
_JUMP_STEP = struct.Struct("4P7q7d")


class JumpCoefficients(NamedTuple):
    additive: float
    multiplicative: float
    by_drift: float
    probability: float
    size: float
    dt_change: float
    dt: float

    @property
    def diffuses(self) -> bool:
        return bool(self.additive or self.multiplicative or self.by_drift)

    @property
    def scales_state(self) -> bool:
        return bool(self.multiplicative or self.size)


class JumpStep(NamedTuple):
    """One step of the jump block, or its backward pass. csrc/shared/jump.h explains it."""

    # Contiguous (rows, positions, channels). Backward leaves out a state with no elements.
    state: Tensor
    drift: Tensor
    next: Tensor
    seed: Tensor
    backward: bool
    step: int
    per_sample: bool
    coefficients: JumpCoefficients

    def pack(self) -> bytes:
        return _JUMP_STEP.pack(
            *(tensor.data_ptr() if tensor.numel() else 0 for tensor in self[:4]),
            self.next.element_size(),
            self.backward,
            *self.next.shape,
            self.step,
            self.per_sample,
            *self.coefficients,
        )
