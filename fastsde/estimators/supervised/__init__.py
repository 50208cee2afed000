"""Classification and regression: one answer for each whole series."""
