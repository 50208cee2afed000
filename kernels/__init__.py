"""Code generators for GPUs, installed as `fastsde.kernels`. They know programs, and no backend."""
