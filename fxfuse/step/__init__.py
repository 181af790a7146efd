"""Plans the memory of a whole call, forward and backward, on the graphs that Inductor is about to lower."""
