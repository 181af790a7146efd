"""Traces a model for `explain` and the CLI, and describes its graphs as plain data."""
