"""Streams that are attention: their blocks of queries meet only the keys in reach."""
