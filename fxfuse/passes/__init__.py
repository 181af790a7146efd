"""Finds computations in a graph and rewrites them."""
