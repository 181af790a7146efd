"""Scales each segment of a packed tensor by its own weight."""
