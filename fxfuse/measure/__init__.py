"""Time, peak memory and error, for `fxfuse bench`, the demo and the benchmarks."""
