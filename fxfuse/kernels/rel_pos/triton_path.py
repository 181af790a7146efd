"""Launches the Triton kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxfuse.kernels.attention.tiling import (
    Stage,
    Tiling,
    common_arguments,
    operand,
    saved_for_gradients,
    tiling_for,
)
from fxfuse.kernels.launch import launch
from fxfuse.kernels.rel_pos import triton_attention, triton_bias
from fxfuse.kernels.rel_pos.design import SMALL_GRID
from fxfuse.planner.blocks import count_of, power_of_two

BIAS_TILE = 4096


def _launch_bias(kernel: Any, tensors: Sequence[Tensor], one_patch_each: bool) -> None:
    scores, rows, columns, *_ = tensors
    (batch, heads, queries, height), width = rows.shape, columns.shape[3]
    across = power_of_two(width)
    down = min(power_of_two(height), BIAS_TILE // across)
    together = BIAS_TILE // (down * across)
    programs = batch * heads * count_of(queries, together) * (count_of(height, down) if one_patch_each else 1)
    operands = ((x, x.stride()) for x in tensors)
    tile = {"QUERIES": together, "DOWN": down, "ACROSS": across, "num_warps": 8}
    launch(kernel, programs, scores.device, *operands, heads, queries, height, width, **tile)


def add_terms(scores: Tensor, rows: Tensor, columns: Tensor, out: Tensor) -> None:
    _launch_bias(triton_bias.add_terms, (scores, rows, columns, out), one_patch_each=True)


def sum_terms(grad: Tensor, grad_rows: Tensor, grad_columns: Tensor) -> None:
    _launch_bias(triton_bias.sum_terms, (grad, grad_rows, grad_columns), one_patch_each=False)


def _tiling(stage: Stage, operands: Sequence[Tensor]) -> tuple[Tiling, int]:
    """With the width of a patch: the widest that wastes no more columns than one of 16."""
    q, k, v, _, columns = operands
    tiling = tiling_for(stage, q, v, short=k.shape[2] <= SMALL_GRID)
    width = columns.shape[3]
    across = min(power_of_two(width), tiling.own if stage == "keys" else tiling.step)
    while across > 16 and -width % across >= 16:
        across //= 2
    return tiling, across


def _launch(kernel: Any, stage: Stage, operands: Sequence[Tensor], scale: float, *tensors: Any) -> None:
    q, k, v, rows, columns = operands
    height, width = rows.shape[3], columns.shape[3]
    tiling, across = _tiling(stage, operands)
    if stage == "keys":
        operands = q, k, v, rows.float(), columns  # only loads of four bytes or more are fetched ahead
        blocks = k.shape[1] * count_of(width, across) * count_of(height, tiling.own // across)
    else:
        blocks = q.shape[1] * count_of(q.shape[2], tiling.own)
    settings = {"height": height, "width": width, "ACROSS": across, **common_arguments(q, v, scale, tiling)}
    launch(kernel, q.shape[0] * blocks, q.device, *map(operand, operands), *tensors, **settings)


def forward(operands: Sequence[Tensor], scale: float, out: Tensor, log_sum: Tensor) -> None:
    _launch(triton_attention.rel_pos_forward, "forward", operands, scale, operand(out), log_sum)


def backward(
    grad: Tensor,
    operands: Sequence[Tensor],
    out: Tensor,
    log_sum: Tensor,
    scale: float,
    gradients: Sequence[Tensor],
) -> None:
    grad_q, grad_k, grad_v, grad_rows, grad_columns = gradients
    shared = operands, scale, saved_for_gradients(grad, out, log_sum)
    many_strips = grad_columns.shape[3] > _tiling("queries", operands)[1]
    row_sums = torch.zeros_like(grad_rows, dtype=torch.float32) if many_strips else grad_rows
    by_query = map(operand, (grad_q, row_sums, grad_columns))
    _launch(triton_attention.rel_pos_query_gradients, "queries", *shared, *by_query, many_strips)
    _launch(triton_attention.rel_pos_key_gradients, "keys", *shared, operand(grad_k), operand(grad_v))
    grad_rows.copy_(row_sums)
