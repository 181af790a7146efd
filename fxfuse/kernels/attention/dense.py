"""Attention of a few queries to a span of keys, in PyTorch: the step that the blocked paths repeat.

Tensors are `[B, H, length, D]` in fp32 or fp64; k and v may have fewer heads.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fxfuse.internals.attention import cpu_flash


def by_key_head(x: Tensor, k: Tensor) -> Tensor:
    """Stacks the rows of the query heads that read one key head."""
    return x.reshape(*k.shape[:2], -1, x.shape[3])


def _logits(q: Tensor, k: Tensor, bias: Tensor, scale: float) -> Tensor:
    return (by_key_head(q * scale, k) @ k.mT).view(*q.shape[:3], -1).add_(bias)


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The result and the log-sum-exp. A row whose bias is all -inf gives zeros in both."""
    if q.is_cpu and q.shape[3] == v.shape[3]:
        out, log_sum = cpu_flash(q, k, v, bias, scale)
        return out, log_sum[..., None]
    logits = _logits(q, k, bias, scale)
    log_sum = logits.logsumexp(3, keepdim=True)
    log_sum.masked_fill_(log_sum.isneginf(), 0)
    weights = logits.sub_(log_sum).exp_()
    return (by_key_head(weights, v) @ v).view(*q.shape[:3], -1), log_sum


def attend_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sum: Tensor, bias: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of q, k, v and the logits."""
    weights = by_key_head(_logits(q, k, bias, scale).sub_(log_sum).exp_(), k)
    expected = by_key_head(torch.linalg.vecdot(grad, out)[..., None], k)
    grad = by_key_head(grad, k)
    grad_logits = (grad @ v.mT).sub_(expected).mul_(weights)
    grad_q = (grad_logits @ k).mul_(scale).view(q.shape)
    grad_k = grad_logits.mT @ by_key_head(q * scale, k)
    return grad_q, grad_k, weights.mT @ grad, grad_logits.view(*q.shape[:3], -1)
