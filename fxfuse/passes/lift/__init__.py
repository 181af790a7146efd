"""Says what one element of a value is, one op at a time."""
