"""Brownian motions: ours, which a kernel can draw, and quick ways to ask those of others."""

from fastsde.brownian.asking import asker, increments, kernel_seed, with_first_path
from fastsde.brownian.draws import from_normals, normals
from fastsde.brownian.objects import BrownianInterval, BrownianTree, brownian_interval_like, seeded

__all__ = [
    "BrownianInterval",
    "BrownianTree",
    "asker",
    "brownian_interval_like",
    "from_normals",
    "increments",
    "kernel_seed",
    "normals",
    "seeded",
    "with_first_path",
]
