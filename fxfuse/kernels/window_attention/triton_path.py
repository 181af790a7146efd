"""Launches the Triton kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxfuse.kernels.attention.tiling import (
    Stage,
    common_arguments,
    on_hopper,
    operand,
    saved_for_gradients,
    tiling_for,
)
from fxfuse.kernels.launch import launch
from fxfuse.kernels.window_attention import triton_kernels
from fxfuse.kernels.window_attention.design import NARROW_WINDOW
from fxfuse.kernels.window_attention.window import Window
from fxfuse.planner.blocks import count_of


def _padding_terms(padding: Tensor | None) -> tuple[Tensor | None, int, int]:
    """0 or -inf in fp32, since only loads of four bytes or more are fetched ahead."""
    if padding is None:
        return None, 0, 0
    distinct = padding[tuple(slice(None) if stride else slice(1) for stride in padding.stride()[:2])]
    terms = distinct.to(torch.float32, memory_format=torch.contiguous_format).log_()
    return operand(terms.expand(padding.shape))[:3]


def _launch(
    kernel: Any, stage: Stage, operands: Sequence[Tensor], window: Window, scale: float, *tensors: Any
) -> None:
    q, k, v = operands
    tiling = tiling_for(stage, q, v, short=window.width < NARROW_WINDOW)
    batch, heads, length, _ = (k if stage == "keys" else q).shape
    blocks = min(window.dilation, length) * count_of(count_of(length, window.dilation), tiling.own)
    settings = common_arguments(q, v, scale, tiling)
    plain_forward = stage == "forward" and window.padding is None and q.shape[3] == v.shape[3] == 64
    if plain_forward and on_hopper(q) and tiling.own == 128:
        # It then fits a multiprocessor twice, and one program's softmax hides the other's dots.
        settings["maxnreg"] = 128
    launch(
        kernel,
        batch * heads * blocks,
        q.device,
        *map(operand, operands),
        *tensors,
        *_padding_terms(window.padding),
        first=window.first,
        width=window.width,
        dilation=window.dilation,
        keys=window.keys,
        **settings,
    )


def forward(operands: Sequence[Tensor], window: Window, scale: float, out: Tensor, log_sum: Tensor) -> None:
    _launch(triton_kernels.window_forward, "forward", operands, window, scale, operand(out), log_sum)


def backward(
    grad: Tensor,
    operands: Sequence[Tensor],
    out: Tensor,
    log_sum: Tensor,
    window: Window,
    scale: float,
    gradients: Sequence[Tensor],
) -> None:
    grad_q, grad_k, grad_v = map(operand, gradients)
    shared = operands, window, scale, saved_for_gradients(grad, out, log_sum)
    _launch(triton_kernels.window_query_gradient, "queries", *shared, grad_q)
    _launch(triton_kernels.window_key_gradients, "keys", *shared, grad_k, grad_v)
