"""Runs a `Program` block by block, forward and backward."""
