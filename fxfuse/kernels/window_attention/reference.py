"""The definition of `window_attention`. It builds all scores and the whole mask."""

from __future__ import annotations

import torch
from torch import Tensor

from fxfuse.kernels.attention.reference import all_scores, weighted_values


def window_attention_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    left: int,
    right: int,
    *,
    dilation: int = 1,
    shift: int = 0,
    key_padding: Tensor | None = None,
    scale: float | None = None,
    blind: str = "zero",
) -> Tensor:
    """`key_padding` broadcasts to `[..., H, S]`."""
    queries, keys = (torch.arange(x.shape[-2], device=x.device) for x in (q, k))
    distance = keys - queries[:, None] - shift
    steps = distance // dilation
    visible = (distance % dilation == 0) & (steps >= -left) & (steps <= right)
    if key_padding is not None:
        visible = visible & key_padding[..., None, :]
    scores = all_scores(q, k, scale)
    lowest = -torch.inf if blind.endswith("nan") else torch.finfo(scores.dtype).min
    if blind.startswith("additive"):
        scores = scores + torch.zeros_like(visible, dtype=scores.dtype).masked_fill(~visible, lowest)
    else:
        scores = scores.masked_fill(~visible, lowest)
    weights = scores.softmax(-1)
    return weighted_values(weights * visible if blind == "zero" else weights, v)
