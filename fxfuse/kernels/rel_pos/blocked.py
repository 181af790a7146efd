"""The PyTorch paths: the bias is built for a few queries at a time, and used while it is in cache."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fxfuse.kernels.attention.arguments import wide_dtype
from fxfuse.kernels.attention.dense import (
    Heads,
    add_scores_,
    attend,
    gradients_from_weights,
    head_groups,
    step_elements,
)

Queries = tuple[slice, slice, slice]
SDPA_BLOCK = 64


def _steps(q: Tensor, k: Tensor, keys: int, room: int) -> Iterator[tuple[Heads, list[Queries]]]:
    """Groups of key heads, each with blocks of queries that have about `room` scores."""
    per_query = keys * (q.shape[1] // k.shape[1])
    rows = min(q.shape[2], max(room // per_query // SDPA_BLOCK, 1) * SDPA_BLOCK)
    for query_heads, key_heads in head_groups(q, k, room // (rows * per_query)):
        yield key_heads, [(*query_heads, slice(i, i + rows)) for i in range(0, q.shape[2], rows)]


def _bias(rows: Tensor, columns: Tensor) -> Tensor:
    bias = rows.new_empty(*rows.shape, columns.shape[3])
    return torch.add(rows[..., None], columns[..., None, :], out=bias).flatten(3)


def _wide(index: tuple[slice, ...], *tensors: Tensor) -> list[Tensor]:
    return [x[index].to(wide_dtype(x)) for x in tensors]


def add_terms(scores: Tensor, rows: Tensor, columns: Tensor, out: Tensor) -> None:
    scores_grid, out_grid = (x.unflatten(3, (rows.shape[3], -1)) for x in (scores, out))
    rows, columns = rows[..., None], columns[..., None, :]
    for _, blocks in _steps(scores, scores, scores.shape[3], step_elements(scores) // 4):
        for i in blocks:
            torch.add(scores_grid[i], rows[i], out=out_grid[i]).add_(columns[i])


def sum_terms(grad: Tensor, grad_rows: Tensor, grad_columns: Tensor) -> None:
    grid = grad.unflatten(3, (grad_rows.shape[3], -1))
    for _, blocks in _steps(grad, grad, grad.shape[3], step_elements(grad)):
        for i in blocks:
            grad_rows[i], grad_columns[i] = grid[i].sum(4), grid[i].sum(3)


def forward(operands: Sequence[Tensor], scale: float, out: Tensor, log_sum: Tensor) -> None:
    q, k, v, rows, columns = operands
    for heads, blocks in _steps(q, k, k.shape[2], step_elements(q)):
        step_k, step_v = _wide(heads, k, v)
        for i in blocks:
            step_q, *terms = _wide(i, q, rows, columns)
            out[i], log_sum[i] = attend(step_q, step_k, step_v, _bias(*terms), scale)


def backward(
    grad: Tensor,
    operands: Sequence[Tensor],
    out: Tensor,
    log_sum: Tensor,
    scale: float,
    gradients: Sequence[Tensor],
) -> None:
    """Explicit, since torch's flash kernel gives no gradient for its bias."""
    q, k, v, rows, columns = operands
    grad_q, grad_k, grad_v, grad_rows, grad_columns = gradients
    for heads, blocks in _steps(q, k, k.shape[2], step_elements(q)):
        step_k, step_v = _wide(heads, k, v)
        sum_k, sum_v = torch.zeros_like(step_k), torch.zeros_like(step_v)
        for i in blocks:
            step_grad, step_out, step_q, *terms = _wide(i, grad, out, q, rows, columns)
            logits = add_scores_(_bias(*terms), step_q, step_k, scale)
            weights = torch.softmax(logits, 3, out=logits)
            grad_q[i], part_k, part_v, grad_logits = gradients_from_weights(
                step_grad, step_q, step_k, step_v, step_out, weights, scale
            )
            sum_k += part_k
            sum_v += part_v
            sum_terms(grad_logits, grad_rows[i], grad_columns[i])
        grad_k[heads], grad_v[heads] = sum_k, sum_v
