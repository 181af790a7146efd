"""The parts of the definitions that both attentions have."""

from __future__ import annotations

from torch import Tensor

from fxfuse.kernels.attention.arguments import scale_or_default
from fxfuse.kernels.dtypes import wide_dtype


def for_each_query_head(x: Tensor, q: Tensor) -> Tensor:
    """Repeats each key head for the query heads that read it."""
    if x.ndim < 3 or x.shape[-3] == q.shape[-3]:
        return x
    return x.repeat_interleave(q.shape[-3] // x.shape[-3], dim=-3)


def all_scores(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    wide = wide_dtype(q.dtype)
    return q.to(wide) @ for_each_query_head(k.to(wide), q).mT * scale_or_default(scale, q)


def weighted_values(weights: Tensor, v: Tensor) -> Tensor:
    return (weights @ for_each_query_head(v.to(weights.dtype), weights)).to(v.dtype)
