"""What a query that sees no key gives. The kernels give zeros; the other rules are applied afterwards.

Under those rules softmax gives every one of the S keys the same weight: 1 / S or NaN.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fxfuse.kernels.attention.dense import by_key_head
from fxfuse.kernels.attention.reference import for_each_query_head
from fxfuse.kernels.dtypes import wide_dtype
from fxfuse.kernels.window_attention.window import Window

RULES = ("zero", "nan", "mean", "additive_nan", "additive_mean")


@dataclass(frozen=True)
class BlindRows:
    mask: Tensor  # [B, H, N, 1]
    weight: float
    reaches_scores: bool  # a mask that is added lets the gradient through, and one that is filled in does not

    def fill(self, out: Tensor, v: Tensor) -> None:
        mean = v.sum(2, keepdim=True, dtype=wide_dtype(v.dtype)).mul_(self.weight).to(v.dtype)
        torch.where(self.mask, for_each_query_head(mean, out), out, out=out)

    def cleared(self, x: Tensor) -> Tensor:
        return x.masked_fill(self.mask, 0)

    def add_gradients(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float, gradients: Sequence[Tensor]
    ) -> None:
        grad_q, grad_k, grad_v = gradients
        wide = wide_dtype(q.dtype)
        weighted = by_key_head((grad.to(wide) * self.weight).masked_fill_(~self.mask, 0), k)
        grad_v += weighted.sum(2, keepdim=True)
        if self.reaches_scores:
            # The scores' gradient is weighted @ centred.mT, so its products with k and q take linear time.
            centred = (v - v.mean(2, keepdim=True, dtype=wide)).mul_(scale)
            grad_q += (weighted @ (centred.mT @ k.to(wide))).view(q.shape)
            grad_k += centred @ (weighted.mT @ by_key_head(q.to(wide), k))


def find(rule: str, window: Window, log_sum: Tensor) -> BlindRows | None:
    """None where the kernels' zeros are known to be all that is needed."""
    if rule == "zero" or not window.may_be_blind:
        return None
    mask = log_sum.isposinf()
    if mask.is_cpu and not mask.any():  # to ask a GPU would be to wait for it
        return None
    return BlindRows(
        mask, torch.nan if rule.endswith("nan") else 1 / window.keys, rule.startswith("additive")
    )
