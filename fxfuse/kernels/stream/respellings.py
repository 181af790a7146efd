"""Other spellings for ops in a traced body, under which a block takes less time or memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxfuse.internals.bodies import torchs_decompositions
from fxfuse.internals.symbols import size_of
from fxfuse.kernels.stream.functions import along

aten = torch.ops.aten
_WIDEST_NARROW = 4


def is_narrow(x: Tensor, dim: int) -> bool:
    """Such as a point's coordinates. If they are innermost, a CPU's vectors stay half empty."""
    size = size_of(x.shape[dim])
    return (
        x.is_cpu
        and x.ndim > 1
        and x.is_floating_point()
        and isinstance(size, int)
        and 1 < size <= _WIDEST_NARROW
    )


def _sum(x: Tensor, dims: Sequence[int] | None, keepdim: bool = False, **options: Any) -> Any:
    """One sum for each entry of a narrow last dim."""
    reduced = [dim % max(x.ndim, 1) for dim in dims or ()]
    if not (reduced and x.ndim - 1 not in reduced and is_narrow(x, -1)):
        return NotImplemented
    return torch.stack([entry.sum(reduced, keepdim, **options) for entry in x.unbind(-1)], -1)


def _scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    """With one entry to a row, as in the gradient of a label's score, it fuses into what reads it."""
    if not x.ndim:
        return NotImplemented
    others = [
        [size_of(size) for n, size in enumerate(y.shape) if n != dim % x.ndim] for y in (x, index, source)
    ]
    if not (
        size_of(index.shape[dim]) == size_of(source.shape[dim]) == 1 and others[0] == others[1] == others[2]
    ):
        return NotImplemented
    positions = torch.arange(x.shape[dim], device=x.device, dtype=torch.int32)
    return x + torch.where(
        along(positions, dim % x.ndim, x.ndim) == index.int(), source, source.new_zeros(())
    )


def _embedding_gradient(grad: Tensor, indices: Tensor, count: int, padding: int, by_frequency: bool) -> Any:
    """As rows that can be added in place."""
    if by_frequency:
        return NotImplemented
    rows = grad.masked_fill((indices == padding)[..., None], 0) if padding >= 0 else grad
    return grad.new_zeros(count, grad.shape[-1]).index_put((indices,), rows, accumulate=True)


def respellings(compiles: bool) -> dict[Any, Callable[..., Any]]:
    # Written out, `cdist` prepares the points that all blocks share only once.
    # For a batch of one, torch's kernels for a norm's gradient can take channels-last strides for others.
    table = torchs_decompositions(
        "_euclidean_dist", "native_batch_norm_backward", "native_group_norm_backward"
    )
    table[aten.embedding_dense_backward.default] = _embedding_gradient
    return table | ({aten.sum.dim_IntList: _sum, aten.scatter_add.default: _scatter_add} if compiles else {})
