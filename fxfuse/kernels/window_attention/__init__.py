"""Attention in which each query sees a window of keys."""
