"""From the arguments of `sdeint` to a fused solve, or to the same scheme step by step."""
