"""Triton kernels, generated from step programs."""
