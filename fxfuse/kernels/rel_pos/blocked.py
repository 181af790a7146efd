"""The PyTorch paths: a few queries at a time."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fxfuse.kernels.attention.arguments import wide_dtype
from fxfuse.kernels.attention.dense import attend, attend_backward
from fxfuse.kernels.rel_pos.reference import rel_pos_bias_reference

ROWS = 64


def add_terms(scores: Tensor, rows: Tensor, columns: Tensor, out: Tensor) -> None:
    for start in range(0, scores.shape[-2], ROWS):
        i = (..., slice(start, start + ROWS), slice(None))
        out[i] = rel_pos_bias_reference(scores[i], rows[i], columns[i])


def _bias(rows: Tensor, columns: Tensor) -> Tensor:
    return (rows[..., None] + columns[..., None, :]).flatten(-2)


def forward(operands: Sequence[Tensor], scale: float, out: Tensor, log_sum: Tensor) -> None:
    q, k, v, rows, columns = (x.to(wide_dtype(x)) for x in operands)
    for start in range(0, q.shape[2], ROWS):
        i = (..., slice(start, start + ROWS), slice(None))
        out[i], log_sum[i] = attend(q[i], k, v, _bias(rows[i], columns[i]), scale)


def backward(
    grad: Tensor,
    operands: Sequence[Tensor],
    out: Tensor,
    log_sum: Tensor,
    scale: float,
    gradients: Sequence[Tensor],
) -> None:
    grad, out, q, k, v, rows, columns = (x.to(wide_dtype(x)) for x in (grad, out, *operands))
    grad_q, grad_k, grad_v, grad_rows, grad_columns = gradients
    sum_k, sum_v = torch.zeros_like(k), torch.zeros_like(v)
    for start in range(0, q.shape[2], ROWS):
        i = (..., slice(start, start + ROWS), slice(None))
        bias = _bias(rows[i], columns[i])
        grad_q[i], part_k, part_v, grid = attend_backward(
            grad[i], q[i], k, v, out[i], log_sum[i], bias, scale
        )
        sum_k += part_k
        sum_v += part_v
        grid = grid.unflatten(-1, (rows.shape[-1], -1))
        grad_rows[i], grad_columns[i] = grid.sum(-1), grid.sum(-2)
    grad_k.copy_(sum_k)
    grad_v.copy_(sum_v)
