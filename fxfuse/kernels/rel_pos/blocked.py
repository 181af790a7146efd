"""The PyTorch paths: the bias is built for a few queries at a time, and used while it is in cache."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fxfuse.kernels.attention.dense import (
    LOG2_E,
    Heads,
    add_scores_,
    attend,
    attend_unshifted,
    gradients_from_weights,
    head_groups,
    step_elements,
)
from fxfuse.kernels.dtypes import wide_dtype

Queries = tuple[slice, slice, slice]
SDPA_BLOCK = 64
FEW_TERMS = 40


def _steps(q: Tensor, k: Tensor, keys: int, room: int) -> Iterator[tuple[Heads, list[Queries]]]:
    """Groups of key heads, each with blocks of queries that have about `room` scores."""
    per_query = keys * (q.shape[1] // k.shape[1])
    rows = min(q.shape[2], max(room // per_query // SDPA_BLOCK, 1) * SDPA_BLOCK)
    for query_heads, key_heads in head_groups(q, k, room // (rows * per_query)):
        yield key_heads, [(*query_heads, slice(i, i + rows)) for i in range(0, q.shape[2], rows)]


def _bias(rows: Tensor, columns: Tensor) -> Tensor:
    bias = rows.new_empty(*rows.shape, columns.shape[3])
    return torch.add(rows[..., None], columns[..., None, :], out=bias).flatten(3)


def _base_2_bias(rows: Tensor, columns: Tensor) -> Tensor:
    """On a small grid a matmul with one-hot codes beats a broadcast. It turns an infinite term into NaN."""
    height, width = rows.shape[3], columns.shape[3]
    if height + width > FEW_TERMS:
        return _bias(rows * LOG2_E, columns * LOG2_E)
    one_hot = torch.eye(height + width, dtype=rows.dtype, device=rows.device)[None, None] * LOG2_E
    return torch.cat((rows, columns), 3) @ _bias(*one_hot.split((height, width), 3))[0, 0]


def _wide(index: tuple[slice, ...], *tensors: Tensor) -> list[Tensor]:
    return [x[index].to(wide_dtype(x.dtype)) for x in tensors]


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
    unshifted = q.is_cpu  # until a step's logits prove too large or too small
    for heads, blocks in _steps(q, k, k.shape[2], step_elements(q)):
        step_k, step_v = _wide(heads, k, v)
        for i in blocks:
            step_q, *terms = _wide(i, q, rows, columns)
            if unshifted:
                logits = add_scores_(_base_2_bias(*terms), step_q, step_k, scale * LOG2_E)
                unshifted = attend_unshifted(logits, step_v, out[i], log_sum[i])
                del logits  # the next step reuses its memory, which is in cache
            if not unshifted:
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
