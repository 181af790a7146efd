"""Removes huge temporaries from unmodified PyTorch models."""
