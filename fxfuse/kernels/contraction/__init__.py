"""Runs a planned contraction, whole or in blocks."""
