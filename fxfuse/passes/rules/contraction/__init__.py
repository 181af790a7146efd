"""The `contraction` rewrite: a better order for any product of tensors."""
