"""Solves in which each row has its own times: they share only the count of their steps."""
