"""Measures calls on the device at hand, and remembers what was found there."""
