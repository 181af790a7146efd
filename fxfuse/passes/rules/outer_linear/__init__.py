"""The `outer_linear` rewrite: a linear layer over summed outer products."""
