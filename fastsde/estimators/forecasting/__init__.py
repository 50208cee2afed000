"""Forecasting: how series go on, and how far that may be off."""
