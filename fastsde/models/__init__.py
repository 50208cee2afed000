"""The neural SDEs of Oh, Lim and Kim (2024)."""

from fastsde.models.naive import NeuralSDE
from fastsde.models.stable import GSDE, LNSDE, LSDE

__all__ = ["GSDE", "LNSDE", "LSDE", "NeuralSDE"]
