"""Recognises attention with a sliding window, or with decomposed relative positions."""
