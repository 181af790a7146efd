"""Walks the pairs (i, j) block by block, in either pass."""

from __future__ import annotations

from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from fxfuse.kernels.dtypes import wide_dtype
from fxfuse.kernels.outer_linear.design import Order, Schedule
from fxfuse.kernels.outer_linear.panel import Panel, dense
from fxfuse.planner.blocks import spans


class Operands(NamedTuple):
    """`a [n, i, m, c]`, `b [n, j, m, e]`, `weight [1, z, c, e]`, `divisor [n, i, j]`, or their gradients."""

    a: Tensor
    b: Tensor
    weight: Tensor
    divisor: Tensor | None

    def mirrored(self) -> Operands:
        return Operands(self.b, self.a, self.weight.mT, None if self.divisor is None else self.divisor.mT)


class Needs(NamedTuple):
    a: bool
    b: bool
    weight: bool
    divisor: bool


def _slices(schedule: Schedule) -> list[list[slice]]:
    """Along the batch, the rows and the columns."""
    return list(map(spans, schedule.sizes[:3], schedule.block[:3]))


def forward(operands: Operands, bias: Tensor | None, out: Tensor, schedule: Schedule) -> None:
    if schedule.mirrored:
        operands, out = operands.mirrored(), out.transpose(1, 2)
    a, b, weight, divisor = operands
    batches, rows, columns = _slices(schedule)
    if schedule.order is Order.ONE_KERNEL:
        from fxfuse.kernels.outer_linear.triton_one_kernel import one_kernel

        for n, i in product(batches, rows):
            one_kernel(a[n, i], b[n], weight[0], out[n, i], None if divisor is None else divisor[n, i], bias)
        return
    buffer = a.new_empty(schedule.middle_elements, dtype=schedule.work_dtype)
    for n, j in product(batches, columns):
        panel = Panel(b[n, j], weight, buffer, schedule)
        for i in rows:
            middle = panel.middle(panel.pack_rows(a[n, i]))
            panel.project(middle, out[n, i, j], None if divisor is None else divisor[n, i, j], bias)
            del middle  # before the next is made
        del panel  # before the next is packed


def backward(grad: Tensor, operands: Operands, gradients: Operands, needs: Needs, schedule: Schedule) -> None:
    """Adds to those of the zeroed `gradients` that `needs` marks. The weight's is fp32 or wider."""
    if schedule.mirrored:
        grad, operands, gradients = grad.transpose(1, 2), operands.mirrored(), gradients.mirrored()
        needs = needs._replace(a=needs.b, b=needs.a)
    sweep = _Backward(grad, operands, gradients, schedule)
    batches, rows, columns = _slices(schedule)
    # A half-precision gradient would be rounded once for each panel, and a wide copy grows with `a`.
    a_apart = needs.a and len(columns) > 1 and schedule.dtype != wide_dtype(schedule.dtype)
    if a_apart:
        for n, i in product(batches, rows):
            sweep.across_columns(n, i, columns)
        needs = needs._replace(a=False)
    if any(needs):
        for n, j in product(batches, columns):
            sweep.down_rows(n, rows, j, needs)


class _Backward:
    def __init__(self, grad: Tensor, operands: Operands, gradients: Operands, schedule: Schedule) -> None:
        self.grad, self.operands, self.gradients, self.schedule = grad, operands, gradients, schedule
        self.wide = wide_dtype(schedule.dtype)
        self.buffer = grad.new_empty(schedule.middle_elements, dtype=schedule.work_dtype)

    def across_columns(self, n: slice, i: slice, columns: list[slice]) -> None:
        """The gradient of some rows of `a`."""
        total = self.gradients.a[n, i].to(self.wide)
        for j in columns:
            panel = self._panel(n, j)
            total += panel.grad_rows(panel.grad_middle(self._divided_grad(n, i, j)))
            del panel  # before the next is packed
        self.gradients.a[n, i] = total

    def down_rows(self, n: slice, rows: list[slice], j: slice, needs: Needs) -> None:
        """All that one panel adds to the gradients."""
        panel = self._panel(n, j)
        needs_first, needs_second = panel.in_order(needs.b, needs.weight)
        grad_first, grad_second = panel.in_order(self.gradients.b[n, j], self.gradients.weight)
        first_total, second_total = panel.new_grad_first(), grad_second.to(self.wide)
        for i in rows:
            packed, grad = panel.pack_rows(self.operands.a[n, i]), self._divided_grad(n, i, j)
            if needs_second or needs.divisor:
                middle = panel.middle(packed)
                if needs_second:
                    panel.add_grad_second(middle, grad, second_total)
                if needs.divisor:
                    self._fill_grad_divisor(panel, middle, grad, (n, i, j))
                del middle  # before its gradient is made
            if needs.a or needs_first:
                grad_middle = panel.grad_middle(grad)
                if needs.a:
                    self.gradients.a[n, i].add_(panel.grad_rows(grad_middle))
                if needs_first:
                    panel.add_grad_first(packed, grad_middle, first_total)
            del packed, grad  # before the next are made
        if needs_first:
            grad_first += panel.unpack_first(first_total)
        if needs_second:
            grad_second.copy_(second_total)

    def _panel(self, n: slice, j: slice) -> Panel:
        return Panel(self.operands.b[n, j], self.operands.weight, self.buffer, self.schedule)

    def _divided_grad(self, *pairs: slice) -> Tensor:
        grad, divisor = self.grad[pairs], self.operands.divisor
        if divisor is None:
            in_place = not self.schedule.grad_copies and grad.dtype == self.buffer.dtype
            return grad if in_place else dense(grad, self.buffer.dtype)
        out = self.buffer.new_empty(grad.shape)
        if out.dtype != grad.dtype:  # a quotient of two halves would be rounded to half
            return out.copy_(grad).div_(divisor[pairs][..., None])
        return torch.div(grad, divisor[pairs][..., None], out=out)

    def _fill_grad_divisor(
        self, panel: Panel, middle: Tensor, grad: Tensor, pairs: tuple[slice, ...]
    ) -> None:
        assert self.operands.divisor is not None and self.gradients.divisor is not None
        quotient = grad.new_empty(grad.shape, dtype=self.wide)
        panel.project(middle, quotient, self.operands.divisor[pairs], None)
        self.gradients.divisor[pairs] = quotient.mul_(grad).sum(-1).neg_()
