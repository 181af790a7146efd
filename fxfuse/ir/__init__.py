"""Equations, indices and expressions: plain data, no graph edits."""
