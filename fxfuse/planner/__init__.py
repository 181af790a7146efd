"""Chooses the order and the slicing of a contraction from its sizes alone."""
