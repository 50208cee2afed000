"""Which backend runs a solve, and whether it may be trusted."""
