"""The file that holds a fitted estimator."""
