"""The `fxfuse` command."""

from fxfuse.cli.entry import main

__all__ = ["main"]
