"""Calls FlexAttention's operator, as the public function does once Dynamo has traced it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._higher_order_ops.flex_attention import flex_attention as _operator
from torch.nn.attention.flex_attention import BlockMask, _apply_kernel_options

from fxfuse.internals.symbols import expression_of, size_of

_TAKES_EXPRESSIONS = torch.__version__ >= "2.13"


def flex_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Callable[..., Tensor],
    buffers: Sequence[Tensor],
    tiles: Tensor,
    lists: Sequence[Tensor],
    tile: int,
    with_log_sum: bool,
    kernel_options: Mapping[str, int],
) -> tuple[Tensor, Tensor]:
    """The result and each row's log-sum-exp. `score_mod` takes the buffers after its usual arguments.

    `tiles` is `[batch, heads, tiles of queries, tiles of keys]`, and true for those to compute. `lists` has
    their count and their places in each row, and then in each column.
    """
    has_batch, has_heads = (int(size_of(size) != 1) for size in tiles.shape[:2])

    def is_listed(b: Tensor, h: Tensor, i: Tensor, j: Tensor, table: Tensor) -> Tensor:
        """The kernel goes by the lists. Uncompiled, the operator asks this instead."""
        return table[b * has_batch, h * has_heads, i // tile, j // tile]

    # Every tile counts as full, since `score_mod` applies the mask.
    given = dict[str, Any](seq_lengths=(q.shape[2], k.shape[2]), BLOCK_SIZE=(tile, tile), mask_mod=is_listed)
    for name, each in zip(("kv_num_blocks", "kv_indices", "q_num_blocks", "q_indices"), lists, strict=True):
        given |= {name: torch.zeros_like(each), f"full_{name}": each}
    mask = BlockMask(**given)
    options = dict(_apply_kernel_options(q, k, v, with_log_sum, None), **kernel_options)
    if not _TAKES_EXPRESSIONS:
        buffers = [_with_plain_sizes(x) if x.requires_grad else x for x in buffers]
    # The backward needs the sizes of each gradient, and takes only those that are passed as Dynamo would.
    sizes = [size for x in buffers if x.requires_grad for size in x.shape if isinstance(size, torch.SymInt)]

    def without_sizes(*args: Any) -> Tensor:
        return score_mod(*(x for x in args if isinstance(x, Tensor)))

    out, log_sum, *_ = _operator(
        q, k, v, without_sizes, mask.as_tuple(), 1.0, options, (*sizes, *buffers), (tiles,)
    )
    return out, log_sum * math.log(2)


def _with_plain_sizes(x: Tensor) -> Tensor:
    """A size such as `2 * n - 1` becomes a number, so each length is compiled apart."""
    is_plain = [isinstance(expression_of(size), (int, sympy.Symbol)) for size in x.shape]
    if all(is_plain):
        return x
    shape = [size if plain else int(size) for size, plain in zip(x.shape, is_plain)]
    # `view` would derive the sizes from the old ones again.
    return x.clone(memory_format=torch.contiguous_format).as_strided(
        shape, [math.prod(shape[dim + 1 :]) for dim in range(x.ndim)]
    )
