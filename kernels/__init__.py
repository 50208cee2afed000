"""Code for each engine, installed as `fastsde.kernels`. It knows programs, and no backend."""
