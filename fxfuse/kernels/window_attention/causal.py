"""The path for a plain causal mask: torch's own kernels."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfuse.kernels.attention.reference import for_each_query_head
from fxfuse.kernels.window_attention.window import Window


def causal_sdpa(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Tensors are `[B, H, length, D]`."""
    if scale <= 0:  # a kernel may scale the scores after it has masked them
        q, scale = q * scale, 1.0
    if not q.is_cpu:  # of a GPU's kernels, only some take grouped heads
        k, v = for_each_query_head(k, q), for_each_query_head(v, q)
    q, k, v = (x if x.stride(3) == 1 else x.contiguous() for x in (q, k, v))
    is_grouped = bool(q.shape[1] != k.shape[1])
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=is_grouped)


def forward(operands: Sequence[Tensor], window: Window, scale: float, out: Tensor, log_sum: Tensor) -> None:
    q, k, v = operands
    out.copy_(causal_sdpa(q, k, v, scale))
    log_sum.zero_()  # the backward does not read it


def backward(
    grad: Tensor,
    operands: Sequence[Tensor],
    out: Tensor,
    log_sum: Tensor,
    window: Window,
    scale: float,
    gradients: Sequence[Tensor],
) -> None:
    """It runs the forward again, since what each of torch's kernels saves is its own affair."""
    pull_back = torch.func.vjp(functools.partial(causal_sdpa, scale=scale), *operands)[1]
    for gradient, found in zip(gradients, pull_back(grad)):
        gradient.copy_(found)
