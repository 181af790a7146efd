"""Rewrites a graph that Dynamo does not guard, so that the graph itself checks what is relied on."""
