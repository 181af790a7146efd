"""A linear layer over summed outer products, which neither pass holds."""
