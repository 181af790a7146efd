"""The steps of an attention. Scores are `[*batch, queries, keys]`, and a dim of size 1 broadcasts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfuse.internals.symbols import size_of
from fxfuse.kernels.dtypes import wide_dtype


def shared_dims(keyed: Tensor) -> int:
    """How many of the batch's last dims the keys or values lack."""
    batch = keyed.ndim - 2
    return next((n for n in range(batch) if size_of(keyed.shape[batch - 1 - n]) != 1), batch)


def _product(x: Tensor, y: Tensor) -> Tensor:
    """`x @ y`, without a copy of `y` for each query head that shares it."""
    batch, shared = x.ndim - 2, shared_dims(y)
    if not shared:
        return x @ y
    rows = x.flatten(batch - shared, -2) @ y.flatten(batch - shared, -2)
    return rows.unflatten(-2, x.shape[batch - shared : -1])


def _scores(q: Tensor, k: Tensor, dtype: torch.dtype) -> Tensor:
    return _product(q.to(dtype), k.to(dtype).mT)


def _weighted(weights: Tensor, v: Tensor, dtype: torch.dtype) -> Tensor:
    return _product(weights.to(dtype), v.to(dtype))


def _sinks(sinks: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return torch.cat(torch.broadcast_tensors(*(torch.atleast_1d(x).to(dtype) for x in sinks)), -1)


def _softmax(x: Tensor, sink: Tensor | None, is_safe: bool, dtype: torch.dtype) -> Tensor:
    """A sink is one more logit, with no value. If `is_safe`, a row of -inf gives zeros, as in SDPA."""
    return _Softmax.apply(x.to(dtype), sink, is_safe)[0]


class _Softmax(torch.autograd.Function):
    """Autograd's own gradient of these steps would take more passes, and round each."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, sink: Tensor | None, is_safe: bool) -> tuple[Tensor, Tensor]:
        wide = x.to(wide_dtype(x.dtype))
        top = wide.amax(-1, keepdim=True)
        top = top if sink is None else torch.maximum(top, sink.amax(-1, keepdim=True))
        top = top.masked_fill(top == -math.inf, 0) if is_safe else top
        weights = (wide - top).exp()
        lost = torch.zeros_like(top) if sink is None else (sink - top).exp()
        total = weights.sum(-1, keepdim=True) + lost.sum(-1, keepdim=True)
        share = 1 / (total.masked_fill(total == 0, 1) if is_safe else total)
        return (weights * share).to(x.dtype), lost * share

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*output)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor, Tensor | None, None]:
        weights, lost = ctx.saved_tensors
        grad, of_lost = (0 if x is None else x.to(lost.dtype) for x in grads)
        delta = (weights * grad).sum(-1, keepdim=True, dtype=lost.dtype)
        delta = delta + (lost * of_lost).sum(-1, keepdim=True)
        of_sink = lost * (of_lost - delta) if ctx.needs_input_grad[1] else None
        return (weights * (grad - delta)).to(weights.dtype), of_sink, None


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """Torch's own kernel, which takes one batch dim and one of heads."""
    batch = torch.broadcast_shapes(*(x.shape[:-2] for x in (q, k, v, mask)))
    mask = mask.to(dtype) if mask.is_floating_point() else mask
    mask = mask.expand(*mask.shape[:-2], q.shape[-2], k.shape[-2])

    def four_dims(x: Tensor) -> Tensor:
        return x.expand(*batch, -1, -1).reshape(-1, batch[-1] if batch else 1, *x.shape[-2:])

    q, k, v = (four_dims(x.to(dtype)) for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, four_dims(mask), scale=scale)
    return out.reshape(*batch, *out.shape[-2:])


def _sheared(x: Tensor, shift: int, columns: Any, start: Any) -> Tensor:
    """Row i is read from column `start + shift * i` on."""
    x = x.contiguous()
    strides = *x.stride()[:-2], x.shape[-1] + shift, 1
    return x.flatten()[start:].as_strided((*x.shape[:-1], columns), strides)


class _Skew(torch.autograd.Function):
    """The gradient of `as_strided` is a scatter. This one is another view."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, queries: int, keys: int) -> Tensor:
        if size_of(x.shape[-2]) == 1:
            return x[..., 0, :].unfold(-1, keys, 1)[..., :queries, :].flip(-2)
        return _sheared(x, -1, keys, queries - 1).clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.shape = inputs[0].shape

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        margin = grads[0].shape[-2] - 1
        by_distance = _sheared(F.pad(grads[0], (margin, margin)), 1, ctx.shape[-1], 0)
        return by_distance.sum_to_size(ctx.shape), None, None


def _skew(x: Tensor, queries: int, keys: int) -> Tensor:
    """From a column for each distance in the block, the least first, to one for each key."""
    return _Skew.apply(x, queries, keys)


def _look_up(table: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """The indices pick along the table's last dims. Its other dims go with those of the scores."""
    rank = table.ndim - len(indices)
    sizes = table.shape[:rank]
    own = (
        torch.arange(size, device=table.device).view(-1, *[1] * (rank - 1 - dim))
        for dim, size in enumerate(sizes)
    )
    return table[(*own, *indices)]


STEPS: dict[str, Callable[..., Any]] = {
    "scores": _scores,
    "sinks": _sinks,
    "softmax": _softmax,
    "weighted": _weighted,
    "sdpa": _sdpa,
    "skew": _skew,
    "look_up": _look_up,
}
