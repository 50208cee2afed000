"""Continuous-depth networks regularised with noise and jumps (Liu et al., 2020)."""

from fastsde.jump.block import JumpDiffusion, override
from fastsde.jump.classifier import ImageClassifier

__all__ = ["ImageClassifier", "JumpDiffusion", "override"]
