"""Triton kernels, generated from step programs. Installed as `fastsde.kernels`."""
