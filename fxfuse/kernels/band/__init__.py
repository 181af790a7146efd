"""Products with only some diagonals of a matrix: `band_scores` and `band_apply`."""
