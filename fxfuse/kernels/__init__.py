"""One folder per op: its definition, a PyTorch path, Triton kernels and its registration."""
