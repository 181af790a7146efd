"""The arithmetic of one block. Both orders are the same two products, with `b` and the weight exchanged:

    middle[i, p, (t e)] = sum over s of a[i, t, s] * first[p, s, e]
    result[i, p, q] = sum over t, e of middle[i, p, (t e)] * second[q, t, e]

                         first    second   p  q  s  t
    GEMM, then project   b        weight   j  z  m  c
    weight first         weight   b        z  j  c  m

With `first` packed as `[s, (e p)]`, a plain GEMM leaves `middle` stored as `[i, (t e), p]`: for each i a
transposed matrix, which the second product reads where it lies.
"""

from __future__ import annotations

from typing import TypeVar

import torch
from torch import Tensor

from fxfuse.kernels.dtypes import wide_dtype
from fxfuse.kernels.matmul import Factor, suits_onednn
from fxfuse.kernels.outer_linear import products
from fxfuse.kernels.outer_linear.design import Schedule

T = TypeVar("T")


def dense(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, memory_format=torch.contiguous_format).contiguous()


class Panel:
    """Some columns `b [n, j, m, e]` and the `weight [1, z, c, e]`, packed for many blocks of rows.

    `buffer` holds the middle of one block, or its gradient.
    """

    def __init__(self, b: Tensor, weight: Tensor, buffer: Tensor, schedule: Schedule) -> None:
        self._weight_first, self._batch, self._buffer = schedule.weight_first, len(b), buffer
        first, second = self.in_order(b, weight)
        groups, self._p, s, self._e = first.shape
        self._t, self._padded_p = second.shape[2], schedule.padded(self._p)
        allocate = buffer.new_empty if self._padded_p == self._p else buffer.new_zeros
        self._first = allocate(groups, s, self._e * self._padded_p)
        self.unpack_first(self._first).copy_(first)
        rows = schedule.block.i * self._t
        is_packed = schedule.onednn and groups == 1 and suits_onednn(self._first, rows)
        self._packed_first = Factor(self._first, rows, is_reused=True) if is_packed else None
        self._second = dense(second, buffer.dtype).flatten(2)[:, None]
        if not (schedule.on_gpu or schedule.onednn or self._weight_first):
            self._second = self._second.mT.contiguous().mT  # BLAS is slowest with both operands transposed
        in_torch = products.TorchProducts(schedule.onednn)
        self._matmul, self._project, self._accumulate = in_torch.matmul, in_torch.project, in_torch.accumulate
        if schedule.triton:
            from fxfuse.kernels.outer_linear.triton_products import TritonProducts

            kernels = TritonProducts(schedule.dtype, buffer.device)
            self._project, self._accumulate = kernels.project, kernels.accumulate

    def in_order(self, for_b: T, for_weight: T) -> tuple[T, T]:
        return (for_weight, for_b) if self._weight_first else (for_b, for_weight)

    def unpack_first(self, packed: Tensor) -> Tensor:
        return packed.unflatten(2, (self._e, -1))[..., : self._p].permute(0, 3, 1, 2)

    def pack_rows(self, a: Tensor) -> Tensor:
        """`a [n, i, m, c]` as matrices `[(i t), s]`. Channels stay innermost, which keeps them aligned."""
        a = a if self._weight_first else a.transpose(1, 2)
        if a.dtype != self._buffer.dtype or a.stride(-1) != 1:
            a = dense(a, self._buffer.dtype)
        return a.flatten(0, 2)[None] if self._weight_first else a.flatten(2).mT

    def middle(self, rows: Tensor) -> Tensor:
        groups, count, _ = rows.shape
        if self._packed_first:
            matrices = self._packed_first.product(rows)
        else:
            matrices = self._buffer[: groups * count * self._first.shape[2]].view(groups, count, -1)
            torch.bmm(rows, self._first, out=matrices)
        return matrices.view(self._batch, -1, self._t * self._e, self._padded_p).mT

    def project(self, middle: Tensor, out: Tensor, divisor: Tensor | None, bias: Tensor | None) -> None:
        """Fills `out [n, i, j, z]`."""
        x, y = (self._second, middle) if self._weight_first else (middle, self._second)
        self._project(x, y, out, divisor, bias)

    def grad_middle(self, grad: Tensor) -> Tensor:
        """From `grad [n, i, j, z]`, as the matrices `[(i t), (e p)]` of the first product."""
        shape = (*grad.shape[:2], self._t * self._e, self._padded_p)
        stored = self._buffer[: torch.Size(shape).numel()].view(shape)
        self._project(self._as_result(grad), self._second.mT, stored.mT)
        return stored.view(len(self._first), -1, self._first.shape[2])

    def grad_rows(self, grad_middle: Tensor) -> Tensor:
        """The gradient of `a [n, i, m, c]`, as far as these columns go."""
        if self._weight_first:
            return self._matmul(grad_middle, self._first.mT).view(
                self._batch, -1, self._t, self._first.shape[1]
            )
        return self._matmul(self._first, grad_middle.mT).unflatten(2, (-1, self._t)).transpose(1, 2)

    def new_grad_first(self) -> Tensor:
        return torch.zeros_like(self._first, dtype=wide_dtype(self._first.dtype))

    def add_grad_first(self, rows: Tensor, grad_middle: Tensor, total: Tensor) -> None:
        self._accumulate(rows[:, None], grad_middle[:, None], total)

    def add_grad_second(self, middle: Tensor, grad: Tensor, total: Tensor) -> None:
        # The weight is one for the whole batch, so its sum runs over the batch too.
        x, y = (each.view(len(total), -1, *each.shape[2:]) for each in (self._as_result(grad), middle))
        self._accumulate(x, y, total.flatten(2))

    def _as_result(self, grad: Tensor) -> Tensor:
        return grad.mT if self._weight_first else grad
