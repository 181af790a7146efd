"""The `segment` rewrite: scaling each stretch of a packed tensor by its own weight."""
