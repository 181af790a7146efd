"""The implementations of an attention op, and where the Triton kernels can run."""

from __future__ import annotations

BLOCKED = "blocks of SDPA"
TRITON_FLASH = "flash kernel (Triton)"
TORCH_FLASH = "flash kernel (PyTorch)"
LARGEST_HEAD = 256


def head_obstacle(depth: int, value_depth: int) -> str | None:
    if max(depth, value_depth) > LARGEST_HEAD:
        return f"a head of size {max(depth, value_depth)} is larger than {LARGEST_HEAD}"
    return None
