"""How the blocks along a cut axis become one result. Reduced dims stay, with a size of 1 or of k."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxfuse.kernels.dtypes import wide_dtype
from fxfuse.kernels.stream.functions import along, within_block

Parts = Sequence[Tensor]


class Combiner(NamedTuple):
    """Each function also takes the result's arguments. Only the first part has a gradient."""

    partial: Callable[..., Parts]  # of one block
    merged: Callable[..., Parts] | None  # of the parts so far and a block's; None adds them in place
    gradient: Callable[..., Tensor]  # of a block, given the finished parts and the first one's gradient


def finite_or_zero(top: Tensor) -> Tensor:
    """What a row is shifted by before `exp`."""
    return top.masked_fill(top.isinf(), 0)


def _exp_sum(x: Tensor, dims: list[int]) -> Parts:
    """The sum of `exp(x - top)`, and `top`. Their logsumexp alone would round away a small difference."""
    x = x.to(wide_dtype(x.dtype))
    top = x.detach().amax(dims, keepdim=True)
    return (x - finite_or_zero(top)).exp().sum(dims, keepdim=True), top


def _exp_sums_merged(old: Parts, new: Parts, **_: Any) -> Parts:
    top = torch.maximum(old[1], new[1])
    shift = finite_or_zero(top)
    return old[0] * (old[1] - shift).exp() + new[0] * (new[1] - shift).exp(), top


def _exp_sum_gradient(x: Tensor, parts: Parts, grad: Tensor, **_: Any) -> Tensor:
    return grad * (x - finite_or_zero(parts[1])).exp()


def _beats(new: Tensor, old: Tensor, largest: bool) -> Tensor:
    return (new > old if largest else new < old) | (new.isnan() & ~old.isnan())


def _best(x: Tensor, dim: int, positions: Tensor, largest: bool) -> Parts:
    best, index = (torch.max if largest else torch.min)(x, dim, keepdim=True)
    return best, index + positions[0]


def _bests_merged(old: Parts, new: Parts, largest: bool, **_: Any) -> Parts:
    """Blocks come in order, so the first of equals stays."""
    wins = _beats(new[0], old[0], largest)
    return [torch.where(wins, mine, theirs) for mine, theirs in zip(new, old)]


def _best_gradient(x: Tensor, parts: Parts, grad: Tensor, dim: int, positions: Tensor, **_: Any) -> Tensor:
    return torch.where(along(positions, dim, x.ndim) == parts[1], grad, 0)


def _top_k(x: Tensor, dim: int, positions: Tensor, largest: bool, k: int) -> Parts:
    values, index = x.topk(k if k <= x.shape[dim] else x.shape[dim], dim, largest)
    return values, index + positions[0]


def _top_ks_merged(old: Parts, new: Parts, dim: int, largest: bool, k: int, **_: Any) -> Parts:
    values, index = (torch.cat(pair, dim) for pair in zip(old, new))
    chosen = values.argsort(dim=dim, descending=largest, stable=True).narrow(dim, 0, k)
    return values.gather(dim, chosen), index.gather(dim, chosen)


def _top_k_gradient(x: Tensor, parts: Parts, grad: Tensor, dim: int, positions: Tensor, **_: Any) -> Tensor:
    held, is_elsewhere = within_block(parts[1], positions, x.shape[dim])
    return torch.zeros_like(x).scatter_add(dim, held, grad.masked_fill(is_elsewhere, 0))


def _extreme(x: Tensor, dims: list[int], largest: bool, positions: Tensor | None) -> Parts:
    """With `positions` also how many elements tie for it, and where one of them is."""
    x = x.to(wide_dtype(x.dtype)) if x.is_floating_point() else x
    best = (torch.amax if largest else torch.amin)(x, dims, keepdim=True)
    if positions is None:
        return (best,)
    ties = x == best
    return best, ties.sum(dims, keepdim=True), torch.where(ties, positions, 0).amax(dims, keepdim=True)


def _extremes_merged(old: Parts, new: Parts, largest: bool, **_: Any) -> Parts:
    merged = list(_bests_merged(old, new, largest))
    if len(merged) > 1:
        merged[1] = torch.where(old[0] == new[0], old[1] + new[1], merged[1])
    return merged


def _extreme_gradient(x: Tensor, parts: Parts, grad: Tensor, positions: Tensor, **_: Any) -> Tensor:
    """Ties share it. A block that is made again may round otherwise, and then the position still holds."""
    best, count, position = parts
    return ((x == best) | (positions == position)) * (grad / count)


COMBINERS = {
    # It also writes a result that has every cut axis, and makes means and scatter-adds.
    "sum": Combiner(lambda x: (x,), None, lambda x, parts, grad: grad),
    "logsumexp": Combiner(_exp_sum, _exp_sums_merged, _exp_sum_gradient),
    "max": Combiner(_best, _bests_merged, _best_gradient),
    "topk": Combiner(_top_k, _top_ks_merged, _top_k_gradient),
    "amax": Combiner(_extreme, _extremes_merged, _extreme_gradient),
}
