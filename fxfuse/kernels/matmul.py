"""The matmuls of the PyTorch paths. On a CPU they go to oneDNN where that was measured to beat BLAS."""

from __future__ import annotations

import itertools
import math

import torch
from torch import Tensor

from fxfuse.internals.onednn import onednn_packed, onednn_product
from fxfuse.planner.machine import prefers_onednn

LEAST_ONEDNN_FLOPS = 2**24  # it takes one matrix to a call, and a call costs as much as a smaller product
_CORE_CACHE_BYTES = 2 * 2**20


def suits_onednn(y: Tensor, rows: int) -> bool:
    """For `rows` rows times each matrix of `y`."""
    is_large = 2 * rows * y.shape[-2] * y.shape[-1] >= LEAST_ONEDNN_FLOPS
    return is_large and y.is_cpu and y.dtype == torch.float32 and prefers_onednn()


def onednn_matmul(x: Tensor, y: Tensor, out: Tensor | None = None) -> Tensor:
    """As `torch.matmul`, for operands of one rank."""
    batch = torch.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    x = x.contiguous().expand(*batch, -1, -1)
    y = (y if y.mT.is_contiguous() else y.contiguous()).expand(*batch, -1, -1)
    if out is None and batch.numel() == 1:
        return onednn_product(x.view(x.shape[-2:]), y.view(y.shape[-2:]).mT).view(*x.shape[:-1], -1)
    out = x.new_empty(*x.shape[:-1], y.shape[-1]) if out is None else out
    for index in itertools.product(*map(range, batch)):
        out[index] = onednn_product(x[index], y[index].mT)
    return out


class Factor:
    """The right side `[..., K, N]` of many products, each with about `rows` rows for each of its matrices.

    Where it `is_reused`, it is laid out once in the form that multiplies fastest.
    """

    def __init__(self, y: Tensor, rows: int = 0, is_reused: bool = False) -> None:
        self._y, self._count = y.flatten(0, -3), math.prod(y.shape[:-2])
        self.is_packed = is_reused and self._count == 1 and suits_onednn(y, rows)
        if self.is_packed:
            self._packed = onednn_packed(self._y[0].mT, rows)
        elif is_reused and y.is_cpu:
            self._y = self._y.contiguous()

    def product(self, x: Tensor) -> Tensor:
        """`x @ y`, in the shape of `x` but for its last axis. The rows of `x` are grouped by matrix."""
        if self.is_packed:
            result = onednn_product(x.contiguous().view(-1, x.shape[-1]), self._packed)
        else:
            result = torch.bmm(*self._in_lanes(x))
        return result.view(*x.shape[:-1], -1)

    def add_product_(self, total: Tensor, x: Tensor, scale: float) -> Tensor:
        """Adds `scale * x @ y` to a contiguous tensor."""
        x, y = self._in_lanes(x)
        total.view(*x.shape[:2], -1).baddbmm_(x, y, alpha=scale)
        return total

    def _in_lanes(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """A core then keeps the same rows in its cache as in the pointwise ops between two products."""
        lanes = self._count
        if lanes == 1 and x.is_cpu and self._y.nbytes <= _CORE_CACHE_BYTES:
            threads = torch.get_num_threads()
            lanes = 1 if math.prod(x.shape[:-1]) % threads else threads
        return x.reshape(lanes, -1, x.shape[-1]), self._y.expand(lanes, -1, -1)
