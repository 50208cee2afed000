"""Step programs: one solver step for one batch row, as a small graph."""
