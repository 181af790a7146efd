"""Puts new code into a graph, and takes out what is then dead."""
