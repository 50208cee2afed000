"""The neural SDEs of Oh, Lim and Kim (2024), and the baselines that they are compared with."""

from fastsde.models.naive import NeuralSDE
from fastsde.models.ordinary import NeuralCDE, NeuralODE
from fastsde.models.stable import GSDE, LNSDE, LSDE

__all__ = ["GSDE", "LNSDE", "LSDE", "NeuralCDE", "NeuralODE", "NeuralSDE"]
