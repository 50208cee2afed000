"""Turns a user's f and g into functions of symbols, by watching real calls of them."""
