"""Carries out a plan with stock torch ops. Sizes come from the tensors, so they may be symbolic."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxfuse.planner.network import Labels
from fxfuse.planner.plan import Groups, Plan

Named = tuple[Tensor, Labels]


def run_plan(
    plan: Plan, operands: Sequence[Tensor], scale: Callable[[Tensor], Tensor] | None = None
) -> Tensor:
    """Operands and result have one dim for each of their labels, in the network's order."""
    dtype, count = plan.network.dtype, len(operands)
    tensors: dict[int, Named] = dict(enumerate(zip(operands, plan.network.operands, strict=True)))

    def take(number: int) -> Named:
        tensor, labels = tensors.pop(number)
        is_wide_scalar = not labels and tensor.is_floating_point() and tensor.dtype.itemsize > dtype.itemsize
        tensor = tensor if tensor.dtype == dtype or is_wide_scalar else tensor.to(dtype)
        return scale(tensor) if scale and number == plan.scaled else tensor, labels

    for number, step in enumerate(plan.steps, count):
        if step.groups:
            tensors[number] = _matmul(take(step.tensors[0]), take(step.tensors[1]), step.groups), step.result
        else:
            tensors[number] = _loop([*map(take, step.tensors)], step.result), step.result
    return arranged(*take(count + len(plan.steps) - 1), plan.network.output)


def arranged(tensor: Tensor, labels: Sequence[Any], wanted: Sequence[Any]) -> Tensor:
    """The tensor in the wanted order of labels, with a dim of size 1 for each that it lacks."""
    order = [labels.index(label) for label in wanted if label in labels]
    tensor = tensor if order == [*range(tensor.ndim)] else tensor.permute(order)
    for dim, label in enumerate(wanted):
        if label not in labels:
            tensor = tensor.unsqueeze(dim)
    return tensor


def _matmul(left: Named, right: Named, groups: Groups) -> Tensor:
    sizes = dict(zip((*left[1], *right[1]), (*left[0].shape, *right[0].shape)))
    batch = [groups.batch] if groups.batch else []

    def matrix(named: Named, first: Labels, second: Labels) -> Tensor:
        # If `reshape` must copy, the innermost label stays innermost.
        is_flipped = bool(named[1]) and named[1][-1] in first
        parts = [*batch, second, first] if is_flipped else [*batch, first, second]
        tensor = arranged(*named, [label for part in parts for label in part])
        if not all(len(part) == 1 for part in parts):
            tensor = tensor.reshape([math.prod(map(sizes.__getitem__, part)) for part in parts])
        if batch and named[1][-1] in groups.batch:  # BLAS would gather each matrix by itself
            tensor = tensor.contiguous()
        return tensor.transpose(-1, -2) if is_flipped else tensor

    multiply = torch.bmm if batch else torch.mm
    result = multiply(matrix(left, groups.rows, groups.depth), matrix(right, groups.depth, groups.columns))
    parts = [*batch, groups.rows, groups.columns]
    shape = [sizes[label] for part in parts for label in part]
    return result if all(len(part) == 1 for part in parts) else result.reshape(shape)


def _loop(factors: list[Named], result: Labels) -> Tensor:
    summed = [label for label in factors[0][1] if label not in result]
    first, *rest = (arranged(x, labels, [*result, *summed]) if labels else x for x, labels in factors)
    if rest and all(0 < len(labels) < len(result) for _, labels in factors):
        first, rest = first.contiguous(), [rest[0].contiguous()]  # their layout decides the product's
    product = first * rest[0] if rest else first
    return product.sum([*range(len(result), product.ndim)]) if summed else product
