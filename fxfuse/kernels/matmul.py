"""The matmuls of the PyTorch paths. On a CPU they leave BLAS where it was measured to be slow."""

from __future__ import annotations

import itertools
import math

import torch
from torch import Tensor

from fxfuse.internals.onednn import onednn_packed, onednn_product
from fxfuse.kernels import batched_matmul
from fxfuse.planner.machine import prefers_onednn

LEAST_ONEDNN_FLOPS = 2**24  # it takes one matrix to a call, and a call costs as much as a smaller product
_CORE_CACHE_BYTES = 2 * 2**20


def product(x: Tensor, y: Tensor, out: Tensor | None = None) -> Tensor:
    """As `torch.matmul`, for operands of one rank."""
    if batched_matmul.suits(x, y):
        out = x.new_empty(*x.shape[:-1], y.shape[-1]) if out is None else out
        if _wrote(out, x, y, 1, accumulates=False):
            return out
    return torch.matmul(x, y, out=out)


def add_product_(total: Tensor, x: Tensor, y: Tensor, scale: float = 1) -> Tensor:
    """Adds `scale * x @ y`, for operands of one rank and batch."""
    if batched_matmul.suits(x, y) and _wrote(total, x, y, scale, accumulates=True):
        return total
    if total.ndim > 3:
        return total.add_(x @ y, alpha=scale)
    return total.addmm_(x, y, alpha=scale) if total.ndim == 2 else total.baddbmm_(x, y, alpha=scale)


def _wrote(out: Tensor, x: Tensor, y: Tensor, scale: float, accumulates: bool) -> bool:
    if out.stride(-1) != 1:
        out, x, y = out.mT, y.mT, x.mT
    if out.stride(-1) != 1 or out.dtype != x.dtype:
        return False
    batched_matmul.multiply(x, y, out, scale, accumulates)
    return True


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
            result = product(*self._in_lanes(x))
        return result.view(*x.shape[:-1], -1)

    def add_product_(self, total: Tensor, x: Tensor, scale: float) -> Tensor:
        """Adds `scale * x @ y` to a contiguous tensor."""
        x, y = self._in_lanes(x)
        add_product_(total.view(*x.shape[:2], -1), x, y, scale)
        return total

    def _in_lanes(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """A core then keeps the same rows in its cache as in the pointwise ops between two products."""
        lanes = self._count
        if lanes == 1 and x.is_cpu and self._y.nbytes <= _CORE_CACHE_BYTES:
            threads = torch.get_num_threads()
            lanes = 1 if math.prod(x.shape[:-1]) % threads else threads
        return x.reshape(lanes, -1, x.shape[-1]), self._y.expand(lanes, -1, -1)
