"""fxfuse beside its peers. See README.md, or run `python -m benchmarks --help`."""
