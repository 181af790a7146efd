"""Walks the pairs (i, j) block by block."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from fxfuse.kernels.outer_linear.reference import outer_linear_reference

ROWS = 16


class Needs(NamedTuple):
    a: bool
    b: bool
    weight: bool
    divisor: bool


def forward(
    a: Tensor,
    b: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    divisor: Tensor | None,
    out: Tensor,
    kernels: str,
) -> None:
    for start in range(0, a.shape[1], ROWS):
        rows = slice(start, start + ROWS)
        out[:, rows] = outer_linear_reference(
            a[:, rows], b, weight, bias, None if divisor is None else divisor[:, rows]
        )


def backward(
    grad: Tensor, a: Tensor, b: Tensor, weight: Tensor, divisor: Tensor | None, needs: Needs, kernels: str
) -> list[Tensor]:
    wide = torch.promote_types(a.dtype, torch.float32)
    operands = (a, b, weight, divisor)
    pairs = grad.new_ones(grad.shape[:3]) if divisor is None else divisor
    a, b, pairs = a.to(wide), b.to(wide), pairs.to(wide)
    cube = weight.to(wide).reshape(weight.shape[0], a.shape[-1], b.shape[-1])
    grad_a, grad_b, grad_weight, grad_divisor = found = [x.new_zeros(x.shape) for x in (a, b, cube, pairs)]
    for start in range(0, a.shape[1], ROWS):
        rows = slice(start, start + ROWS)
        scaled = grad[:, rows] / pairs[:, rows, :, None]
        outer = torch.einsum("nimc,njme->nijce", a[:, rows], b)
        grad_outer = torch.einsum("nijz,zce->nijce", scaled, cube)
        grad_a[:, rows] = torch.einsum("nijce,njme->nimc", grad_outer, b)
        grad_b += torch.einsum("nijce,nimc->njme", grad_outer, a[:, rows])
        grad_weight += torch.einsum("nijz,nijce->zce", scaled, outer)
        grad_divisor[:, rows] = -(grad_outer * outer).sum((-1, -2)) / pairs[:, rows]
    return [g.to(x.dtype) for g, x, needed in zip(found, operands, needs) if needed and x is not None]
