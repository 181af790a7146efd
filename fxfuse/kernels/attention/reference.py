"""The parts of the definitions that both attentions have."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fxfuse.internals.autograd import without_autocast
from fxfuse.kernels.attention.arguments import scale_or_default, wide_dtype


def for_each_query_head(x: Tensor, q: Tensor) -> Tensor:
    """Repeats each key head for the query heads that read it."""
    if x.ndim < 3 or x.shape[-3] == q.shape[-3]:
        return x
    return x.repeat_interleave(q.shape[-3] // x.shape[-3], dim=-3)


def all_scores(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    wide = wide_dtype(q)
    return q.to(wide) @ for_each_query_head(k.to(wide), q).mT * scale_or_default(scale, q)


def weighted_values(weights: Tensor, v: Tensor) -> Tensor:
    return (weights @ for_each_query_head(v.to(weights.dtype), weights)).to(v.dtype)


def differentiable_gradients(
    definition: Callable[..., Tensor], operands: Sequence[Tensor], grad: Tensor
) -> list[Tensor | None]:
    """For `create_graph=True`: the definition's own gradients, which do hold all scores."""
    views = [x.view_as(x) for x in operands]  # kept apart where one is, or was computed from, another
    with without_autocast():
        wanted = [x for x in views if x.requires_grad]
        found = iter(torch.autograd.grad(definition(*views), wanted, grad, create_graph=True))
    return [next(found) if x.requires_grad else None for x in views]
