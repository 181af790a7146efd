"""Launches the Triton kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from triton import cdiv

from fxfuse.kernels.attention.tiling import Stage, common_arguments, operand, saved_for_gradients, tiling_for
from fxfuse.kernels.launch import launch
from fxfuse.kernels.window_attention import triton_kernels
from fxfuse.kernels.window_attention.window import Window

NARROW_WINDOW = 256


def _launch(
    kernel: Any, stage: Stage, operands: Sequence[Tensor], window: Window, scale: float, *tensors: Any
) -> None:
    q, k, v = operands
    tiling = tiling_for(stage, q, v, short=window.width < NARROW_WINDOW)
    batch, heads, length, _ = (k if stage == "keys" else q).shape
    blocks = min(window.dilation, length) * cdiv(cdiv(length, window.dilation), tiling.own)
    padding = window.padding
    if padding is not None and padding.stride(2) != 1:
        padding = padding.contiguous()
    launch(
        kernel,
        batch * heads * blocks,
        q.device,
        *map(operand, operands),
        *tensors,
        *((None, 0, 0) if padding is None else operand(padding)[:3]),
        first=window.first,
        width=window.width,
        dilation=window.dilation,
        keys=window.keys,
        **common_arguments(q, v, scale, tiling),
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
