"""The flash kernels of torch, which unlike `scaled_dot_product_attention` also return the log-sum-exp.

Tensors are `[B, H, length, D]` with a unit stride along D, and none is empty. The log-sum-exp has D = 1.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.backends import cuda


def cpu_flash(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """A row whose bias is all -inf gives zeros."""
    out, log_sum = torch._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias, scale=scale)
    return out, log_sum[..., None]


def cpu_flash_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sum: Tensor, bias: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
        grad, q, k, v, out, log_sum[..., 0], 0.0, False, attn_mask=bias, scale=scale
    )


def cuda_flash_serves(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether this build, this card and the user's choice of SDPA backends allow it."""
    if not q.is_cuda or max(q.shape[:2]) > 65535:  # batch and heads are axes of its grid
        return False
    if torch.version.hip:  # ROCm's kernel counts its window from the first key
        return False
    dropout, causal, grouped = 0.0, False, True
    return cuda.can_use_flash_attention(cuda.SDPAParams(q, k, v, None, dropout, causal, grouped))


def cuda_flash(q: Tensor, k: Tensor, v: Tensor, left: int, right: int, scale: float) -> tuple[Tensor, Tensor]:
    """The window of the last query is centred on the last key."""
    out, log_sum, *_ = torch.ops.aten._flash_attention_forward.default(
        *(x.transpose(1, 2) for x in (q, k, v)),
        cum_seq_q=None,
        cum_seq_k=None,
        max_q=q.shape[2],
        max_k=k.shape[2],
        dropout_p=0.0,
        is_causal=False,
        return_debug_mask=False,
        scale=scale,
        window_size_left=left,
        window_size_right=right,
    )
    return out.transpose(1, 2), log_sum[..., None]
