"""Imputation: filling the gaps in series."""
