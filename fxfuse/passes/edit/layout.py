"""Gives a new result the strides of the one that it replaces."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fxfuse.internals.symbols import Symbols, size_of


def memory_order(fake: Tensor, symbols: Symbols) -> list[int]:
    """Its dims, outermost first. One of size 1 stays beside its neighbour."""
    strides: list[Any] = [symbols.example(size_of(stride)) for stride in fake.stride()]
    if None in strides:  # they hold a size that depends on data, which any large number can stand for
        sizes = [size_of(stride) for stride in fake.stride()]
        strides = [
            s if isinstance(s, int) else s.xreplace(dict.fromkeys(s.free_symbols, 1024)) for s in sizes
        ]
    wide = [dim for dim, size in enumerate(fake.shape) if size_of(size) != 1]
    ordered = iter(sorted(wide, key=lambda dim: -strides[dim]))
    return [next(ordered) if dim in wide else dim for dim in range(fake.ndim)]


def is_dense(fake: Tensor, symbols: Symbols) -> bool:
    """Whether it has neither gaps nor overlaps."""
    span = 1
    for dim in reversed(memory_order(fake, symbols)):
        size, stride = size_of(fake.shape[dim]), size_of(fake.stride(dim))
        if size != 1 and symbols.example(stride - span) not in (0, None):
            return False
        span *= size
    return True


def laid_out_like(tensor: Tensor, fake: Tensor, symbols: Symbols) -> Tensor:
    """Also where they agree already: a real kernel's strides may not be its fake's."""
    order = memory_order(fake, symbols)
    return _permuted(_permuted(tensor, order).contiguous(), [order.index(dim) for dim in range(fake.ndim)])


def _permuted(tensor: Tensor, order: Sequence[int]) -> Tensor:
    assert len(order) == tensor.ndim
    return tensor if list(order) == sorted(order) else tensor.permute(list(order))
