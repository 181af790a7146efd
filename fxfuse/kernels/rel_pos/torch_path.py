"""The PyTorch paths: the bias is built for a few queries at a time, and used while it is in cache."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fxfuse.kernels.attention.dense import (
    LOG2_E,
    Heads,
    attend,
    gradients_from_weights,
    head_groups,
    normalise_if_safe,
    step_elements,
    unshifted_sums,
)
from fxfuse.kernels.dtypes import wide_dtype
from fxfuse.kernels.matmul import Factor, product
from fxfuse.planner.blocks import spans

Queries = tuple[slice, slice, slice]
SDPA_BLOCK = 64
FEW_TERMS = 40


def _steps(q: Tensor, k: Tensor, keys: int, room: int) -> Iterator[tuple[Heads, list[Queries]]]:
    """Groups of key heads, each with blocks of queries that have about `room` scores."""
    per_query = keys * (q.shape[1] // k.shape[1])
    rows = min(q.shape[2], max(room // per_query // SDPA_BLOCK, 1) * SDPA_BLOCK)
    for query_heads, key_heads in head_groups(q, k, room // (rows * per_query)):
        yield key_heads, [(*query_heads, some) for some in spans(q.shape[2], rows)]


def _bias(rows: Tensor, columns: Tensor, scratch: Tensor | None = None) -> Tensor:
    shape = *rows.shape, columns.shape[3]
    bias = rows.new_empty(shape) if scratch is None else scratch.resize_(shape)
    return torch.add(rows.unsqueeze(4), columns.unsqueeze(3), out=bias).flatten(3)


def _logits(q: Tensor, keys: Factor, rows: Tensor, columns: Tensor, scale: float, scratch: Tensor) -> Tensor:
    if not keys.is_packed:
        return keys.add_product_(_bias(rows, columns, scratch), q, scale)
    logits = keys.product(q * scale)  # oneDNN cannot add to a tensor
    logits.view(*rows.shape, -1).add_(rows.unsqueeze(4)).add_(columns.unsqueeze(3))
    return logits


def _base_2_logits(
    q: Tensor, keys: Factor, rows: Tensor, columns: Tensor, scale: float, block: int, scratch: Tensor
) -> Iterator[Tensor]:
    """For each block of queries. On a small grid a matmul with one-hot codes beats a broadcast."""
    height, width = rows.shape[3], columns.shape[3]
    if height + width > FEW_TERMS or keys.is_packed:
        for parts in zip(*(x.split(block, 2) for x in (q, rows * LOG2_E, columns * LOG2_E))):
            yield _logits(parts[0], keys, parts[1], parts[2], scale * LOG2_E, scratch)
        return
    one_hot = torch.eye(height + width, dtype=rows.dtype, device=rows.device)[None, None] * LOG2_E
    codes = _bias(*one_hot.split((height, width), 3))[0, 0]  # they turn an infinite term into NaN
    for part, terms in zip(q.split(block, 2), torch.cat((rows, columns), 3).split(block, 2)):
        bias = product(
            terms, codes.expand(*terms.shape[:2], -1, -1), scratch.resize_(*terms.shape[:3], height * width)
        )
        yield keys.add_product_(bias, part, scale * LOG2_E)


def _factors(q: Tensor, blocks: list[Queries], *matrices: Tensor) -> list[Factor]:
    rows = q[blocks[0]].shape[:3].numel() // matrices[0].shape[:2].numel()
    return [Factor(each, rows, is_reused=len(blocks) > 2) for each in matrices]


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
    log_sum, scratch = log_sum.zero_()[..., :1], log_sum.new_empty(0)
    unshifted = q.is_cpu  # until some heads' logits prove too large or too small
    for heads, blocks in _steps(q, k, k.shape[2], step_elements(q) * 3 // 4):
        step_k, step_v = _wide(heads, k, v)
        if unshifted:  # all that can be is done once for these heads, as a block takes only a millisecond
            own, block = blocks[0][:2], blocks[0][2].stop
            keys, values = _factors(q, blocks, step_k.mT, step_v)
            own_q, own_rows, own_columns = _wide(own, q, rows, columns)
            logits = _base_2_logits(own_q, keys, own_rows, own_columns, scale, block, scratch)
            total, mass = _wide(own, out, log_sum)
            for some_total, some_mass in zip(total.split(block, 2), mass.split(block, 2)):
                some_total[:], some_mass[:] = unshifted_sums(next(logits), values)
            unshifted = normalise_if_safe(total, mass, out[own], log_sum[own])
        for i in () if unshifted else blocks:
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
    scratch = log_sum.new_empty(0)
    is_blind = torch.minimum(rows.amax(3, keepdim=True), columns.amax(3, keepdim=True)).isneginf()
    may_be_blind = not q.is_cpu or bool(is_blind.any())  # to ask a GPU would be to wait for it
    for heads, blocks in _steps(q, k, k.shape[2], step_elements(q)):
        step_k, step_v = _wide(heads, k, v)
        sum_k, sum_v = torch.zeros_like(step_k), torch.zeros_like(step_v)
        for_scores, keys, values = _factors(q, blocks, step_k.mT, step_k, step_v.mT)
        for i in blocks:
            step_grad, step_out, step_q, step_rows, step_columns = _wide(i, grad, out, q, rows, columns)
            logits = _logits(step_q, for_scores, step_rows, step_columns, scale, scratch)
            weights = torch.softmax(logits, 3, out=logits)
            if may_be_blind:
                weights.masked_fill_(is_blind[i], 0)
            grad_q[i], part_k, part_v, grad_logits = gradients_from_weights(
                step_grad, step_q, step_k, keys, values, step_out, weights, scale
            )
            sum_k += part_k
            sum_v += part_v
            sum_terms(grad_logits, grad_rows[i], grad_columns[i])
            del logits, weights, grad_logits  # the next step reuses their memory, which is in cache
        grad_k[heads], grad_v[heads] = sum_k, sum_v
