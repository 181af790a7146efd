"""Decomposed relative positions: a bias on a grid of keys, and attention with it."""
