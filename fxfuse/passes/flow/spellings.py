"""Functions that are recorded as simpler calls. Each is given its known result, then its arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node


def _broadcast(results: Sequence[Tensor], *tensors: Tensor) -> list[Tensor]:
    return [x if x is result else x.expand(result.shape) for x, result in zip(tensors, results, strict=True)]


def _joining(dim: int, *new_dims: int) -> Callable[[Tensor, Sequence[Tensor]], Tensor]:
    """A piece of rank r that is too low gets a dim at `new_dims[r]`."""

    def raised(piece: Tensor) -> Tensor:
        return piece if piece.ndim >= len(new_dims) else raised(piece.unsqueeze(new_dims[piece.ndim]))

    return lambda result, pieces: torch.cat([raised(piece) for piece in pieces], min(dim, result.ndim - 1))


_SPELLINGS: dict[Any, Callable[..., Any]] = {
    torch.broadcast_tensors: _broadcast,
    torch.vstack: _joining(0, 0, 0),
    torch.row_stack: _joining(0, 0, 0),
    torch.hstack: _joining(1, 0),
    torch.column_stack: _joining(1, 0, 1),
    torch.dstack: _joining(2, 0, 0, 2),
}


def spelling_of(node: Node) -> Callable[..., Any] | None:
    return None if node.kwargs else _SPELLINGS.get(node.target)
