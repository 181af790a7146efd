"""The implementations of an attention op, and where the Triton kernels can run."""

from __future__ import annotations

import torch

from fxfuse.kernels.dispatch import TRITON_DTYPES

BLOCKED = "blocks of SDPA"
TRITON_FLASH = "flash kernel (Triton)"
TORCH_FLASH = "flash kernel (PyTorch)"
LARGEST_HEAD = 256


def head_obstacle(depth: int, value_depth: int) -> str | None:
    if max(depth, value_depth) > LARGEST_HEAD:
        return f"a head of size {max(depth, value_depth)} is larger than {LARGEST_HEAD}"
    return None


def plans_triton(dtype: torch.dtype, on_gpu: bool, kernels: str, obstacle: str | None) -> bool:
    """What `use_triton` says of a supported card, known before there is a tensor."""
    return kernels == "triton" or (kernels == "auto" and on_gpu and dtype in TRITON_DTYPES and not obstacle)
