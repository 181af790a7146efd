"""oneDNN's fp32 matmul. `torch.mm` calls BLAS instead, which on some CPUs runs at under half its rate."""

from __future__ import annotations

import torch
from torch import Tensor


def has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_packed(weight: Tensor, rows: int) -> Tensor:
    """In the layout that oneDNN would otherwise copy it to for each product with that many rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), rows)


def onednn_product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.mT` as a new tensor. `x` is contiguous, and `weight` is dense or packed."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
