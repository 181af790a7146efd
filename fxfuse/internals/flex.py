"""Calls FlexAttention's operator, as the public function does once Dynamo has traced it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch._higher_order_ops.flex_attention import flex_attention as _operator
from torch.nn.attention.flex_attention import BlockMask, _apply_kernel_options


def flex_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Callable[..., Tensor],
    buffers: Sequence[Tensor],
    tiles: Tensor,
    tile: int,
    with_log_sum: bool,
) -> tuple[Tensor, Tensor]:
    """The result and each row's log-sum-exp. `score_mod` takes the buffers after its usual arguments.

    `tiles` is `[batch, heads, tiles of queries, tiles of keys]`, and true for those to compute.
    """
    counts = tiles.sum(-1, dtype=torch.int32)
    order = tiles.to(torch.int32).argsort(dim=-1, descending=True, stable=True).to(torch.int32).contiguous()

    def is_listed(b: Tensor, h: Tensor, i: Tensor, j: Tensor, table: Tensor) -> Tensor:
        """The kernel goes by the lists. Uncompiled, the operator asks this instead."""
        return table[b % table.shape[0], h % table.shape[1], i // tile, j // tile]

    lengths = q.shape[2], k.shape[2]
    none = torch.zeros_like(counts), torch.zeros_like(order)
    mask = BlockMask.from_kv_blocks(*none, counts, order, tile, is_listed, lengths)  # type: ignore[arg-type]
    options = dict(_apply_kernel_options(q, k, v, with_log_sum, None))
    out, log_sum, *_ = _operator(q, k, v, score_mod, mask.as_tuple(), 1.0, options, tuple(buffers), (tiles,))
    return out, log_sum * math.log(2)
