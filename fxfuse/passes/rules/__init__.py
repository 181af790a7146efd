"""One package for each kind of rewrite. None imports another."""
